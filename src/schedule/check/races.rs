//! Checks for data races within each buffer: a write is ordered against every other access to the
//! same bytes.
//!
//! All the rectangles that are read, or written, in a buffer are the leaves of a tree of bounding
//! boxes. Steps are taken in order, and each node keeps the latest steps that have used a rectangle
//! below it. A step need not look below a node whose steps all happen before it.

use super::ensure;
use super::order::{Latest, Order};
use crate::base::byte_rect::ByteRect;
use crate::base::error::Result;
use crate::graph::Access;

/// A buffer's index, whether the bytes are written, and the bytes.
type Use = (usize, bool, ByteRect);

/// A rectangle's pitch (0 if it is contiguous), then its first byte and its end, then its first
/// column and its end.
type Corner = [u64; 5];

struct Node {
    min: Corner,
    max: Corner,
    parent: Option<usize>,
    below: Below,
    steps: Latest,
}

#[derive(Clone, Copy)]
enum Below {
    Rect(ByteRect),
    Nodes([usize; 2]),
}

struct Forest {
    /// Sorted, and distinct.
    uses: Vec<Use>,
    /// For each use.
    leaves: Vec<usize>,
    /// For each buffer, the tree of its reads and that of its writes.
    roots: Vec<[Option<usize>; 2]>,
    nodes: Vec<Node>,
}

pub(super) fn check(order: &Order<'_>) -> Result<()> {
    let buffers = &order.graph.buffers.list;
    let uses_of = |step: usize| {
        let accesses = order.op(step).accesses.iter().filter(|access| !access.rect.is_empty());
        accesses.map(|it: &Access| (it.buffer(), it.mode.writes(), it.rect.flat()))
    };
    let steps = 0..order.schedule.steps.len();
    let mut forest = Forest::new(steps.clone().flat_map(uses_of).collect(), buffers.len());
    let mut stack = Vec::new();
    for step in steps {
        for (buffer, writes, rect) in uses_of(step) {
            ensure(rect.end() <= buffers[buffer].bytes(), "an access leaves its buffer")?;
            let because = || format!("they conflict on `{}`", &*buffers[buffer].name);
            let [read, written] = forest.roots[buffer];
            stack.extend(written.into_iter().chain(read.filter(|_| writes)));
            while let Some(node) = stack.pop().map(|at| &forest.nodes[at]) {
                let unordered = || node.steps.iter().find(|&&it| !order.precedes(it, step));
                match (node.may_overlap(rect).then(unordered).flatten(), node.below) {
                    (Some(_), Below::Nodes(children)) => stack.extend(children),
                    (Some(&earlier), Below::Rect(other)) if other.overlaps(rect) => {
                        order.require(earlier, step, because)?;
                    }
                    _ => {}
                }
            }
        }
        for used in uses_of(step) {
            let mut next = forest.uses.binary_search(&used).ok().map(|at| forest.leaves[at]);
            while let Some(node) = next.map(|at| &mut forest.nodes[at]) {
                node.steps.retain(|earlier| *earlier != step && !order.precedes(*earlier, step));
                node.steps.push(step);
                next = node.parent;
            }
        }
    }
    Ok(())
}

fn corner(rect: ByteRect) -> Corner {
    match rect.rows {
        1 => [0, rect.start, rect.end(), 0, 0],
        _ => {
            let column = rect.start % rect.pitch;
            [rect.pitch, rect.start, rect.end(), column, column + rect.bytes]
        }
    }
}

impl Node {
    fn may_overlap(&self, rect: ByteRect) -> bool {
        let ([pitch, start, _, left, _], [max_pitch, _, end, _, right]) = (self.min, self.max);
        let has_columns =
            pitch > 0 && pitch == max_pitch && (rect.rows == 1 || rect.pitch == pitch);
        // Counted from `left`, round the pitch.
        let is_beside = || {
            let column = (rect.start + pitch - left) % pitch;
            column >= right - left && column + rect.bytes <= pitch
        };
        start < rect.end() && rect.start < end && !(has_columns && is_beside())
    }
}

impl Forest {
    fn new(mut uses: Vec<Use>, buffers: usize) -> Self {
        uses.sort_unstable();
        uses.dedup();
        let mut numbers = Vec::from_iter(0..uses.len());
        let (leaves, roots) = (vec![0; uses.len()], vec![[None; 2]; buffers]);
        let mut forest = Self { uses, leaves, roots, nodes: Vec::new() };
        let mut rest = &mut numbers[..];
        while let Some(&first) = rest.first() {
            let (buffer, writes, _) = forest.uses[first];
            let alike =
                forest.uses[first..].iter().take_while(|it| (it.0, it.1) == (buffer, writes));
            let (tree, later) = rest.split_at_mut(alike.count());
            forest.roots[buffer][usize::from(writes)] = Some(forest.build(tree, None));
            rest = later;
        }
        forest
    }

    /// Adds a tree of these uses, which it halves by their pitch or else by their widest coordinate.
    fn build(&mut self, uses: &mut [usize], parent: Option<usize>) -> usize {
        let (at, first) = (self.nodes.len(), self.uses[uses[0]].2);
        let (mut min, mut max) = (corner(first), corner(first));
        for other in uses.iter().map(|&it| corner(self.uses[it].2)) {
            min = std::array::from_fn(|axis| min[axis].min(other[axis]));
            max = std::array::from_fn(|axis| max[axis].max(other[axis]));
        }
        self.nodes.push(Node { min, max, parent, below: Below::Rect(first), steps: Latest::new() });
        if let [only] = uses {
            self.leaves[*only] = at;
            return at;
        }
        let widest = (1..min.len()).max_by_key(|&axis| max[axis] - min[axis]);
        let axis = widest.filter(|_| min[0] == max[0]).unwrap_or(0);
        let middle = uses.len() / 2;
        uses.select_nth_unstable_by_key(middle, |&it| (corner(self.uses[it].2)[axis], it));
        let (low, high) = uses.split_at_mut(middle);
        self.nodes[at].below =
            Below::Nodes([self.build(low, Some(at)), self.build(high, Some(at))]);
        at
    }
}
