//! Finds the earlier ops that an access conflicts with.

use std::collections::BTreeMap;

use petgraph::graph::NodeIndex;
use smallvec::SmallVec;

use super::op::Op;
use crate::base::byte_rect::ByteRect;

/// The reads and writes of each buffer so far.
#[derive(Clone, Default)]
pub(crate) struct Hazards {
    buffers: Vec<History>,
    clock: u32,
}

/// An op and when it was recorded.
#[derive(Clone, Copy)]
struct Use {
    op: NodeIndex,
    at: u32,
}

/// The last write of one exact `ByteRect`, and the reads of that rectangle since.
#[derive(Clone, Default)]
struct Uses {
    writer: Option<Use>,
    readers: SmallVec<[Use; 2]>,
}

#[derive(Clone, Default)]
enum History {
    #[default]
    Untouched,
    /// Most buffers are only ever used through one rectangle, and need no index.
    One(ByteRect, Uses),
    /// Keyed by `size_class` first, which bounds how far back an overlapping rectangle can start.
    Many {
        map: BTreeMap<(u32, ByteRect), Uses>,
        /// True if no two rectangles have ever overlapped, as with chunks and tiles. A rectangle
        /// that is already in the map then needs no search.
        are_disjoint: bool,
    },
}

/// The base-2 logarithm of the distance from the first byte to the end.
fn size_class(rect: ByteRect) -> u32 {
    (rect.end() - rect.start).ilog2()
}

impl History {
    fn overlapping(&self, rect: ByteRect) -> SmallVec<[(ByteRect, &Uses); 4]> {
        let mut found = SmallVec::new();
        match self {
            Self::One(only, uses) if only.overlaps(rect) => found.push((*only, uses)),
            Self::Many { map, .. } => {
                let from = |class, start| (class, ByteRect { start, bytes: 0, rows: 0, pitch: 0 });
                let mut next = 0;
                while let Some((&(class, _), _)) = map.range(from(next, 0)..).next() {
                    let earliest = rect.start.saturating_sub(2 << class);
                    let near = map.range(from(class, earliest)..from(class, rect.end()));
                    let near = near.map(|(&(_, other), uses)| (other, uses));
                    found.extend(near.filter(|(other, _)| other.overlaps(rect)));
                    next = class + 1;
                }
            }
            _ => {}
        }
        found
    }

    fn entry(&mut self, rect: ByteRect) -> &mut Uses {
        match self {
            Self::Untouched => *self = Self::One(rect, Uses::default()),
            Self::One(only, uses) if *only != rect => {
                let (are_disjoint, map) = (
                    !only.overlaps(rect),
                    [((size_class(*only), *only), std::mem::take(uses))].into(),
                );
                *self = Self::Many { map, are_disjoint };
            }
            _ => {}
        }
        match self {
            Self::One(_, uses) => uses,
            Self::Many { map, .. } => map.entry((size_class(rect), rect)).or_default(),
            Self::Untouched => unreachable!("replaced above"),
        }
    }

    /// The uses of exactly `rect`, if no other recorded rectangle can overlap it.
    fn sole_uses(&mut self, rect: ByteRect) -> Option<&mut Uses> {
        match self {
            Self::One(only, uses) if *only == rect => Some(uses),
            Self::Many { map, are_disjoint: true } => map.get_mut(&(size_class(rect), rect)),
            _ => None,
        }
    }

    /// Forgets the rectangles inside `rect`. After a write of `rect`, later ops need only that
    /// write.
    fn forget_within(&mut self, rect: ByteRect) {
        if matches!(self, Self::Many { .. }) {
            let others = self.overlapping(rect).into_iter().map(|(other, _)| other);
            let hidden: SmallVec<[_; 4]> = others.filter(|&o| rect.surely_contains(o)).collect();
            if let Self::Many { map, .. } = self {
                hidden.into_iter().for_each(|other| drop(map.remove(&(size_class(other), other))));
            }
        }
    }
}

impl Hazards {
    /// Records `op`, and calls `conflict` with each earlier op that it must follow and the index
    /// of the buffer. Conflicts that a reported one implies may be left out.
    pub fn record(&mut self, node: NodeIndex, op: &Op, mut conflict: impl FnMut(NodeIndex, usize)) {
        self.clock += 1;
        let this = Use { op: node, at: self.clock };
        for access in op.accesses.iter().filter(|access| !access.rect.is_empty()) {
            let (buffer, rect) = (access.buffer(), access.rect.flat());
            if self.buffers.len() <= buffer {
                self.buffers.resize(buffer + 1, History::Untouched);
            }
            let history = &mut self.buffers[buffer];
            let writes = access.mode.writes();
            let mut report = |uses: &Uses, since: u32| {
                let readers = if writes { &uses.readers[..] } else { &[] };
                let recent = readers.iter().rev().chain(&uses.writer).take_while(|u| u.at >= since);
                recent.filter(|earlier| earlier.op != node).for_each(|u| conflict(u.op, buffer));
            };
            if let Some(uses) = history.sole_uses(rect) {
                report(uses, 0);
                uses.add(this, writes);
                continue;
            }
            let near = history.overlapping(rect);
            // Uses older than a write that covers `rect` are already ordered before that write.
            let covering = near.iter().filter(|(other, _)| other.surely_contains(rect));
            let since = covering.filter_map(|(_, uses)| Some(uses.writer?.at)).max().unwrap_or(0);
            let is_disjoint = near.is_empty();
            near.into_iter().for_each(|(_, uses)| report(uses, since));
            if let History::Many { are_disjoint, .. } = history {
                *are_disjoint &= is_disjoint;
            }
            if writes && !is_disjoint {
                history.forget_within(rect);
            }
            history.entry(rect).add(this, writes);
        }
    }
}

impl Uses {
    fn add(&mut self, this: Use, writes: bool) {
        match writes {
            true => *self = Self { writer: Some(this), readers: SmallVec::new() },
            false => self.readers.push(this),
        }
    }
}
