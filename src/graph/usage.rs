//! What a whole run needs from each buffer and does to it. Refuses reads of unwritten bytes.

use std::sync::Arc;

use foldhash::HashMap;
use petgraph::graph::NodeIndex;

use super::GraphData;
use super::access::Access;
use super::buffers::Storage;
use crate::base::byte_rect::ByteRect;
use crate::base::byte_set::ByteSet;
use crate::base::error::{Error, ErrorKind, Result};
use crate::kernel::Mode;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Some op accesses the buffer.
    pub used: bool,
    /// Some op writes the buffer.
    pub written: bool,
    /// Some op reads what the buffer held before the run.
    pub reads_old: bool,
    /// The run writes every byte of the buffer, whatever the run's lengths.
    pub covered: bool,
}

/// The bytes of one buffer that are sure to have been written.
#[derive(Default)]
struct Written {
    fixed: ByteSet,
    /// The writes that follow lengths, in order.
    varying: Vec<Access>,
    /// Positions in `varying`, by the start of the write's rectangle.
    by_start: HashMap<u64, Vec<usize>>,
}

impl Written {
    fn first_gap(&mut self, access: &Access) -> Option<u64> {
        if self.has_write_around(access) {
            return None;
        }
        let gap = self.fixed.first_gap(access.rect);
        if gap.is_none() && access.rect.is_contiguous() {
            // One run is quicker to look up again than the pieces that it was written in.
            self.fixed.insert(access.rect);
        }
        gap.filter(|&gap| !self.is_appended(access, gap))
    }

    /// Whether one write that starts where `access` can start holds all of it.
    fn has_write_around(&self, access: &Access) -> bool {
        let mut near = self.by_start.get(&access.rect.start).into_iter().flatten();
        near.any(|&at| self.varying[at].surely_contains(access))
    }

    /// Whether writes that each start within the ones before reach the end of `access`. Its bytes
    /// below `gap` have been written.
    fn is_appended(&self, access: &Access, gap: u64) -> bool {
        let [start, _] = access.span();
        let writes =
            self.varying.iter().filter(|it| it.is_contiguous() && it.rect.overlaps(access.rect));
        let spans = Vec::from_iter(writes.map(Access::span));
        [start, gap.into()].into_iter().any(|mut reached| {
            spans.iter().any(|[first, last]| {
                let follows_on = first.is_at_most(&reached);
                if follows_on && reached.is_at_most(last) {
                    reached = last.clone();
                }
                follows_on && access.surely_ends_by(last)
            })
        })
    }

    fn add(&mut self, access: &Access) {
        if access.is_exact() {
            self.fixed.insert(access.rect);
        } else if !self.has_write_around(access) {
            self.by_start.entry(access.rect.start).or_default().push(self.varying.len());
            self.varying.push(access.clone());
        }
    }
}

/// The usage of each buffer when the ops run in `order`. Refuses a read of unwritten arena bytes,
/// which would see what other runs left there.
pub(crate) fn analyse(data: &GraphData, order: &[u32]) -> Result<Vec<Usage>> {
    let buffers = &data.buffers.list;
    let mut usage = vec![Usage::default(); buffers.len()];
    let mut written: Vec<Option<Box<Written>>> = buffers.iter().map(|_| None).collect();
    for op in order.iter().map(|&op| data.op(op)) {
        for access in &op.accesses {
            let index = access.buffer();
            let (info, usage) = (&buffers[index], &mut usage[index]);
            usage.used = true;
            usage.written |= access.mode.writes();
            if usage.covered || access.rect.is_empty() {
                continue;
            }
            let gap = || match &mut written[index] {
                Some(written) => written.first_gap(access),
                None => Some(access.rect.start),
            };
            if let Some(offset) = (access.mode.reads() && !usage.reads_old).then(gap).flatten() {
                if info.storage == Storage::Arena {
                    let unwritten = ErrorKind::Unwritten { buffer: info.name.to_string(), offset };
                    return Err(Error::from(unwritten).in_op(&op.label));
                }
                usage.reads_old = true;
            }
            if access.mode.writes() && access.is_exact() && access.rect.total() == info.bytes() {
                usage.covered = true;
            } else if access.mode.writes() {
                written[index].get_or_insert_default().add(access);
            }
        }
    }
    for ((usage, written), info) in usage.iter_mut().zip(written).zip(buffers) {
        let all = ByteRect::line(0, info.bytes());
        usage.covered |= written.is_some_and(|written| written.fixed.first_gap(all).is_none());
    }
    Ok(usage)
}

/// Makes an update of each write that an empty grid can skip, if its view has old bytes to keep. The plan's
/// limits refuse a run that would skip any other. Both modes have the same edges.
pub(crate) fn keep_skipped_writes(data: &mut Arc<GraphData>, order: &[u32]) {
    let skipping = data.dag.node_weights().filter(|op| op.may_skip_writes);
    let buffers = skipping.flat_map(|op| &op.accesses).map(Access::buffer);
    let mut written = HashMap::from_iter(buffers.map(|buffer| (buffer, Written::default())));
    let mut updates = Vec::new();
    for (index, op) in order.iter().map(|&op| (op, data.op(op))) {
        for (at, access) in op.accesses.iter().enumerate().filter(|it| it.1.mode.writes()) {
            let Some(written) = written.get_mut(&access.buffer()) else { continue };
            let is_lasting = data.buffers.list[access.buffer()].storage != Storage::Arena;
            if op.blocks_needed_by(access).next().is_some()
                && (is_lasting || written.first_gap(access).is_none())
            {
                updates.push((index, at));
            }
            written.add(access);
        }
    }
    for (op, access) in updates {
        Arc::make_mut(data).dag[NodeIndex::from(op)].accesses[access].mode = Mode::Update;
    }
}
