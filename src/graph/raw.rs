//! Closures that enqueue device work of their own on a lane's stream.

use std::ffi::c_void;
use std::fmt;

use crate::bytes::Bytes;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{HostCode, HostFn, Outcome, Param, Value};

/// A closure for [`Op::raw`](crate::Op::raw), which enqueues work through any CUDA API.
pub struct RawCall(pub(crate) RawCode);

type Enqueue = dyn Fn(&RawLane<'_>) -> Result<()> + Send + Sync;

pub(crate) struct RawCode {
    pub enqueue: Box<Enqueue>,
    pub capturable: bool,
    pub twin: Option<HostCode>,
    /// If it has one, that is its op's last access and its command's last value.
    pub workspace: u64,
}

impl RawCode {
    /// A command's arguments, and the address of its workspace.
    pub fn split<'a>(&self, values: &'a [Value]) -> (&'a [Value], Option<u64>) {
        match values {
            [args @ .., Value::Memory(region, ..)] if self.workspace > 0 => {
                (args, Some(region.start))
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
        Self(RawCode { enqueue, capturable: false, twin: None, workspace: 0 })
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
        self.0.workspace = bytes.into().get();
        self
    }

    /// What the CPU back end does in its place: see [`Kernel::twin`](crate::Kernel::twin).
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
#[derive(Debug)]
pub struct RawLane<'a> {
    pub(crate) stream: *mut c_void,
    pub(crate) values: &'a [Value],
    pub(crate) workspace: Option<u64>,
}

impl RawLane<'_> {
    /// The `CUstream` to enqueue on.
    pub fn stream(&self) -> *mut c_void {
        self.stream
    }

    /// The device address of the [workspace](RawCall::workspace), if the call asked for one.
    pub fn workspace(&self) -> Option<u64> {
        self.workspace
    }

    /// The device address of the view that is argument `index`.
    pub fn address(&self, index: usize) -> Result<u64> {
        match self.values.get(index) {
            Some(Value::Memory(region, ..)) => Ok(region.start),
            _ => Err(self.wrong(index, "a view")),
        }
    }

    /// This run's value of the number, scalar or length that is argument `index`.
    pub fn value<T: for<'a> Param<At<'a> = T>>(&self, index: usize) -> Result<T> {
        match self.values.get(index) {
            // SAFETY: it is accepted, and a type that is the same at every lifetime borrows nothing.
            Some(value) if T::accepts(value) => Ok(unsafe { T::take(value) }),
            _ => Err(self.wrong(index, std::any::type_name::<T>())),
        }
    }

    fn wrong(&self, index: usize, wanted: &str) -> Error {
        let problem = match self.values.get(index) {
            Some(value) => format!("index {index} is {value:?}, not {wanted}"),
            None => format!("index {index} is past the {} arguments", self.values.len()),
        };
        ErrorKind::Arguments { problem }.into()
    }
}
