//! The launches of `pivots.cu`, before and after cuSOLVER's factorisations.

use super::matrix::RawMatrix;
use crate::base::error::Result;
use crate::graph::{ALIGN, RawLane};
use crate::kernel::Value;
use crate::ops::Real;
use crate::ops::template::{THREADS, Template};

/// Enough to fill a large GPU.
const MAX_BLOCKS: usize = 1024;

const fn template(name: &'static str) -> Template {
    Template { name, source: concat!(include_str!("../number.cu"), include_str!("pivots.cu")) }
}

pub(super) const CHOLESKY: [Template; 2] =
    [template("before_cholesky"), template("after_cholesky")];
pub(super) const LU: [Template; 5] = [
    template("clear_status"),
    template("before_lu"),
    template("after_lu"),
    template("refactor_lu"),
    template("deliver_lu"),
];

/// The part of an op's device workspace that is still free.
#[derive(Clone, Copy)]
pub(super) struct Workspace {
    /// The address of `Status` in `pivots.cu`, which starts with cuSOLVER's `info`.
    pub status: u64,
    pub start: u64,
    pub bytes: u64,
}

impl Workspace {
    /// All of the workspace but the status.
    pub fn of(lane: &RawLane<'_>) -> Self {
        let (status, bytes) = lane.workspace.expect("an op of cuSOLVER has a workspace");
        Self { status, start: status, bytes }.after(ALIGN)
    }

    fn after(self, taken: u64) -> Self {
        let taken = taken.next_multiple_of(ALIGN);
        let bytes = self.bytes.checked_sub(taken).expect("the workspace was sized for this");
        Self { start: self.start + taken, bytes, ..self }
    }
}

/// Calls `factor`, unless the matrix is empty, and leaves the status and the factor that LAPACK
/// would.
///
/// # Safety
/// The op that runs on `lane` may update `a`, which is square.
pub(super) unsafe fn around_cholesky<T: Real>(
    lane: &RawLane<'_>,
    a: RawMatrix,
    factor: impl FnOnce(Workspace) -> Result<()>,
) -> Result<()> {
    let workspace = Workspace::of(lane);
    let n = a.rows as u64;
    let rest = workspace.after(n);
    let [row_step, column_step] = a.steps().map(|step| step as u64);
    let values =
        [a.address, row_step, column_step, n, workspace.status, workspace.start].map(Value::Count);
    // An empty matrix still needs its status cleared.
    let blocks = (n as usize).div_ceil(THREADS).max(1);
    // SAFETY: `values` match the parameters of both kernels, which touch the lower triangle of `a`,
    // the status, and the `n` bytes that `rest` leaves out.
    let launch = |template: Template| unsafe { template.launch::<T>(lane, blocks, &values) };
    let [before, after] = CHOLESKY;
    launch(before)?;
    if a.is_empty() {
        return Ok(());
    }
    factor(rest)?;
    launch(after)
}

/// Calls `factor`, unless the matrix is empty, and leaves the status, the factors and the pivots
/// that LAPACK would.
///
/// # Safety
/// The op that runs on `lane` may update `a`, which is square and column-major, and write an `i64`
/// for each of its rows at `pivots`.
pub(super) unsafe fn around_lu<T: Real>(
    lane: &RawLane<'_>,
    a: RawMatrix,
    pivots: u64,
    factor: impl FnOnce(Workspace) -> Result<()>,
) -> Result<()> {
    let workspace = Workspace::of(lane);
    let [clear, before, afterwards @ ..] = LU;
    // SAFETY: the kernel's one parameter is the op's status, and it writes nothing else.
    unsafe { clear.launch::<T>(lane, 1, &[Value::Count(workspace.status)]) }?;
    if a.is_empty() {
        return Ok(());
    }
    let n = a.rows as u64;
    let rest = workspace.after(n * n * size_of::<T>() as u64);
    let values =
        [a.address, a.pitch as u64, n, workspace.status, workspace.start, pivots].map(Value::Count);
    let blocks = MAX_BLOCKS.min(n as usize);
    // SAFETY: `values` match the parameters of each kernel, which touches `a`, the pivots, the
    // status, and the n × n elements that `rest` leaves out.
    let launch = |template: Template| unsafe { template.launch::<T>(lane, blocks, &values) };
    launch(before)?;
    factor(rest)?;
    afterwards.into_iter().try_for_each(launch)
}
