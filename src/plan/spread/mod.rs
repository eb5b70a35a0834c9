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
use crate::graph::{Body, GraphData, Topology};

/// Placing looks one op ahead, and may go away with work that takes longer to bring back than to do.
/// So that is weighed against leaving every op with its data, unless a budget needs the other devices.
pub(super) fn spread(
    graph: &Arc<GraphData>,
    topology: &Topology,
    options: &PlanOptions,
) -> Result<GraphData> {
    // Copies that share staging are ordered as their ops are here, which must not cross a gate.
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

/// Costs do not say whether a kernel fills its device, so this is the mean of the two extremes: that
/// ops take turns on it, and that all its lanes run at full speed.
fn makespan_us(graph: &GraphData, options: &PlanOptions) -> Result<f64> {
    let problem = Problem::new(graph, Topology::new(&graph.dag)?)?;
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
        if let Body::Loop(looped, _) = &op.body
            && let Some(inner) = looped.body.dag.node_weights().find(|inner| inner.device.is_some())
        {
            let problem = "a loop or a branch runs on one device as a whole; remove `on` and place a buffer that it writes, or unroll it";
            return Err(Error::invalid(problem).in_op(&inner.label));
        }
    }
    Ok(())
}
