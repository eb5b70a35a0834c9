//! Submits a segment op by op: each lane to a stream, each wait as an event.

use smallvec::SmallVec;

use super::resolve::{self, Resolver};
use crate::backend::{Backend, Event, StreamId};
use crate::driver::Start;
use crate::error::Result;
use crate::schedule::Segment;

/// For each step, how many waits for it are still to be enqueued, and its event meanwhile.
struct Events<'a> {
    backend: &'a dyn Backend,
    of_step: Vec<(u32, Option<Event>)>,
}

impl Drop for Events<'_> {
    fn drop(&mut self) {
        self.of_step
            .drain(..)
            .filter_map(|step| step.1)
            .for_each(|event| self.backend.recycle(event));
    }
}

/// `proceed` is asked before each op, so that a cancelled run stops being submitted.
///
/// # Safety
/// The resolver's memory belongs to the task until it finishes, and the plan has been loaded.
pub(super) unsafe fn submit(
    start: &mut Start<'_>,
    main: StreamId,
    resolver: Resolver<'_>,
    segment: &Segment,
    proceed: impl Fn() -> Result<()>,
) -> Result<()> {
    let (plan, backend) = (resolver.plan, start.backend());
    let (steps, first) = (&plan.schedule.steps[segment.steps.clone()], segment.steps.start);
    let mut events = Events { backend, of_step: steps.iter().map(|_| (0, None)).collect() };
    steps
        .iter()
        .flat_map(|step| &step.waits)
        .for_each(|&wait| events.of_step[wait as usize - first].0 += 1);

    // The main stream waits for earlier tasks. Lanes that start with no wait are forked from it.
    let mut streams = SmallVec::<[Option<StreamId>; 8]>::from_elem(None, plan.schedule.lanes);
    for (at, step) in steps.iter().enumerate() {
        if streams[step.lane as usize].is_none() {
            let stream = if at == 0 { main } else { start.side_stream()? };
            if at > 0 && step.waits.is_empty() && start.follows_others() {
                backend.join(stream, main)?;
            }
            streams[step.lane as usize] = Some(stream);
        }
    }
    for (at, step) in steps.iter().enumerate() {
        proceed()?;
        let (op, stream) = (plan.shape.op(step.op), streams[step.lane as usize].unwrap_or(main));
        for &wait in &step.waits {
            let (waits_left, event) = &mut events.of_step[wait as usize - first];
            event.as_ref().map_or(Ok(()), |event| backend.wait(stream, event))?;
            *waits_left -= 1;
            event
                .take_if(|_| *waits_left == 0)
                .into_iter()
                .for_each(|event| backend.recycle(event));
        }
        for index in 0..resolve::command_count(op) {
            // SAFETY: passed on from the caller. Loading checked the command.
            unsafe { start.enqueue(stream, resolver.command(op, index), &op.label) }?;
        }
        if events.of_step[at].0 > 0 {
            events.of_step[at].1 = Some(backend.record(stream)?);
        }
    }
    streams
        .into_iter()
        .flatten()
        .filter(|&side| side != main)
        .try_for_each(|side| backend.join(main, side))
}
