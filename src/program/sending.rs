//! Runs a loop that sends values to the host, from a worker thread.
//!
//! The loop is a segment of its own, and is submitted again and again for a *batch* of turns: as many
//! as its channels' buffers are sure to hold. Meanwhile the worker moves values from those buffers to
//! the mailboxes. It starts a batch only when each receiver has nearly caught up, so memory is
//! bounded, and the device never waits for the host.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::dispatch::Dispatch;
use super::inputs::Inputs;
use super::receiver::Mailbox;
use super::run_state::RunState;
use crate::backend::{ABANDONED, StreamId};
use crate::base::error::Result;
use crate::graph::{Body, CHANNEL_HEADER};

/// The worker sleeps for an eighth of the time since the last value, within this range.
const MIN_SLEEP: Duration = Duration::from_micros(10);
const MAX_SLEEP: Duration = Duration::from_millis(2);
/// How often a paused loop checks whether its run has been stopped.
const CHECK_EVERY: Duration = Duration::from_millis(2);

/// A channel's buffer in the frame, and where its values go.
struct Outlet<'a> {
    address: u64,
    capacity: u64,
    /// How many of the bytes in the buffer have been moved.
    moved: u64,
    mailbox: &'a Mailbox,
}

impl Outlet<'_> {
    /// The count of bytes, and the address of the failure word.
    fn header(&self) -> &[AtomicU64; 2] {
        // SAFETY: the run holds the frame, whose buffers are aligned, and the host accesses these two
        // words only as atomics.
        unsafe { &*with_exposed_provenance_mut(self.address as usize) }
    }

    /// Returns true if there were new values.
    fn forward(&mut self) -> bool {
        let count = self.header()[0].load(Ordering::Acquire);
        let (start, len) = (self.address + CHANNEL_HEADER + self.moved, count - self.moved);
        if len > 0 {
            // SAFETY: the device has written all that it has counted, and writes only further on.
            self.mailbox.put(unsafe {
                std::slice::from_raw_parts(with_exposed_provenance(start as usize), len as usize)
            });
        }
        self.moved = count;
        len > 0
    }
}

/// Runs all turns of the loop, once all that it follows has ended. `submit` enqueues it once on `stream`, for the batch in the inputs that
/// it is given. With `is_replayed` the device makes many turns at a time. Blocks.
pub(super) fn run(
    run_state: &RunState,
    dispatch: &Dispatch,
    stream: StreamId,
    is_replayed: bool,
    mut submit: impl FnMut(&Inputs) -> Result<()>,
) -> Result<()> {
    let (resolver, runtime) = (run_state.resolver(), &run_state.program.runtime);
    let (op, backend) = (resolver.op(dispatch), runtime.backend());
    let Body::Loop(looped) = &op.body else { unreachable!("only a loop sends") };
    let status = resolver.status.expect("a plan with a loop has a status");
    let number = resolver.plan.loop_number(dispatch.ops[0]).expect("the op is a loop");
    let (mut outlets, mut batch) = (Vec::new(), if is_replayed { u64::MAX } else { 1 });
    for traffic in &looped.traffic {
        let access = &op.accesses[traffic.access];
        let (rect, mailbox) = (resolver.rect(access), run_state.mailbox(access.key));
        let capacity = rect.bytes - CHANNEL_HEADER;
        batch = batch.min(capacity.checked_div(traffic.max_bytes).unwrap_or(u64::MAX));
        outlets.push(Outlet { address: rect.start, capacity, moved: 0, mailbox });
    }
    let (max_turns, mut inputs) =
        (looped.turns.at(&|length| resolver.length(length)), run_state.inputs.clone());
    let (mut done, batch_index) = (0, inputs.batch_index());
    // As on the device, the first turn is always made: later ops count on what it writes.
    while done < max_turns
        && (done == 0 || status.requests() & resolver.stops_on(dispatch) & ABANDONED == 0)
    {
        for outlet in &mut outlets {
            while !outlet.mailbox.wait_for_room(outlet.capacity as usize, CHECK_EVERY) {
                run_state.proceed().and(runtime.reactor.ensure_open())?;
                if run_state.mailboxes.iter().any(|it| it.is_starved()) {
                    outlet.mailbox.close_if_left();
                }
            }
            outlet.moved = 0;
            outlet.header()[0].store(0, Ordering::Release);
            outlet.header()[1]
                .store(if dispatch.can_fail { status.address } else { 0 }, Ordering::Release);
        }
        run_state.proceed().and_then(|()| run_state.device_failure())?;
        let allowed = batch.min(max_turns - done);
        inputs.words[batch_index] = allowed;
        status.set_turns(status.turns_address(number), 0);
        let ended = submit(&inputs).and_then(|()| match is_replayed {
            true => forward_until_idle(&mut outlets, || backend.query(stream)),
            false => backend.synchronize(stream),
        });
        outlets.iter_mut().for_each(|outlet| _ = outlet.forward());
        let made = status.turns(number);
        done += made;
        status.set_turns(status.turns_address(number), done);
        ended?;
        if made < allowed {
            break;
        }
    }
    Ok(())
}

fn forward_until_idle(
    outlets: &mut [Outlet<'_>],
    is_idle: impl Fn() -> Result<bool>,
) -> Result<()> {
    let mut last_value = Instant::now();
    while !is_idle()? {
        std::thread::sleep((last_value.elapsed() / 8).clamp(MIN_SLEEP, MAX_SLEEP));
        if outlets.iter_mut().fold(false, |any, outlet| outlet.forward() | any) {
            last_value = Instant::now();
        }
    }
    Ok(())
}
