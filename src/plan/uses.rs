//! Which arena buffers each op uses, and what it does to their contents.

use smallvec::SmallVec;

use crate::graph::{Access, BufferInfo, GraphData, Lists, Storage};
use crate::kernel::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Effect {
    Reads,
    Changes,
    /// Overwrites the whole buffer without reading it.
    Replaces,
}

pub(super) struct Uses {
    /// For each op, its uses, each packed as `buffer << 2 | effect` and sorted by buffer.
    by_op: Lists,
    /// Each buffer's padded size in the arena, or 0 if it is not listed.
    pub sizes: Vec<u64>,
}

/// Whether the access names every byte of its buffer, whatever a run's lengths.
pub(super) fn is_whole(graph: &GraphData, access: &Access) -> bool {
    access.is_exact() && access.rect.total() == graph.buffers.list[access.buffer()].bytes()
}

impl Uses {
    /// Lists the buffers in one device's arena.
    pub fn new(graph: &GraphData, device: usize) -> Self {
        Self::of_buffers(graph, |info| info.device() == device)
    }

    pub fn on_all_devices(graph: &GraphData) -> Self {
        Self::of_buffers(graph, |_| true)
    }

    fn of_buffers(graph: &GraphData, is_wanted: impl Fn(&BufferInfo) -> bool) -> Self {
        let size = |info: &BufferInfo| {
            if info.storage == Storage::Arena && is_wanted(info) { info.padded() } else { 0 }
        };
        let sizes = Vec::from_iter(graph.buffers.list.iter().map(size));
        let mut pairs = Vec::new();
        let has_arena = sizes.iter().any(|&size| size > 0);
        for (index, op) in (0..).zip(graph.dag.node_weights()).take_while(|_| has_arena) {
            let used = op.accesses.iter().filter(|access| sizes[access.buffer()] > 0);
            let mut codes: SmallVec<[u32; 8]> = (used.map(|access| {
                let effect = match access.mode {
                    Mode::Read => Effect::Reads,
                    Mode::Write if is_whole(graph, access) => Effect::Replaces,
                    _ => Effect::Changes,
                };
                (access.buffer() as u32) << 2 | effect as u32
            }))
            .collect();
            codes.sort_unstable_by(|a, b| b.cmp(a));
            codes.dedup_by_key(|code| *code >> 2);
            pairs.extend(codes.into_iter().rev().map(|code| (index, code)));
        }
        Self { by_op: Lists::new(graph.dag.node_count(), pairs.into_iter()), sizes }
    }

    /// Each of the op's arena buffers once, by index.
    pub fn of(&self, op: u32) -> impl Iterator<Item = (u32, Effect)> + Clone {
        const EFFECTS: [Effect; 3] = [Effect::Reads, Effect::Changes, Effect::Replaces];
        self.by_op.of(op).iter().map(|code| (code >> 2, EFFECTS[*code as usize & 3]))
    }

    pub fn effect(&self, op: u32, buffer: u32) -> Option<Effect> {
        let at = self.by_op.of(op).binary_search_by_key(&buffer, |code| code >> 2).ok()?;
        self.of(op).nth(at).map(|found| found.1)
    }

    /// The arena bytes that must be on the device while the op runs.
    pub fn need(&self, op: u32) -> u64 {
        self.of(op).map(|(buffer, _)| self.sizes[buffer as usize]).sum()
    }

    /// For each buffer, the positions in `order` at which it is used.
    pub fn positions(&self, order: &[u32]) -> Lists {
        let each = (0..).zip(order).flat_map(|(at, &op)| self.of(op).map(move |used| (used.0, at)));
        Lists::new(self.sizes.len(), each)
    }
}
