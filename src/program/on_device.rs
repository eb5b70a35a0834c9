//! Submits a segment to the device: as a CUDA Graph, on streams, or one op at a time in debug mode.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::inputs::Inputs;
use super::probe::Probe;
use super::replay::{GraphCache, Key, Recorder};
use super::resolve::Resolver;
use super::run_state::RunState;
use super::segment::LoadedSegment;
use super::submitter::{Submitter, poison};
use super::{sending, snapshot, streams};
use crate::backend::{Origin, StreamId};
use crate::base::byte_rect::ByteRect;
use crate::base::error::{Label, Name, Result};
use crate::profile::ReplayMiss;
use crate::program::ranks::WatchdogGuard;
use crate::runtime::lasting::Effect;
use crate::runtime::measure::now_us;
use crate::runtime::memory::make_room;
use crate::runtime::reactor::{Ending, GatedMemory, Pace, Start, Work};

/// The most that is put on streams without going to a worker thread: about 100 µs of work.
const MAX_QUICK_COMMANDS: usize = 16;

pub(super) struct OnDevice {
    pub run_state: Arc<RunState>,
    pub segment: usize,
    /// Held while the segment has collectives on the device.
    pub watchdog: Option<WatchdogGuard>,
}

/// How a segment reaches the device.
enum Method {
    /// By one launch of the recording with this key.
    Replay(Key),
    /// Dispatch by dispatch. The recorder is started afterwards.
    Streams(ReplayMiss, Option<Box<Recorder>>),
}

impl Method {
    fn miss(&self) -> Option<ReplayMiss> {
        if let Self::Streams(miss, _) = self { Some(*miss) } else { None }
    }
}

impl OnDevice {
    fn loaded(&self) -> &LoadedSegment {
        &self.run_state.program.segments[self.segment]
    }

    fn is_sending(&self) -> bool {
        self.run_state.program.first_op(self.segment).is_sending_loop()
    }

    /// How many commands are submitted, counting the marks of a measured run.
    fn commands(&self) -> usize {
        self.loaded().commands * if self.run_state.measured.is_some() { 3 } else { 1 }
    }

    fn is_quick_on_streams(&self) -> bool {
        let is_resident =
            || !self.run_state.program.regions.of(self.run_state.instance()).is_empty();
        self.commands() <= MAX_QUICK_COMMANDS
            && (self.commands() + self.loaded().tasks <= MAX_QUICK_COMMANDS || is_resident())
            && !self.loaded().has_raw_call
            && !self.loaded().has_loop
            && !self.loaded().has_device_length
    }

    /// Why the run cannot be replayed, whatever recordings there are. A segment is recorded from its
    /// second run, but one with a loop for its first.
    fn sure_miss(&self) -> Option<ReplayMiss> {
        let loaded = self.loaded();
        let is_first = !loaded.has_loop && !loaded.has_run.load(Relaxed);
        (self.run_state.is_debugged.then_some(ReplayMiss::Debug))
            .or(loaded.never_replays)
            .or(is_first.then_some(ReplayMiss::FirstRun))
    }

    /// Whether the run waits for its recording. Only a recording keeps a loop on the device, which is
    /// worth the wait unless the loop's shapes keep changing. NCCL needs all ranks to replay alike.
    fn waits_for_recording(&self, cache: &GraphCache) -> bool {
        self.loaded().has_collective || (self.loaded().has_loop && cache.is_empty())
    }

    /// Chooses how to submit the segment, and prepares the recording for a replay. Returns `None` if
    /// that needs a worker thread and this is not one.
    fn choose_method(
        &self,
        cache: &mut GraphCache,
        start: &Start<'_>,
        probe: Option<&Arc<Probe>>,
    ) -> Result<Option<Method>> {
        let (run_state, loaded) = (&*self.run_state, self.loaded());
        let find = |cache: &mut GraphCache| -> Result<Option<Key>> {
            let Some(variation) = loaded.variation.get() else { return Ok(None) };
            let key = variation.key(&run_state.inputs, run_state.lent_arena());
            Ok(cache.prepare(&key, run_state, variation)?.then_some(key))
        };
        let key =
            || loaded.variation.get().map(|it| it.key(&run_state.inputs, run_state.lent_arena()));
        let sure_miss = self.sure_miss().or(cache.is_declined.then_some(ReplayMiss::Declined));
        if sure_miss.is_none() {
            if !start.may_block() && key().is_some_and(|key| !cache.is_quick(&key, self.commands()))
            {
                return Ok(None);
            } else if let Some(key) = find(cache)? {
                return Ok(Some(Method::Replay(key)));
            }
        }
        let hurries = run_state.program.plan.0.options.waits_for_recordings && sure_miss.is_none();
        if !start.may_block() && (hurries || !self.is_quick_on_streams()) {
            return Ok(None);
        }
        if matches!(sure_miss, None | Some(ReplayMiss::FirstRun)) {
            cache.note_inputs(&run_state.inputs);
        }
        let must_wait = self.waits_for_recording(cache);
        let admit = || {
            if loaded.has_collective {
                Ok(())
            } else {
                cache.admit(key().as_ref(), loaded.commands)
            }
        };
        if let Err(miss) = sure_miss.map_or_else(admit, Err) {
            return Ok(Some(Method::Streams(miss, None)));
        }
        if must_wait {
            // Each word that turns out to differ would mean another wait.
            let inputs = &run_state.inputs;
            let batch = self.is_sending().then_some(inputs.batch_index());
            cache.widen((0..inputs.parameters().len()).chain(batch), inputs);
        }
        let recorder = Recorder::new(run_state, self.segment, probe, cache);
        if !must_wait && !hurries {
            return Ok(Some(Method::Streams(ReplayMiss::Recording, Some(Box::new(recorder)))));
        }
        recorder.run(cache)?;
        Ok(Some(find(cache)?.map_or(Method::Streams(ReplayMiss::Declined, None), Method::Replay)))
    }

    /// Enqueues the segment once.
    ///
    /// # Safety
    /// The run keeps its memory and the probe until it has finished. `method` has been chosen from
    /// `cache` for these inputs, but for their batch.
    unsafe fn submit(
        &self,
        start: &mut Start<'_>,
        main: StreamId,
        (method, cache): (&Method, &mut GraphCache),
        probe: Option<&Probe>,
        inputs: &Inputs,
    ) -> Result<()> {
        let (run_state, loaded) = (&*self.run_state, self.loaded());
        if let Method::Replay(key) = method {
            run_state.note_started(self.segment, loaded.dispatches.len());
            // SAFETY: the cache has found the recording for this run, whose memory the caller keeps.
            let counter = unsafe { cache.get(key).launch(main, inputs, start.first_error()) }?;
            start.ends_with(counter);
            return Ok(());
        }
        if loaded.has_device_length && start.follows_others() {
            // An earlier segment may still have to set a length.
            start.backend().synchronize(main)?;
            run_state.device_failure()?;
        }
        let snapshot = loaded.snapshot_bytes.and_then(|_| run_state.snapshot_address(self.segment));
        let (stamps, snapshot) = (probe.map(Probe::task_stamps), snapshot.unwrap_or(0));
        let resolver = Resolver { inputs, stamps, snapshot, ..run_state.resolver() };
        let submitter = Submitter { run_state, resolver, probe, segment: self.segment, device: 0 };
        // SAFETY: the caller keeps the memory, and loading has checked the commands.
        unsafe {
            match run_state.is_debugged {
                true => self.one_at_a_time(start, main, submitter),
                // Closures may share a library's handle.
                false => streams::submit(
                    start,
                    main,
                    submitter,
                    &loaded.dispatches,
                    !loaded.has_raw_call,
                ),
            }
        }
    }

    /// Runs a segment that is a sending loop to its end, with the probe's marks round all its batches.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn submit_in_batches(
        &self,
        start: &mut Start<'_>,
        main: StreamId,
        (method, cache): (&Method, &mut GraphCache),
        probe: Option<&Probe>,
    ) -> Result<()> {
        let (run_state, dispatch) = (&*self.run_state, &self.loaded().dispatches[0]);
        let (op, device) = (
            &run_state.program.first_op(self.segment).label,
            &run_state.program.devices[dispatch.device],
        );
        let mark = |start: &mut Start<'_>, command| {
            let origin =
                Origin { first_error: start.first_error(), op, priority: 0, is_early: false };
            let stream = start.side_stream(&device.reactor)?;
            // SAFETY: a mark writes only a cell of the probe, which the caller keeps.
            unsafe { device.backend().enqueue(stream, command, origin) }?;
            start.backend().join(main, (device.backend(), stream))
        };
        // Earlier segments may yet set the number of turns, or fail.
        start.backend().synchronize(main)?;
        probe.map_or(Ok(()), |probe| mark(start, probe.start(0, false)))?;
        start.backend().synchronize(main)?;
        let submit = |inputs: &Inputs| {
            start.release_side_streams();
            // SAFETY: the caller's promises hold for each batch.
            unsafe { self.submit(start, main, (method, cache), None, inputs) }
        };
        sending::run(run_state, dispatch, main, method.miss().is_none(), submit)?;
        start.ends_with(None);
        probe.map_or(Ok(()), |probe| mark(start, probe.end(0)))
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

    /// Whether any thread may try to submit the segment. `start` finds out the rest.
    fn is_quick(&self) -> bool {
        let lacks_probe =
            || self.run_state.instance().segments[self.segment].lock().probe.is_none();
        if self.run_state.is_debugged
            || self.is_sending()
            || (self.run_state.measured.is_some() && lacks_probe())
        {
            return false;
        }
        self.sure_miss().is_none() || self.is_quick_on_streams()
    }
}

impl Work for OnDevice {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.is_quick())
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        let is_first = self.run_state.program.is_chain && self.segment == 0;
        if (is_first || !self.loaded().slot_uses.is_empty())
            && !self.run_state.may_start(start, Effect::Contained)?
        {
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
        run_state.mark_started(self.segment)?;
        if !snapshot::has_memory(run_state, self.segment, start) {
            return Ok(());
        }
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
        let probe = run_state.measured.as_ref().and(cache.probe.clone());
        let measuring = run_state.measured.as_ref().zip(probe.as_ref());
        let since_us = measuring.map_or(0.0, |_| now_us());
        let recorded_probe = probe.as_ref().filter(|_| !self.is_sending());
        let cache = cache.graphs(recorded_probe.is_some());
        let Some(method) = self.choose_method(cache, start, recorded_probe)? else {
            start.retry_on_worker();
            return Ok(());
        };
        let miss = method.miss();
        if miss.is_some()
            && start.may_block()
            && (loaded.has_raw_call || !loaded.has_run.load(Relaxed))
        {
            run_state.program.devices.iter().try_for_each(|device| make_room(device.backend()))?;
        }
        loaded.has_run.store(true, Relaxed);
        miss.map_or(&runtime.replayed, |miss| &runtime.on_streams[miss as usize])
            .fetch_add(1, Relaxed);
        measuring.inspect(|(measured, probe)| measured.begin(self.segment, probe, miss));

        let main = start.main_stream(None)?;
        if loaded.is_upload {
            start.take_turn(run_state.program.uploads.get_or_init(Arc::default))?;
        }
        // SAFETY: the run holds the frame, the instance with its probe, and the claims until it has
        // finished, and leaks them if that is not proven.
        unsafe {
            match self.is_sending() {
                true => self.submit_in_batches(start, main, (&method, cache), probe.as_deref())?,
                false => {
                    self.submit(start, main, (&method, cache), probe.as_deref(), &run_state.inputs)?
                }
            }
            if let Some((measured, probe)) = measuring {
                if probe.close(start, main)? {
                    start.ends_with(None);
                }
                let arena =
                    run_state.program.first_arena.load(Relaxed) + run_state.instance().number;
                measured.submitted(self.segment, since_us, arena);
            }
        }
        // Submitting has waited for the device, so little may be left to wait for.
        let has_waited = loaded.has_loop || loaded.has_device_length || run_state.is_debugged;
        if self.is_sending() || (miss.is_some() && has_waited) {
            start.expect(std::time::Duration::ZERO);
        }
        if let Method::Streams(_, Some(recorder)) = method {
            recorder.spawn(cache);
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
        run_state.submission_ended(Some(self.segment), &mut ending);
        if run_state.program.is_chain && self.segment + 1 == run_state.program.segments.len() {
            run_state.finish(ending.ready);
        }
    }

    fn add_gated(&self, gated: &mut GatedMemory) {
        self.run_state.add_gated(gated);
    }
}
