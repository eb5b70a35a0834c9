//! Checks spilling: every op reads the same bytes that it would read if nothing were spilled.
//!
//! Bytes are identified by the step that last wrote them. Races have been ruled out, so simulating
//! the steps in order stands for every interleaving.

use std::collections::HashMap;
use std::ops::Range;

use rangemap::RangeMap;

use super::order::Order;
use super::unsound;
use crate::base::byte_rect::ByteRect;
use crate::base::error::Result;
use crate::graph::{Access, Body, Storage};

type Writers = RangeMap<u64, usize>;

fn within(writers: &Writers, rect: ByteRect) -> Vec<(Range<u64>, usize)> {
    let clipped = |run: Range<u64>| {
        let parts = writers.overlapping(run.clone());
        parts.map(move |(part, &step)| (part.start.max(run.start)..part.end.min(run.end), step))
    };
    rect.runs().flat_map(clipped).collect()
}

pub(super) fn check(order: &Order<'_>) -> Result<()> {
    let (buffers, spills) = (&order.graph.buffers.list, &order.schedule.spills);
    if spills.stands_for.is_empty() {
        return Ok(());
    }
    let own_buffers = buffers.len() - spills.stands_for.len();
    let original = |access: &Access| match access.buffer().checked_sub(own_buffers) {
        Some(added) => spills.stands_for[added] as usize,
        None => access.buffer(),
    };
    let is_in_arena = |access: &Access| buffers[access.buffer()].storage == Storage::Arena;
    // What each buffer would hold with no spills, and what it does hold.
    let (mut expected, mut actual) =
        (vec![Writers::new(); own_buffers], vec![Writers::new(); buffers.len()]);
    // A mirror is a copy of a buffer outside the arena. For each, this has the mirror's contents
    // and the buffer's contents when the two were last known to be equal.
    let mut mirrors = HashMap::new();
    let mirror = |ours: &Access, theirs: &Access| {
        let ByteRect { start, bytes, rows, pitch } = theirs.rect;
        (original(ours), theirs.buffer(), [start, bytes, rows, pitch])
    };

    for step in 0..order.schedule.steps.len() {
        let op = order.op(step);
        let is_added =
            order.schedule.steps[step].op as usize >= order.step_of.len() - spills.copies;
        let stale = |access: &Access| {
            unsound(format!(
                "`{op}` would read stale bytes of `{}`",
                &*buffers[access.buffer()].name
            ))
        };
        for access in op.accesses.iter().filter(|access| access.mode.reads() && !is_added) {
            if within(&actual[access.buffer()], access.rect)
                != within(&expected[original(access)], access.rect)
            {
                return Err(stale(access));
            }
        }
        let is_whole = |ours: &Access| {
            is_in_arena(ours)
                && ours.follows.is_none()
                && ours.rect.total() == buffers[ours.buffer()].bytes()
        };
        let whole_copy = match (&op.body, &op.accesses[..]) {
            (Body::Copy, [from, to])
                if is_in_arena(from) != is_in_arena(to) && (is_whole(from) || is_whole(to)) =>
            {
                Some((from, to))
            }
            _ => None,
        };
        // A fetch may run before the user's own upload from the same mirror, so both take their
        // contents from the mirror.
        if let Some((from, to)) = whole_copy.filter(|(_, to)| is_in_arena(to)) {
            let now = within(&actual[from.buffer()], from.rect);
            let key = mirror(to, from);
            if mirrors.get(&key).is_none_or(|(then, _): &(_, Writers)| *then != now) {
                if buffers[from.buffer()].storage == Storage::Spill {
                    return Err(stale(to));
                }
                mirrors.insert(key, (now, to.rect.runs().map(|run| (run, step)).collect()));
            }
            let contents = &mirrors[&key].1;
            actual[to.buffer()] = contents.clone();
            if !is_added {
                expected[original(to)] = contents.clone();
            }
            continue;
        }
        for access in op.accesses.iter().filter(|access| access.mode.writes()) {
            for run in access.rect.runs() {
                actual[access.buffer()].insert(run.clone(), step);
                if !is_added {
                    expected[original(access)].insert(run, step);
                }
            }
        }
        if let Some((ours, theirs)) = whole_copy {
            let then = within(&actual[theirs.buffer()], theirs.rect);
            mirrors.insert(mirror(ours, theirs), (then, actual[ours.buffer()].clone()));
        }
    }
    Ok(())
}
