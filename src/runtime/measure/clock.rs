//! Relates a device's clock to the host's.

use std::ops::Index;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::backend::{Command, Origin, StreamId, host_nanos};
use crate::base::device::Space;
use crate::base::error::{Label, Name, Result};
use crate::runtime::Runtime;
use crate::runtime::memory::{PoolAlloc, Request};

const TRIES: usize = 8;
/// The host spins on a stamp this long before it synchronizes the stream, which sleeps. Another
/// process can keep the device for some milliseconds.
const SPIN_US: f64 = 20_000.0;

pub(crate) fn now_us() -> f64 {
    host_nanos() as f64 / 1e3
}

/// The index of each row's first cell. The first `TRIES` cells hold single stamps. Then come
/// `TRIES` rows, each of three stamps and a flag that releases the first of them.
fn rows() -> impl Iterator<Item = usize> {
    (TRIES..5 * TRIES).step_by(4)
}

/// Pinned `u64`s that both the device and the host write.
pub(crate) struct Cells(PoolAlloc);

impl Cells {
    /// Allocates `len` cells of zero. Blocks.
    pub fn new(runtime: &Runtime, owner: &str, len: usize) -> Result<Self> {
        let request = Request::untyped(&owner.into(), Space::Pinned, 8 * len as u64);
        runtime.memory.at_once(request).map(Self).inspect(Self::clear)
    }

    pub fn clear(&self) {
        (0..self.0.bytes as usize / 8).for_each(|at| self[at].store(0, Release));
    }

    pub fn address(&self, at: usize) -> u64 {
        self.0.address + 8 * at as u64
    }
}

impl Index<usize> for Cells {
    type Output = AtomicU64;

    fn index(&self, at: usize) -> &AtomicU64 {
        assert!(at < self.0.bytes as usize / 8);
        // SAFETY: the assertion keeps the cell within the pinned allocation, which is aligned,
        // lives as long as `self`, and is accessed by the host only through atomics.
        unsafe { AtomicU64::from_ptr(self.0.host_bytes().cast::<u64>().add(at)) }
    }
}

/// One moment on both clocks. The default suits the CPU, whose stamps are the host's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Clock {
    device_ns: u64,
    host_us: f64,
    /// The time between two consecutive stamps on a stream. An op between stamps has this overhead
    /// on each side.
    pub gap_us: f64,
}

impl Clock {
    /// The executor's reference moment. The first call on a GPU measures it, and blocks.
    pub fn of(runtime: &Runtime) -> Result<Self> {
        let mut first = runtime.clock.lock();
        match *first {
            Some(clock) => Ok(clock),
            None if runtime.backend().info().is_gpu() => Ok(*first.insert(Self::measure(runtime)?)),
            None => Ok(Self::default()),
        }
    }

    /// A stamp as a time of the host, if it has been written.
    pub fn micros(&self, stamp: u64) -> Option<f64> {
        (stamp > 0).then(|| self.host_us + stamp.wrapping_sub(self.device_ns) as i64 as f64 / 1e3)
    }

    /// A function that corrects the times which `micros` has given so far, as the two clocks drift
    /// apart by some microseconds a second. It changes nothing if the device no longer answers.
    /// Blocks.
    pub fn correction(runtime: &Runtime) -> impl Fn(f64) -> f64 + use<> {
        let first = *runtime.clock.lock();
        let rate = first.and_then(|first| {
            let now = Self::measure(runtime)
                .inspect_err(|error| tracing::warn!(%error, "the clocks could not be compared"))
                .ok()?;
            Some((now.host_us - first.host_us) / (first.micros(now.device_ns)? - first.host_us))
        });
        let (origin, rate) = (first.map_or(0.0, |first| first.host_us), rate.unwrap_or(1.0));
        move |us| origin + (us - origin) * rate
    }

    fn measure(runtime: &Runtime) -> Result<Self> {
        let (cells, stream) =
            (Cells::new(runtime, "clock", 5 * TRIES)?, runtime.reactor.take_stream()?);
        // SAFETY: `cells` has `5 * TRIES` cells. It is dropped only after the stream has been
        // synchronized, and leaks if that fails.
        let measured = unsafe { Self::stamp(runtime, stream.id, &cells) };
        if let Err(error) = runtime.backend().synchronize(stream.id) {
            std::mem::forget(cells);
            return runtime.reactor.stop_on_fault(Err(error));
        }
        let stamp = |at: usize| cells[at].load(Acquire);
        let mut gaps = Vec::from_iter(rows().map(|at| stamp(at + 2).saturating_sub(stamp(at)) / 2));
        gaps.sort_unstable();
        Ok(Self { gap_us: gaps[gaps.len() / 2] as f64 / 1e3, ..measured? })
    }

    /// Pairs the clocks by watching single stamps arrive. Then it enqueues rows of three stamps,
    /// launched as an op and the stamps around it are.
    ///
    /// # Safety
    /// `cells` has `5 * TRIES` cells, and stays allocated until `stream` has finished this work.
    unsafe fn stamp(runtime: &Runtime, stream: StreamId, cells: &Cells) -> Result<Self> {
        let (backend, first_error) = (runtime.backend(), &Arc::default());
        let op = &Label { name: Name::Fixed("clock"), location: None };
        let enqueue = |at, hold, priority, is_early| {
            let stamp = Command::Stamp { at: cells.address(at), hold };
            // SAFETY: a stamp touches only its cell and its flag, both within `cells`, which the
            // caller keeps until the stream has finished.
            unsafe {
                backend.enqueue(stream, stamp, Origin { first_error, op, priority, is_early })
            }
        };
        let mut best = None::<Self>;
        for at in 0..TRIES {
            enqueue(at, None, u8::MAX, false)?;
            let limit = now_us() + SPIN_US;
            while cells[at].load(Acquire) == 0 {
                (now_us() > limit).then(|| backend.synchronize(stream)).transpose()?;
            }
            let seen = Self { host_us: now_us(), device_ns: cells[at].load(Acquire), gap_us: 0.0 };
            // A stamp is seen late but never early.
            if best.is_none_or(|best| best.micros(seen.device_ns) > Some(seen.host_us)) {
                best = Some(seen);
            }
        }
        for at in rows() {
            enqueue(at, Some(cells.address(at + 3)), u8::MAX, false)?;
            enqueue(at + 1, None, 0, true)?;
            enqueue(at + 2, None, u8::MAX, true)?;
            cells[at + 3].store(1, Release);
        }
        Ok(best.unwrap_or_default())
    }
}
