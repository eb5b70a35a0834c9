//! Submits a segment to the device: as a CUDA Graph, on streams, or one op at a time in debug mode.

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
use crate::runtime::reactor::{Ending, GatedMemory, Pace, Start, Work};

// The most that is submitted without going to a worker thread: about 100 µs of work.
const MAX_QUICK_COMMANDS: usize = 16;
const MAX_QUICK_UPDATES: usize = 64;
const MAX_QUICK_NODES: usize = 4096;

pub(super) struct OnDevice {
    pub run_state: Arc<RunState>,
    pub segment: usize,
    /// Whether this is the run's only submission, which then also starts and finishes the run.
    pub is_whole_run: bool,
    /// Held while the segment has collectives on the device.
    pub watchdog: Option<WatchdogGuard>,
}

/// How a segment reaches the device.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// By one launch of [`GraphCache::latest`].
    Replay,
    /// Dispatch by dispatch.
    Streams,
}

impl OnDevice {
    fn loaded(&self) -> &LoadedSegment {
        &self.run_state.program.segments[self.segment]
    }

    fn resolver(&self, probe: Option<&Probe>) -> Resolver<'_> {
        Resolver { stamps: probe.map(Probe::task_stamps), ..self.run_state.resolver() }
    }

    /// How many commands are submitted, counting the marks of a measured run.
    fn commands(&self) -> usize {
        self.loaded().commands * if self.run_state.measured.is_some() { 3 } else { 1 }
    }

    fn is_quick_on_streams(&self) -> bool {
        self.commands() <= MAX_QUICK_COMMANDS
            && !self.loaded().has_raw_call
            && !self.loaded().has_loop
    }

    /// A segment is recorded from its second run. One with a loop is recorded for its first, as
    /// only a CUDA Graph keeps the loop on the device.
    fn is_worth_recording(&self) -> bool {
        let loaded = self.loaded();
        loaded.can_replay
            && !self.run_state.is_debugged
            && (loaded.has_loop || loaded.has_run.load(Relaxed))
    }

    /// Chooses how to submit the segment, and updates or builds the recording for a replay. Returns
    /// `None` if that needs a worker thread and this is not one.
    fn choose_method(
        &self,
        graph_cache: &mut GraphCache,
        start: &Start<'_>,
        probe: Option<&Probe>,
    ) -> Result<Option<Method>> {
        let (resolver, dispatches) = (self.resolver(probe), &self.loaded().dispatches);
        let on_streams =
            (start.may_block() || self.is_quick_on_streams()).then_some(Method::Streams);
        if graph_cache.is_declined || !self.is_worth_recording() {
            return Ok(on_streams);
        }
        let allocations = &|| self.run_state.allocations();
        match graph_cache.find(resolver, dispatches, allocations)? {
            Found::Ready => Ok(Some(Method::Replay)),
            Found::Missed(key) if !self.loaded().has_loop => {
                Ok(on_streams.inspect(|_| graph_cache.miss(key)))
            }
            _ if !start.may_block() => Ok(None),
            Found::Wanted(key) | Found::Missed(key) => {
                make_room(start.backend())?;
                let segment_graph =
                    SegmentGraph::new(start.backend(), resolver, dispatches, probe, allocations)?;
                graph_cache.keep(key, segment_graph);
                Ok(Some(if graph_cache.is_declined { Method::Streams } else { Method::Replay }))
            }
        }
    }

    /// Debug mode: poisons the arenas, and then waits for each dispatch before submitting the next.
    ///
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
                // SAFETY: the run holds the arena, and none of its ops has used it yet.
                unsafe { backend.enqueue(stream, poison(arena), origin) }?;
                backend.synchronize(stream)?;
            }
        }
        let mut dispatches = self.loaded().dispatches.iter().enumerate();
        // SAFETY: the caller keeps the submitter's memory alive, and each dispatch ends before the
        // next starts.
        dispatches.try_for_each(|(at, it)| unsafe {
            submitter.on(it.device).submit(streams[it.device], at, it)
        })
    }

    /// Whether any thread may submit the segment: it takes little time, and cannot block.
    fn is_quick(&self) -> bool {
        let mut cache = self.run_state.instance().segments[self.segment].lock();
        let is_measured = self.run_state.measured.is_some();
        if self.run_state.is_debugged || (is_measured && cache.probe.is_none()) {
            return false;
        }
        let graph_cache =
            if is_measured { &mut cache.measured_graphs } else { &mut cache.plain_graphs };
        let is_on_streams = graph_cache.is_declined || !self.is_worth_recording();
        match graph_cache.latest() {
            _ if is_on_streams => self.is_quick_on_streams(),
            None => false,
            Some(latest) => {
                self.commands() <= MAX_QUICK_NODES
                    && (self.loaded().varying <= MAX_QUICK_UPDATES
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
            self.run_state.program.ranks.as_ref().filter(|_| self.loaded().has_collective)
        {
            ranks.link.failure().result()?;
            self.watchdog.get_or_insert_with(|| ranks.watchdog());
        }
        let (run_state, loaded, runtime) =
            (&*self.run_state, self.loaded(), &self.run_state.program.runtime);
        let _span = run_state.span.enter();
        run_state.mark_started()?;
        start.expect(loaded.duration.get());
        let cache = &mut *run_state.instance().segments[self.segment].lock();
        if let Some(measured) = run_state.measured.as_ref().filter(|_| cache.probe.is_none()) {
            let since_us = now_us();
            let program = &run_state.program;
            let probe = Probe::new(&program.devices, &program.plan.0.graph, &loaded.dispatches);
            match runtime.reactor.stop_on_fault(probe) {
                Ok(probe) => cache.probe = Some(Arc::new(probe)),
                Err(error) => measured.reading.first_error.fail(error),
            }
            if run_state.program.precedes_all_others(self.segment) {
                measured.discount(since_us);
            }
        }
        let measuring = run_state.measured.as_ref().zip(cache.probe.as_ref());
        let (probe, since_us) = (measuring.map(|it| &**it.1), measuring.map_or(0.0, |_| now_us()));
        let graph_cache =
            if probe.is_some() { &mut cache.measured_graphs } else { &mut cache.plain_graphs };
        let Some(method) = self.choose_method(graph_cache, start, probe)? else {
            start.retry_on_worker();
            return Ok(());
        };
        let is_replayed = method == Method::Replay;
        if !is_replayed
            && start.may_block()
            && (loaded.has_raw_call || !loaded.has_run.load(Relaxed))
        {
            run_state.program.devices.iter().try_for_each(|device| make_room(device.backend()))?;
        }
        loaded.has_run.store(true, Relaxed);
        (if is_replayed { &runtime.replayed } else { &runtime.on_streams }).fetch_add(1, Relaxed);
        measuring.inspect(|(measured, probe)| measured.begin(self.segment, probe, is_replayed));

        let main = start.main_stream(None)?;
        let resolver = self.resolver(probe);
        let submitter = Submitter { run_state, resolver, probe, segment: self.segment, device: 0 };
        // SAFETY: the run holds the frame, the instance with its probe, and the claims until it has
        // finished, and leaks them if that is not proven. Loading has checked the commands.
        unsafe {
            match graph_cache.latest() {
                Some(segment_graph) if is_replayed => {
                    run_state.note_started(self.segment, loaded.dispatches.len());
                    start.ends_with(segment_graph.exec.launch(main, start.first_error())?)
                }
                _ if run_state.is_debugged => self.one_at_a_time(start, main, submitter)?,
                // Closures may share a library's handle.
                _ => streams::submit(
                    start,
                    main,
                    submitter,
                    &loaded.dispatches,
                    !loaded.has_raw_call,
                )?,
            }
            if let Some((measured, probe)) = measuring {
                if probe.close(start, main)? {
                    start.ends_with(None);
                }
                measured.submitted(self.segment, since_us, run_state.instance().number);
            }
        }
        // Submitting has waited for the device, so little may be left to wait for.
        if !is_replayed && (loaded.has_loop || run_state.is_debugged) {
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
            self.loaded().duration.learn(took);
        }
        if let Some(measured) = &run_state.measured {
            measured.read(&run_state.program, self.segment, || {
                (run_state.resolver(), run_state.status())
            });
        }
        run_state.submission_ended(&mut ending);
        if self.is_whole_run {
            run_state.finish(ending.ready);
        }
    }

    fn add_gated(&self, gated: &mut GatedMemory) {
        self.run_state.add_gated(gated);
    }
}
