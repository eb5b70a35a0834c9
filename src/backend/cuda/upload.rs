//! Uploads a recording that has updaters, and waits until all of it is on the device.
//!
//! `cuGraphUpload` can end on its stream before that (driver 580). In plain CUDA C, a chain of kernels
//! that branches off and joins again, in a graph that also has a copy or a memset, arrives later about
//! once in 700 uploads on a busy card. A launch still runs such a chain only after it has arrived, but
//! an updater does not wait. It then finds a node's handle unwritten, or as some destroyed graph left it,
//! and patches nothing or another graph's memory.
//!
//! Only a synchronise of the whole context covers the rest of an upload, and that would wait for
//! everyone's work. A handle is the address of a record that the upload writes. So the records are
//! cleared first, and the upload is over when none is clear.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::Gpu;
use super::slab::Piece;
use crate::base::device::Space;
use crate::base::error::{Error, Result};
use crate::nvidia::call::{Handle, cu};

/// A part of an upload can be queued behind other streams' kernels.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const BETWEEN_LOOKS: Duration = Duration::from_micros(200);

/// A stream that nothing else is using.
pub(super) struct SideStream<'a> {
    gpu: &'a Arc<Gpu>,
    pub raw: sys::CUstream,
}

impl<'a> SideStream<'a> {
    /// The context is current.
    pub fn take(gpu: &'a Arc<Gpu>) -> Result<Self> {
        let spare = gpu.context.owned.lock().spare_streams.pop();
        Ok(Self { gpu, raw: spare.map_or_else(|| gpu.context.new_stream(), |it| Ok(it.0))? })
    }

    /// Blocks until the instance, and all that is on the stream, has arrived.
    ///
    /// # Safety
    /// The context is current. `instance` has never been uploaded or launched, and `handles` are those
    /// of its device-updatable nodes.
    pub unsafe fn upload(&self, instance: sys::CUgraphExec, handles: &[u64]) -> Result<()> {
        // A flag that says whether a record is clear, and then the handles.
        let list = Piece::take(self.gpu, Space::Pinned, 8 * (1 + handles.len() as u64))?;
        let flag = with_exposed_provenance_mut::<u64>(list.address as usize);
        // SAFETY: the piece has that many words, and the device uses it only within this closure. Each
        // handle is the address of a record that nothing uses yet.
        let is_any_clear = |clears: bool| unsafe {
            flag.write_volatile(0);
            flag.add(1).copy_from_nonoverlapping(handles.as_ptr(), handles.len());
            let call = self.gpu.find_clear(list.address, handles.len() as u64, clears);
            self.gpu.launch_call(&call, self.raw, u8::MAX, false)?;
            self.gpu.context.synchronize(self.raw).map(|()| flag.read_volatile() != 0)
        };
        is_any_clear(true)?;
        // SAFETY: the instance is the caller's, and the stream ours.
        unsafe { cu!(cuGraphUpload(instance, self.raw)) }?;
        let start = Instant::now();
        while is_any_clear(false)? {
            if start.elapsed() > TIME_LIMIT {
                return Err(Error::invalid("the upload of a CUDA Graph did not end"));
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
        Ok(())
    }
}

impl Drop for SideStream<'_> {
    fn drop(&mut self) {
        self.gpu.context.owned.lock().spare_streams.push(Handle(self.raw));
    }
}
