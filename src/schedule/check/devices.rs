//! Checks plans for several devices: each lane and op stays on one device, and no op reads a stale
//! replica.

use std::collections::HashMap;
use std::ops::Range;

use rangemap::RangeMap;

use super::order::Order;
use super::{ensure, unsound};
use crate::base::device::Space;
use crate::base::error::Result;
use crate::graph::{Access, Body, Storage};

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
    // Spilling runs after spreading. For a spilled plan, `spills` proves only that spilling changed
    // no op's inputs, and the transfers are not followed.
    if schedule.arenas.len() == 1 || !schedule.spills.stands_for.is_empty() {
        return Ok(());
    }
    follow_transfers(order)
}

/// Where some bytes came from.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Origin {
    /// The step that wrote them, or `None` for a slot's contents before the run.
    writer: Option<usize>,
    /// How far copies have moved them from the offset that they were written at. It wraps.
    shift: u64,
}

type Origins = RangeMap<u64, Origin>;

fn within(origins: &Origins, run: Range<u64>) -> impl Iterator<Item = (Range<u64>, Origin)> {
    origins
        .overlapping(run.clone())
        .map(move |(part, &origin)| (part.start.max(run.start)..part.end.min(run.end), origin))
}

/// Simulates the steps in order. Races have been ruled out, so one order stands for every
/// interleaving.
fn follow_transfers(order: &Order<'_>) -> Result<()> {
    let (buffers, steps) = (&order.graph.buffers.list, &order.schedule.steps);
    // What each replica holds, and what its buffer would hold if there were only one device.
    let (mut actual, mut expected) =
        (vec![Origins::new(); buffers.len()], HashMap::<_, Origins>::new());
    let slots = || {
        buffers
            .iter()
            .enumerate()
            .filter(|(_, info)| info.storage == Storage::Slot && info.bytes() > 0)
    };
    for (buffer, info) in slots() {
        actual[buffer].insert(0..info.bytes(), Origin { writer: None, shift: 0 });
        expected.insert(info.key.serial(), actual[buffer].clone());
    }
    for step in 0..steps.len() {
        let op = order.op(step);
        if steps[step].op as usize >= steps.len() - order.schedule.transfers {
            let [from, to] = [&op.accesses[0], &op.accesses[1]];
            let rows = |it: &Access, other: &Access| {
                let rect = it.rect.shaped_like(other.rect);
                (0..rect.rows)
                    .map(move |row| rect.start + row * rect.pitch)
                    .map(move |at| at..at + rect.bytes)
            };
            for (source, target) in rows(from, to).zip(rows(to, from)) {
                let shift = target.start.wrapping_sub(source.start);
                let moved =
                    Vec::from_iter(within(&actual[from.buffer()], source).map(|(part, origin)| {
                        (
                            part.start.wrapping_add(shift)..part.end.wrapping_add(shift),
                            Origin { shift: origin.shift.wrapping_add(shift), ..origin },
                        )
                    }));
                actual[to.buffer()].remove(target);
                actual[to.buffer()].extend(moved);
            }
            continue;
        }
        for access in &op.accesses {
            let (actual, expected) =
                (&mut actual[access.buffer()], expected.entry(access.key.serial()).or_default());
            for run in access.rect.runs() {
                if access.mode.reads()
                    && !within(actual, run.clone()).eq(within(expected, run.clone()))
                {
                    return Err(unsound(format!(
                        "`{op}` would read stale bytes of `{}`",
                        &*buffers[access.buffer()].name
                    )));
                }
                if access.mode.writes() {
                    let origin = Origin { writer: Some(step), shift: 0 };
                    actual.insert(run.clone(), origin);
                    expected.insert(run, origin);
                }
            }
        }
    }
    ensure(
        slots().all(|(buffer, info)| actual[buffer] == expected[&info.key.serial()]),
        "a slot is left stale",
    )
}
