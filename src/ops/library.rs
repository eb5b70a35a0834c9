//! Makes an op out of a call into one of NVIDIA's libraries, and its twin.

use std::ffi::c_void;
use std::sync::Arc;

use smallvec::SmallVec;

use super::float::is_double;
use crate::device::Library;
use crate::error::{Error, ErrorKind, Name, Result};
use crate::graph::{Access, Body, Extent, Failure, Launch, Op, Operand, RawCall, RawLane};
use crate::kernel::{HostCode, Kernel, Value};

const LAUNCH_US: f64 = 5.0;

/// The arguments of a call, as they are gathered.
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

pub(super) fn address(values: &[Value], at: usize) -> u64 {
    match values[at] {
        Value::Memory(region, ..) => region.start,
        Value::Count(count) => count,
        Value::Bytes(..) => 0,
    }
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

    /// Returns its position among the values.
    pub fn access(&mut self, access: Access) -> usize {
        self.operands.push(Operand::Access(self.accesses.len()));
        self.accesses.push(access);
        self.operands.len() - 1
    }

    pub fn count(&mut self, count: Extent) {
        self.note(ErrorKind::limit("a dimension", count.most.into(), i32::MAX as u64).map(drop));
        self.operands.push(Operand::Count(count));
    }

    /// The first error is reported when the op is added.
    pub fn note(&mut self, result: Result<()>) {
        self.defect = self.defect.take().or(result.err());
    }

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

    /// `on_gpu` gets the library's handle. Both closures may use the memory that the values name.
    #[track_caller]
    pub fn op<T>(
        self,
        library: Library,
        flops: f64,
        on_gpu: impl Fn(*mut c_void, &RawLane<'_>) -> Result<()> + Send + Sync + 'static,
        on_cpu: impl Fn(&[Value]) -> Result<()> + Send + Sync + 'static,
    ) -> Op {
        let Self { name, accesses, operands, defect, workspace, failure, is_capturable, kernels } =
            self;
        let call = RawCall::new(move |lane| on_gpu(lane.handle(library)?, lane));
        let mut code = call.uses(library).workspace(workspace).0;
        code.capturable = is_capturable;
        code.kernels = kernels;
        (code.twin, code.failure) = (Some(HostCode::on_values(on_cpu)), failure);
        let flops_per_us = if is_double::<T>() || size_of::<T>() == 4 { 50e6 } else { 500e6 };
        let bytes: f64 = accesses
            .iter()
            .map(|access| access.region.bytes as f64 * access.region.rows as f64)
            .sum();
        let cost_us = Some(LAUNCH_US + (flops / flops_per_us).max(bytes / 2e6));
        Op {
            cost_us,
            defect,
            ..Op::new(Name::Fixed(name), accesses, Body::Raw(Arc::new(code), operands))
        }
    }
}
