//! Copies between the host and the device, outside any graph.
//!
//! A `Vec` is split among threads. Each has a stream and two pinned staging slots, and copies
//! through one slot while the device uses the other. The device never touches the `Vec`, so it can
//! always be given back.

use std::sync::Arc;

use crate::base::lock::{Mutex, rank};

use super::destination::{Destination, Job};
use super::leased_stream::Reporting;
use crate::backend::{Command, StreamId};
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Failed, FirstError, Label, Name, Result};
use crate::base::pending::Pending;
use crate::kernel::Mode;
use crate::runtime::lasting::{BufferRange, Claim, SidesAfter};
use crate::runtime::memory::PoolAlloc;
use crate::runtime::reactor::{Pace, Start, Submission, cores};

use crate::base::byte_rect::ByteRect;
use crate::runtime::{HostVec, Runtime};

const SLOT_BYTES: u64 = 2 << 20;
const MAX_THREADS: u64 = 8;
/// A thread is worth starting for this many bytes.
const MIN_SHARE: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Upload,
    Download,
}

impl Direction {
    fn name(self) -> Name {
        Name::Fixed(if self == Self::Upload { "upload" } else { "download" })
    }
}

/// A copy between a `Vec` and device memory.
struct Transfer<T> {
    runtime: Arc<Runtime>,
    data: Arc<Mutex<HostVec<T>, { rank::TRANSFER }>>,
    device: ByteRect,
    direction: Direction,
    /// Kept until the submission ends.
    staging: Option<PoolAlloc>,
}

impl<T: Element> Job for Transfer<T> {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.device.is_empty())
    }

    fn name(&self) -> Name {
        self.direction.name()
    }

    fn reporting(&self) -> Reporting {
        match self.direction {
            Direction::Upload => Reporting::Awaited,
            Direction::Download => Reporting::AwaitedData,
        }
    }

    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()> {
        let total = self.device.bytes;
        if total == 0 {
            return Ok(());
        }
        let wanted = 1 << (total / MIN_SHARE).min(cores() as u64).clamp(1, MAX_THREADS).ilog2();
        let max = 2 * wanted * total.next_power_of_two().min(SLOT_BYTES);
        let staging = self.runtime.memory.staging(max, || self.runtime.reactor.check());
        let (staging, mut data) = (self.staging.insert(staging?), self.data.lock());
        if self.direction == Direction::Download {
            *data = self.runtime.host_vec(&"downloads".into(), total as usize / size_of::<T>())?;
        }
        let threads = (staging.bytes / (2 * SLOT_BYTES)).clamp(1, wanted);
        let (slot_bytes, share) = (staging.bytes / threads / 2, total.div_ceil(threads));
        let mut streams = vec![stream];
        for _ in 1..threads {
            let side = start.side_stream(start.reactor())?;
            start.backend().join(side, (start.backend(), stream))?;
            streams.push(side);
        }
        let (start, first_error) = (&*start, &FirstError::default());
        let shares =
            bytemuck::cast_slice_mut::<T, u8>(&mut data.elements).chunks_mut(share as usize);
        std::thread::scope(|scope| {
            for ((nth, host), &stream) in (0..threads as usize).zip(shares).zip(&streams).rev() {
                let (slots, device) = (
                    staging.address + nth as u64 * 2 * slot_bytes,
                    self.device.start + nth as u64 * share,
                );
                let ring = StagingRing { start, stream, slots, slot_bytes, device };
                let direction = self.direction;
                // SAFETY: the submission holds the staging memory and a claim on the buffer until
                // the device has finished. Each thread gets slots of its own, and its own share of
                // the buffer.
                let mut copy = move || first_error.note(unsafe { ring.copy(host, direction) });
                if nth == 0 {
                    copy();
                } else {
                    let thread = std::thread::Builder::new().name("overlane-staging".into());
                    first_error
                        .note(thread.spawn_scoped(scope, copy).map(drop).map_err(Error::no_thread));
                }
            }
        });
        first_error.result()?;
        streams[1..]
            .iter()
            .try_for_each(|&side| start.backend().join(stream, (start.backend(), side)))
    }
}

/// One thread's two staging slots, and the stream that copies between them and the device.
#[derive(Clone, Copy)]
struct StagingRing<'a> {
    start: &'a Start<'a>,
    stream: StreamId,
    /// The address of the first of its two slots.
    slots: u64,
    slot_bytes: u64,
    /// The device address of this thread's share.
    device: u64,
}

impl StagingRing<'_> {
    /// # Safety
    /// The two slots, and `host.len()` bytes at `device`, are valid and are the caller's alone
    /// until the submission ends.
    unsafe fn copy(self, host: &mut [u8], direction: Direction) -> Result<()> {
        let Self { start, stream, slot_bytes, .. } = self;
        let is_upload = direction == Direction::Upload;
        let op = Label { name: direction.name(), location: None };
        let slot = |index: usize| self.slots + index as u64 % 2 * slot_bytes;
        let enqueue = |index: usize, len: usize| {
            let [slot, device] = [slot(index), self.device + index as u64 * slot_bytes]
                .map(|at| ByteRect::line(at, len as u64));
            let (from, to) = if is_upload { (slot, device) } else { (device, slot) };
            // SAFETY: the copy is between one slot and a piece of the device's share, of equal
            // length. The caller keeps both until the submission ends.
            unsafe { start.enqueue(stream, Command::copy(from, to), &op) }
        };
        if !is_upload {
            enqueue(0, host.len().min(slot_bytes as usize))?;
        }
        let mut pieces = host.chunks_mut(slot_bytes as usize).enumerate().peekable();
        while let Some((index, piece)) = pieces.next() {
            let slot = std::ptr::with_exposed_provenance_mut::<u8>(slot(index) as usize);
            if is_upload {
                // SAFETY: `piece` fits the slot. The slot's last copy was two pieces ago, and the
                // stream was synchronized after it.
                unsafe { slot.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
                if index > 0 {
                    start.backend().synchronize(stream)?;
                }
                enqueue(index, piece.len())?;
            } else {
                start.backend().synchronize(stream)?;
                pieces.peek().map_or(Ok(()), |(next, piece)| enqueue(*next, piece.len()))?;
                // SAFETY: `piece` is no longer than the slot. The copy into this slot has been
                // synchronized, and the next one goes to the other slot.
                unsafe { slot.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
            }
        }
        Ok(())
    }
}

fn transfer<T: Element>(
    destination: Destination<'_>,
    data: Vec<T>,
    claimed: Result<Claim>,
    direction: Direction,
) -> impl Future<Output = Result<Vec<T>, Failed<Vec<T>>>> + use<T> {
    let (len, data) = (data.len(), Arc::new(Mutex::new(HostVec::from(data))));
    let submission = claimed.and_then(|claim| {
        let device = claim.rect();
        if direction == Direction::Upload {
            ensure_same_len(len, device.bytes as usize / size_of::<T>())?;
        }
        let job = Transfer {
            runtime: destination.runtime.clone(),
            data: data.clone(),
            device,
            direction,
            staging: None,
        };
        destination.submit(job, vec![claim])
    });
    async move {
        let result = async { submission?.ended().await }.await;
        Failed::take_back(result, &data, |data| std::mem::replace(data, Vec::new().into()).elements)
    }
}

/// Copies between pinned memory and the device.
pub(crate) fn direct<T>(
    from: &BufferRange,
    to: &BufferRange,
    sides_after: SidesAfter,
) -> Result<Arc<Submission>> {
    let len = |range: &BufferRange| range.rect.bytes as usize / size_of::<T>();
    ensure_same_len(len(from), len(to))?;
    let claims = vec![from.claim(Mode::Read), to.claim(Mode::Write).with_sides_after(sides_after)];
    let copy = Command::copy(from.rect, to.rect);
    let op = Label { name: Name::Fixed("copy"), location: None };
    // SAFETY: the copy reads `from` and writes `to`, which is what `claims` declare.
    unsafe { Destination::pool(&from.memory.runtime).command(copy, claims, op) }
}

pub(crate) fn ensure_same_len(first: usize, second: usize) -> Result<()> {
    if first == second {
        return Ok(());
    }
    let [first, second] = [first, second].map(|len| format!("{len} elements"));
    Err(ErrorKind::ShapeMismatch { first, second }.into())
}

pub(crate) fn upload<T: Element>(
    destination: Destination<'_>,
    data: Vec<T>,
    claimed: Result<Claim>,
) -> Pending<Vec<T>, Failed<Vec<T>>> {
    Pending::new(transfer(destination, data, claimed, Direction::Upload))
}

pub(crate) fn download<T: Element>(
    destination: Destination<'_>,
    claimed: Result<Claim>,
) -> Pending<Vec<T>> {
    let transfer = transfer(destination, Vec::new(), claimed, Direction::Download);
    Pending::new(async { Ok(transfer.await?) })
}

/// Zeroes new device memory, which holds whatever its last owner left there.
pub(crate) fn zero(range: &BufferRange) -> Result<Arc<Submission>> {
    let fill = Command::Fill { to: range.rect, pattern: 0, unit: 1 };
    let claim = range.claim(Mode::Write).with_sides_after(SidesAfter::Unchanged);
    let op = Label { name: Name::Fixed("zero"), location: None };
    // SAFETY: the fill writes only `range`, which `claim` declares as written.
    unsafe { Destination::pool(&range.memory.runtime).command(fill, vec![claim], op) }
}
