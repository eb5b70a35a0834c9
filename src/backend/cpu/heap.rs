//! Ordinary memory, standing in for device and pinned memory.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::BTreeMap;

use crate::base::lock::Mutex;

use crate::base::byte_rect::ByteRect;
use crate::graph::ALIGN;

/// The start and the layout of each allocation, by the address that was handed out.
pub(super) struct Heap {
    live: Mutex<BTreeMap<u64, (usize, Layout)>>,
    pub capacity: u64,
}

impl Heap {
    pub fn new(capacity: u64) -> Self {
        Self { live: Mutex::default(), capacity }
    }

    pub fn used(&self) -> u64 {
        self.live.lock().values().map(|(_, layout)| layout.size() as u64 - ALIGN).sum()
    }

    pub fn holds(&self, rect: ByteRect) -> bool {
        let end = |(address, (_, layout)): (&u64, &(usize, Layout))| {
            address + layout.size() as u64 - ALIGN
        };
        rect.is_empty()
            || self
                .live
                .lock()
                .range(..=rect.start)
                .next_back()
                .is_some_and(|it| rect.end() <= end(it))
    }

    /// The system overcommits, so what could never be backed is refused here.
    pub fn allocate(&self, bytes: u64) -> Option<u64> {
        if bytes > self.capacity.saturating_sub(self.used()) {
            return None;
        }
        // Aligning by hand lets the allocator hand out zero pages without touching them.
        let layout = Layout::array::<u8>((bytes + ALIGN).try_into().ok()?).ok()?;
        // SAFETY: the layout is not empty.
        let start =
            std::ptr::NonNull::new(unsafe { alloc_zeroed(layout) })?.as_ptr().expose_provenance();
        let address = (start as u64).next_multiple_of(ALIGN);
        self.live.lock().insert(address, (start, layout));
        Some(address)
    }

    /// # Safety
    /// Nothing uses the allocation any more.
    pub unsafe fn free(&self, address: u64) {
        let found = self.live.lock().remove(&address);
        if let Some((start, layout)) = found {
            // SAFETY: `allocate` made it with this layout, and it has just left the table.
            unsafe { dealloc(std::ptr::with_exposed_provenance_mut(start), layout) };
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        for address in self.live.get_mut().keys().copied().collect::<Vec<_>>() {
            // SAFETY: every allocation and every stream in use keeps the back end alive.
            unsafe { self.free(address) };
        }
    }
}
