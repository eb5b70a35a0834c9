//! Proves a schedule free of races. It shares no code with the planner or with edge inference.

mod contents;
mod devices;
mod lengths;
mod order;
mod races;
mod regions;
mod reuse;

use order::Order;

use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::GraphData;
use crate::schedule::Schedule;

pub(crate) fn check(graph: &GraphData, schedule: &Schedule) -> Result<()> {
    let order = Order::new(graph, schedule)?;
    for edge in graph.dag.raw_edges() {
        let [first, second] = [edge.source(), edge.target()].map(|op| order.step_of[op.index()]);
        order.require(first, second, || "the graph has that edge".to_owned())?;
    }
    lengths::check(&order)?;
    races::check(&order)?;
    devices::check(&order)?;
    regions::check(&order)?;
    reuse::check(&order)?;
    contents::check(&order)
}

fn unsound(reason: impl Into<String>) -> Error {
    ErrorKind::Unsound { reason: reason.into() }.into()
}

fn ensure(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(unsound(otherwise)) }
}
