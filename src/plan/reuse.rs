//! Adds the edges that make offsets chosen for one serial order safe in every interleaving.

use rangemap::RangeMap;

use crate::base::error::Result;
use crate::graph::{GraphData, Lists, Storage, Topology};

/// If a buffer has more first or last uses than this, they are funnelled through one of them. That
/// bounds the number of edges between two buffers.
const MAX_FIRST_USES: usize = 8;
const MAX_LAST_USES: usize = 64;

/// The graph's edges, plus edges from each buffer's last uses to the first uses of the next buffer
/// that takes its bytes.
pub(super) fn with_reuse(graph: &GraphData, order: &[u32], offsets: &[u64]) -> Result<Topology> {
    let (buffers, topology) = (&graph.buffers.list, Topology::new(&graph.dag)?);
    let used = |op: u32| {
        let all = graph.op(op).accesses.iter().map(|access| access.buffer());
        all.filter(|&at| {
            matches!(buffers[at].storage, Storage::Arena | Storage::Spill)
                && buffers[at].bytes() > 0
        })
    };
    let pairs = order.iter().flat_map(|&op| used(op).map(move |buffer| (buffer as u32, op)));
    let users = Lists::new(buffers.len(), pairs);
    let mut edges: Vec<_> = order
        .iter()
        .flat_map(|&op| topology.after.of(op).iter().map(move |&to| (op, to)))
        .collect();

    let mut last_uses = vec![Vec::new(); buffers.len()];
    let mut user_of = vec![usize::MAX; order.len()];
    // For each device's arena, and then for the spill area.
    let mut owners = vec![RangeMap::<u64, usize>::new(); graph.devices() + 1];
    for buffer in order.iter().flat_map(|&op| used(op)) {
        if !last_uses[buffer].is_empty() {
            continue;
        }
        let users = users.of(buffer as u32);
        users.iter().for_each(|&op| user_of[op as usize] = buffer);
        let outermost = |near: &Lists| {
            let is_alone = |op: &u32| near.of(*op).iter().all(|&at| user_of[at as usize] != buffer);
            let mut ops: Vec<_> = users.iter().copied().filter(is_alone).collect();
            ops.dedup();
            ops
        };
        let (mut firsts, mut lasts) = (outermost(&topology.before), outermost(&topology.after));
        let owners = &mut owners[if buffers[buffer].storage == Storage::Spill {
            graph.devices()
        } else {
            buffers[buffer].device()
        }];
        let place = offsets[buffer]..offsets[buffer] + buffers[buffer].bytes();
        for (_, &owner) in owners.overlapping(&place) {
            let earlier = &mut last_uses[owner];
            if let [rest @ .., last] = &earlier[..]
                && rest.len() >= MAX_LAST_USES
            {
                edges.extend(rest.iter().map(|&op| (op, *last)));
                *earlier = vec![*last];
            }
            if firsts.len() > MAX_FIRST_USES {
                edges.extend(firsts.split_off(1).into_iter().map(|op| (users[0], op)));
            }
            edges.extend(earlier.iter().flat_map(|&from| firsts.iter().map(move |&to| (from, to))));
        }
        owners.insert(place, buffer);
        std::mem::swap(&mut last_uses[buffer], &mut lasts);
    }
    Ok(Topology::from_edges(order.len(), edges.into_iter()))
}
