//! An index of one buffer's reads, or of its writes.
//!
//! Each distinct rectangle is a point with five coordinates, and a leaf of a k-d trie: a node
//! splits its points on the highest bit in which they differ. From a node's bounds a query can
//! often tell that it overlaps none of the rectangles below, or all of them. In the second case the
//! node's *summary* stands for their ops. Nothing is ever removed, as an old use that overlaps a
//! query is still a true conflict, only a redundant one.

use smallvec::SmallVec;

use super::{Nodes, Use};
use crate::base::byte_rect::ByteRect;

type Point = [u64; 5];

/// The first byte, and one past the last.
const START: usize = 0;
const END: usize = 1;
/// 0 if the rectangle is contiguous.
const PITCH: usize = 2;
/// The first column, and one past the last, which may lie beyond the pitch.
const LEFT: usize = 3;
const RIGHT: usize = 4;

const ROOT: usize = 0;

/// Asks for the uses that overlap a flat `rect`, and were recorded at `since` or later.
#[derive(Clone, Copy)]
pub(super) struct Query {
    pub rect: ByteRect,
    pub since: u32,
}

#[derive(Clone, Default)]
pub(super) struct Tree {
    nodes: Vec<Node>,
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

fn point(rect: ByteRect) -> Point {
    let (pitch, left) = if rect.rows == 1 { (0, 0) } else { (rect.pitch, rect.start % rect.pitch) };
    [rect.start, rect.end(), pitch, left, left + rect.bytes]
}

/// The highest bit in which points within these bounds differ, and its coordinate.
fn split(min: &Point, max: &Point) -> Option<(u32, usize)> {
    (0..min.len()).filter_map(|axis| Some(((min[axis] ^ max[axis]).checked_ilog2()?, axis))).max()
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
            Some(more_rows) => ByteRect { start, bytes: right - left, rows: more_rows + 1, pitch },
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
        if let Some(earlier) = self.insert(point(rect), this) {
            earlier.push(this);
        }
    }

    /// Adds a use that follows all earlier uses of the same flat `rect`.
    pub fn replace(&mut self, rect: ByteRect, this: Use) {
        if let Some(earlier) = self.insert(point(rect), this) {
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
            let new_split = split(&min, &max);
            let side = new_split.map_or(0, |(bit, axis)| (point[axis] >> bit & 1) as usize);
            if new_split != split(&node.min, &node.max) {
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

    /// When the last use was recorded whose rectangle contains all of `rect`, or 0.
    pub fn last_covering(&self, rect: ByteRect) -> u32 {
        let (mut last, mut stack) = (0, self.root());
        while let Some(node) = stack.pop().map(|at| &self.nodes[at]) {
            let may_cover = node.min[START] <= rect.start && node.max[END] >= rect.end();
            if !may_cover || !node.may_overlap(Query { rect, since: last + 1 }) {
                continue;
            }
            match node.below {
                Below::Uses(_) if node.rect().surely_contains(rect) => last = node.newest,
                Below::Uses(_) => {}
                Below::Children(mut children) => {
                    // The newer child comes off the stack first, and may rule out the other.
                    children.sort_unstable_by_key(|&child| self.nodes[child].newest);
                    stack.extend(children);
                }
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
    }
}
