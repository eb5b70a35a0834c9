//! Times the dispatches of one segment on the device.
//!
//! A mark is a stamp (a tiny kernel that writes the device's clock to pinned memory) or a timer (a
//! CUDA event). Most dispatches lie between two stamps, which cost less. But a stamp needs a free
//! multiprocessor, and would make a copy wait for a kernel that fills the device. So large copies
//! lie between timers, and one more timer between two stamps, the anchor, puts both on one clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::dispatch::Dispatch;
use crate::backend::{Command, MAX_BYTES_BY_KERNEL, StreamId, Timer};
use crate::base::error::{Label, Name, Result};
use crate::graph::{Body, GraphData};
use crate::runtime::Runtime;
use crate::runtime::measure::{Cells, Clock};
use crate::runtime::reactor::Start;

/// The three pinned words of each dispatch. The anchor's three come after those of all dispatches,
/// and then two for each block task.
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
    /// By dispatch, and then the anchor's.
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
                && op.accesses.iter().any(|access| access.largest().total() > MAX_BYTES_BY_KERNEL);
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

    /// The address of the first block task's stamps.
    pub fn task_stamps(&self) -> u64 {
        self.cells.address(index(self.timers.len() + 1, Cell::Start))
    }

    fn task_cell(&self, region: &Dispatch, nth: usize, edge: Edge) -> usize {
        let first = region.region.as_ref().map_or(0, |region| region.first_task);
        index(self.timers.len() + 1, Cell::Start) + 2 * (first + nth) + edge as usize
    }

    /// A stamp for a block task that runs as a kernel of its own. A resident kernel writes these
    /// itself.
    pub fn task_mark(&self, region: &Dispatch, nth: usize, edge: Edge) -> Command {
        Command::Stamp { at: self.cells.address(self.task_cell(region, nth, edge)), hold: None }
    }

    /// When a block task started and ended, in microseconds, if it has ended.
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

    /// Called before each submission of the segment.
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

    /// The mark before a dispatch. A held stamp waits on the device for [`release`](Self::release),
    /// which keeps the time that the host takes to enqueue the op out of the op's time.
    pub fn start(&self, at: usize, is_held: bool) -> Command {
        self.mark(at, Cell::Start, is_held)
    }

    pub fn end(&self, at: usize) -> Command {
        self.mark(at, Cell::End, false)
    }

    pub fn release(&self, at: usize) {
        self.cells[index(at, Cell::Released)].store(1, Release);
    }

    /// Enqueues the anchor, after the whole segment. Returns false if there is no anchor.
    ///
    /// # Safety
    /// The probe is kept alive, and no other run uses it, until the submission has finished.
    pub unsafe fn close(&self, start: &Start<'_>, main: StreamId) -> Result<bool> {
        let (Some(anchor), at) = (&self.anchor, self.timers.len()) else { return Ok(false) };
        let op = Label { name: Name::Fixed("profile"), location: None };
        for command in [
            self.stamp(at, Cell::Start, true),
            Command::Time(anchor.clone()),
            self.stamp(at, Cell::End, false),
        ] {
            // SAFETY: the commands use only the probe's cells and timer, which the caller keeps alive.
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

    /// The anchor's time on the stamps' clock. It lies between its own stamps, which are far apart on a
    /// busy device. So each order between a timer and a stamp narrows that down.
    fn anchor_us(&self, dispatches: &[Dispatch]) -> Option<f64> {
        let anchor = self.anchor.as_ref()?;
        let (mut earliest, mut latest) = self.stamps(self.timers.len())?;
        let ahead_of_anchor = |at: usize, cell: Cell| {
            anchor
                .micros_since(
                    &*self.timers[at].as_ref().filter(|_| self.has_ended(at))?[cell as usize],
                )
                .ok()
        };
        let mut last_on_lane = foldhash::HashMap::default();
        for (at, dispatch) in dispatches.iter().enumerate() {
            let waits = dispatch.waits.iter().map(|&wait| wait as usize);
            for earlier in waits.chain(last_on_lane.insert(dispatch.lane, at)) {
                if let Some(((_, end), lead)) =
                    self.stamps(earlier).zip(ahead_of_anchor(at, Cell::Start))
                {
                    earliest = earliest.max(end + lead);
                }
                if let Some(((start, _), lead)) =
                    self.stamps(at).zip(ahead_of_anchor(earlier, Cell::End))
                {
                    latest = latest.min(start + lead);
                }
            }
        }
        Some((earliest + latest) / 2.0)
    }

    /// When each dispatch started and ended, in microseconds, if it ran. The segment must have ended.
    pub fn spans(
        &self,
        dispatches: &[Dispatch],
        is_replayed: bool,
    ) -> impl Iterator<Item = Option<(f64, f64)>> {
        let anchor_us = self.anchor_us(dispatches);
        (0..dispatches.len()).map(move |at| self.span(at, anchor_us, is_replayed))
    }

    fn span(&self, at: usize, anchor_us: Option<f64>, is_replayed: bool) -> Option<(f64, f64)> {
        if let (Some([start, end]), Some(anchor)) = (&self.timers[at], &self.anchor) {
            let start_us = anchor_us? - anchor.micros_since(&**start).ok()?;
            return Some((start_us, start_us + end.micros_since(&**start).ok()?));
        }
        let (start, end) = self.stamps(at)?;
        let gap = if is_replayed { 0.0 } else { self.clocks[at].gap_us.min((end - start) / 2.0) };
        Some((start + gap, end - gap))
    }
}
