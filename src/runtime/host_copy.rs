//! Copies between ordinary and pinned memory, fast enough to keep the link busy.

use crate::base::error::{Error, Result};
use crate::runtime::reactor::cores;

const MAX_THREADS: usize = 8;
/// A thread is worth starting for this many bytes.
const MIN_SHARE: usize = 4 << 20;

/// How many threads should share a copy. One copies about 5 GB/s, and PCIe takes ten times that.
pub(crate) fn threads_for(bytes: usize) -> usize {
    (bytes / MIN_SHARE).min(cores()).clamp(1, MAX_THREADS)
}

/// Copies between slices of equal length, on several threads if they are long. Blocks.
pub(crate) fn copy_in_parallel(from: &[u8], to: &mut [u8]) -> Result<()> {
    if from.len() < MIN_SHARE {
        to.copy_from_slice(from);
        return Ok(());
    }
    let share = from.len().div_ceil(threads_for(from.len()));
    let mut shares = from.chunks(share).zip(to.chunks_mut(share));
    let own = shares.next();
    std::thread::scope(|scope| {
        for (from, to) in shares {
            let thread = std::thread::Builder::new().name("overlane-staging".into());
            thread.spawn_scoped(scope, || copy_past_caches(from, to)).map_err(Error::no_thread)?;
        }
        own.into_iter().for_each(|(from, to)| copy_past_caches(from, to));
        Ok(())
    })
}

/// Copies with non-temporal stores, which need not read the old bytes first. `memcpy` would not use
/// them: it sees one chunk, and not that the whole output is larger than the caches.
pub(crate) fn copy_past_caches(from: &[u8], to: &mut [u8]) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    {
        use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
        let (head, middle, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(to);
        let (from_head, rest) = from.split_at(head.len());
        let (from_middle, from_tail) = rest.as_chunks::<16>();
        head.copy_from_slice(from_head);
        tail.copy_from_slice(from_tail);
        // SAFETY: x86-64 always has SSE2. Each store is to an aligned element of `middle`, and the
        // `sfence` comes before any other access to it.
        unsafe {
            middle
                .iter_mut()
                .zip(from_middle)
                .for_each(|(to, from)| _mm_stream_si128(to, bytemuck::cast(*from)));
            _mm_sfence();
        }
    }
    #[cfg(any(not(target_arch = "x86_64"), miri))]
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_past_the_caches_takes_any_length_and_alignment() {
        let from = Vec::from_iter(1..=80u8);
        for (start, len) in (0..17).flat_map(|start| (0..60).map(move |len| (start, len))) {
            let (mut to, mut expected) = (vec![0; 80], vec![0; 80]);
            super::copy_past_caches(&from[3..][..len], &mut to[start..][..len]);
            expected[start..][..len].copy_from_slice(&from[3..][..len]);
            assert_eq!(to, expected);
        }
    }
}
