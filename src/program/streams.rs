//! Submits a segment op by op: each lane to a stream, each wait as an event.

use std::time::Duration;

use crate::base::lock::{Mutex, rank};
use crossbeam_utils::Backoff;
use smallvec::SmallVec;

use super::dispatch::Dispatch;
use super::submitter::Submitter;
use crate::backend::{Backend, Event, StreamId};
use crate::base::error::{Error, FirstError, Result};
use crate::runtime::reactor::{Start, cores};

/// A launch takes its thread about 4 µs, and starting a thread about twenty times that.
const DISPATCHES_PER_THREAD: usize = 128;

/// The streams of a segment's lanes, and the events between them.
struct Lanes<'a> {
    submitter: Submitter<'a>,
    dispatches: &'a [Dispatch],
    /// By lane, the device and the stream. `None` for a lane with no dispatches.
    streams: SmallVec<[Option<(usize, StreamId)>; 8]>,
    /// By dispatch.
    events: Vec<Mutex<EventSlot, { rank::STREAM }>>,
    /// The first error of any thread.
    outcome: FirstError,
}

/// The event that is recorded after a dispatch for which other lanes wait.
struct EventSlot {
    /// How many waits for the event are still to be enqueued.
    waits_left: u32,
    /// Set from when it is recorded until the last wait is enqueued.
    event: Option<Event>,
}

impl Drop for Lanes<'_> {
    fn drop(&mut self) {
        for (slot, dispatch) in self.events.drain(..).zip(self.dispatches) {
            if let Some(event) = slot.into_inner().event {
                self.submitter.on(dispatch.device).backend().recycle(event);
            }
        }
    }
}

/// A lane stays with one thread, so only the dispatches beside the longest are work for more.
fn threads_for(dispatches: &[Dispatch], lanes: usize) -> usize {
    if dispatches.len() < 2 * DISPATCHES_PER_THREAD {
        return 1;
    }
    let mut counts = vec![0; lanes];
    dispatches.iter().for_each(|dispatch| counts[dispatch.lane as usize] += 1);
    let beside = dispatches.len() - counts.into_iter().max().unwrap_or(0);
    (1 + beside / DISPATCHES_PER_THREAD).min(lanes).min(cores())
}

/// Enqueues all dispatches, and joins their streams back into `main`. With `may_share`, a long
/// segment's lanes are shared among threads.
///
/// # Safety
/// As for [`Submitter::submit`].
pub(super) unsafe fn submit(
    start: &mut Start<'_>,
    main: StreamId,
    submitter: Submitter<'_>,
    dispatches: &[Dispatch],
    may_share: bool,
) -> Result<()> {
    let backend = |device| submitter.on(device).backend();
    let mut lanes = Lanes {
        submitter,
        dispatches,
        streams: SmallVec::from_elem(
            None,
            dispatches.iter().map(|it| it.lane as usize + 1).max().unwrap_or(0),
        ),
        events: dispatches
            .iter()
            .map(|it| Mutex::new(EventSlot { waits_left: it.waiters, event: None }))
            .collect(),
        outcome: FirstError::default(),
    };
    // The main stream waits for earlier submissions. Lanes that start with no wait are forked from it.
    for (at, dispatch) in dispatches.iter().enumerate() {
        if lanes.streams[dispatch.lane as usize].is_none() {
            let (device, is_main) = (dispatch.device, at == 0 && dispatch.device == 0);
            let stream = if is_main {
                main
            } else {
                start.side_stream(&submitter.run_state.program.devices[device].reactor)?
            };
            if !is_main && dispatch.waits.is_empty() && start.follows_others() {
                backend(device).join(stream, (backend(0), main))?;
            }
            lanes.streams[dispatch.lane as usize] = Some((device, stream));
        }
    }

    let threads = if may_share { threads_for(dispatches, lanes.streams.len()) } else { 1 };
    // Each thread keeps to the order of the dispatches, so the earliest one left can always go.
    let share = |thread: usize| {
        let mut own =
            dispatches.iter().enumerate().filter(|(_, it)| it.lane as usize % threads == thread);
        // SAFETY: the caller keeps the submitter's memory alive, and the scope ends within this call.
        let submitted = own.try_for_each(|(at, dispatch)| unsafe { lanes.submit(at, dispatch) });
        lanes.outcome.note(submitted);
    };
    std::thread::scope(|scope| {
        for thread in 1..threads {
            let builder = std::thread::Builder::new().name("overlane-submit".into());
            lanes.outcome.note(
                builder
                    .spawn_scoped(scope, move || share(thread))
                    .map(drop)
                    .map_err(Error::no_thread),
            );
        }
        share(0);
    });
    lanes.outcome.result()?;
    lanes
        .streams
        .iter()
        .flatten()
        .filter(|&&side| side != (0, main))
        .try_for_each(|&(device, side)| backend(0).join(main, (backend(device), side)))
}

impl Lanes<'_> {
    /// Enqueues a dispatch's waits, the dispatch, and its event.
    ///
    /// # Safety
    /// As for [`Submitter::submit`]. The earlier dispatches of its lane have been enqueued.
    unsafe fn submit(&self, at: usize, dispatch: &Dispatch) -> Result<()> {
        self.outcome.result()?;
        let (device, stream) =
            self.streams[dispatch.lane as usize].expect("every lane in use has a stream");
        let submitter = self.submitter.on(device);
        dispatch.waits.iter().try_for_each(|&wait| self.wait(submitter.backend(), stream, wait))?;
        // SAFETY: the caller keeps the memory alive, and the stream now has the dispatch's waits.
        unsafe { submitter.submit(stream, at, dispatch) }?;
        if dispatch.waiters > 0 {
            let event = submitter.backend().record(stream)?;
            self.events[at].lock().event = Some(event);
        }
        Ok(())
    }

    /// Makes `stream` wait for the dispatch `earlier`. Spins until that one's event has been
    /// recorded, perhaps by another thread.
    fn wait(&self, backend: &dyn Backend, stream: StreamId, earlier: u32) -> Result<()> {
        let (backoff, maker) =
            (Backoff::new(), self.submitter.on(self.dispatches[earlier as usize].device).backend());
        loop {
            if let EventSlot { waits_left, event: slot @ Some(_) } =
                &mut *self.events[earlier as usize].lock()
            {
                slot.iter().try_for_each(|event| backend.wait(stream, event))?;
                *waits_left -= 1;
                slot.take_if(|_| *waits_left == 0).into_iter().for_each(|it| maker.recycle(it));
                return Ok(());
            }
            self.outcome.result()?;
            if backoff.is_completed() {
                std::thread::sleep(Duration::from_micros(20));
            } else {
                backoff.snooze();
            }
        }
    }
}
