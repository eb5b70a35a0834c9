//! Who holds how much memory: on an executor, or in a dry run.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::base::lock::{Mutex, MutexGuard};

use super::ledger::{Account, Allocation, Ledger, Place, Tally};
use crate::base::bytes::Bytes;
use crate::base::device::{Device, Space};
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Result};

/// Live and peak memory, by device, space and owner. Clones share it, and it prints as a table.
///
/// [`Executor::tracker`](crate::Executor::tracker) shows an executor's real memory.
/// [`Tracker::new`] starts a dry run, in which you book and free imagined allocations:
///
/// ```
/// use overlane::{Device, Space, Tracker, half::f16};
///
/// let (tracker, gpu) = (Tracker::new(), Device::Cuda(0));
/// tracker.book::<f16>("weights", gpu, Space::Device, 1, 1 << 20)?;
/// tracker.book::<f32>("activations", gpu, Space::Device, 2, 1 << 18)?;
/// tracker.free(gpu, 2)?;
/// assert_eq!(tracker.tally(gpu, Space::Device).peak_bytes.get(), 3 << 20);
/// assert_eq!(&*tracker.leaks()[0].owner, "weights");
/// # Ok::<(), overlane::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Tracker(Arc<Shared>);

#[derive(Default)]
struct Shared {
    ledger: Mutex<Ledger>,
    is_traced: AtomicBool,
    /// True for an executor's tracker, and false in a dry run.
    is_real: bool,
    last_handle: AtomicU64,
}

/// A tracker's entry for real memory, which is removed when this is dropped.
#[derive(Debug)]
pub(crate) struct Booking {
    tracker: Tracker,
    device: Device,
    handle: u64,
}

/// Who asks for how much of which memory.
#[derive(Clone)]
pub(crate) struct Request {
    pub owner: Arc<str>,
    pub space: Space,
    pub bytes: u64,
    pub items: u64,
}

impl Request {
    /// For memory that has no one element type.
    pub fn untyped(owner: &Arc<str>, space: Space, bytes: u64) -> Self {
        Self { owner: owner.clone(), space, bytes, items: bytes }
    }

    fn into_allocation(self, device: Device, handle: u64) -> Allocation {
        let Self { owner, space, bytes, items } = self;
        Allocation { owner, device, space, handle, items, bytes: Bytes(bytes) }
    }
}

impl Tracker {
    /// An empty tracker for a dry run. It needs no device.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn real() -> Self {
        Self(Arc::new(Shared { is_real: true, ..Shared::default() }))
    }

    /// Books an imagined allocation of `items` elements, and returns its size. `handle` is any
    /// number that is not live on `device`, which is [`Device::Cpu`] or a [`Device::Cuda`].
    ///
    /// # Errors
    /// [`NotDryRun`](crate::ErrorKind::NotDryRun) on an executor's tracker,
    /// [`HandleInUse`](crate::ErrorKind::HandleInUse) if `handle` is live,
    /// [`Invalid`](crate::ErrorKind::Invalid) for another `device` or a zero-sized `T`, and
    /// [`Limit`](crate::ErrorKind::Limit) if the space's total would overflow a `u64`.
    pub fn book<T: Element>(
        &self,
        owner: &str,
        device: Device,
        space: Space,
        handle: u64,
        items: usize,
    ) -> Result<Bytes> {
        self.ensure_dry()?;
        if !matches!(device, Device::Cpu | Device::Cuda(_)) {
            return Err(Error::invalid(format!("`{device}` is no one device; use cpu or cuda:N")));
        }
        if size_of::<T>() == 0 {
            return Err(Error::invalid(format!("the elements of `{owner}` need a size above 0")));
        }
        let ledger = self.0.ledger.lock();
        if let Some(live) = ledger.live.get(&(device, handle)) {
            let owner = live.owner.to_string();
            return Err(ErrorKind::HandleInUse { device, handle, owner }.into());
        }
        let bytes = items as u128 * size_of::<T>() as u128;
        let total = bytes + u128::from(ledger.tally(None, space).bytes.0);
        ErrorKind::limit(
            format_args!("{space} memory with `{owner}`, in bytes,"),
            total,
            u64::MAX,
        )?;
        let (bytes, items) = (bytes as u64, items as u64);
        self.add(
            ledger,
            Request { owner: owner.into(), space, bytes, items }.into_allocation(device, handle),
        );
        Ok(Bytes(bytes))
    }

    /// Frees an imagined allocation, and returns its size. Its handle can then be booked again.
    ///
    /// # Errors
    /// [`NotDryRun`](crate::ErrorKind::NotDryRun) on an executor's tracker.
    /// [`DoubleFree`](crate::ErrorKind::DoubleFree) or
    /// [`UnknownHandle`](crate::ErrorKind::UnknownHandle) if `handle` is not live.
    pub fn free(&self, device: Device, handle: u64) -> Result<Bytes> {
        self.ensure_dry().and_then(|()| self.remove(device, handle))
    }

    /// One space of one device.
    pub fn tally(&self, device: Device, space: Space) -> Tally {
        self.0.ledger.lock().tally(Some(device), space)
    }

    /// One space, over all devices.
    pub fn total(&self, space: Space) -> Tally {
        self.0.ledger.lock().tally(None, space)
    }

    /// Every owner, by device and space, the largest first. Of the owners that hold nothing any
    /// more, the 1,024 with the highest peaks are sure to be there.
    pub fn accounts(&self) -> Vec<Account> {
        accounts(self.0.ledger.lock())
    }

    /// Every allocation that has not been freed. An executor's tracker outlives it, so once
    /// everything has been dropped these are its leaks.
    pub fn leaks(&self) -> Vec<Allocation> {
        let mut live: Vec<_> = self.0.ledger.lock().live.values().cloned().collect();
        live.sort_by_key(|allocation| (device_order(allocation.device), allocation.handle));
        live
    }

    /// Lowers every peak to what is live now, and forgets the owners that hold nothing.
    pub fn reset_peaks(&self) {
        self.0.ledger.lock().reset_peaks();
    }

    /// Switches the trace on or off: a `tracing` event for each allocation and each free, at level
    /// `INFO` and with the target `overlane::memory`.
    pub fn set_trace(&self, is_on: bool) {
        self.0.is_traced.store(is_on, Relaxed);
    }

    fn ensure_dry(&self) -> Result<()> {
        if self.0.is_real { Err(ErrorKind::NotDryRun.into()) } else { Ok(()) }
    }

    pub(super) fn enter(&self, device: Device, request: Request) -> Booking {
        let handle = self.0.last_handle.fetch_add(1, Relaxed) + 1;
        self.add(self.0.ledger.lock(), request.into_allocation(device, handle));
        Booking { tracker: self.clone(), device, handle }
    }

    fn add(&self, mut ledger: MutexGuard<'_, Ledger>, allocation: Allocation) {
        let traced = self.0.is_traced.load(Relaxed).then(|| allocation.clone());
        ledger.add(allocation);
        traced.inspect(|allocation| trace("allocate", allocation, ledger));
    }

    fn remove(&self, device: Device, handle: u64) -> Result<Bytes> {
        let mut ledger = self.0.ledger.lock();
        let allocation = ledger.remove(device, handle)?;
        if self.0.is_traced.load(Relaxed) {
            trace("free", &allocation, ledger);
        }
        Ok(allocation.bytes)
    }
}

/// Emits the event after unlocking the ledger, as a subscriber may read the tracker.
fn trace(action: &str, allocation: &Allocation, ledger: MutexGuard<'_, Ledger>) {
    let Allocation { owner, device, space, handle, items, bytes } = allocation;
    let (bytes, live) = (bytes.0, ledger.tally(Some(*device), *space).bytes.0);
    drop(ledger);
    tracing::info!(
        target: "overlane::memory", %owner, %device, %space, handle, items, bytes, live, "{action}"
    );
}

/// A sort key: the CPU first, then the GPUs by index.
fn device_order(device: Device) -> Option<usize> {
    if let Device::Cuda(index) = device { Some(index) } else { None }
}

fn accounts(ledger: MutexGuard<'_, Ledger>) -> Vec<Account> {
    let account = |((owner, device, space), tally)| Account { owner, device, space, tally };
    let mut accounts: Vec<_> = ledger.owners.clone().into_iter().map(account).collect();
    drop(ledger);
    accounts.sort_by_cached_key(|Account { owner, device, space, tally }| {
        (device_order(*device), *space, Reverse((tally.bytes, tally.peak_bytes)), owner.clone())
    });
    accounts
}

impl Drop for Booking {
    fn drop(&mut self) {
        _ = self.tracker.remove(self.device, self.handle);
    }
}

impl fmt::Display for Tracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ledger = self.0.ledger.lock();
        let mut places = ledger.places.clone();
        places.sort_by_key(|place| (place.device.map(device_order), place.space));
        let (accounts, mut rows) = (accounts(ledger), Vec::new());
        for Place { device, space, tally } in places {
            let Some(device) = device else { continue };
            rows.push((format!("{device}, {space} memory"), tally));
            let here = accounts.iter().filter(|it| (it.device, it.space) == (device, space));
            rows.extend(here.map(|account| (format!("  {}", account.owner), account.tally)));
        }
        let width = rows.iter().map(|row| row.0.chars().count().min(60)).max().unwrap_or(0);
        write!(f, "{:width$}", "")?;
        let heads = ["bytes", "peak", "items", "peak", "count", "peak"];
        heads.iter().try_for_each(|head| write!(f, " {head:>11}"))?;
        for (name, Tally { bytes, items, count, peak_bytes, peak_items, peak_count }) in rows {
            write!(f, "\n{name:width$} {bytes:>11} {peak_bytes:>11}")?;
            write!(f, " {items:>11} {peak_items:>11} {count:>11} {peak_count:>11}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Tracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracker").field("is_dry_run", &!self.0.is_real).finish_non_exhaustive()
    }
}
