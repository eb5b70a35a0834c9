//! Checks that a device length has been set when an op that follows it starts.

use std::collections::HashMap;

use super::order::Order;
use crate::base::error::Result;
use crate::graph::Body;

pub(super) fn check(order: &Order<'_>) -> Result<()> {
    let steps = || 0..order.schedule.steps.len();
    let setters =
        HashMap::<_, _>::from_iter(steps().filter_map(|step| match order.op(step).body {
            Body::SetLength(length) => Some((length, step)),
            _ => None,
        }));
    // A length with no setter here is set outside a loop, and is among those that the loop follows.
    for step in steps().take_while(|_| !setters.is_empty()) {
        for setter in order.op(step).device_lengths().filter_map(|length| setters.get(&length)) {
            order.require(*setter, step, || "it follows the length that that sets".to_owned())?;
        }
    }
    Ok(())
}
