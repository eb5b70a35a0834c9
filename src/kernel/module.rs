//! The code that kernels come from: one source, PTX text, cubin or fatbin.

use std::borrow::Cow;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;

use super::Kernel;

/// Device code with any number of kernels and variables. Cheap to clone.
///
/// An executor compiles and loads equal code once, so its kernels share its `__device__` and
/// `__constant__` [variables](crate::Executor::variable). That also holds for kernels that were
/// made by [`Kernel::cuda`] from the same source, options and headers.
///
/// ```
/// let module = overlane::Module::cuda(
///     "__device__ int total;
///      template <class T> __global__ void count(const T* x) { total += *x; }
///      __global__ void reset() { total = 0; }",
/// )
/// .instance("count<int>");
/// let (count, reset) = (module.kernel("count<int>"), module.kernel("reset"));
/// ```
#[derive(Clone)]
pub struct Module(Arc<Source>);

/// All that decides what a module compiles to.
#[derive(Clone)]
pub(crate) struct Source {
    pub code: Arc<Code>,
    pub options: Vec<String>,
    pub headers: Vec<(String, String)>,
    pub instances: Vec<String>,
    hash: OnceLock<u64>,
}

#[derive(Hash, PartialEq, Eq)]
pub(crate) enum Code {
    Cuda(Cow<'static, str>),
    Ptx(Cow<'static, str>),
    Cubin(Cow<'static, [u8]>),
}

impl Module {
    /// CUDA C++, for NVRTC to compile.
    pub fn cuda(source: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Code::Cuda(source.into()))
    }

    /// PTX. It needs no NVRTC.
    pub fn ptx(ptx: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Code::Ptx(ptx.into()))
    }

    /// A cubin or a fatbin. It needs no NVRTC.
    pub fn cubin(image: impl Into<Cow<'static, [u8]>>) -> Self {
        Self::new(Code::Cubin(image.into()))
    }

    fn new(code: Code) -> Self {
        let (options, headers, instances, hash) = Default::default();
        Self(Arc::new(Source { code: Arc::new(code), options, headers, instances, hash }))
    }

    /// Adds an NVRTC option, such as `-DRADIUS=3` or `--use_fast_math`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.edit().options.push(option.into());
        self
    }

    /// Adds a header that the source can `#include` by `name`.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.edit().headers.push((name.into(), text.into()));
        self
    }

    /// Compiles an instance of a kernel template, such as `blur<float, 3>`, along with the rest.
    ///
    /// A loaded module cannot grow. So if the source has variables to share, name here each instance
    /// that the first program to use the module does not launch.
    pub fn instance(mut self, name: impl Into<String>) -> Self {
        self.edit().instances.push(name.into());
        self
    }

    /// One of its kernels. In CUDA C++, `name` is a function, with or without `extern "C"`, or a
    /// template instance. Elsewhere it is the symbol.
    pub fn kernel(&self, name: &str) -> Kernel {
        Kernel::of(self.clone(), name)
    }

    fn edit(&mut self) -> &mut Source {
        let source = Arc::make_mut(&mut self.0);
        source.hash = OnceLock::new();
        source
    }

    pub(crate) fn source(&self) -> &Source {
        &self.0
    }

    fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self.0.code {
            Code::Cuda(_) => "Module(CUDA C++)",
            Code::Ptx(_) => "Module(PTX)",
            Code::Cubin(_) => "Module(cubin)",
        })
    }
}

impl Source {
    fn parts(&self) -> impl Hash + Eq {
        (&self.code, &self.options, &self.headers, &self.instances)
    }

    fn quick_hash(&self) -> u64 {
        *self.hash.get_or_init(|| foldhash::quality::FixedState::default().hash_one(self.parts()))
    }
}

impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.parts() == other.parts()
    }
}

impl Eq for Source {}

impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.quick_hash().hash(state);
    }
}

/// A map from a module's code to what a device keeps for it. It knows whether the user still has
/// that code, and compares the bytes of each [`Module`] only once.
pub(crate) struct ByModule<T>(HashMap<u64, Vec<Keyed<T>>>);

pub(crate) struct Keyed<T> {
    source: Source,
    /// The modules that have been found to have this code, by address.
    users: HashMap<usize, Weak<Source>>,
    pub value: T,
}

impl<T> Default for ByModule<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> Keyed<T> {
    /// Whether [`add_user`](Self::add_user) has been given this module or a clone.
    pub fn has_user(&self, module: &Module) -> bool {
        self.users.contains_key(&module.address())
    }

    pub fn add_user(&mut self, module: &Module) {
        if !self.has_user(module) {
            if self.users.len() == self.users.capacity() {
                self.users.retain(|_, user| user.strong_count() > 0);
            }
            self.users.insert(module.address(), Arc::downgrade(&module.0));
        }
    }

    pub fn is_used(&self) -> bool {
        self.users.values().any(|user| user.strong_count() > 0)
    }

    fn is_for(&self, module: &Module) -> bool {
        self.has_user(module) || self.source == *module.0
    }
}

impl<T> ByModule<T> {
    pub fn get(&mut self, module: &Module) -> Option<&mut Keyed<T>> {
        self.0.get_mut(&module.0.quick_hash())?.iter_mut().find(|it| it.is_for(module))
    }

    pub fn get_or_default(&mut self, module: &Module) -> &mut Keyed<T>
    where
        T: Default,
    {
        let alike = self.0.entry(module.0.quick_hash()).or_default();
        let at = alike.iter().position(|it| it.is_for(module)).unwrap_or_else(|| {
            let (source, users) = (module.source().clone(), HashMap::default());
            alike.push(Keyed { source, users, value: T::default() });
            alike.len() - 1
        });
        &mut alike[at]
    }

    /// The values whose modules have all been dropped.
    pub fn unused(&self) -> impl Iterator<Item = &T> {
        self.0.values().flatten().filter(|it| !it.is_used()).map(|it| &it.value)
    }

    /// Removes some of the [`unused`](Self::unused) values.
    pub fn take_unused(&mut self, is_taken: impl Fn(&T) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        self.0.retain(|_, alike| {
            let gone = alike.extract_if(.., |it| !it.is_used() && is_taken(&it.value));
            taken.extend(gone.map(|it| it.value));
            !alike.is_empty()
        });
        taken
    }
}
