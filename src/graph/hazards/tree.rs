//! An index of one buffer's reads, or of its writes.
//!
//! Each distinct rectangle is a point with five coordinates, and a leaf of a k-d trie: a node
//! splits its points on the highest bit in which they differ. From a node's bounds a query can
//! often tell that it overlaps none of the rectangles below, or all of them. In the second case the
//! node's *summary* stands for their ops. Nothing is ever removed, as an old use that overlaps a
//! query is still a true conflict, only a redundant one.
//!
//! Addresses split a matrix by its rows first, so a tall query would meet many nodes. The first one
//! that needs summaries therefore builds a second trie, which splits by columns first.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Nodes, Use};
use crate::base::byte_rect::ByteRect;

type Point = [u64; 5];

/// The first byte, and one past the last.
const START: usize = 0;
const END: usize = 1;
/// 0 if the rectangle is contiguous, unless it is short enough to be a row of [`Tree::pitch`].
const PITCH: usize = 2;
/// The first column, and one past the last, which may lie beyond the pitch.
const LEFT: usize = 3;
const RIGHT: usize = 4;

const ROOT: usize = 0;
/// Missing a covering write only leaves redundant edges, so that search gives up after this many
/// nodes.
const MAX_SEARCHED_FOR_COVER: usize = 96;

/// Asks for the uses that overlap a flat `rect`, and were recorded at `since` or later.
#[derive(Clone, Copy)]
pub(super) struct Query {
    pub rect: ByteRect,
    pub since: u32,
}

#[derive(Clone, Default)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    /// The pitch of the buffer's first strided access, or 0.
    pub pitch: u64,
    is_by_columns: bool,
    by_columns: Option<Box<Tree>>,
}

#[derive(Clone)]
struct Node {
    min: Point,
    max: Point,
    /// When the latest use below was recorded.
    newest: u32,
    below: Below,
    /// Empty until a query needs it. Whatever follows these nodes of the DAG follows all uses below.
    summary: Nodes,
}

#[derive(Clone)]
enum Below {
    /// Oldest first.
    Uses(SmallVec<[Use; 2]>),
    Children([usize; 2]),
}

fn point(rect: ByteRect, usual_pitch: u64) -> Point {
    let is_a_row = rect.bytes < usual_pitch;
    let pitch = if rect.rows > 1 { rect.pitch } else { usual_pitch * u64::from(is_a_row) };
    let left = rect.start.checked_rem(pitch).unwrap_or(0);
    [rect.start, rect.end(), pitch, left, left + rect.bytes]
}

/// The highest bit in which points within these bounds differ, and its coordinate. With
/// `by_columns`, the bits of addresses rank below all others.
fn split(min: &Point, max: &Point, by_columns: bool) -> Option<(u32, usize)> {
    let bit = |axis: usize| Some(((min[axis] ^ max[axis]).checked_ilog2()?, axis));
    let among = |axes: Range<usize>| axes.filter_map(bit).max();
    match by_columns {
        true => among(PITCH..RIGHT + 1).or_else(|| among(START..PITCH)),
        false => among(START..RIGHT + 1),
    }
}

impl Node {
    fn leaf(point: Point, this: Use) -> Self {
        let below = Below::Uses(SmallVec::from_slice(&[this]));
        Self { min: point, max: point, newest: this.at, below, summary: Nodes::new() }
    }

    /// A leaf's rectangle.
    fn rect(&self) -> ByteRect {
        let [start, end, pitch, left, right] = self.min;
        match (end - start - (right - left)).checked_div(pitch) {
            Some(more_rows) => {
                ByteRect { start, bytes: right - left, rows: more_rows + 1, pitch }.flat()
            }
            None => ByteRect::line(start, right),
        }
    }

    /// Whether the columns of `rect` start before `right` and end after `left`. `None` unless all
    /// rectangles below have one pitch, in which `rect` keeps to the same columns in every row.
    fn shares_columns(&self, rect: ByteRect, left: u64, right: u64) -> Option<bool> {
        let pitch = self.min[PITCH];
        let is_aligned = |pitch: u64| rect.rows == 1 || rect.pitch.is_multiple_of(pitch);
        (pitch > 0 && pitch == self.max[PITCH] && is_aligned(pitch)).then(|| {
            // Either range of columns may run on into the next row.
            let starts = [0, 1, 2].map(|row| rect.start % pitch + row * pitch);
            starts.iter().any(|&start| start < right + pitch && start + rect.bytes > left + pitch)
        })
    }

    fn may_overlap(&self, Query { rect, since }: Query) -> bool {
        self.newest >= since
            && self.min[START] < rect.end()
            && self.max[END] > rect.start
            && self.shares_columns(rect, self.min[LEFT], self.max[RIGHT]) != Some(false)
    }

    /// True only if every rectangle below overlaps `rect`.
    fn surely_overlaps(&self, rect: ByteRect) -> bool {
        if self.max[START] >= rect.end() || self.min[END] <= rect.start {
            return false;
        }
        let spans_a_gap = match rect.rows {
            1 => rect.bytes >= self.max[PITCH],
            _ => self.max[PITCH] == 0 && self.min[RIGHT] > rect.pitch - rect.bytes,
        };
        let is_inside =
            rect.rows == 1 && rect.start <= self.min[START] && self.max[END] <= rect.end();
        let has_same_rows = rect.rows == 1 || rect.pitch == self.min[PITCH];
        spans_a_gap
            || is_inside
            || (has_same_rows
                && self.shares_columns(rect, self.max[LEFT], self.min[RIGHT]) == Some(true))
    }
}

impl Tree {
    /// Adds a use of a flat `rect`.
    pub fn append(&mut self, rect: ByteRect, this: Use) {
        self.by_columns.iter_mut().for_each(|tree| tree.append(rect, this));
        if let Some(earlier) = self.insert(point(rect, self.pitch), this) {
            earlier.push(this);
        }
    }

    /// Adds a use that follows all earlier uses of the same flat `rect`.
    pub fn replace(&mut self, rect: ByteRect, this: Use) {
        self.by_columns.iter_mut().for_each(|tree| tree.replace(rect, this));
        if let Some(earlier) = self.insert(point(rect, self.pitch), this) {
            earlier[0] = this;
        }
    }

    /// Adds a leaf. If the point already has one, returns that leaf's uses instead.
    fn insert(&mut self, point: Point, this: Use) -> Option<&mut SmallVec<[Use; 2]>> {
        if self.nodes.is_empty() {
            self.nodes.push(Node::leaf(point, this));
            return None;
        }
        let mut at = ROOT;
        loop {
            let end = self.nodes.len();
            let node = &mut self.nodes[at];
            let min = std::array::from_fn(|axis| node.min[axis].min(point[axis]));
            let max = std::array::from_fn(|axis| node.max[axis].max(point[axis]));
            let new_split = split(&min, &max, self.is_by_columns);
            let side = new_split.map_or(0, |(bit, axis)| (point[axis] >> bit & 1) as usize);
            if new_split != split(&node.min, &node.max, self.is_by_columns) {
                let below = Below::Children([end + 1 - side, end + side]);
                let parent = Node { min, max, newest: this.at, below, summary: Nodes::new() };
                let sibling = std::mem::replace(node, parent);
                self.nodes.extend([sibling, Node::leaf(point, this)]);
                return None;
            }
            (node.min, node.max, node.newest) = (min, max, this.at);
            if !node.summary.is_empty() {
                node.summary.push(this.op);
            }
            let Below::Children(children) = node.below else { break };
            at = children[side];
        }
        let Below::Uses(uses) = &mut self.nodes[at].below else { unreachable!("a leaf") };
        Some(uses)
    }

    /// The nodes from which a search starts.
    fn root(&self) -> SmallVec<[usize; 32]> {
        SmallVec::from_iter((!self.nodes.is_empty()).then_some(ROOT))
    }

    /// When a use was recorded whose rectangle contains all of `rect`, or 0. It is usually the last.
    pub fn last_covering(&self, rect: ByteRect) -> u32 {
        let (mut last, mut stack) = (0, self.root());
        for _ in 0..MAX_SEARCHED_FOR_COVER {
            let Some(node) = stack.pop().map(|at| &self.nodes[at]) else { break };
            let may_cover = node.min[START] <= rect.start && node.max[END] >= rect.end();
            if !may_cover || !node.may_overlap(Query { rect, since: last + 1 }) {
                continue;
            }
            match node.below {
                Below::Uses(_) if node.rect().surely_contains(rect) => last = node.newest,
                Below::Uses(_) => {}
                // The newer child comes off the stack first, and may rule out the other.
                Below::Children([a, b]) if self.nodes[a].newest < self.nodes[b].newest => {
                    stack.extend([a, b]);
                }
                Below::Children([a, b]) => stack.extend([b, a]),
            }
        }
        last
    }

    /// Adds the op of each matching use to `found`. Gives up, and returns false, if `found` would
    /// grow longer than `max`.
    pub fn list(&self, query: Query, found: &mut Nodes, max: usize) -> bool {
        let mut stack = self.root();
        while let Some(node) = stack.pop().map(|at| &self.nodes[at]) {
            match &node.below {
                _ if !node.may_overlap(query) => {}
                Below::Children(children) => stack.extend(*children),
                Below::Uses(uses) if node.rect().overlaps(query.rect) => {
                    for earlier in uses.iter().rev().take_while(|it| it.at >= query.since) {
                        if found.len() == max {
                            return false;
                        }
                        found.push(earlier.op);
                    }
                }
                Below::Uses(_) => {}
            }
        }
        true
    }

    /// Adds a few summaries to `found` that stand for all matching uses. `shrink` replaces a set of
    /// the DAG's nodes by a small one that stands for it.
    pub fn summarise(
        &mut self,
        query: Query,
        found: &mut Nodes,
        shrink: &mut impl FnMut(&mut Nodes),
    ) {
        if !self.is_by_columns && self.is_tall(query.rect) {
            let tree = self.by_columns.take().unwrap_or_else(|| self.transposed());
            return self.by_columns.insert(tree).summarise(query, found, shrink);
        }
        let mut stack = self.root();
        while let Some(at) = stack.pop() {
            let node = &self.nodes[at];
            match node.below {
                _ if !node.may_overlap(query) => continue,
                Below::Children(children) if !node.surely_overlaps(query.rect) => {
                    stack.extend(children);
                    continue;
                }
                Below::Uses(_) if !node.rect().overlaps(query.rect) => continue,
                _ => {}
            }
            if node.summary.is_empty() {
                self.nodes[at].summary = self.gather(at);
            }
            shrink(&mut self.nodes[at].summary);
            found.extend_from_slice(&self.nodes[at].summary);
        }
    }

    /// Whether `rect` has a larger share of the rows in use than of the columns.
    fn is_tall(&self, rect: ByteRect) -> bool {
        let Some(root) = self.nodes.first().filter(|_| rect.rows > 1) else { return false };
        let share = |part: u64, whole: u64| part as f64 / whole as f64;
        share(rect.end() - rect.start, root.max[END] - root.min[START])
            > share(rect.bytes, rect.pitch)
    }

    fn transposed(&self) -> Box<Self> {
        let mut all = Vec::new();
        for node in &self.nodes {
            if let Below::Uses(uses) = &node.below {
                all.extend(uses.iter().map(|&it| (node.rect(), it)));
            }
        }
        all.sort_by_key(|(_, it)| it.at);
        let mut tree = Self { pitch: self.pitch, is_by_columns: true, ..Self::default() };
        all.into_iter().for_each(|(rect, it)| tree.append(rect, it));
        Box::new(tree)
    }

    /// The ops of all uses below a node, for which the summaries that exist there stand in.
    fn gather(&self, top: usize) -> Nodes {
        let (mut found, mut stack) = (Nodes::new(), vec![top]);
        while let Some(node) = stack.pop().map(|at| &self.nodes[at]) {
            match &node.below {
                _ if !node.summary.is_empty() => found.extend_from_slice(&node.summary),
                Below::Uses(uses) => found.extend(uses.iter().map(|it| it.op)),
                Below::Children(children) => stack.extend(children),
            }
        }
        found
    }

    pub fn forget_summaries(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.summary = Nodes::new());
        self.by_columns = None;
    }
}
