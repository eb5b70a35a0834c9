//! Copies between the host and the device, outside any graph.
//!
//! Ordinary memory is split among threads. Each has a stream and two pinned staging slots, and copies
//! through one slot while the device uses the other. The device never touches that memory, so it can
//! always be given back.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::base::lock::{Mutex, rank};

use super::destination::{Destination, Job};
use super::leased_stream::Reporting;
use crate::backend::{Command, StreamId};
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Failed, FirstError, Label, Name, Result};
use crate::base::host_data::{HostData, describe};
use crate::base::pending::Pending;
use crate::kernel::Mode;
use crate::runtime::host_copy::threads_for;
use crate::runtime::lasting::{BufferRange, Claim, SidesAfter};
use crate::runtime::memory::PoolAlloc;
use crate::runtime::reactor::{Pace, Start, Submission};

use crate::base::byte_rect::ByteRect;
use crate::runtime::{HostVec, Runtime};

const SLOT_BYTES: u64 = 2 << 20;

/// The host's side of a copy, or one thread's share of it.
enum Host<'a> {
    Source(&'a [u8]),
    Target(&'a mut [u8]),
}

/// The owner of the host's side.
trait Payload: Send + 'static {
    const IS_UPLOAD: bool;

    /// Called once, when a copy of `bytes` bytes starts.
    fn host(&mut self, runtime: &Runtime, bytes: usize) -> Result<Host<'_>>;
}

/// It is `None` once the data has been given back.
struct Upload<T, D>(Option<D>, PhantomData<fn() -> T>);

impl<T: Element, D: HostData<T>> Payload for Upload<T, D> {
    const IS_UPLOAD: bool = true;

    fn host(&mut self, _: &Runtime, bytes: usize) -> Result<Host<'_>> {
        // Checked again, as a `Deref` need not give the same slice twice.
        let source = self.0.as_ref().map_or(&[][..], D::raw_bytes);
        ensure_same_size::<T>(source.len(), bytes).map(|()| Host::Source(source))
    }
}

impl<T: Element> Payload for HostVec<T> {
    const IS_UPLOAD: bool = false;

    fn host(&mut self, runtime: &Runtime, bytes: usize) -> Result<Host<'_>> {
        *self = runtime.host_vec(&"downloads".into(), bytes / size_of::<T>())?;
        Ok(Host::Target(bytemuck::cast_slice_mut(&mut self.elements)))
    }
}

impl Host<'_> {
    fn shares(self, bytes: usize) -> Vec<Self> {
        match self {
            Self::Source(all) => all.chunks(bytes).map(Self::Source).collect(),
            Self::Target(all) => all.chunks_mut(bytes).map(Self::Target).collect(),
        }
    }
}

/// A copy between ordinary memory and device memory.
struct Transfer<P> {
    runtime: Arc<Runtime>,
    payload: Arc<Mutex<P, { rank::TRANSFER }>>,
    device: ByteRect,
    /// Kept until the submission ends.
    staging: Option<PoolAlloc>,
}

impl<P: Payload> Job for Transfer<P> {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.device.is_empty())
    }

    fn name(&self) -> Name {
        Name::Fixed(if P::IS_UPLOAD { "upload" } else { "download" })
    }

    fn reporting(&self) -> Reporting {
        if P::IS_UPLOAD { Reporting::Awaited } else { Reporting::AwaitedData }
    }

    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()> {
        let total = self.device.bytes;
        if total == 0 {
            return Ok(());
        }
        let wanted = 1 << threads_for(total as usize).ilog2();
        let max = 2 * wanted * total.next_power_of_two().min(SLOT_BYTES);
        let staging = self.runtime.memory.staging(max, || self.runtime.reactor.check());
        let op = &Label { name: self.name(), location: None };
        let (staging, mut payload) = (self.staging.insert(staging?), self.payload.lock());
        let host = payload.host(&self.runtime, total as usize)?;
        let threads = (staging.bytes / (2 * SLOT_BYTES)).clamp(1, wanted);
        let (slot_bytes, share) = (staging.bytes / threads / 2, total.div_ceil(threads));
        let mut streams = vec![stream];
        for _ in 1..threads {
            let side = start.side_stream(start.reactor())?;
            start.backend().join(side, (start.backend(), stream))?;
            streams.push(side);
        }
        let (start, first_error) = (&*start, &FirstError::default());
        let shares = host.shares(share as usize);
        std::thread::scope(|scope| {
            for ((nth, host), &stream) in (0..threads as usize).zip(shares).zip(&streams).rev() {
                let (slots, device) = (
                    staging.address + nth as u64 * 2 * slot_bytes,
                    self.device.start + nth as u64 * share,
                );
                let ring = StagingRing { start, stream, op, slots, slot_bytes, device };
                // SAFETY: the submission holds the staging memory and a claim on the buffer until
                // the device has finished. Each thread gets slots of its own, and its own share of
                // the buffer.
                let copy = move || first_error.note(unsafe { ring.copy(host) });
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
    op: &'a Label,
    /// The address of the first of its two slots.
    slots: u64,
    slot_bytes: u64,
    /// The device address of this thread's share.
    device: u64,
}

impl StagingRing<'_> {
    /// # Safety
    /// The two slots, and as many bytes at `device` as `host` has, are valid and are the caller's alone
    /// until the submission ends.
    unsafe fn copy(self, host: Host<'_>) -> Result<()> {
        let Self { start, stream, op, slot_bytes, .. } = self;
        let is_upload = matches!(host, Host::Source(_));
        let slot = |index: usize| self.slots + index as u64 % 2 * slot_bytes;
        let pointer = |index| std::ptr::with_exposed_provenance_mut::<u8>(slot(index) as usize);
        let enqueue = |index: usize, len: usize| {
            let [slot, device] = [slot(index), self.device + index as u64 * slot_bytes]
                .map(|at| ByteRect::line(at, len as u64));
            let (from, to) = if is_upload { (slot, device) } else { (device, slot) };
            // SAFETY: the copy is between one slot and a piece of the device's share, of equal
            // length. The caller keeps both until the submission ends.
            unsafe { start.enqueue(stream, Command::copy(from, to), op) }
        };
        match host {
            Host::Source(host) => {
                for (index, piece) in host.chunks(slot_bytes as usize).enumerate() {
                    // SAFETY: `piece` fits the slot. The slot's last copy was two pieces ago, and the
                    // stream was synchronized after it.
                    unsafe { pointer(index).copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
                    if index > 0 {
                        start.backend().synchronize(stream)?;
                    }
                    enqueue(index, piece.len())?;
                }
            }
            Host::Target(host) => {
                enqueue(0, host.len().min(slot_bytes as usize))?;
                let mut pieces = host.chunks_mut(slot_bytes as usize).enumerate().peekable();
                while let Some((index, piece)) = pieces.next() {
                    start.backend().synchronize(stream)?;
                    pieces.peek().map_or(Ok(()), |(next, piece)| enqueue(*next, piece.len()))?;
                    // SAFETY: `piece` is no longer than the slot. The copy into this slot has been
                    // synchronized, and the next one goes to the other slot.
                    unsafe {
                        pointer(index).copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len())
                    };
                }
            }
        }
        Ok(())
    }
}

/// Starts a copy. Once it has ended, `take` gets its result out of the payload.
fn transfer<P: Payload, R>(
    destination: Destination<'_>,
    payload: P,
    claimed: Result<Claim>,
    take: fn(&mut P) -> R,
) -> impl Future<Output = Result<R, Failed<R>>> + use<P, R> {
    let payload = Arc::new(Mutex::new(payload));
    let submission = claimed.and_then(|claim| {
        let (runtime, payload) = (destination.runtime.clone(), payload.clone());
        destination
            .submit(Transfer { runtime, payload, device: claim.rect(), staging: None }, vec![claim])
    });
    async move {
        let result = async { submission?.ended().await }.await;
        Failed::take_back(result, &payload, take)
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

fn ensure_same_size<T>(first: usize, second: usize) -> Result<()> {
    if first == second {
        return Ok(());
    }
    let [first, second] = [first, second].map(|bytes| describe(bytes, size_of::<T>()));
    Err(ErrorKind::ShapeMismatch { first, second }.into())
}

pub(crate) fn upload<T: Element, D: HostData<T>>(
    destination: Destination<'_>,
    data: D,
    claimed: Result<Claim>,
) -> Pending<D, Failed<D>> {
    let fits = |claim: Claim| {
        ensure_same_size::<T>(data.raw_bytes().len(), claim.rect().bytes as usize).map(|()| claim)
    };
    let claimed = claimed.and_then(fits);
    let take = |it: &mut Upload<T, D>| it.0.take().expect("the data is given back once");
    Pending::new(transfer(destination, Upload(Some(data), PhantomData), claimed, take))
}

pub(crate) fn download<T: Element>(
    destination: Destination<'_>,
    claimed: Result<Claim>,
) -> Pending<Vec<T>> {
    let take = |it: &mut HostVec<T>| std::mem::replace(it, Vec::new().into()).elements;
    let transfer = transfer(destination, Vec::new().into(), claimed, take);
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
