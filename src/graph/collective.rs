//! Describes a collective: an op that the ranks of a communicator run together.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum. Integers wrap.
    Sum,
    /// Their product.
    Product,
    /// Their maximum.
    Max,
    /// Their minimum.
    Min,
}

/// Serialises [`Reduction`] for the ranks' agreement, which keeps serde out of the public API.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Reduction")]
enum SerdeReduction {
    Sum,
    Product,
    Max,
    Min,
}

/// Which of NCCL's operations a collective is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Pattern {
    AllReduce(#[serde(with = "SerdeReduction")] Reduction),
    AllGather,
    ReduceScatter(#[serde(with = "SerdeReduction")] Reduction),
    Broadcast { root: usize },
    Send { to: usize },
    Receive { from: usize },
}

/// How to reduce one element type.
#[derive(Clone, Copy)]
pub(crate) struct Reducer {
    /// The type's `ncclDataType_t`.
    pub nccl_type: i32,
    /// For the CPU back end: folds the elements of the second slice into those of the first.
    pub fold: fn(Reduction, &mut [u8], &[u8]),
}

/// The op sends from its first access and receives into its last, which may be the same access.
#[derive(Clone, Copy)]
pub(crate) struct Collective {
    pub pattern: Pattern,
    /// `None` if the pattern only moves bytes.
    pub reducer: Option<Reducer>,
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
