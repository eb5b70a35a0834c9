//! Takes large checkpoints out of the frame, so that each needs memory only until it has been read.

use std::sync::Arc;

use super::draft::Draft;
use crate::graph::{Access, Body, GraphData, Op, Storage};

/// The bytes that a checkpoint takes outside the frame, if it is such a one.
pub(crate) fn snapshot_bytes(graph: &GraphData, op: &Op) -> Option<u64> {
    let infos = op.accesses.iter().map(|access| &graph.buffers.list[access.buffer()]);
    infos.filter(|it| it.storage == Storage::Snapshot).map(|it| it.padded()).reduce(|a, b| a + b)
}

/// Gives the hidden buffers of each checkpoint of `min_bytes` or more their places in memory of its own.
/// Returns the size of the largest.
pub(super) fn move_out(draft: &mut Draft, min_bytes: u64) -> u64 {
    let checkpoints =
        draft.graph.dag.node_weights().filter(|op| matches!(op.body, Body::Checkpoint));
    let hidden =
        |op: &Op| Vec::from_iter(op.accesses[op.accesses.len() / 2..].iter().map(Access::buffer));
    let mut largest = 0;
    for buffers in Vec::from_iter(checkpoints.map(hidden)) {
        let mut bytes = buffers.iter().map(|&it| draft.graph.buffers.list[it].padded()).sum();
        if bytes >= min_bytes {
            largest = largest.max(bytes);
            for buffer in buffers {
                let info = &mut Arc::make_mut(&mut draft.graph).buffers.list[buffer];
                bytes -= info.padded();
                (info.storage, draft.packing.offsets[buffer]) = (Storage::Snapshot, bytes);
            }
        }
    }
    largest
}
