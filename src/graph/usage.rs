//! What a whole run needs from each buffer and does to it. Refuses reads of unwritten bytes.

use super::GraphData;
use super::access::Access;
use super::buffers::Storage;
use super::handle::Key;
use crate::base::byte_rect::ByteRect;
use crate::base::byte_set::ByteSet;
use crate::base::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Some op accesses the buffer.
    pub used: bool,
    /// Some op writes the buffer.
    pub written: bool,
    /// Some op reads what the buffer held before the run.
    pub reads_old: bool,
    /// The run writes every byte of the buffer, whatever the run's lengths.
    pub covered: bool,
}

/// The bytes of one buffer that are sure to have been written.
#[derive(Default)]
struct Written {
    fixed: ByteSet,
    /// Starts of writes that follow a length, with that length and its factor.
    varying: Vec<(u64, Key, u64)>,
}

impl Written {
    fn first_gap(&mut self, access: &Access) -> Option<u64> {
        if let Some((length, factor)) = access.follows {
            let covers = |&(start, key, max): &(u64, Key, u64)| {
                start == access.rect.start && key == length && max >= factor
            };
            if self.varying.iter().any(covers) {
                return None;
            }
        }
        let gap = self.fixed.first_gap(access.rect);
        if gap.is_none() && access.rect.is_contiguous() {
            // One run is quicker to look up again than the pieces that it was written in.
            self.fixed.insert(access.rect);
        }
        gap
    }

    fn add(&mut self, access: &Access) {
        match access.follows.map(|(key, factor)| (access.rect.start, key, factor)) {
            Some(write) if self.varying.contains(&write) => {}
            Some(write) => self.varying.push(write),
            None => self.fixed.insert(access.rect),
        }
    }
}

/// The usage of each buffer when the ops run in `order`. Refuses a read of unwritten arena bytes,
/// which would see what other runs left there.
pub(crate) fn analyse(data: &GraphData, order: &[u32]) -> Result<Vec<Usage>> {
    let buffers = &data.buffers.list;
    buffers.iter().try_for_each(|info| data.buffers.check_declaration(info))?;
    let mut usage = vec![Usage::default(); buffers.len()];
    let mut written: Vec<Option<Box<Written>>> = buffers.iter().map(|_| None).collect();
    for op in order.iter().map(|&op| data.op(op)) {
        for access in &op.accesses {
            let index = access.buffer();
            let (info, usage) = (&buffers[index], &mut usage[index]);
            usage.used = true;
            usage.written |= access.mode.writes();
            if usage.covered || access.rect.is_empty() {
                continue;
            }
            let gap = || match &mut written[index] {
                Some(written) => written.first_gap(access),
                None => Some(access.rect.start),
            };
            if let Some(offset) = (access.mode.reads() && !usage.reads_old).then(gap).flatten() {
                if info.storage == Storage::Arena {
                    let unwritten = ErrorKind::Unwritten { buffer: info.name.to_string(), offset };
                    return Err(Error::from(unwritten).in_op(&op.label));
                }
                usage.reads_old = true;
            }
            if access.mode.writes()
                && access.follows.is_none()
                && access.rect.total() == info.bytes()
            {
                usage.covered = true;
            } else if access.mode.writes() {
                written[index].get_or_insert_default().add(access);
            }
        }
    }
    for ((usage, written), info) in usage.iter_mut().zip(written).zip(buffers) {
        let all = ByteRect::line(0, info.bytes());
        usage.covered |= written.is_some_and(|written| written.fixed.first_gap(all).is_none());
    }
    Ok(usage)
}
