//! Closures that enqueue device work of their own on a lane's stream.

use std::any::TypeId;
use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::grid::Geometry;
use crate::base::bytes::Bytes;
use crate::base::device::Library;
use crate::base::error::{Error, ErrorKind, FirstError, Result};
use crate::base::transform::Batch;
use crate::kernel::{HostCode, HostFn, Kernel, Outcome, Param, Value};

/// A closure for [`Op::raw`](crate::Op::raw), which enqueues work through any CUDA API.
pub struct RawCall(pub(crate) RawCode);

type Enqueue = dyn Fn(&RawLane<'_>) -> Result<()> + Send + Sync;

/// Makes the error for a factorisation that failed at this pivot, counted from 0.
pub(crate) type Failure = fn(usize) -> ErrorKind;

pub(crate) struct RawCode {
    pub enqueue: Box<Enqueue>,
    pub capturable: bool,
    /// True for this crate's own library calls, which have no effect beyond their accesses.
    pub is_library: bool,
    pub twin: Option<HostCode>,
    /// The workspace's size in bytes. If above 0, the workspace is the op's last access and the
    /// command's last value.
    pub workspace: u64,
    /// Set if the workspace is for what the closure allocates. It gets the reason if a capture shows
    /// that the closure cannot replay.
    pub temporaries: Option<FirstError>,
    /// Whether the call uses each library, indexed by [`Library`].
    libraries: [bool; Library::COUNT],
    /// Set if the call always writes LAPACK's `info` at the start of its workspace, even with
    /// nothing to do: the failed pivot counted from 1, or 0.
    pub failure: Option<Failure>,
    /// Kernels that the call launches through its [`RawLane`]. They are loaded with its program,
    /// and are instances of templates, which are never unloaded.
    pub kernels: Vec<Kernel>,
    /// Set for a library call. Calls that agree in it and in their arguments do the same.
    pub identity: Option<(TypeId, String)>,
    /// What the call asks of cuFFT. Its plans are made with its program.
    pub transforms: Option<Arc<Batch>>,
    /// The arithmetic of a library call, for estimating its cost.
    pub flops: Option<Flops>,
}

/// A number of floating-point operations, by their precision.
#[derive(Clone, Copy)]
pub(crate) enum Flops {
    Half(f64),
    Single(f64),
    Double(f64),
}

impl RawCode {
    pub fn libraries(&self) -> impl Iterator<Item = Library> {
        Library::ALL.into_iter().filter(|&library| self.libraries[library as usize])
    }

    /// Splits a command's values into the arguments, and the workspace's address and size.
    pub fn split<'a>(&self, values: &'a [Value]) -> (&'a [Value], Option<(u64, u64)>) {
        match values {
            [args @ .., Value::Memory(rect, ..)] if self.workspace > 0 => {
                (args, Some((rect.start, rect.bytes)))
            }
            _ => (values, None),
        }
    }
}

impl RawCall {
    /// A closure that is called on every run, with the executor's context current.
    pub fn new<Out: Outcome>(
        enqueue: impl Fn(&RawLane<'_>) -> Out + Send + Sync + 'static,
    ) -> Self {
        let enqueue = Box::new(move |lane: &RawLane<'_>| enqueue(lane).into_result());
        Self(RawCode {
            enqueue,
            capturable: false,
            is_library: false,
            twin: None,
            workspace: 0,
            temporaries: None,
            libraries: [false; Library::COUNT],
            failure: None,
            kernels: Vec::new(),
            identity: None,
            transforms: None,
            flops: None,
        })
    }

    /// Declares that the closure enqueues the same work whenever its arguments are the same, and
    /// may be called under stream capture. Runs can then replay that work without calling it.
    pub fn capturable(mut self) -> Self {
        self.0.capturable = true;
        self
    }

    /// Asks for device memory that the call's work alone may use, such as a library's workspace.
    /// It is planned in the arena, and holds nothing from one call to the next.
    pub fn workspace(mut self, bytes: impl Into<Bytes>) -> Self {
        (self.0.workspace, self.0.temporaries) = (bytes.into().get(), None);
        self
    }

    /// Makes it [`capturable`](Self::capturable) although it allocates and frees temporaries on its
    /// stream, with `cuMemAllocAsync`. A replay has them in `bytes` of the arena, which take the
    /// place of a workspace. A run that does not replay takes them from the driver.
    ///
    /// Their addresses must reach the device only as arguments of kernels, copies and fills. If the
    /// first recording shows that they need more than `bytes`, or that the closure keeps one or
    /// copies ordinary host memory, later runs fail with an error that says so.
    pub fn temporaries(self, bytes: impl Into<Bytes>) -> Self {
        let mut call = self.capturable().workspace(bytes);
        call.0.temporaries = Some(FirstError::default());
        call
    }

    /// Declares that the closure asks for this library's [handle](RawLane::handle). A library that
    /// is missing is then an error at load.
    pub fn uses(mut self, library: Library) -> Self {
        self.0.libraries[library as usize] = true;
        self
    }

    /// What the CPU back end runs in place of the closure: see
    /// [`Kernel::twin`](crate::Kernel::twin).
    pub fn twin<Signature>(mut self, twin: impl HostFn<Signature>) -> Self {
        self.0.twin = Some(HostCode::new(twin));
        self
    }
}

impl fmt::Debug for RawCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawCall").field("capturable", &self.0.capturable).finish_non_exhaustive()
    }
}

/// What a [`RawCall`] is given: the lane's stream, and the op's arguments by position from 0.
pub struct RawLane<'a> {
    pub(crate) stream: *mut c_void,
    pub(crate) values: &'a [Value],
    pub(crate) workspace: Option<(u64, u64)>,
    pub(crate) handles: &'a dyn Fn(Library) -> Result<*mut c_void>,
    pub(crate) launcher: &'a dyn Launcher,
    /// The source and the target of each copy from a temporary to a view that nothing else of the call
    /// touches. A recording can put the temporary in the view.
    pub(crate) deliveries: RefCell<Vec<[u64; 2]>>,
}

/// Launches the [kernels](RawCode::kernels) and the [transforms](RawCode::transforms) of a raw call.
pub(crate) trait Launcher {
    /// # Safety
    /// The caller has exclusive use of the stream, the values fit the kernel's parameters, and the
    /// kernel touches only the raw call's views and workspace.
    unsafe fn launch(
        &self,
        stream: *mut c_void,
        kernel: &Kernel,
        geometry: Geometry,
        values: &[Value],
    ) -> Result<()>;

    /// # Safety
    /// The caller has exclusive use of the stream. The addresses are of the raw call's input, output and
    /// workspace, which have room for `count` transforms.
    #[cfg_attr(not(feature = "fft"), expect(dead_code, reason = "only `ops::fft` calls it"))]
    unsafe fn transform(
        &self,
        stream: *mut c_void,
        batch: &Arc<Batch>,
        count: u64,
        addresses: [u64; 3],
    ) -> Result<()>;
}

impl fmt::Debug for RawLane<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawLane")
            .field("stream", &self.stream)
            .field("arguments", &self.values)
            .finish_non_exhaustive()
    }
}

impl RawLane<'_> {
    /// The `CUstream` to enqueue on.
    pub fn stream(&self) -> *mut c_void {
        self.stream
    }

    /// The device address of the [workspace](RawCall::workspace), if the call asked for one.
    pub fn workspace(&self) -> Option<u64> {
        self.workspace.map(|(address, _)| address)
    }

    /// The lane's handle for a library, valid during this call only. The handle is set to the
    /// lane's stream, and a cuBLAS handle to the call's workspace too.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if the library is missing, and [`ErrorKind::Driver`] if it fails
    /// to create or set up the handle.
    pub fn handle(&self, library: Library) -> Result<*mut c_void> {
        (self.handles)(library)
    }

    /// The device address of the view that is argument `index`.
    ///
    /// # Errors
    /// [`ErrorKind::Arguments`] if there is no such argument, or it is not a view.
    pub fn address(&self, index: usize) -> Result<u64> {
        match self.values.get(index) {
            Some(Value::Memory(rect, ..)) => Ok(rect.start),
            _ => Err(wrong_argument(self.values, index, "a view")),
        }
    }

    /// This run's value of the number, scalar or length that is argument `index`.
    ///
    /// # Errors
    /// [`ErrorKind::Arguments`] if there is no such argument, or it does not fit a `T`.
    pub fn value<T: for<'a> Param<At<'a> = T>>(&self, index: usize) -> Result<T> {
        value_at(self.values, index)
    }
}

pub(crate) fn value_at<T: for<'a> Param<At<'a> = T>>(values: &[Value], index: usize) -> Result<T> {
    match values.get(index) {
        // SAFETY: `T::accepts` holds, and a type that is the same at every lifetime borrows no
        // memory.
        Some(value) if T::accepts(value) => Ok(unsafe { T::take(value) }),
        _ => Err(wrong_argument(values, index, std::any::type_name::<T>())),
    }
}

pub(crate) fn wrong_argument(values: &[Value], index: usize, wanted: &str) -> Error {
    let problem = match values.get(index) {
        Some(value) => format!("index {index} is {value:?}, not {wanted}"),
        None => format!("index {index} is past the {} arguments", values.len()),
    };
    ErrorKind::Arguments { problem }.into()
}
