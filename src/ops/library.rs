//! Makes an op out of a call into one of NVIDIA's libraries, and its twin.

use std::any::Any;
use std::ffi::c_void;
use std::fmt::Debug;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::device::Library;
use crate::base::error::{Error, ErrorKind, Name, Result};
use crate::graph::{
    Access, Arg, Body, Extent, Failure, Flops, Given, Launch, Op, Operand, RawCall, RawLane,
};
use crate::kernel::{HostCode, Kernel, Value};

/// Builds the op for a library call, one argument at a time.
pub(super) struct Call {
    name: &'static str,
    accesses: SmallVec<[Access; 2]>,
    operands: Vec<Operand>,
    defect: Option<Error>,
    pub workspace: u64,
    pub failure: Option<Failure>,
    pub is_capturable: bool,
    pub kernels: Vec<Kernel>,
}

/// The address of the view at this position among a call's values.
pub(super) fn address(values: &[Value], at: usize) -> u64 {
    let Value::Memory(rect, ..) = values[at] else {
        unreachable!("`Call::access` put a view there")
    };
    rect.start
}

/// This run's value of the count at this position among a call's values.
pub(super) fn count(values: &[Value], at: usize) -> u64 {
    let Value::Count(count) = values[at] else { unreachable!("`Call` put a count there") };
    count
}

/// A count that [`Call::count`] has checked.
pub(super) fn dimension(values: &[Value], at: usize) -> i32 {
    count(values, at) as i32
}

impl Call {
    pub fn new(name: &'static str, workspace: u64) -> Self {
        Self {
            name,
            accesses: SmallVec::new(),
            operands: Vec::new(),
            defect: None,
            workspace,
            failure: None,
            is_capturable: true,
            kernels: Vec::new(),
        }
    }

    /// Adds a view as an argument, and returns its position among the call's values.
    pub fn access(&mut self, access: Access) -> usize {
        self.operands.push(Operand::Access(self.accesses.len()));
        self.accesses.push(access);
        self.operands.len() - 1
    }

    /// Adds a number or a scalar as an argument, and returns its position among the call's values.
    pub fn number(&mut self, Arg(number): Arg) -> usize {
        let Given::Other(operand) = number else { unreachable!("a number is no access") };
        self.operands.push(operand);
        self.operands.len() - 1
    }

    /// Adds a dimension as an argument. The libraries take those as `int`.
    pub fn count(&mut self, count: Extent) {
        self.note(ErrorKind::limit("a dimension", count.max.into(), i32::MAX as u64).map(drop));
        self.operands.push(Operand::Count(count.formula()));
    }

    /// Keeps the first error, which `Graph::add` returns.
    pub fn note(&mut self, result: Result<()>) {
        self.defect = self.defect.take().or(result.err());
    }

    /// Notes a shape mismatch unless `holds`.
    pub fn ensure(&mut self, holds: bool, mismatch: impl FnOnce() -> [String; 2]) {
        if !holds {
            let [first, second] = mismatch();
            self.note(Err(ErrorKind::ShapeMismatch { first, second }.into()));
        }
    }

    /// An op that launches a kernel of this crate on the accesses, and needs no library.
    #[track_caller]
    pub fn launch(self, launch: Launch) -> Op {
        let body = Body::Launch { launches: Box::new([launch]), scratch: 0 };
        Op { defect: self.defect, ..Op::new(Name::Fixed(self.name), self.accesses, body) }
    }

    /// The op for the call. `settings` has all that its closures capture. `on_gpu` gets the library's handle. Both closures run only while the op
    /// may use the memory that the values name, which is what their unsafe code relies on.
    #[track_caller]
    pub fn op<T>(
        self,
        library: Library,
        settings: impl Debug,
        flops: f64,
        on_gpu: impl Fn(*mut c_void, &RawLane<'_>) -> Result<()> + Send + Sync + 'static,
        on_cpu: impl Fn(&[Value]) -> Result<()> + Send + Sync + 'static,
    ) -> Op {
        let call = RawCall::new(move |lane| on_gpu(lane.handle(library)?, lane));
        self.finish::<T>(call.uses(library), settings, flops, on_cpu)
    }

    /// As [`op`](Self::op), for a call that needs no handle.
    #[track_caller]
    pub fn finish<T>(
        self,
        call: RawCall,
        settings: impl Debug,
        flops: f64,
        on_cpu: impl Fn(&[Value]) -> Result<()> + Send + Sync + 'static,
    ) -> Op {
        let Self { name, accesses, operands, defect, workspace, failure, is_capturable, kernels } =
            self;
        let mut code = call.workspace(workspace).0;
        code.capturable = is_capturable;
        code.is_library = true;
        // The type of the closure tells the function and its element types.
        code.identity = Some((on_cpu.type_id(), format!("{settings:?}")));
        code.kernels = kernels;
        (code.twin, code.failure) = (Some(HostCode::on_values(on_cpu)), failure);
        code.flops = Some(match size_of::<T>() {
            2 => Flops::Half(flops),
            4 => Flops::Single(flops),
            _ => Flops::Double(flops),
        });
        Op { defect, ..Op::new(Name::Fixed(name), accesses, Body::Raw(Arc::new(code), operands)) }
    }
}
