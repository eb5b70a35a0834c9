//! Proves that a kernel may start while the kernels before it still run.
//!
//! A programmatic edge lets a kernel start once the one before has signalled, and that one may signal
//! before its own wait. So what runs beside a kernel's early reads is the whole chain of such edges behind
//! it, back to a kernel that waits first. Every other node that precedes it has ended.

use crate::backend::Node;
use crate::graph::{Op, Storage};
use crate::plan::Planned;
use crate::program::dispatch::share_bytes;

/// A longer chain is not searched, and ends with an ordinary edge.
const MAX_CHAIN: usize = 64;

/// Whether the last of `nodes`, a launch, needs an ordinary edge although it waits. `op_of` gives the op
/// of a node that is a launch.
pub(super) fn must_start_late<'a>(
    plan: &Planned,
    nodes: &[Node],
    op_of: impl Fn(usize) -> &'a Op,
) -> bool {
    let last = nodes.len() - 1;
    let has_own_wait = |at: usize| op_of(at).launches()[0].kernel.has_own_wait();
    let before = |&at: &usize| Node::overlapped(nodes, at);
    let Some(previous) = before(&last) else { return false };
    // A node that is switched off has no wait to hold the nodes behind it.
    if !nodes[last].always_launches && has_own_wait(previous) {
        return true;
    }
    let op = op_of(last);
    let early = op.launches()[0].early().iter().map(|&at| &op.accesses[at]);
    let at_risk = Vec::from_iter(early.filter(|read| {
        let buffer = read.buffer();
        plan.graph.buffers.list[buffer].storage != Storage::Slot || plan.usage[buffer].written
    }));
    if at_risk.is_empty() {
        return false;
    }
    let further =
        |at: &usize| before(at).filter(|_| has_own_wait(*at) || !nodes[*at].always_launches);
    std::iter::successors(Some(previous), further).enumerate().any(|(distance, at)| {
        let mut writes = op_of(at).accesses.iter().filter(|access| access.mode.writes());
        distance == MAX_CHAIN
            || writes.any(|write| at_risk.iter().any(|read| share_bytes(plan, write, read)))
    })
}
