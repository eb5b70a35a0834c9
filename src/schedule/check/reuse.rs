//! Checks memory reuse: a buffer takes another buffer's bytes only after all uses of that buffer.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use super::ensure;
use super::order::{Latest, Order};
use crate::base::error::Result;
use crate::graph::{ALIGN, BufferInfo, Storage};

pub(super) fn check(order: &Order<'_>) -> Result<()> {
    let (buffers, schedule) = (&order.graph.buffers.list, order.schedule);
    let place = |buffer: usize| {
        schedule.offsets[buffer]..schedule.offsets[buffer] + buffers[buffer].bytes()
    };
    ensure(schedule.offsets.iter().all(|offset| offset % ALIGN == 0), "an offset is not aligned")?;

    let mut frame = RangeSet::new();
    for bytes in (0..buffers.len()).filter(|&at| buffers[at].storage == Storage::Frame).map(place) {
        ensure(bytes.end <= schedule.frame_bytes, "a buffer leaves the frame")?;
        if !bytes.is_empty() {
            ensure(!frame.overlaps(&bytes), "two host buffers overlap")?;
            frame.insert(bytes);
        }
    }

    for (device, &bytes) in schedule.arenas.iter().enumerate() {
        check_area(
            order,
            |info| info.storage == Storage::Arena && info.device() == device,
            bytes,
            place,
        )?;
    }
    check_area(order, |info| info.storage == Storage::Spill, schedule.spill_bytes, place)
}

fn check_area(
    order: &Order<'_>,
    is_in_area: impl Fn(&BufferInfo) -> bool,
    bytes: u64,
    place: impl Fn(usize) -> Range<u64>,
) -> Result<()> {
    let (buffers, schedule) = (&order.graph.buffers.list, order.schedule);
    let buffers_of = |step: usize| {
        let used = order.op(step).accesses.iter().map(|access| access.buffer());
        used.filter(|&buffer| is_in_area(&buffers[buffer]) && buffers[buffer].bytes() > 0)
    };
    let mut last_uses = vec![Latest::new(); buffers.len()];
    for step in 0..schedule.steps.len() {
        buffers_of(step).for_each(|buffer| order.keep_latest(&mut last_uses[buffer], step));
    }
    // Checking the previous owners is enough, because happens-before is transitive.
    let mut owners = RangeMap::<u64, usize>::new();
    let mut must_follow: Vec<Option<Latest>> = vec![None; buffers.len()];
    for step in 0..schedule.steps.len() {
        for buffer in buffers_of(step) {
            ensure(place(buffer).end <= bytes, "a buffer leaves its area")?;
            let earlier = must_follow[buffer].get_or_insert_with(|| {
                let mut earlier = Latest::new();
                let uses =
                    owners.overlapping(place(buffer)).flat_map(|(_, &owner)| &last_uses[owner]);
                uses.for_each(|&last| order.keep_latest(&mut earlier, last));
                owners.insert(place(buffer), buffer);
                earlier
            });
            let because = || format!("`{}` reuses bytes that it needs", &*buffers[buffer].name);
            earlier.iter().try_for_each(|&last| order.require(last, step, because))?;
        }
    }
    Ok(())
}
