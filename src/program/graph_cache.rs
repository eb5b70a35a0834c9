//! Caches the CUDA Graphs of one segment in one instance.
//!
//! Captured library calls and 2-D copies cannot be updated, and a memset or a memcpy node cannot be
//! disabled. So one CUDA Graph is cached for each set of arguments to such nodes, and is built when
//! that set is seen a second time.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, Hasher};

use super::dispatch::Dispatch;
use super::replay::{Allocations, SegmentGraph};
use super::resolve::{self, Resolver};
use crate::backend::Command;
use crate::base::error::Result;
use crate::graph::{Access, Body};
use crate::kernel::Value;

const MAX_CACHED_GRAPHS: usize = 32;
const MAX_REMEMBERED: usize = 4 * MAX_CACHED_GRAPHS;

/// A hash of the values in a segment's commands that a CUDA Graph cannot be updated to.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Key(u64);

#[derive(Default)]
pub(super) struct GraphCache {
    /// The most recently used comes first.
    kept: VecDeque<(Key, SegmentGraph)>,
    /// The keys of recent runs that went on streams because they had no recording.
    missed: VecDeque<Key>,
    /// Set if the back end has declined to record the segment, which then runs on streams.
    pub is_declined: bool,
}

pub(super) enum Found {
    /// [`GraphCache::latest`] is ready for the run.
    Ready,
    /// A recording under this key is worth making.
    Wanted(Key),
    /// The key has not been seen, or its recording cannot take the run.
    Missed(Key),
}

/// Hashes the values that a node cannot be updated to.
fn hash_fixed(resolver: Resolver<'_>, dispatches: &[Dispatch], state: &mut impl Hasher) {
    let is_plain = |access: &Access| access.rect.is_contiguous() && access.follows.is_none();
    for dispatch in dispatches {
        let op = resolver.op(dispatch);
        match op.body {
            Body::Loop(..) => hash_fixed(
                resolver.body(dispatch, &resolver.body_inputs(dispatch)),
                &dispatch.body,
                state,
            ),
            _ if dispatch.ops.len() > 1 || dispatch.region.is_some() => {}
            Body::Copy | Body::Fill(_) if op.accesses.iter().all(is_plain) => {}
            Body::Raw(..) | Body::Collective(_) | Body::Copy | Body::Fill(_) | Body::Checkpoint => {
                for index in 0..resolve::command_count(op) {
                    match resolver.command(dispatch, index) {
                        Command::Copy { from, to, .. } if to.rows > 1 => {
                            (from.start, to.start).hash(state)
                        }
                        Command::Copy { to, suits_kernel: false, .. }
                        | Command::Fill { to, .. } => to.is_empty().hash(state),
                        Command::Collective(_, exchange) => {
                            (exchange.from.start, exchange.to.start).hash(state)
                        }
                        Command::Raw { values, .. } => {
                            values.iter().for_each(|value| match value {
                                Value::Memory(rect, ..) => (rect.start, rect.bytes).hash(state),
                                Value::Bytes(bytes, _) => bytes.hash(state),
                                Value::Count(count) => count.hash(state),
                            })
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
}

impl GraphCache {
    pub fn latest(&mut self) -> Option<&mut SegmentGraph> {
        self.kept.front_mut().map(|kept| &mut kept.1)
    }

    /// Looks for the run's recording. If there is one, updates it and makes it the latest.
    pub fn find(
        &mut self,
        resolver: Resolver<'_>,
        dispatches: &[Dispatch],
        allocations: Allocations<'_>,
    ) -> Result<Found> {
        if self.latest().is_some_and(|it| it.is_current(resolver.inputs) && !it.is_stale()) {
            return Ok(Found::Ready);
        }
        let mut state = foldhash::fast::FixedState::default().build_hasher();
        hash_fixed(resolver, dispatches, &mut state);
        let key = Key(state.finish());
        let Some(at) = self.kept.iter().position(|kept| kept.0 == key) else {
            return Ok(if self.kept.is_empty() || self.missed.contains(&key) {
                Found::Wanted(key)
            } else {
                Found::Missed(key)
            });
        };
        // The recording goes back into the cache only if the whole update succeeds.
        let (_, mut segment_graph) =
            self.kept.remove(at).expect("`at` is the position that was just found");
        if segment_graph.is_stale() || !segment_graph.update(resolver, dispatches, allocations)? {
            return Ok(Found::Missed(key));
        }
        self.kept.push_front((key, segment_graph));
        Ok(Found::Ready)
    }

    /// Remembers the key, so that its next run is recorded.
    pub fn miss(&mut self, key: Key) {
        self.missed.truncate(MAX_REMEMBERED - 1);
        self.missed.push_front(key);
    }

    /// Caches a new recording as the latest. `None` means that the back end declined.
    pub fn keep(&mut self, key: Key, segment_graph: Option<SegmentGraph>) {
        self.is_declined = segment_graph.is_none();
        self.kept.retain(|kept| kept.0 != key);
        self.kept.truncate(MAX_CACHED_GRAPHS - 1);
        segment_graph
            .into_iter()
            .for_each(|segment_graph| self.kept.push_front((key, segment_graph)));
    }
}
