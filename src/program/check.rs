//! Checks a frame before its run, and gathers what the run takes from it.

use std::sync::Arc;

use super::bindings::{self, Bound};
use super::frame::Frame;
use super::inputs::Inputs;
use super::loaded::ProgramOwner;
use super::pages::RunPages;
use crate::base::error::{ErrorKind, Result};
use crate::graph::host_value;
use crate::runtime::lasting::Claim;

pub(super) struct Checked {
    pub inputs: Inputs,
    /// One for each of the program's slots.
    pub claims: Vec<Claim>,
    pub pages: RunPages,
}

/// Checks a frame against a program.
pub(super) fn check_frame(program: &ProgramOwner, whole: &Frame) -> Result<Checked> {
    let (plan, frame) = (&*program.plan.0, &*whole.0);
    program.devices.iter().try_for_each(|device| device.reactor.ensure_open())?;
    program
        .devices
        .iter()
        .zip(&*frame.devices)
        .try_for_each(|(ours, its)| ours.ensure_owns(its, "frame"))?;
    program.ranks.iter().try_for_each(|ranks| ranks.link.failure().result())?;
    if !Arc::ptr_eq(&frame.plan, &program.plan.0) {
        return Err(ErrorKind::Foreign { what: "frame", owner: "plan" }.into());
    }
    if let Some(&unset) = program.scalars.iter().find(|&&index| !frame.is_set[index]) {
        plan.graph.buffers.parameters[unset].check(None)?;
    }
    plan.limits.check_run(&plan.graph, &host_value(&frame.parameters))?;
    let (mut inputs, slots) =
        (Inputs::new(&frame.parameters, frame.block.address), program.slots.len());
    let (mut all_bound, mut claims) =
        (Vec::<&Bound>::with_capacity(slots), Vec::with_capacity(slots));
    for (slot, bound_at_load) in program.slots.iter().zip(&program.bound_at_load) {
        let bound =
            frame.bound.iter().find(|bound| bound.slot.index() == *slot).or(bound_at_load.as_ref());
        let unbound = || {
            bindings::misbound(
                plan,
                *slot,
                "is not bound; bind it at load or on the frame, or in a job, use `share`".into(),
            )
        };
        let bound = bound.ok_or_else(unbound)?;
        bound.ensure_long_enough(plan, &frame.parameters)?;
        inputs.words.push(bound.range.rect.start);
        claims.push(bound.claim(&plan.usage));
        all_bound.push(bound);
    }
    let pages = RunPages::read(&program.page_lists, whole, &all_bound)?;
    bindings::ensure_apart(plan, all_bound).map(|()| Checked { inputs, claims, pages })
}
