//! Copies between the host and the device, outside any graph.
//!
//! A `Vec` goes through two pinned slots that take turns. The device never touches it, so it always
//! comes back.

use std::sync::Arc;

use parking_lot::Mutex;

use super::route::{Job, Route};
use crate::backend::{Command, StreamId};
use crate::device_buffer::DeviceBuffer;
use crate::driver::{Start, Task};
use crate::element::Element;
use crate::error::{ErrorKind, Failed, Label, Name, Result};
use crate::kernel::Mode;
use crate::lasting::{Claim, Part};
use crate::memory::Block;
use crate::pending::Pending;
use crate::region::Region;
use crate::runtime::{HostVec, Runtime};

const SLOT_BYTES: u64 = 4 << 20;

struct Transfer<T> {
    runtime: Arc<Runtime>,
    data: Arc<Mutex<HostVec<T>>>,
    device: Region,
    is_upload: bool,
    /// Kept until the task ends.
    staging: Option<Block>,
}

impl<T: Element> Job for Transfer<T> {
    fn is_quick(&self) -> bool {
        self.device.is_empty()
    }

    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()> {
        let total = self.device.bytes;
        if total == 0 {
            return Ok(());
        }
        let most = 2 * total.next_power_of_two().min(SLOT_BYTES);
        let staging = self.runtime.memory.staging(most, || self.runtime.driver.check());
        let staging = self.staging.insert(staging?);
        let (slot_bytes, mut data) = (staging.bytes / 2, self.data.lock());
        if !self.is_upload {
            *data = self.runtime.host_vec(&"downloads".into(), total as usize / size_of::<T>())?;
        }
        let op = Label {
            name: Name::Fixed(if self.is_upload { "upload" } else { "download" }),
            location: None,
        };
        let copy = |index: usize, len: usize| {
            let slot = Region::line(staging.address + index as u64 % 2 * slot_bytes, len as u64);
            let device = Region::line(self.device.start + index as u64 * slot_bytes, len as u64);
            let (from, to) = if self.is_upload { (slot, device) } else { (device, slot) };
            // SAFETY: rule 1: the task holds the staging block, and a claim on the buffer.
            unsafe { start.enqueue(stream, Command::copy(from, to, len as u64), &op) }
        };
        let slot = |index: usize| {
            staging.host_bytes().cast::<u8>().wrapping_add(index % 2 * slot_bytes as usize)
        };
        let mut pieces = bytemuck::cast_slice_mut::<T, u8>(&mut data.elements)
            .chunks_mut(slot_bytes as usize)
            .enumerate()
            .peekable();
        if !self.is_upload {
            copy(0, slot_bytes.min(total) as usize)?;
        }
        while let Some((index, piece)) = pieces.next() {
            if self.is_upload {
                // SAFETY: the copy that last used this slot ended before the one after it was enqueued.
                unsafe { slot(index).copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
                if index > 0 {
                    start.backend().synchronize(stream)?;
                }
                copy(index, piece.len())?;
            } else {
                start.backend().synchronize(stream)?;
                pieces.peek().map_or(Ok(()), |(next, piece)| copy(*next, piece.len()))?;
                // SAFETY: this slot's copy has ended, and the next one goes to the other slot.
                unsafe { slot(index).copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
            }
        }
        Ok(())
    }
}

fn transfer<T: Element>(
    route: Route<'_>,
    data: Vec<T>,
    buffer: &DeviceBuffer<T>,
    mode: Mode,
) -> impl Future<Output = Result<Vec<T>, Failed<Vec<T>>>> + use<T> {
    let (len, is_upload, data) =
        (data.len(), mode.writes(), Arc::new(Mutex::new(HostVec::from(data))));
    let task = buffer.claim(mode).and_then(|(device, claim)| {
        if is_upload {
            ensure_same_len(len, buffer.len())?;
        }
        let job = Transfer {
            runtime: route.runtime.clone(),
            data: data.clone(),
            device,
            is_upload,
            staging: None,
        };
        route.submit(job, vec![claim])
    });
    async move {
        let result = async { task?.ended().await }.await;
        let data = std::mem::replace(&mut *data.lock(), Vec::new().into()).elements;
        match result {
            Ok(()) => Ok(data),
            Err(error) => Err(Failed::new(error, Some(data))),
        }
    }
}

/// Copies between pinned memory and the device. `evens_sides` says that they are one tensor's.
pub(crate) fn direct<T>(from: &Part, to: &Part, evens_sides: bool) -> Result<Arc<Task>> {
    let len = |part: &Part| part.region.bytes as usize / size_of::<T>();
    ensure_same_len(len(from), len(to))?;
    let claims = vec![from.claim(Mode::Read), Claim { evens_sides, ..to.claim(Mode::Write) }];
    let copy = Command::copy(from.region, to.region, to.region.bytes);
    let op = Label { name: Name::Fixed("copy"), location: None };
    // SAFETY: the claims are for these two regions.
    unsafe { Route::pool(&from.memory.runtime).command(copy, claims, op) }
}

pub(crate) fn ensure_same_len(first: usize, second: usize) -> Result<()> {
    if first == second {
        return Ok(());
    }
    let [first, second] = [first, second].map(|len| format!("{len} elements"));
    Err(ErrorKind::ShapeMismatch { first, second }.into())
}

pub(crate) fn upload<T: Element>(
    route: Route<'_>,
    data: Vec<T>,
    to: &DeviceBuffer<T>,
) -> Pending<Vec<T>, Failed<Vec<T>>> {
    Pending::new(transfer(route, data, to, Mode::Write))
}

pub(crate) fn download<T: Element>(route: Route<'_>, from: &DeviceBuffer<T>) -> Pending<Vec<T>> {
    let transfer = transfer(route, Vec::new(), from, Mode::Read);
    Pending::new(async { Ok(transfer.await?) })
}
