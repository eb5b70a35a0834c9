//! Small pieces of memory that belong to recordings, as the driver's own memory for them does.
//!
//! Freeing memory would wait for every running kernel. So a piece goes back to a list for its size,
//! and the pages are freed only with the context.

use std::sync::Arc;

use super::Gpu;
use crate::base::device::Space;
use crate::base::error::{Error, Result};

const MIN_PIECE: u64 = 256;
const PAGE: u64 = 256 << 10;

pub(super) struct Piece {
    gpu: Arc<Gpu>,
    space: Space,
    bytes: u64,
    pub address: u64,
}

impl Piece {
    /// At least `bytes` bytes, aligned to 256. May block.
    pub fn take(gpu: &Arc<Gpu>, space: Space, bytes: u64) -> Result<Self> {
        let bytes = bytes.next_power_of_two().max(MIN_PIECE);
        let owned = || gpu.context.owned.lock();
        loop {
            if let Some(address) = owned().spare_pieces.get_mut(&(space, bytes)).and_then(Vec::pop)
            {
                return Ok(Self { gpu: gpu.clone(), space, bytes, address });
            }
            let size = bytes.max(PAGE);
            let page = gpu.context.allocate(space, size)?;
            let page = page.ok_or_else(|| Error::out_of_memory(space, size, None, Vec::new()))?;
            let pieces = (page..page + size).step_by(bytes as usize);
            owned().spare_pieces.entry((space, bytes)).or_default().extend(pieces);
        }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let spare = &mut self.gpu.context.owned.lock().spare_pieces;
        spare.entry((self.space, self.bytes)).or_default().push(self.address);
    }
}
