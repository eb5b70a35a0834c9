//! The sums behind a tracker: what is live, and the most that has been, by place and by owner.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::base::bytes::Bytes;
use crate::base::device::{Device, Space};
use crate::base::error::{ErrorKind, Result};

/// How many owners keep their peaks once they hold nothing, and how many freed handles are
/// remembered.
const REMEMBERED: usize = 1024;

/// What is live, and the most that has been. Each peak is reached on its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Bytes, as they were asked for.
    pub bytes: Bytes,
    /// Elements. An arena or a frame has one for each byte.
    pub items: u64,
    /// Allocations.
    pub count: u64,
    /// The most bytes at one time.
    pub peak_bytes: Bytes,
    /// The most elements at one time.
    pub peak_items: u64,
    /// The most allocations at one time.
    pub peak_count: u64,
}

/// What one owner holds in one space of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Account {
    /// The owner's name.
    pub owner: Arc<str>,
    /// The device that the memory is on, or serves.
    pub device: Device,
    /// The kind of memory.
    pub space: Space,
    /// How much it is.
    pub tally: Tally,
}

/// One live allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The owner's name.
    pub owner: Arc<str>,
    /// The device that the memory is on, or serves.
    pub device: Device,
    /// The kind of memory.
    pub space: Space,
    /// The handle that it was booked under. An executor numbers its own from 1.
    pub handle: u64,
    /// Its elements.
    pub items: u64,
    /// Its size.
    pub bytes: Bytes,
}

impl Tally {
    fn add(&mut self, allocation: &Allocation) {
        self.bytes.0 += allocation.bytes.0;
        self.items += allocation.items;
        self.count += 1;
        self.peak_bytes = self.peak_bytes.max(self.bytes);
        self.peak_items = self.peak_items.max(self.items);
        self.peak_count = self.peak_count.max(self.count);
    }

    fn remove(&mut self, allocation: &Allocation) {
        self.bytes.0 -= allocation.bytes.0;
        self.items -= allocation.items;
        self.count -= 1;
    }

    fn reset_peaks(&mut self) {
        (self.peak_bytes, self.peak_items, self.peak_count) = (self.bytes, self.items, self.count);
    }
}

/// The tally of one space.
#[derive(Clone)]
pub(super) struct Place {
    /// `None` for the sum over all devices.
    pub device: Option<Device>,
    pub space: Space,
    pub tally: Tally,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub live: HashMap<(Device, u64), Allocation>,
    /// By space, for one device or for all. There are few.
    pub places: Vec<Place>,
    pub owners: HashMap<(Arc<str>, Device, Space), Tally>,
    /// How many of `owners` hold nothing.
    idle_owners: usize,
    /// The last handles that were freed, to tell a double free from an unknown handle.
    freed: VecDeque<(Device, u64)>,
}

impl Ledger {
    pub fn tally(&self, device: Option<Device>, space: Space) -> Tally {
        let found = self.places.iter().find(|place| (place.device, place.space) == (device, space));
        found.map_or_else(Tally::default, |place| place.tally)
    }

    fn place(&mut self, device: Option<Device>, space: Space) -> &mut Tally {
        let found =
            self.places.iter().position(|place| (place.device, place.space) == (device, space));
        let at = found.unwrap_or_else(|| {
            self.places.push(Place { device, space, tally: Tally::default() });
            self.places.len() - 1
        });
        &mut self.places[at].tally
    }

    /// The caller ensures that the handle is not live, and that the space's total bytes do not
    /// overflow. No element is smaller than a byte, so no other sum can overflow then.
    pub fn add(&mut self, allocation: Allocation) {
        let Allocation { device, space, handle, .. } = allocation;
        self.place(None, space).add(&allocation);
        self.place(Some(device), space).add(&allocation);
        let owner = self.owners.entry((allocation.owner.clone(), device, space)).or_default();
        self.idle_owners -= usize::from(owner.count == 0 && owner.peak_count > 0);
        owner.add(&allocation);
        self.live.insert((device, handle), allocation);
    }

    pub fn remove(&mut self, device: Device, handle: u64) -> Result<Allocation> {
        let Some(allocation) = self.live.remove(&(device, handle)) else {
            return Err(match self.freed.contains(&(device, handle)) {
                true => ErrorKind::DoubleFree { device, handle },
                false => ErrorKind::UnknownHandle { device, handle },
            }
            .into());
        };
        if self.freed.len() == REMEMBERED {
            self.freed.pop_front();
        }
        self.freed.push_back((device, handle));
        let space = allocation.space;
        self.place(None, space).remove(&allocation);
        self.place(Some(device), space).remove(&allocation);
        if let Some(owner) = self.owners.get_mut(&(allocation.owner.clone(), device, space)) {
            owner.remove(&allocation);
            self.idle_owners += usize::from(owner.count == 0);
        }
        // Forgetting visits every owner, so it waits until it can drop a fair share of them.
        if self.idle_owners > 2 * REMEMBERED.max(self.owners.len() / 4) {
            self.forget_small_owners();
        }
        Ok(allocation)
    }

    fn forget_small_owners(&mut self) {
        let mut idle: Vec<_> = self.owners.extract_if(|_, tally| tally.count == 0).collect();
        idle.sort_by(|a, b| (b.1.peak_bytes, &a.0.0).cmp(&(a.1.peak_bytes, &b.0.0)));
        self.owners.extend(idle.into_iter().take(REMEMBERED));
        self.idle_owners = REMEMBERED;
    }

    pub fn reset_peaks(&mut self) {
        self.owners.retain(|_, tally| tally.count > 0);
        self.idle_owners = 0;
        let places = self.places.iter_mut().map(|place| &mut place.tally);
        places.chain(self.owners.values_mut()).for_each(Tally::reset_peaks);
    }
}
