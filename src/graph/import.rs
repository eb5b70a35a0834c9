//! Proves that a DAG built by hand orders every pair of ops that conflict.

use petgraph::graph::NodeIndex;

use super::hazards::Hazards;
use super::topology::Topology;
use super::{GraphData, validate};
use crate::base::error::{ErrorKind, Result};

struct Conflict {
    first: u32,
    second: u32,
    buffer: usize,
}

/// Validates every op and checks for races. Returns the hazards, for ops that are added later.
pub(super) fn import(data: &mut GraphData) -> Result<Hazards> {
    for op in data.dag.node_weights_mut() {
        validate::validate(&mut data.buffers, op)?;
    }
    let topology = Topology::new(&data.dag)?;
    let (mut hazards, mut unproven) = (Hazards::default(), Vec::new());
    let mut precedes = vec![u32::MAX; topology.order.len()];
    for &second in &topology.order {
        topology.before.of(second).iter().for_each(|&first| precedes[first as usize] = second);
        hazards.record(NodeIndex::new(second as usize), data.op(second), |first, buffer| {
            if precedes[first.index()] != second {
                unproven.push(Conflict { first: first.index() as u32, second, buffer });
            }
        });
    }
    let Some(&Conflict { first, second, buffer }) = first_unordered(&topology, &mut unproven)
    else {
        return Ok(hazards);
    };
    let [first, second] = [first, second].map(|op| data.op(op).name().to_owned());
    let buffer = data.buffers.list[buffer].name.to_string();
    Err(ErrorKind::Race { first, second, buffer }.into())
}

/// Finds a conflict that no path orders. Computes reachability from 64 source ops at a time, a bit
/// for each, over only the part of the topological order that their conflicts span.
fn first_unordered<'a>(topology: &Topology, unproven: &'a mut [Conflict]) -> Option<&'a Conflict> {
    let ranks = topology.ranks();
    let rank = |op: u32| ranks[op as usize] as usize;
    unproven.sort_by_key(|conflict| rank(conflict.first));
    let by_source: Vec<_> = unproven.chunk_by(|a, b| a.first == b.first).collect();
    for batch in by_source.chunks(64) {
        let low = rank(batch[0][0].first);
        let high = batch.iter().copied().flatten().map(|conflict| rank(conflict.second)).max()?;
        let mut reached = vec![0u64; high - low + 1];
        for (bit, conflicts) in batch.iter().enumerate() {
            reached[rank(conflicts[0].first) - low] = 1 << bit;
        }
        for at in low..=high {
            for &earlier in topology.before.of(topology.order[at]) {
                reached[at - low] |= rank(earlier).checked_sub(low).map_or(0, |from| reached[from]);
            }
        }
        for (bit, conflicts) in batch.iter().enumerate() {
            let unordered = |c: &&Conflict| reached[rank(c.second) - low] >> bit & 1 == 0;
            if let Some(conflict) = conflicts.iter().find(unordered) {
                return Some(conflict);
            }
        }
    }
    None
}
