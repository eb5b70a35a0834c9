//! Replay: a segment as a CUDA Graph that serves runs with different inputs.
//!
//! `variation` sorts the segment's commands by how they can follow a run's inputs. `nodes` and
//! `values` build a recording, `recorder` does that beside the runs, and `cache` keeps the results.

mod cache;
mod early;
mod nodes;
mod recorder;
mod values;
mod variation;

use std::sync::{Arc, Weak};

pub(super) use cache::{GraphCache, Key};
pub(super) use recorder::{Recorder, Recorders};
use values::HostValues;
pub(super) use variation::Variation;

use super::inputs::{Inputs, Source};
use super::run_state::RunState;
use crate::backend::{GraphExec, PinnedCounter, StreamId};
use crate::base::byte_rect::ByteRect;
use crate::base::error::{FirstError, Label, Result};

/// A recording of one segment, with what is needed to launch it for another run.
pub(super) struct SegmentGraph {
    exec: Box<dyn GraphExec>,
    values: HostValues,
    engine_copies: Vec<EngineCopy>,
    /// For each of [`Variation::bound_words`], a `Weak` that dies when that memory is freed.
    bound: Vec<Weak<()>>,
    /// The same for the arena, if that was lent to the run.
    arena: Option<Weak<()>>,
    has_launched: bool,
}

/// A large copy, which stays with the copy engines. Only the host can change such a node.
struct EngineCopy {
    node: usize,
    op: Label,
    /// Of its source's address, its target's and its size.
    sources: [Source; 3],
    /// What the node has now.
    numbers: [u64; 3],
}

impl SegmentGraph {
    /// Whether memory that a node binds has been freed. The recording can then be neither launched
    /// nor updated, even if the same address has been allocated again.
    fn is_stale(&self) -> bool {
        self.bound.iter().chain(&self.arena).any(|allocation| allocation.strong_count() == 0)
    }

    /// Gives the engine copies this run's values. Returns false if one cannot take them, and the
    /// recording must then be dropped.
    fn update_copies(&mut self, run_state: &RunState, variation: &Variation) -> Result<bool> {
        let mut has_changed = false;
        for EngineCopy { node, op, sources, numbers } in &mut self.engine_copies {
            let wanted @ [from, to, bytes] = sources.each_ref().map(|it| it.at(&run_state.inputs));
            if std::mem::replace(numbers, wanted) != wanted {
                let [from, to] = [from, to].map(|start| ByteRect::line(start, bytes));
                if !self.exec.update_copy(*node, from, to).map_err(|error| error.in_op(op))? {
                    return Ok(false);
                }
                has_changed = true;
            }
        }
        if has_changed {
            self.bound = run_state.liveness(variation.bound_words.iter().copied());
        }
        Ok(true)
    }

    /// If its last kernel signals the end, returns the counter that the kernel sets to 1.
    ///
    /// # Safety
    /// The cache has just found it for a run with these inputs, but for their batch. That run keeps its
    /// memory until it has finished, and the last launch has ended.
    pub unsafe fn launch(
        &mut self,
        stream: StreamId,
        inputs: &Inputs,
        first_error: &Arc<FirstError>,
    ) -> Result<Option<PinnedCounter>> {
        self.has_launched = true;
        // SAFETY: with these values every node names only the run's memory, which the caller keeps.
        unsafe { self.exec.launch(stream, self.values.of_run(inputs), first_error) }
    }
}
