//! Checks plans for several devices: each lane and op stays on one device.

use super::ensure;
use super::order::Order;
use crate::base::device::Space;
use crate::base::error::Result;
use crate::graph::Body;

pub(super) fn check(order: &Order<'_>) -> Result<()> {
    let (schedule, buffers) = (order.schedule, &order.graph.buffers.list);
    let mut device_of_lane = vec![None; schedule.lanes];
    for (step, placed) in schedule.steps.iter().enumerate() {
        let op = order.op(step);
        ensure(op.device() < schedule.arenas.len(), "an op is on a device that does not exist")?;
        let lane = &mut device_of_lane[placed.lane as usize];
        ensure(*lane.get_or_insert(op.device()) == op.device(), "a lane has ops of two devices")?;
        // Only the source of a copy may be on another device.
        let own = op.accesses.iter().skip(usize::from(matches!(op.body, Body::Copy)));
        let mut own = own
            .map(|access| &buffers[access.buffer()])
            .filter(|info| info.space() == Space::Device);
        ensure(own.all(|info| info.device() == op.device()), "an op uses another device's memory")?;
    }
    Ok(())
}
