//! Device code and its CPU twin, as data.

mod host_fn;
mod rows;
pub(crate) mod stitch;
mod task;
mod task_code;
mod value;

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use hmac_sha256::Hash as Sha256;

pub(crate) use host_fn::HostCode;
pub use host_fn::{Args, HostFn, Outcome, Param, Params};
pub use rows::{Rows, RowsMut};
pub use task::BlockTask;
pub(crate) use task_code::{Family, TaskCode};
pub use value::Plain;
pub(crate) use value::{Mode, Value, Values};

/// A GPU function, with an optional Rust twin for the CPU back end. Cheap to clone.
///
/// Nothing is compiled until a program that uses it is loaded.
///
/// ```
/// let double = overlane::Kernel::cuda(
///     "twice",
///     "__global__ void twice(float* x, int n) {
///          int i = blockIdx.x * blockDim.x + threadIdx.x;
///          if (i < n) x[i] *= 2;
///      }",
/// )
/// .twin(|x: &mut [f32], _n: usize| x.iter_mut().for_each(|x| *x *= 2.0));
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Inner>);

/// A weak reference, which tells whether any clone of a kernel is still alive.
pub(crate) struct WeakKernel(Weak<Inner>);

impl WeakKernel {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn is(&self, kernel: &Kernel) -> bool {
        std::ptr::eq(self.0.as_ptr(), Arc::as_ptr(&kernel.0))
    }
}

#[derive(Clone)]
struct Inner {
    name: Arc<str>,
    /// The name expression for NVRTC, if that differs from `name`.
    entry: Option<String>,
    code: Code,
    /// The same code as a block task, for a resident kernel.
    task: Option<Arc<TaskCode>>,

    options: Vec<String>,
    headers: Vec<(String, String)>,
    twin: Option<HostCode>,
    digest: OnceLock<[u8; 32]>,
}

#[derive(Clone)]
pub(crate) enum Code {
    Source(Cow<'static, str>),
    Ptx(Cow<'static, str>),
    Cubin(Cow<'static, [u8]>),
}

impl Kernel {
    /// A kernel in CUDA C++, compiled by NVRTC. `name` is a function, with or without
    /// `extern "C"`, or a template instance such as `blur<float, 3>`.
    pub fn cuda(name: &str, source: impl Into<Cow<'static, str>>) -> Self {
        Self::new(name, Code::Source(source.into()))
    }

    /// The entry `name` of a PTX module. It needs no NVRTC.
    pub fn ptx(name: &str, ptx: impl Into<Cow<'static, str>>) -> Self {
        Self::new(name, Code::Ptx(ptx.into()))
    }

    /// The entry `name` of a cubin or a fatbin. It needs no NVRTC.
    pub fn cubin(name: &str, image: impl Into<Cow<'static, [u8]>>) -> Self {
        Self::new(name, Code::Cubin(image.into()))
    }

    fn new(name: &str, code: Code) -> Self {
        Self(Arc::new(Inner {
            name: name.into(),
            entry: None,
            code,
            task: None,
            options: Vec::new(),
            headers: Vec::new(),
            twin: None,
            digest: OnceLock::new(),
        }))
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

    /// Gives the kernel a twin, which the CPU back end calls once for each launch. It takes the
    /// launch's arguments in order, as the types that [`Param`] lists.
    pub fn twin<Signature>(self, twin: impl HostFn<Signature>) -> Self {
        self.with_host_code(HostCode::new(twin))
    }

    pub(crate) fn with_host_code(mut self, twin: HostCode) -> Self {
        self.edit().twin = Some(twin);
        self
    }

    pub(crate) fn with_task(mut self, task: Arc<TaskCode>) -> Self {
        self.edit().task = Some(task);
        self
    }

    fn with_entry(mut self, entry: String) -> Self {
        self.edit().entry = Some(entry);
        self
    }

    /// The name that the kernel was made with.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    fn edit(&mut self) -> &mut Inner {
        let inner = Arc::make_mut(&mut self.0);
        inner.digest = OnceLock::new();
        inner
    }

    pub(crate) fn downgrade(&self) -> WeakKernel {
        WeakKernel(Arc::downgrade(&self.0))
    }

    /// True if the two kernels are clones of each other.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn shared_name(&self) -> Arc<str> {
        self.0.name.clone()
    }

    pub(crate) fn entry(&self) -> &str {
        self.0.entry.as_deref().unwrap_or(&self.0.name)
    }

    pub(crate) fn task(&self) -> Option<&Arc<TaskCode>> {
        self.0.task.as_ref()
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.task().is_some_and(|task| task.is_built_in())
    }

    pub(crate) fn code(&self) -> &Code {
        &self.0.code
    }

    pub(crate) fn options(&self) -> &[String] {
        &self.0.options
    }

    pub(crate) fn headers(&self) -> &[(String, String)] {
        &self.0.headers
    }

    pub(crate) fn host_code(&self) -> Option<&HostCode> {
        self.0.twin.as_ref()
    }

    /// Identifies the device code: equal digests compile to the same function.
    pub(crate) fn digest(&self) -> &[u8; 32] {
        self.0.digest.get_or_init(|| {
            let mut hash = Sha256::new();
            let mut part = |tag: u8, bytes: &[u8]| {
                hash.update([tag]);
                hash.update((bytes.len() as u64).to_le_bytes());
                hash.update(bytes);
            };
            part(0, self.entry().as_bytes());
            match self.code() {
                Code::Source(text) => part(1, text.as_bytes()),
                Code::Ptx(text) => part(2, text.as_bytes()),
                Code::Cubin(image) => part(3, image),
            }
            self.options().iter().for_each(|option| part(4, option.as_bytes()));
            for (name, text) in self.headers() {
                part(5, name.as_bytes());
                part(6, text.as_bytes());
            }
            hash.finalize()
        })
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.name()).finish()
    }
}
