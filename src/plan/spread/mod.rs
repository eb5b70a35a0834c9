//! Spreads a graph over several devices.
//!
//! The result is an ordinary graph in which every op and device buffer has its device. A buffer that
//! several devices use has a replica on each, and copy ops keep those up to date.

mod place;
mod transfers;

use std::sync::Arc;

use place::Load;

use super::problem::Problem;
use super::serial::Orders;
use super::uses::Uses;
use super::{PlanOptions, lanes};
use crate::base::error::{Error, Result};
use crate::graph::{Body, GraphData, Storage, Topology};

/// Placement is greedy, so balancing the load may move work whose results take longer to copy back
/// than to compute. The balanced placement is therefore compared with leaving every op beside its
/// data, unless a budget needs the other devices' memory.
pub(super) fn spread(
    graph: &Arc<GraphData>,
    topology: &Topology,
    options: &PlanOptions,
) -> Result<GraphData> {
    let graph = &beside_varying_slots(graph)?;
    // Copies that share a staging buffer are serialised in this order. Tiering it ensures that no
    // op ends up behind a gate that it does not depend on.
    let order = Orders::new(graph, topology, &Uses::new(graph, 0)).tiered(topology.order.clone());
    let [balanced, local] = [Load::Balanced, Load::Ignored]
        .map(|load| place::place(graph, topology, &order, options, load));
    let first = transfers::add(graph, &order, &balanced, options);
    if options.budget.is_some() || balanced == local {
        return Ok(first);
    }
    let second = transfers::add(graph, &order, &local, options);
    Ok(if makespan_us(&second, options)? < makespan_us(&first, options)? { second } else { first })
}

/// Places each op that uses a slot of varying length on the slot's device. A replica would be filled
/// up to the bound, which the bound buffer may not reach.
fn beside_varying_slots(original: &Arc<GraphData>) -> Result<Arc<GraphData>> {
    let mut graph = original.clone();
    for op in original.dag.node_indices() {
        let buffers =
            original.dag[op].accesses.iter().map(|it| &original.buffers.list[it.buffer()]);
        for slot in buffers.filter(|info| info.storage == Storage::Slot && info.len.varies()) {
            let (op, home) = (&mut Arc::make_mut(&mut graph).dag[op], slot.device() as u32);
            if *op.device.get_or_insert(home) != home {
                let problem = format!(
                    "slot `{}` varies in length, so only ops on its own device can use it; copy it to a buffer first",
                    &*slot.name
                );
                return Err(Error::invalid(problem).in_op(&op.label));
            }
        }
    }
    Ok(graph)
}

/// Estimates the makespan. Costs do not say whether a kernel fills its device, so this is the mean
/// of two extremes: one op at a time on each device, and all lanes at full speed.
fn makespan_us(graph: &GraphData, options: &PlanOptions) -> Result<f64> {
    let problem = Problem::new(graph, Topology::new(&graph.dag)?, &options.card)?;
    let on = |lanes| lanes::assign(&problem, lanes, &problem.levels).makespan_us();
    Ok(on(1).midpoint(on(options.lanes)))
}

/// Refuses a placement on a device that the plan does not have.
pub(super) fn check(graph: &GraphData, devices: usize) -> Result<()> {
    let beyond = |device: Option<u32>| {
        let device = device.filter(|&device| device as usize >= devices)?;
        Some(format!(
            "is placed on device {device}, but the plan has {devices}, counted from 0; set `devices`"
        ))
    };
    for info in &graph.buffers.list {
        beyond(info.device).map_or(Ok(()), |problem| {
            Err(Error::invalid(format!("`{}` {problem}", &*info.name)))
        })?;
    }
    for op in graph.dag.node_weights() {
        beyond(op.device).map_or(Ok(()), |problem| {
            Err(Error::invalid(format!("it {problem}")).in_op(&op.label))
        })?;
        if let Body::Loop(looped) = &op.body
            && let Some(inner) = looped.body.dag.node_weights().find(|inner| inner.device.is_some())
        {
            let problem = "a loop or a branch runs on one device as a whole; remove `on` and place a buffer that it writes, or unroll it";
            return Err(Error::invalid(problem).in_op(&inner.label));
        }
    }
    Ok(())
}
