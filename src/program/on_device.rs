//! The work of a segment that runs on the device: replayed, on streams, or one op at a time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::flight::Flight;
use super::part::Part;
use super::probe::Probe;
use super::replay::Recorded;
use super::replays::{Found, Replays};
use super::resolve::Resolver;
use super::streams;
use super::submitter::{Submitter, poison};
use crate::backend::{Origin, StreamId};
use crate::base::error::{Label, Name, Result};
use crate::base::region::Region;
use crate::program::ranks::Vigil;
use crate::runtime::driver::{Ending, Pace, Stalled, Start, Work};
use crate::runtime::measure::now_us;
use crate::runtime::memory::make_room;

// What a caller may submit itself: about 100 µs of work.
const MOST_QUICK_COMMANDS: usize = 16;
const MOST_QUICK_UPDATES: usize = 64;
const MOST_QUICK_NODES: usize = 4096;

pub(super) struct OnDevice {
    pub flight: Arc<Flight>,
    pub segment: usize,
    /// Whether it is the run's only task.
    pub is_whole_run: bool,
    /// Kept while it has collectives on the device.
    pub vigil: Option<Vigil>,
}

impl OnDevice {
    fn part(&self) -> &Part {
        &self.flight.program.parts[self.segment]
    }

    fn resolver(&self, probe: Option<&Probe>) -> Resolver<'_> {
        Resolver { stamps: probe.map(Probe::task_stamps), ..self.flight.resolver() }
    }

    /// With the marks of a measured run.
    fn commands(&self) -> usize {
        self.part().commands * if self.flight.measured.is_some() { 3 } else { 1 }
    }

    fn is_quick_on_streams(&self) -> bool {
        self.commands() <= MOST_QUICK_COMMANDS && !self.part().has_raw_call && !self.part().has_loop
    }

    /// A loop stays on the device only in a recording, so that is made for its first run.
    fn is_worth_recording(&self) -> bool {
        let part = self.part();
        part.can_replay && !self.flight.is_debugged && (part.has_loop || part.has_run.load(Relaxed))
    }

    /// Whether the latest recording is ready for this run, or `None` if that takes a worker.
    fn prepare(
        &self,
        replays: &mut Replays,
        start: &Start<'_>,
        probe: Option<&Probe>,
    ) -> Result<Option<bool>> {
        let (resolver, dispatches) = (self.resolver(probe), &self.part().dispatches);
        let on_streams = (start.may_block() || self.is_quick_on_streams()).then_some(false);
        if replays.is_declined || !self.is_worth_recording() {
            return Ok(on_streams);
        }
        let allocations = &|| self.flight.allocations();
        match replays.find(resolver, dispatches, allocations)? {
            Found::Ready => Ok(Some(true)),
            Found::Missed(key) if !self.part().has_loop => {
                Ok(on_streams.inspect(|_| replays.miss(key)))
            }
            _ if !start.may_block() => Ok(None),
            Found::Wanted(key) | Found::Missed(key) => {
                make_room(start.backend())?;
                let recorded =
                    Recorded::new(start.backend(), resolver, dispatches, probe, allocations)?;
                replays.keep(key, recorded);
                Ok(Some(!replays.is_declined))
            }
        }
    }

    /// # Safety
    /// As for [`Submitter::submit`].
    unsafe fn one_at_a_time(
        &self,
        start: &mut Start<'_>,
        main: StreamId,
        submitter: Submitter<'_>,
    ) -> Result<()> {
        let _alone = self.flight.program.runtime.debugging.lock();
        start.backend().synchronize(main)?;
        let others =
            self.flight.program.devices[1..].iter().map(|device| start.side_stream(&device.driver));
        let streams = [Ok(main)].into_iter().chain(others).collect::<Result<Vec<_>>>()?;
        if !self.flight.has_poisoned.swap(true, Relaxed) {
            let (resolver, op) =
                (submitter.resolver, &Label { name: Name::Fixed("poison"), location: None });
            let origin = Origin { verdict: start.verdict(), op, priority: 0, is_early: false };
            for (device, &stream) in streams.iter().enumerate() {
                let (backend, arena) = (
                    submitter.on(device).backend(),
                    Region::line(resolver.arenas[device], resolver.plan.schedule.arenas[device]),
                );
                // SAFETY: the flight holds the arena, and none of its ops has used it yet.
                unsafe { backend.enqueue(stream, poison(arena), origin) }?;
                backend.synchronize(stream)?;
            }
        }
        let mut dispatches = self.part().dispatches.iter().enumerate();
        // SAFETY: passed on from the caller.
        dispatches.try_for_each(|(at, it)| unsafe {
            submitter.on(it.device).submit(streams[it.device], at, it)
        })
    }
}

impl OnDevice {
    fn is_quick(&self) -> bool {
        let (mut seated, is_measured) =
            (self.flight.seated().segments[self.segment].lock(), self.flight.measured.is_some());
        if self.flight.is_debugged || (is_measured && seated.probe.is_none()) {
            return false;
        }
        let replays = &mut seated.replays[usize::from(is_measured)];
        let is_on_streams = replays.is_declined || !self.is_worth_recording();
        match replays.latest() {
            _ if is_on_streams => self.is_quick_on_streams(),
            None => false,
            Some(latest) => {
                self.commands() <= MOST_QUICK_NODES
                    && (self.part().varying <= MOST_QUICK_UPDATES
                        || latest.is_current(&self.flight.inputs))
            }
        }
    }
}

impl Work for OnDevice {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.is_quick())
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        if self.is_whole_run && !self.flight.may_start(start)? {
            return Ok(());
        }
        if let Some(ranks) =
            self.flight.program.ranks.as_ref().filter(|_| self.part().has_collective)
        {
            ranks.link.failure().result()?;
            self.vigil.get_or_insert_with(|| ranks.vigil());
        }
        let (flight, part, runtime) = (&*self.flight, self.part(), &self.flight.program.runtime);
        let _span = flight.span.enter();
        flight.touch()?;
        start.expect(part.duration.get());
        let seated = &mut *flight.seated().segments[self.segment].lock();
        if let Some(measured) = flight.measured.as_ref().filter(|_| seated.probe.is_none()) {
            let since_us = now_us();
            match runtime.driver.noting(Probe::new(&flight.program, &part.dispatches)) {
                Ok(probe) => seated.probe = Some(Arc::new(probe)),
                Err(error) => measured.reading.verdict.fail(error),
            }
            if flight.program.is_first_alone(self.segment) {
                measured.discount(since_us);
            }
        }
        let measuring = flight.measured.as_ref().zip(seated.probe.as_ref());
        let (probe, since_us) = (measuring.map(|it| &**it.1), measuring.map_or(0.0, |_| now_us()));
        let replays = &mut seated.replays[usize::from(probe.is_some())];
        let Some(is_replayed) = self.prepare(replays, start, probe)? else {
            start.retry_on_worker();
            return Ok(());
        };
        if !is_replayed && start.may_block() && (part.has_raw_call || !part.has_run.load(Relaxed)) {
            flight.program.devices.iter().try_for_each(|device| make_room(device.backend()))?;
        }
        part.has_run.store(true, Relaxed);
        (if is_replayed { &runtime.replayed } else { &runtime.on_streams }).fetch_add(1, Relaxed);
        measuring.inspect(|(measured, probe)| measured.begin(self.segment, probe, is_replayed));

        let (main, submitter) = (
            start.main_stream(None)?,
            Submitter {
                flight,
                resolver: self.resolver(probe),
                probe,
                segment: self.segment,
                device: 0,
            },
        );
        // SAFETY: rule 1: the flight holds the frame, the seat and the claims until it lands.
        unsafe {
            match replays.latest() {
                Some(recorded) if is_replayed => {
                    flight.note_started(self.segment, part.dispatches.len());
                    start.ends_with(recorded.recording.launch(main, start.verdict())?)
                }
                _ if flight.is_debugged => self.one_at_a_time(start, main, submitter)?,
                // Closures may share a library's handle.
                _ => streams::submit(start, main, submitter, &part.dispatches, !part.has_raw_call)?,
            }
            if let Some((measured, probe)) = measuring {
                if probe.close(start, main)? {
                    start.ends_with(None);
                }
                measured.submitted(self.segment, since_us, flight.seated().number);
            }
        }
        // The device has had its time, and little may be left to wait for.
        if !is_replayed && (part.has_loop || flight.is_debugged) {
            start.expect(std::time::Duration::ZERO);
        }
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        let flight = &self.flight;
        // NCCL's kernels end early when they are aborted, as if they had done their work.
        if let Some(ranks) = flight.program.ranks.as_ref().filter(|_| self.vigil.is_some()) {
            ending.verdict.note(ranks.link.failure().result());
        }
        if ending.took.is_some() {
            ending.verdict.note(flight.device_failure());
        }
        if let Some(took) =
            ending.took.filter(|_| !ending.verdict.has_failed() && !flight.is_debugged)
        {
            self.part().duration.learn(took);
        }
        if let Some(measured) = &flight.measured {
            measured.read(&flight.program, self.segment, || (flight.resolver(), flight.status()));
        }
        flight.part_ended(&mut ending);
        if self.is_whole_run {
            flight.land(ending.ready);
        }
    }

    fn stall(&self, stalled: &mut Stalled) {
        self.flight.stall(stalled);
    }
}
