//! Checks that each region can run as one launch.
//!
//! Its steps must be block tasks that fit one kernel, and no other step may be on a block. The
//! steps are consecutive and every wait points backwards, so no step outside a region is both
//! before and after it.

use std::collections::HashSet;
use std::sync::Arc;

use super::ensure;
use super::order::Order;
use crate::base::error::Result;

pub(super) fn check(order: &Order<'_>) -> Result<()> {
    let (schedule, mut end, mut tasks) = (order.schedule, 0, 0);
    let is_on_a_block = |at: &usize| schedule.steps[*at].lane as usize >= schedule.streams;
    for region in &schedule.regions {
        let steps = region.steps.clone();
        let holds = |it: &crate::schedule::Segment| {
            it.steps.start <= steps.start && steps.end <= it.steps.end
        };
        ensure(
            end <= steps.start && schedule.segments.iter().any(holds),
            "a region overlaps another, or two segments",
        )?;
        ensure((region.stream as usize) < schedule.streams, "a region is launched on a block")?;
        let (mut seen, mut families, mut has_built_ins) = (HashSet::new(), HashSet::new(), false);
        for at in steps.clone() {
            let task = order.graph.task(schedule.steps[at].op);
            ensure(
                task.is_some() && is_on_a_block(&at),
                "a region has a step that is no task on a block",
            )?;
            if let Some(code) =
                task.map(|task| task.code).filter(|code| seen.insert(Arc::as_ptr(code)))
            {
                has_built_ins |= code.family().is_none();
                families.extend(code.family());
            }
        }
        let suits = families.len() <= 1
            && families.iter().all(|it| !has_built_ins || it.options.is_empty());
        ensure(suits, "the tasks of a region cannot share a kernel")?;
        (end, tasks) = (steps.end, tasks + steps.len());
    }
    ensure(
        (0..schedule.steps.len()).filter(is_on_a_block).count() == tasks,
        "a step is on a block outside any region",
    )
}
