//! Enqueues one dispatch on a stream: between its marks if it is timed, turn by turn if it is a
//! loop, and alone on the device in debug mode.

use std::time::{Duration, Instant};

use super::dispatch::Dispatch;
use super::probe::{Edge, Probe};
use super::resolve::{self, Level, Resolver};
use super::run_state::RunState;
use crate::backend::{ABANDONED, Backend, Command, Origin, StreamId, Turns};
use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::error::Result;
use crate::graph::{Body, Op, Variable};
use crate::kernel::Mode;
use crate::nvidia::nvtx;

/// A loop with no flag queues turns ahead of the device: about this much work, and no more turns than this.
const TIME_AHEAD: Duration = Duration::from_millis(1);
const MAX_TURNS_AHEAD: u64 = 256;

#[derive(Clone, Copy)]
pub(super) struct Submitter<'a> {
    pub run_state: &'a RunState,
    pub resolver: Resolver<'a>,
    pub probe: Option<&'a Probe>,
    pub segment: usize,
    /// The device that the stream belongs to.
    pub device: usize,
}

/// A fill with all ones, which is a NaN in every floating-point type.
pub(super) fn poison(to: ByteRect) -> Command {
    Command::Fill { to, pattern: u32::MAX, unit: 1 }
}

impl<'a> Submitter<'a> {
    pub fn backend(self) -> &'a dyn Backend {
        self.run_state.program.devices[self.device].backend()
    }

    pub fn on(self, device: usize) -> Self {
        Self { device, ..self }
    }

    /// Enqueues the dispatch, whose index in its segment is `at`. A cancelled run stops here,
    /// unless this is within a loop's turn.
    ///
    /// # Safety
    /// The run keeps the resolver's memory and the probe until it has finished. The dispatch is of
    /// a loaded plan, and the stream is ordered after all that the dispatch follows.
    pub unsafe fn submit(self, stream: StreamId, at: usize, dispatch: &Dispatch) -> Result<()> {
        if let Level::Top { .. } = self.resolver.level {
            self.run_state.proceed()?;
            self.run_state.note_started(self.segment, at + 1);
        }
        if dispatch.region.is_some()
            && (self.run_state.is_debugged || self.resolver.regions.is_empty())
        {
            // SAFETY: the same stream and dispatch, for which our caller has vouched.
            return unsafe { self.task_by_task(stream, at, dispatch) };
        }
        let op = self.resolver.op(dispatch);
        let enqueue = |command: Command, priority, is_early| {
            let origin = Origin {
                first_error: &self.run_state.first_error,
                op: &op.label,
                priority,
                is_early,
            };
            // SAFETY: the command names only the resolver's memory or the probe, which the run
            // keeps. Loading has checked the command.
            unsafe { self.backend().enqueue(stream, command, origin) }
                .map_err(|error| error.in_op(&op.label))
        };
        // A kernel is timed more closely with programmatic edges to and from its marks.
        let is_timed_launch =
            self.probe.is_some() && dispatch.region.is_none() && !op.launches().is_empty();
        let work = || {
            if self.run_state.is_debugged {
                self.overwritten(op).try_for_each(|rect| enqueue(poison(rect), 0, false))?;
            }
            self.probe.map_or(Ok(()), |probe| {
                enqueue(
                    probe.start(at, dispatch.body.is_empty() || dispatch.region.is_some()),
                    u8::MAX,
                    false,
                )
            })?;
            for index in 0..resolve::command_count(op) {
                if let Body::SetLength(length) = op.body {
                    // SAFETY: the run keeps the op's memory.
                    unsafe { self.set_length(stream, op, length) }
                        .map_err(|error| error.in_op(&op.label))?;
                }
                match self.resolver.command(dispatch, index) {
                    // SAFETY: `turns` was resolved from this dispatch, whose memory the run keeps.
                    Command::Loop(turns) => unsafe { self.run_loop(stream, dispatch, turns) }?,
                    command => enqueue(command, dispatch.priority, index == 0 && is_timed_launch)?,
                }
            }
            self.probe.map_or(Ok(()), |probe| {
                enqueue(probe.end(at), u8::MAX, is_timed_launch).map(|()| probe.release(at))
            })
        };
        let submitted = nvtx::within(op.name(), work);
        if !self.run_state.is_debugged {
            return submitted;
        }
        submitted
            .and_then(|()| self.backend().synchronize(stream))
            .map_err(|error| error.surely_in_op(&op.label))
    }

    /// Reads a device length, so that later commands can be given its value. Blocks.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn set_length(self, stream: StreamId, op: &Op, length: Variable) -> Result<()> {
        // SAFETY: the value is the op's one access.
        let value =
            unsafe { self.backend().read_flag(stream, self.resolver.rect(&op.accesses[0]).start) }?
                .into();
        // After a failure the value means nothing.
        self.run_state.first_error.result().and_then(|()| self.run_state.device_failure())?;
        let (plan, status) = (&self.run_state.program.plan.0, self.resolver.status);
        let checked =
            plan.limits.check_length(&plan.graph, (length, value), &|it| self.resolver.length(it));
        status.inspect(|status| status.set_length(length, if checked.is_ok() { value } else { 0 }));
        checked
    }

    /// Runs each block task of a region as a kernel: while the resident one is not ready, or so that a
    /// fault names the task.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn task_by_task(self, stream: StreamId, at: usize, region: &Dispatch) -> Result<()> {
        let (op, first_error) = (&self.resolver.op(region).label, &self.run_state.first_error);
        let origin = Origin { first_error, op, priority: 0, is_early: false };
        let mark = |nth, edge| {
            self.probe.map_or(Ok(()), |probe| {
                // SAFETY: the stamp writes only a cell of the probe, which the run keeps.
                unsafe {
                    self.backend().enqueue(stream, probe.task_mark(region, nth, edge), origin)
                }
            })
        };
        for (nth, task) in region.body.iter().enumerate() {
            mark(nth, Edge::Start)?;
            // SAFETY: the task's accesses are among the region's, and the stream orders the tasks.
            unsafe { Self { probe: None, ..self }.submit(stream, at, task) }?;
            mark(nth, Edge::End)?;
        }
        Ok(())
    }

    /// The device memory that an op has promised to overwrite.
    fn overwritten(self, op: &'a Op) -> impl Iterator<Item = ByteRect> {
        let buffers = &self.resolver.plan.graph.buffers.list;
        let writes = op
            .accesses
            .iter()
            .filter(|it| it.mode == Mode::Write && buffers[it.buffer()].space() == Space::Device);
        let runs = writes.flat_map(move |access| self.resolver.rect(access).runs());
        runs.map(|run| ByteRect::line(run.start, run.end - run.start))
    }

    /// Runs a loop from the host, with all of its body on one stream. Blocks.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), and `turns` is the dispatch's command.
    unsafe fn run_loop(self, stream: StreamId, dispatch: &Dispatch, turns: Turns) -> Result<()> {
        let places = self.resolver.body_places(dispatch);
        let inside =
            Submitter { resolver: self.resolver.body(dispatch, &places), probe: None, ..self };
        let status = self.run_state.status().expect("a plan with a loop has a status");
        // On the CPU any op can fail, and no turn may be counted after a failure.
        let can_fail = turns.can_fail || !self.backend().info().is_gpu();
        let mut lookahead = Lookahead::new(if can_fail { 1 } else { MAX_TURNS_AHEAD });
        for done in 0..turns.max {
            match turns.flag {
                // SAFETY: the flag is among the loop's accesses.
                Some(flag) if unsafe { self.backend().read_flag(stream, flag) }? == 0 => break,
                None if done > 0 => lookahead.after_turn(|| self.backend().synchronize(stream))?,
                _ => {}
            }
            // As on the device, the first turn is always made: later ops count on what it writes.
            if done > 0 && status.requests() & turns.stops_on & ABANDONED != 0 {
                break;
            }
            self.run_state.proceed()?;
            self.run_state.device_failure()?;
            turns.count.inspect(|&count| status.set_turns(count, done + 1));
            for inner in &dispatch.body {
                // SAFETY: the body's accesses are within the loop's.
                unsafe { inside.submit(stream, 0, inner) }?;
            }
        }
        Ok(())
    }
}

/// Bounds the turns that are queued, and so how long a loop goes on after it has been told to stop.
struct Lookahead {
    max: u64,
    allowed: u64,
    queued: u64,
    since: Instant,
}

impl Lookahead {
    fn new(max: u64) -> Self {
        Self { max, allowed: 1, queued: 0, since: Instant::now() }
    }

    fn after_turn(&mut self, wait_for_device: impl FnOnce() -> Result<()>) -> Result<()> {
        self.queued += 1;
        if self.queued == self.allowed {
            wait_for_device()?;
            let is_short = self.since.elapsed() < TIME_AHEAD;
            let allowed = if is_short { self.allowed * 2 } else { self.allowed / 2 };
            *self = Self { allowed: allowed.clamp(1, self.max), ..Self::new(self.max) };
        }
        Ok(())
    }
}
