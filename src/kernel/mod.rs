//! Device code and its CPU twin, as data.

mod host_fn;
mod module;
mod packing;
mod rows;
pub(crate) mod stitch;
mod task;
mod task_code;
mod value;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(crate) use host_fn::HostCode;
pub use host_fn::{Args, HostFn, Outcome, Param, Params};
pub use module::Module;
pub(crate) use module::{ByModule, Code, Source};
pub(crate) use packing::{Form, Packing, Passed, Tiling};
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

#[derive(Clone)]
struct Inner {
    id: usize,
    name: Arc<str>,
    /// Its name in the module, if that differs from `name`.
    entry: Option<String>,
    module: Module,
    /// The same code as a block task, for a resident kernel.
    task: Option<Arc<TaskCode>>,
    twin: Option<HostCode>,
    waits_itself: bool,
    /// Whether it keeps to its views whatever they hold.
    is_built_in: bool,
}

fn new_id() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Kernel {
    /// A kernel in CUDA C++, compiled by NVRTC. `name` is a function, with or without
    /// `extern "C"`, or a template instance such as `blur<float, 3>`.
    pub fn cuda(name: &str, source: impl Into<Cow<'static, str>>) -> Self {
        Module::cuda(source).kernel(name)
    }

    /// The entry `name` of a PTX module. It needs no NVRTC.
    pub fn ptx(name: &str, ptx: impl Into<Cow<'static, str>>) -> Self {
        Module::ptx(ptx).kernel(name)
    }

    /// The entry `name` of a cubin or a fatbin. It needs no NVRTC.
    pub fn cubin(name: &str, image: impl Into<Cow<'static, [u8]>>) -> Self {
        Module::cubin(image).kernel(name)
    }

    fn of(module: Module, name: &str) -> Self {
        let name = name.into();
        Self(Arc::new(Inner {
            id: new_id(),
            name,
            entry: None,
            module,
            task: None,
            twin: None,
            waits_itself: false,
            is_built_in: false,
        }))
    }

    /// Adds an NVRTC option, such as `-DRADIUS=3` or `--use_fast_math`.
    pub fn option(self, option: impl Into<String>) -> Self {
        self.with_module(|module| module.option(option))
    }

    /// Adds a header that the source can `#include` by `name`.
    pub fn header(self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.with_module(|module| module.header(name, text))
    }

    /// Declares that the kernel has its own `griddepcontrol.wait`, which is
    /// `cudaGridDependencySynchronize()`. A replay may then start it while the kernels before it
    /// still run. That suits a cubin, a kernel with `__restrict__` pointers, and one that loads
    /// [some views early](crate::Access::early).
    ///
    /// # Safety
    /// From compute capability 9.0 on, every block must wait before it ends, and each thread before
    /// it touches any view that is not early. The compiler may move a load through a `const
    /// __restrict__` pointer ahead of the wait, so use those only for early views.
    pub unsafe fn waits_itself(mut self) -> Self {
        self.edit().waits_itself = true;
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

    pub(crate) fn built_in(mut self) -> Self {
        self.edit().is_built_in = true;
        self
    }

    pub(crate) fn with_task(mut self, task: Arc<TaskCode>) -> Self {
        self.edit().task = Some(task);
        self
    }

    fn with_module(mut self, change: impl FnOnce(Module) -> Module) -> Self {
        self.edit().module = change(self.0.module.clone());
        self
    }

    /// Makes it a template instance with a module of its own, under the name that it has.
    fn with_entry(mut self, entry: String) -> Self {
        self.edit().entry = Some(entry.clone());
        self.with_module(|module| module.instance(entry))
    }

    /// The code that it is a part of.
    pub fn module(&self) -> &Module {
        &self.0.module
    }

    /// The name that the kernel was made with.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    fn edit(&mut self) -> &mut Inner {
        let inner = Arc::make_mut(&mut self.0);
        inner.id = new_id();
        inner
    }

    /// It is the same for all clones, and no other kernel ever has it.
    pub(crate) fn id(&self) -> usize {
        self.0.id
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
        self.0.is_built_in
    }

    pub(crate) fn source(&self) -> &Source {
        self.0.module.source()
    }

    pub(crate) fn has_own_wait(&self) -> bool {
        self.0.waits_itself
    }

    pub(crate) fn host_code(&self) -> Option<&HostCode> {
        self.0.twin.as_ref()
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.name()).finish()
    }
}
