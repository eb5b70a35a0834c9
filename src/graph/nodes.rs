//! The node indices that a loop's body hands out.
//!
//! A `NodeIndex` is a bare number, so an index into a body could be mistaken for an op of the
//! enclosing graph. A body therefore hands out numbers that no graph and no other body has, and
//! translates them back.

use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::HashMap;
use petgraph::graph::NodeIndex;

use super::Graph;
use crate::base::error::{Error, ErrorKind, Result};

/// No graph that fits in memory has this many ops.
const FIRST_OF_BODIES: u32 = 1 << 31;

/// From each index that a body has handed out, to the op's position in the body's DAG.
pub(super) type BodyNodes = HashMap<NodeIndex, NodeIndex>;

impl Graph {
    /// The index that the user gets for the op at `position` in the DAG.
    pub(super) fn hand_out(&mut self, position: NodeIndex) -> NodeIndex {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        if self.nesting == 0 {
            return position;
        }
        // petgraph keeps the highest index for itself.
        let number = NEXT.fetch_add(1, Ordering::Relaxed) % (FIRST_OF_BODIES - 1);
        let node = NodeIndex::from(FIRST_OF_BODIES + number);
        self.body_nodes.insert(node, position);
        node
    }

    /// The position of an op that [`hand_out`](Self::hand_out) has named.
    pub(super) fn position(&self, node: NodeIndex) -> Result<NodeIndex> {
        let found = match self.nesting {
            0 => (node.index() < self.dag().node_count()).then_some(node),
            _ => self.body_nodes.get(&node).copied(),
        };
        found.ok_or_else(foreign_node)
    }
}

fn foreign_node() -> Error {
    ErrorKind::Foreign { what: "op", owner: "graph, or to another loop's body" }.into()
}

impl super::GraphData {
    pub fn ensure_has(&self, node: NodeIndex) -> Result<()> {
        if node.index() < self.dag.node_count() { Ok(()) } else { Err(foreign_node()) }
    }
}
