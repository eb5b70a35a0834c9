//! Lists of ranges of a slot, which each run gives as all that some kernels touch there.
//!
//! A list is a hidden input. Within a run nothing changes: edges and the checker go by the views that
//! ops declare. Only the order between runs, and their poison, go by the list.

use std::marker::PhantomData;

use smallvec::SmallVec;

use super::buffers::Role;
use super::handle::typed_handle;
use super::{Access, Body, Buffer, Buffers, Extent, Graph, Key, Length, Op, Slot, Storage};
use crate::base::element::Element;
use crate::base::error::{Error, Result};
use crate::kernel::Mode;

/// A list of ranges of a slot that differs from run to run: see [`Graph::pages`].
pub struct Pages<T> {
    pub(crate) slot: Key,
    pub(crate) list: Buffer<[u64; 2]>,
    pub(crate) count: Length,
    element: PhantomData<fn() -> T>,
}

typed_handle!(Pages, list);

/// The role of the device side of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PageList {
    pub slot: Key,
    /// The host side of the list.
    pub in_frame: Key,
}

/// The lists whose ranges together hold all that an op touches in one slot.
pub(crate) type PageLists = SmallVec<[PageList; 1]>;

impl<T> Pages<T> {
    /// The list as an argument. Each entry is two `u64`s: the index in the slot of a range's first
    /// element, and of the one after its last. A kernel takes it as `const ulonglong2*`, and a twin as
    /// `&[[u64; 2]]`.
    ///
    /// To pass it is to promise that the op touches nothing else of the slot.
    pub fn list(self) -> Access {
        self.list.read()
    }

    /// How many ranges a run has, for an argument or a grid.
    pub fn count(self) -> Extent {
        self.count.into()
    }
}

impl Graph {
    /// A list of up to `max` ranges of a slot, which each run sets with
    /// [`Frame::set_pages`](crate::Frame::set_pages).
    ///
    /// A kernel or a closure that is given the [`list`](Pages::list) may touch only those ranges of the
    /// slot. It then waits only for other work on them, and a failure poisons only them.
    ///
    /// # Errors
    /// [`ErrorKind::Foreign`](crate::ErrorKind::Foreign) for a slot of another graph, and
    /// [`ErrorKind::Invalid`](crate::ErrorKind::Invalid) for a host slot.
    #[track_caller]
    pub fn pages<T: Element>(&mut self, name: &str, slot: Slot<T>, max: usize) -> Result<Pages<T>> {
        let info = self.data.buffers.buffer(slot.key)?;
        if info.storage != Storage::Slot {
            let name = &*info.name;
            return Err(Error::invalid(format!("`{name}` is a host slot, which has no pages")));
        }
        let count = self.offset(name, max);
        let list = self.input::<[u64; 2]>(name, count);
        let in_frame = list.host_side();
        self.edit().buffers.edit_buffer(list.key.index()).role =
            Role::Pages(PageList { slot: slot.key, in_frame });
        Ok(Pages { slot: slot.key, list, count, element: PhantomData })
    }
}

impl Buffers {
    /// The lists that a kernel or a closure is given for a slot.
    fn lists_given(&self, op: &Op, slot: Key) -> PageLists {
        let lists = op.accesses.iter().filter_map(|it| self.list[it.buffer()].page_list());
        let is_code = matches!(op.body, Body::Launch { .. } | Body::Raw(..));
        lists.filter(|list| is_code && list.slot.stands_for(slot)).collect()
    }

    /// The lists that `op` keeps to in a slot. Empty if it may touch any byte that it declares.
    pub(crate) fn page_lists(&self, op: &Op, slot: Key) -> PageLists {
        let Body::Loop(looped) = &op.body else { return self.lists_given(op, slot) };
        let buffers = &looped.body.buffers;
        if looped.flag.is_some_and(|flag| buffers.list[flag.slot].key.stands_for(slot)) {
            return PageLists::new();
        }
        let uses_slot = |op: &&Op| op.accesses.iter().any(|it| it.key.stands_for(slot));
        let mut all = PageLists::new();
        for inner in looped.body.dag.node_weights().filter(uses_slot) {
            let lists = buffers.page_lists(inner, slot);
            if lists.is_empty() {
                return lists;
            }
            all.retain(|list| !lists.contains(list));
            all.extend(lists);
        }
        all
    }

    /// Refuses an op that keeps to pages, and yet says that it overwrites its whole view of their slot.
    pub(super) fn check_paged_writes(&self, op: &Op) -> Result<()> {
        let mut writes = op.accesses.iter().filter(|access| access.mode == Mode::Write);
        let is_paged = |access: &&Access| {
            self.list[access.buffer()].storage == Storage::Slot
                && !self.lists_given(op, access.key).is_empty()
        };
        writes.find(is_paged).map_or(Ok(()), |access| {
            let name = &*self.list[access.buffer()].name;
            Err(Error::invalid(format!(
                "it keeps to pages of `{name}`, so it cannot overwrite all of it; pass that with `update`"
            )))
        })
    }
}
