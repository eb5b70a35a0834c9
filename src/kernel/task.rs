//! Device functions that one block runs, alone as a kernel or with others in a resident kernel.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use super::task_code::{DEFAULT_THREADS, TaskCode, TaskKind, Unit};
use super::{HostCode, HostFn, Kernel, stitch};
use crate::base::error::{Error, Result};

/// A CUDA `__device__` function that one thread block runs, with an optional Rust twin. Cheap to
/// clone.
///
/// [`Op::task`](crate::Op::task) makes an op from a task. The op runs as a kernel of one block, or
/// with its neighbours inside one [resident](crate::Resident) kernel, with the same results.
///
/// A task may use `threadIdx`, `__syncthreads` and shared memory, which holds nothing from one task
/// to the next. It sees itself as the only block of its grid.
///
/// ```
/// let twice = overlane::BlockTask::cuda(
///     "twice",
///     "__device__ void twice(float* x, int n) {
///          for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] *= 2;
///      }",
/// )
/// .threads(64)
/// .twin(|x: &mut [f32], _n: usize| x.iter_mut().for_each(|x| *x *= 2.0));
/// ```
#[derive(Clone)]
pub struct BlockTask {
    code: Arc<TaskCode>,
    twin: Option<HostCode>,
    kernel: Arc<OnceLock<Kernel>>,
}

impl BlockTask {
    /// The function `name` of a CUDA C++ source, or a template instance such as `tile<4>`. Its
    /// parameters are those that a kernel could have.
    pub fn cuda(name: &str, source: impl Into<Cow<'static, str>>) -> Self {
        let unit = Unit { source: source.into(), ..Unit::default() };
        let kind = TaskKind::User { threads: DEFAULT_THREADS };
        let code = TaskCode { name: name.into(), unit, kind, shared_bytes: 0 };
        Self { code: Arc::new(code), twin: None, kernel: Arc::default() }
    }

    /// Sets the block size: a multiple of 32, up to 1,024. The default is 128. Only tasks with the
    /// same block size share a resident kernel.
    pub fn threads(mut self, threads: usize) -> Self {
        self.edit().kind = TaskKind::User { threads };
        self
    }

    /// Gives the task dynamic shared memory. A resident kernel has the maximum that its tasks ask
    /// for, whereas their static shared memory adds up: to 48 KiB at most, or from compute
    /// capability 9.0 on to what a block can have.
    pub fn shared_memory(mut self, bytes: usize) -> Self {
        self.edit().shared_bytes = bytes;
        self
    }

    /// Adds an NVRTC option. Only tasks with the same options, `-D` aside, share a resident kernel.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        let (option, unit) = (option.into(), &mut self.edit().unit);
        match option.strip_prefix("-D") {
            Some(define) => unit.defines.push(define.trim().to_owned()),
            None => unit.options.push(option),
        }
        self
    }

    /// Adds a header that the source can `#include` by `name`.
    pub fn header(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.edit().unit.headers.push((name.into(), text.into()));
        self
    }

    /// Gives the task a twin: see [`Kernel::twin`].
    pub fn twin<Signature>(self, twin: impl HostFn<Signature>) -> Self {
        Self { twin: Some(HostCode::new(twin)), kernel: Arc::default(), ..self }
    }

    /// The name that the task was made with.
    pub fn name(&self) -> &str {
        &self.code.name
    }

    fn edit(&mut self) -> &mut TaskCode {
        self.kernel = Arc::default();
        Arc::make_mut(&mut self.code)
    }

    /// The kernel that runs this task alone.
    pub(crate) fn kernel(&self) -> &Kernel {
        self.kernel.get_or_init(|| {
            let kernel = stitch::alone(&self.code).with_task(self.code.clone());
            self.twin.iter().cloned().fold(kernel, Kernel::with_host_code)
        })
    }

    /// The block size in threads, and the dynamic shared memory in bytes.
    pub(crate) fn block(&self) -> (usize, usize) {
        (self.code.threads().unwrap_or(DEFAULT_THREADS), self.code.shared_bytes)
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.block().0 {
            threads @ 32..=1024 if threads % 32 == 0 => Ok(()),
            threads => Err(Error::invalid(format!(
                "a block task has {threads} threads; use a multiple of 32, up to 1024"
            ))),
        }
    }
}

impl fmt::Debug for BlockTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BlockTask").field(&self.name()).finish()
    }
}
