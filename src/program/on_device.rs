//! The work of a segment that runs on the device: replayed, on streams, or one op at a time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::graph_cache::{Found, GraphCache};
use super::probe::Probe;
use super::replay::SegmentGraph;
use super::resolve::Resolver;
use super::run_state::RunState;
use super::segment::LoadedSegment;
use super::streams;
use super::submitter::{Submitter, poison};
use crate::backend::{Origin, StreamId};
use crate::base::byte_rect::ByteRect;
use crate::base::error::{Label, Name, Result};
use crate::program::ranks::WatchdogGuard;
use crate::runtime::measure::now_us;
use crate::runtime::memory::make_room;
use crate::runtime::reactor::{Ending, Pace, Stalled, Start, Work};

// What a caller may submit itself: about 100 µs of work.
const MAX_QUICK_COMMANDS: usize = 16;
const MAX_QUICK_UPDATES: usize = 64;
const MAX_QUICK_NODES: usize = 4096;

pub(super) struct OnDevice {
    pub run_state: Arc<RunState>,
    pub segment: usize,
    /// Whether it is the run's only task.
    pub is_whole_run: bool,
    /// Kept while it has collectives on the device.
    pub watchdog: Option<WatchdogGuard>,
}

impl OnDevice {
    fn part(&self) -> &LoadedSegment {
        &self.run_state.program.parts[self.segment]
    }

    fn resolver(&self, probe: Option<&Probe>) -> Resolver<'_> {
        Resolver { stamps: probe.map(Probe::task_stamps), ..self.run_state.resolver() }
    }

    /// With the marks of a measured run.
    fn commands(&self) -> usize {
        self.part().commands * if self.run_state.measured.is_some() { 3 } else { 1 }
    }

    fn is_quick_on_streams(&self) -> bool {
        self.commands() <= MAX_QUICK_COMMANDS && !self.part().has_raw_call && !self.part().has_loop
    }

    /// A loop stays on the device only in a recording, so that is made for its first run.
    fn is_worth_recording(&self) -> bool {
        let part = self.part();
        part.can_replay
            && !self.run_state.is_debugged
            && (part.has_loop || part.has_run.load(Relaxed))
    }

    /// Whether the latest recording is ready for this run, or `None` if that takes a worker.
    fn prepare(
        &self,
        graph_cache: &mut GraphCache,
        start: &Start<'_>,
        probe: Option<&Probe>,
    ) -> Result<Option<bool>> {
        let (resolver, dispatches) = (self.resolver(probe), &self.part().dispatches);
        let on_streams = (start.may_block() || self.is_quick_on_streams()).then_some(false);
        if graph_cache.is_declined || !self.is_worth_recording() {
            return Ok(on_streams);
        }
        let allocations = &|| self.run_state.allocations();
        match graph_cache.find(resolver, dispatches, allocations)? {
            Found::Ready => Ok(Some(true)),
            Found::Missed(key) if !self.part().has_loop => {
                Ok(on_streams.inspect(|_| graph_cache.miss(key)))
            }
            _ if !start.may_block() => Ok(None),
            Found::Wanted(key) | Found::Missed(key) => {
                make_room(start.backend())?;
                let recorded =
                    SegmentGraph::new(start.backend(), resolver, dispatches, probe, allocations)?;
                graph_cache.keep(key, recorded);
                Ok(Some(!graph_cache.is_declined))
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
        let _alone = self.run_state.program.runtime.debugging.lock();
        start.backend().synchronize(main)?;
        let others = self.run_state.program.devices[1..]
            .iter()
            .map(|device| start.side_stream(&device.reactor));
        let streams = [Ok(main)].into_iter().chain(others).collect::<Result<Vec<_>>>()?;
        if !self.run_state.has_poisoned.swap(true, Relaxed) {
            let (resolver, op) =
                (submitter.resolver, &Label { name: Name::Fixed("poison"), location: None });
            let origin =
                Origin { first_error: start.first_error(), op, priority: 0, is_early: false };
            for (device, &stream) in streams.iter().enumerate() {
                let (backend, arena) = (
                    submitter.on(device).backend(),
                    ByteRect::line(resolver.arenas[device], resolver.plan.schedule.arenas[device]),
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
        let (mut held, is_measured) = (
            self.run_state.held().segments[self.segment].lock(),
            self.run_state.measured.is_some(),
        );
        if self.run_state.is_debugged || (is_measured && held.probe.is_none()) {
            return false;
        }
        let graph_cache = &mut held.graph_cache[usize::from(is_measured)];
        let is_on_streams = graph_cache.is_declined || !self.is_worth_recording();
        match graph_cache.latest() {
            _ if is_on_streams => self.is_quick_on_streams(),
            None => false,
            Some(latest) => {
                self.commands() <= MAX_QUICK_NODES
                    && (self.part().varying <= MAX_QUICK_UPDATES
                        || latest.is_current(&self.run_state.inputs))
            }
        }
    }
}

impl Work for OnDevice {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.is_quick())
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        if self.is_whole_run && !self.run_state.may_start(start)? {
            return Ok(());
        }
        if let Some(ranks) =
            self.run_state.program.ranks.as_ref().filter(|_| self.part().has_collective)
        {
            ranks.link.failure().result()?;
            self.watchdog.get_or_insert_with(|| ranks.watchdog());
        }
        let (run_state, part, runtime) =
            (&*self.run_state, self.part(), &self.run_state.program.runtime);
        let _span = run_state.span.enter();
        run_state.mark_started()?;
        start.expect(part.duration.get());
        let held = &mut *run_state.held().segments[self.segment].lock();
        if let Some(measured) = run_state.measured.as_ref().filter(|_| held.probe.is_none()) {
            let since_us = now_us();
            match runtime.reactor.stop_on_fault(Probe::new(&run_state.program, &part.dispatches)) {
                Ok(probe) => held.probe = Some(Arc::new(probe)),
                Err(error) => measured.reading.first_error.fail(error),
            }
            if run_state.program.is_first_alone(self.segment) {
                measured.discount(since_us);
            }
        }
        let measuring = run_state.measured.as_ref().zip(held.probe.as_ref());
        let (probe, since_us) = (measuring.map(|it| &**it.1), measuring.map_or(0.0, |_| now_us()));
        let graph_cache = &mut held.graph_cache[usize::from(probe.is_some())];
        let Some(is_replayed) = self.prepare(graph_cache, start, probe)? else {
            start.retry_on_worker();
            return Ok(());
        };
        if !is_replayed && start.may_block() && (part.has_raw_call || !part.has_run.load(Relaxed)) {
            run_state.program.devices.iter().try_for_each(|device| make_room(device.backend()))?;
        }
        part.has_run.store(true, Relaxed);
        (if is_replayed { &runtime.replayed } else { &runtime.on_streams }).fetch_add(1, Relaxed);
        measuring.inspect(|(measured, probe)| measured.begin(self.segment, probe, is_replayed));

        let (main, submitter) = (
            start.main_stream(None)?,
            Submitter {
                run_state,
                resolver: self.resolver(probe),
                probe,
                segment: self.segment,
                device: 0,
            },
        );
        // SAFETY: rule 1: the flight holds the frame, the instance and the claims until it lands.
        unsafe {
            match graph_cache.latest() {
                Some(recorded) if is_replayed => {
                    run_state.note_started(self.segment, part.dispatches.len());
                    start.ends_with(recorded.recording.launch(main, start.first_error())?)
                }
                _ if run_state.is_debugged => self.one_at_a_time(start, main, submitter)?,
                // Closures may share a library's handle.
                _ => streams::submit(start, main, submitter, &part.dispatches, !part.has_raw_call)?,
            }
            if let Some((measured, probe)) = measuring {
                if probe.close(start, main)? {
                    start.ends_with(None);
                }
                measured.submitted(self.segment, since_us, run_state.held().number);
            }
        }
        // The device has had its time, and little may be left to wait for.
        if !is_replayed && (part.has_loop || run_state.is_debugged) {
            start.expect(std::time::Duration::ZERO);
        }
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        let run_state = &self.run_state;
        // NCCL's kernels end early when they are aborted, as if they had done their work.
        if let Some(ranks) = run_state.program.ranks.as_ref().filter(|_| self.watchdog.is_some()) {
            ending.first_error.note(ranks.link.failure().result());
        }
        if ending.took.is_some() {
            ending.first_error.note(run_state.device_failure());
        }
        if let Some(took) =
            ending.took.filter(|_| !ending.first_error.has_failed() && !run_state.is_debugged)
        {
            self.part().duration.learn(took);
        }
        if let Some(measured) = &run_state.measured {
            measured.read(&run_state.program, self.segment, || {
                (run_state.resolver(), run_state.status())
            });
        }
        run_state.part_ended(&mut ending);
        if self.is_whole_run {
            run_state.finish(ending.ready);
        }
    }

    fn stall(&self, stalled: &mut Stalled) {
        self.run_state.stall(stalled);
    }
}
