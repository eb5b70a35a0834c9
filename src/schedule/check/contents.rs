//! Checks the copies that the planner added, to spill or between devices: every op reads the same
//! bytes that it would read on one device with memory to spare.
//!
//! Each byte is labelled with where it came from. Races have been ruled out, so simulating the steps
//! in order stands for every interleaving.

use std::collections::HashMap;
use std::ops::Range;

use rangemap::RangeMap;

use super::order::Order;
use super::{ensure, unsound};
use crate::base::byte_rect::ByteRect;
use crate::base::error::Result;
use crate::graph::{Access, Body, Storage};

#[derive(Clone, Copy, PartialEq, Eq)]
struct Origin {
    source: Source,
    /// How far copies have moved the bytes from the offset that they had there. It wraps.
    shift: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// What the buffer with this index held before the run.
    Initial(usize),
    Step(usize),
}

type Origins = RangeMap<u64, Origin>;

fn within(origins: &Origins, run: Range<u64>) -> impl Iterator<Item = (Range<u64>, Origin)> {
    origins
        .overlapping(run.clone())
        .map(move |(part, &origin)| (part.start.max(run.start)..part.end.min(run.end), origin))
}

/// Copies labels from one rectangle to another. Each is given with its index in `all`.
fn copy(all: &mut [Origins], (source, from): (usize, ByteRect), (target, to): (usize, ByteRect)) {
    let rows = |rect: ByteRect| {
        let starts = (0..rect.rows).map(move |row| rect.start + row * rect.pitch);
        starts.map(move |start| start..start + rect.bytes).take_while(|row| !row.is_empty())
    };
    for (from, to) in rows(from.shaped_like(to)).zip(rows(to.shaped_like(from))) {
        let by = to.start.wrapping_sub(from.start);
        let moved = Vec::from_iter(within(&all[source], from).map(|(part, origin)| {
            let shift = origin.shift.wrapping_add(by);
            (part.start.wrapping_add(by)..part.end.wrapping_add(by), Origin { shift, ..origin })
        }));
        all[target].remove(to);
        all[target].extend(moved);
    }
}

pub(super) fn check(order: &Order<'_>) -> Result<()> {
    let (buffers, schedule) = (&order.graph.buffers.list, order.schedule);
    let own_ops = schedule.steps.len() - schedule.transfers - schedule.spills.copies;
    if own_ops == schedule.steps.len() && schedule.arenas.len() == 1 {
        return Ok(());
    }
    // What each buffer holds, and what the graph's own buffers would hold with no added copies.
    let mut actual = vec![Origins::new(); buffers.len()];
    let mut originals = HashMap::new();
    for (buffer, info) in buffers.iter().enumerate() {
        originals.entry(info.key.serial()).or_insert(buffer);
        if !matches!(info.storage, Storage::Arena | Storage::Spill) && info.bytes() > 0 {
            let origin = Origin { source: Source::Initial(buffer), shift: 0 };
            actual[buffer].insert(0..info.bytes(), origin);
        }
    }
    let mut expected = actual.clone();
    // Offsets are those of the original buffer, also in a stand-in that holds only a part of it.
    let rect = |access: &Access| {
        let part_start = schedule.spills.part_starts.get(&access.buffer()).unwrap_or(&0);
        ByteRect { start: part_start + access.rect.start, ..access.rect }
    };
    let stand_in = |access: &Access| (access.buffer(), rect(access));
    let original = |access: &Access| (originals[&access.key.serial()], rect(access));

    for (step, placed) in schedule.steps.iter().enumerate() {
        let (op, is_added) = (order.op(step), placed.op as usize >= own_ops);
        // A write that follows a length may leave old bytes in place.
        let reads = op.accesses.iter().filter(|it| it.mode.reads() || !it.is_exact());
        for access in reads.filter(|_| !is_added) {
            let (actual, expected) = (&actual[access.buffer()], &expected[original(access).0]);
            if !rect(access).runs().all(|run| within(actual, run.clone()).eq(within(expected, run)))
            {
                let name = &*buffers[access.buffer()].name;
                return Err(unsound(format!("`{op}` would read stale bytes of `{name}`")));
            }
        }
        let is_outside = |access: &Access| buffers[access.buffer()].storage != Storage::Arena;
        match (&op.body, &op.accesses[..]) {
            (_, [from, to]) if is_added => copy(&mut actual, stand_in(from), stand_in(to)),
            // A spilled buffer may be fetched from the other side of such a copy.
            (Body::Copy, [from, to])
                if from.is_exact() && to.is_exact() && (is_outside(from) || is_outside(to)) =>
            {
                copy(&mut actual, stand_in(from), stand_in(to));
                copy(&mut expected, original(from), original(to));
            }
            _ => {
                let origin = Origin { source: Source::Step(step), shift: 0 };
                for access in op.accesses.iter().filter(|access| access.mode.writes()) {
                    for run in rect(access).runs() {
                        actual[access.buffer()].insert(run.clone(), origin);
                        expected[original(access).0].insert(run, origin);
                    }
                }
            }
        }
    }
    let mut slots = (0..buffers.len()).filter(|&buffer| buffers[buffer].storage == Storage::Slot);
    ensure(slots.all(|buffer| actual[buffer] == expected[buffer]), "a slot is left stale")
}
