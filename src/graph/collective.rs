//! What an op does together with the other ranks of a communicator, as data.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Body, GraphData};

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum. Integers wrap.
    Sum,
    /// Their product.
    Product,
    /// The greatest.
    Max,
    /// The least.
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Pattern {
    AllReduce(Reduction),
    AllGather,
    ReduceScatter(Reduction),
    Broadcast { root: usize },
    Send { to: usize },
    Receive { from: usize },
}

/// Folds the elements of the second slice into those of the first.
pub(crate) type Fold = fn(Reduction, &mut [u8], &[u8]);

/// The op's first access is what it sends, and its last what it receives. They may be one.
#[derive(Clone, Copy)]
pub(crate) struct Collective {
    pub pattern: Pattern,
    /// NCCL's number for the type that is reduced, and the CPU's way to reduce it.
    pub number: Option<(i32, Fold)>,
}

impl GraphData {
    /// Makes each collective follow the one before it in `order`, which no cost has a say in. So all
    /// ranks that build their graphs alike issue them alike. Says whether that added an edge.
    pub fn chain_collectives(self: &mut Arc<Self>, order: &[u32]) -> bool {
        let all = Vec::from_iter(
            order.iter().copied().filter(|&op| matches!(self.op(op).body, Body::Collective(_))),
        );
        for pair in all.windows(2) {
            Arc::make_mut(self).dag.add_edge(pair[0].into(), pair[1].into(), ());
        }
        all.len() > 1
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(reduction) => write!(f, "an all-reduce ({reduction:?})"),
            Self::AllGather => write!(f, "an all-gather"),
            Self::ReduceScatter(reduction) => write!(f, "a reduce-scatter ({reduction:?})"),
            Self::Broadcast { root } => write!(f, "a broadcast from rank {root}"),
            Self::Send { to } => write!(f, "a send to rank {to}"),
            Self::Receive { from } => write!(f, "a receive from rank {from}"),
        }
    }
}
