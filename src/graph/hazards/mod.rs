//! Finds the earlier ops that an op conflicts with.
//!
//! Usually each conflict becomes an edge. But when many ops each conflict with many others, as when
//! all read what all the others wrote, that takes quadratic time and memory. Large sets of
//! conflicts are then summarised in two ways, which both keep the order exactly as it is:
//!
//! - An op is dropped from a set if it is known to precede another in it: see [`Chains`].
//! - A set is replaced by a *join*: a new node that follows its members, and serves later ops too.

mod chains;
#[cfg(test)]
mod tests;
mod tree;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::GraphData;
use super::op::Op;
use crate::base::byte_rect::ByteRect;
use chains::Chains;
use tree::{Query, Tree};

/// Conflicts are listed one by one for as long as they average no more than this for each access,
/// after a start that small graphs never use up. So one large fan-in needs no join.
const CREDIT_PER_ACCESS: usize = 8;
const FIRST_CREDIT: usize = 16_384;
/// An access with no more conflicts than this has them listed even when the credit is spent.
const ALWAYS_LISTED: usize = 32;
/// A summary with more nodes than this is replaced by a join.
const MAX_SUMMARY: usize = 8;

/// Nodes of the DAG, by index.
pub(crate) type Nodes = SmallVec<[u32; 8]>;

/// The reads and writes of each buffer so far.
#[derive(Clone)]
pub(crate) struct Hazards {
    /// By index. A loop's body uses few of the buffers that it could.
    buffers: HashMap<usize, History>,
    chains: Chains,
    clock: u32,
    /// How many more conflicts may be listed one by one.
    credit: usize,
}

/// An op and when it was recorded.
#[derive(Clone, Copy)]
struct Use {
    op: u32,
    at: u32,
}

#[derive(Clone)]
enum History {
    /// Most buffers are only ever used through one rectangle, and need no index.
    One {
        rect: ByteRect,
        writer: Option<Use>,
        readers: SmallVec<[Use; 2]>,
    },
    Many(Box<Trees>),
}

#[derive(Clone, Default)]
struct Trees {
    writes: Tree,
    reads: Tree,
}

impl Default for Hazards {
    fn default() -> Self {
        Self {
            buffers: HashMap::default(),
            chains: Chains::default(),
            clock: 0,
            credit: FIRST_CREDIT,
        }
    }
}

impl Hazards {
    /// Records a graph's ops in `order`, and calls `each` with every op or join and the nodes that
    /// it must follow. The joins are not added to the graph. They are numbered on from its last op.
    pub fn of(graph: &GraphData, order: &[u32], mut each: impl FnMut(u32, &[u32])) -> Self {
        let (mut hazards, mut next_join) = (Self::default(), graph.dag.node_count() as u32);
        for &op in order {
            let before = hazards.conflicts(graph.op(op), |members| {
                each(next_join, members);
                next_join += 1;
                next_join - 1
            });
            each(op, &before);
            hazards.record(op, graph.op(op), &before);
        }
        for history in hazards.buffers.values_mut() {
            if let History::Many(trees) = history {
                trees.writes.forget_summaries();
                trees.reads.forget_summaries();
            }
        }
        hazards
    }

    /// The nodes that `op` must follow, in ascending order. Conflicts that those imply may be left
    /// out. `join` must add a node that follows the given ones, and return it.
    pub fn conflicts(&mut self, op: &Op, mut join: impl FnMut(&[u32]) -> u32) -> Nodes {
        let mut found = Nodes::new();
        for access in op.accesses.iter().filter(|access| !access.rect.is_empty()) {
            let (rect, writes) = (access.rect.flat(), access.mode.writes());
            self.credit += CREDIT_PER_ACCESS;
            match self.buffers.get_mut(&access.buffer()) {
                Some(History::One { rect: only, writer, readers }) if *only == rect => {
                    let readers = readers.iter().filter(|_| writes);
                    found.extend(readers.chain(&*writer).map(|earlier| earlier.op));
                }
                None => {}
                Some(history) => {
                    let Trees { writes: writers, reads: readers } = history.indexed();
                    // Older uses are already ordered before the last write that covers `rect`.
                    let query = Query { rect, since: writers.last_covering(rect) };
                    let (start, max) = (found.len(), self.credit.max(ALWAYS_LISTED));
                    let is_listed = writers.list(query, &mut found, start + max)
                        && (!writes || readers.list(query, &mut found, start + max));
                    self.credit = self.credit.saturating_sub(found.len() - start);
                    if is_listed {
                        continue;
                    }
                    found.truncate(start);
                    let mut shrink = |set: &mut Nodes| {
                        self.chains.prune(set);
                        if set.len() > MAX_SUMMARY {
                            let node = join(set);
                            self.chains.add(node, set);
                            *set = Nodes::from_slice(&[node]);
                        }
                    };
                    writers.summarise(query, &mut found, &mut shrink);
                    if writes {
                        readers.summarise(query, &mut found, &mut shrink);
                    }
                    self.chains.prune(&mut found);
                }
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    /// Records the accesses of the op at `node`, which follows `before`.
    pub fn record(&mut self, node: u32, op: &Op, before: &[u32]) {
        self.clock += 1;
        self.chains.add(node, before);
        let this = Use { op: node, at: self.clock };
        for access in op.accesses.iter().filter(|access| !access.rect.is_empty()) {
            let rect = access.rect.flat();
            let untouched = || History::One { rect, writer: None, readers: SmallVec::new() };
            let history = self.buffers.entry(access.buffer()).or_insert_with(untouched);
            history.add(rect, this, access.mode.writes());
        }
    }
}

impl Trees {
    fn add(&mut self, rect: ByteRect, this: Use, writes: bool) {
        if self.writes.pitch == 0 && rect.rows > 1 {
            (self.writes.pitch, self.reads.pitch) = (rect.pitch, rect.pitch);
        }
        if writes { self.writes.replace(rect, this) } else { self.reads.append(rect, this) }
    }
}

impl History {
    fn add(&mut self, rect: ByteRect, this: Use, writes: bool) {
        match self {
            Self::One { rect: only, writer, readers } if *only == rect && writes => {
                *writer = Some(this);
                readers.clear();
            }
            Self::One { rect: only, readers, .. } if *only == rect => readers.push(this),
            _ => self.indexed().add(rect, this, writes),
        }
    }

    /// The history as trees, to which it is converted if need be.
    fn indexed(&mut self) -> &mut Trees {
        if let Self::One { rect, writer, readers } = self {
            let mut trees = Trees::default();
            writer.iter().for_each(|&writer| trees.add(*rect, writer, true));
            readers.iter().for_each(|&reader| trees.add(*rect, reader, false));
            *self = Self::Many(Box::new(trees));
        }
        let Self::Many(trees) = self else { unreachable!("converted above") };
        trees
    }
}
