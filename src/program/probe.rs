//! The marks that time one segment on the device, and what they say afterwards.
//!
//! Most dispatches lie between two stamps, which cost less than events do. A stamp needs a free
//! multiprocessor, and would make a copy wait for a kernel that fills the device. So large copies lie
//! between timers, and one more timer between two stamps puts both on one clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::dispatch::Dispatch;
use crate::backend::{Command, MAX_BYTES_BY_KERNEL, StreamId, Timer};
use crate::base::error::{Label, Name, Result};
use crate::graph::{Body, GraphData};
use crate::runtime::Runtime;
use crate::runtime::measure::{Cells, Clock};
use crate::runtime::reactor::Start;

/// The words that each dispatch has, and after them the anchor. Each task of a region then has two.
#[derive(Clone, Copy)]
enum Cell {
    Start,
    End,
    /// Set by the host once the end's mark has been enqueued.
    Released,
}

/// One of a block task's two timestamps.
#[derive(Clone, Copy)]
pub(super) enum Edge {
    Start,
    End,
}

pub(super) struct Probe {
    cells: Cells,
    /// By dispatch, as are the timers.
    clocks: Vec<Clock>,
    /// By dispatch. Set for large copies.
    timers: Vec<Option<[Arc<dyn Timer>; 2]>>,
    /// The timer that relates the other timers to the stamps' clock.
    anchor: Option<Arc<dyn Timer>>,
}

fn index(at: usize, cell: Cell) -> usize {
    3 * at + cell as usize
}

impl Probe {
    /// Blocks.
    pub fn new(
        devices: &[Arc<Runtime>],
        graph: &GraphData,
        dispatches: &[Dispatch],
    ) -> Result<Self> {
        let runtime = &devices[0];
        let timer = || runtime.backend().timer();
        let timers = dispatches.iter().map(|dispatch| {
            let op = graph.op(dispatch.ops[0]);
            let is_large_copy = matches!(op.body, Body::Copy | Body::Checkpoint)
                && op.accesses.iter().any(|access| access.rect.total() > MAX_BYTES_BY_KERNEL);
            // Timers compare only within a device.
            (is_large_copy && runtime.backend().info().is_gpu() && devices.len() == 1)
                .then(|| Ok([timer()?, timer()?]))
                .transpose()
        });
        let timers = timers.collect::<Result<Vec<_>>>()?;
        let anchor = timers.iter().any(Option::is_some).then(timer).transpose()?;
        let regions = dispatches.iter().filter(|it| it.region.is_some());
        let cells = Cells::new(
            runtime,
            &format!("profiles of {}", graph.name()),
            3 * (dispatches.len() + 1) + 2 * regions.map(|it| it.ops.len()).sum::<usize>(),
        )?;
        let clocks = dispatches
            .iter()
            .map(|it| it.device)
            .chain([0])
            .map(|device| Clock::of(&devices[device]));
        Ok(Self { cells, clocks: clocks.collect::<Result<_>>()?, timers, anchor })
    }

    /// The address of the first word for tasks.
    pub fn task_stamps(&self) -> u64 {
        self.cells.address(index(self.timers.len() + 1, Cell::Start))
    }

    fn task_cell(&self, region: &Dispatch, nth: usize, edge: Edge) -> usize {
        let first = region.region.as_ref().map_or(0, |region| region.first_task);
        index(self.timers.len() + 1, Cell::Start) + 2 * (first + nth) + edge as usize
    }

    /// For a task that runs as a kernel. A resident one leaves its own stamps.
    pub fn task_mark(&self, region: &Dispatch, nth: usize, edge: Edge) -> Command {
        Command::Stamp { at: self.cells.address(self.task_cell(region, nth, edge)), hold: None }
    }

    /// When a task of a region started and ended, if it has.
    pub fn task_span(&self, region: &Dispatch, nth: usize) -> Option<(f64, f64)> {
        let micros = |edge| {
            self.clocks[0].micros(self.cells[self.task_cell(region, nth, edge)].load(Acquire))
        };
        micros(Edge::Start).zip(micros(Edge::End))
    }

    /// How many ops of a dispatch have ended.
    pub fn ended(&self, at: usize, dispatch: &Dispatch) -> usize {
        let ops = 0..dispatch.ops.len();
        match dispatch.region {
            Some(_) => ops.filter(|&nth| self.task_span(dispatch, nth).is_some()).count(),
            None => ops.len() * usize::from(self.has_ended(at)),
        }
    }

    /// Comes before each submission.
    pub fn reset(&self) {
        self.cells.clear();
    }

    fn stamp(&self, at: usize, cell: Cell, is_held: bool) -> Command {
        let hold = is_held.then(|| self.cells.address(index(at, Cell::Released)));
        Command::Stamp { at: self.cells.address(index(at, cell)), hold }
    }

    fn mark(&self, at: usize, cell: Cell, is_held: bool) -> Command {
        match &self.timers[at] {
            Some(timers) => Command::Time(timers[cell as usize].clone()),
            None => self.stamp(at, cell, is_held),
        }
    }

    /// A start that is held until [`release`](Self::release) leaves the host's time out of the op's.
    pub fn start(&self, at: usize, is_held: bool) -> Command {
        self.mark(at, Cell::Start, is_held)
    }

    pub fn end(&self, at: usize) -> Command {
        self.mark(at, Cell::End, false)
    }

    pub fn release(&self, at: usize) {
        self.cells[index(at, Cell::Released)].store(1, Release);
    }

    /// Comes after the whole segment has been submitted. Says whether it has enqueued anything.
    ///
    /// # Safety
    /// The probe belongs to the task until it finishes.
    pub unsafe fn close(&self, start: &Start<'_>, main: StreamId) -> Result<bool> {
        let (Some(anchor), at) = (&self.anchor, self.timers.len()) else { return Ok(false) };
        let op = Label { name: Name::Fixed("profile"), location: None };
        for command in [
            self.stamp(at, Cell::Start, true),
            Command::Time(anchor.clone()),
            self.stamp(at, Cell::End, false),
        ] {
            // SAFETY: passed on from the caller.
            unsafe { start.enqueue(main, command, &op) }?;
        }
        (0..=at).for_each(|at| self.release(at));
        Ok(true)
    }

    fn has_ended(&self, at: usize) -> bool {
        match &self.timers[at] {
            // Until it is enqueued again, a timer shows its last use.
            Some([_, end]) => {
                self.cells[index(at, Cell::Released)].load(Acquire) > 0 && end.is_reached()
            }
            None => self.cells[index(at, Cell::End)].load(Acquire) > 0,
        }
    }

    fn stamps(&self, at: usize) -> Option<(f64, f64)> {
        let micros = |cell| self.clocks[at].micros(self.cells[index(at, cell)].load(Acquire));
        micros(Cell::Start).zip(micros(Cell::End))
    }

    /// When a dispatch started and ended, if it did. The segment has ended.
    pub fn span(&self, at: usize, is_replayed: bool) -> Option<(f64, f64)> {
        if let (Some([start, end]), Some(anchor)) = (&self.timers[at], &self.anchor) {
            let (before, after) = self.stamps(self.timers.len())?;
            let start_us = (before + after) / 2.0 - anchor.micros_since(&**start).ok()?;
            return Some((start_us, start_us + end.micros_since(&**start).ok()?));
        }
        let (start, end) = self.stamps(at)?;
        let gap = if is_replayed { 0.0 } else { self.clocks[at].gap_us.min((end - start) / 2.0) };
        Some((start + gap, end - gap))
    }
}
