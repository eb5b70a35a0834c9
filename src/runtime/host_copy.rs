//! Copies between ordinary and pinned memory, fast enough to keep the link busy.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::lock::{Condvar, Mutex};
use crate::runtime::reactor::{Workers, cores};

const MAX_THREADS: usize = 8;
/// A thread is worth starting for this many bytes.
const MIN_SHARE: usize = 4 << 20;

/// How many threads should share a copy. One copies about 5 GB/s, and PCIe takes ten times that.
pub(crate) fn threads_for(bytes: usize) -> usize {
    (bytes / MIN_SHARE).min(cores()).clamp(1, MAX_THREADS)
}

/// The threads that help with long copies. They take the copies in turn, so that the first of several
/// ends early and its upload can start.
pub(crate) struct Copiers(Workers);

/// Threads take a copy in pieces of this size.
const PIECE: usize = 256 << 10;

/// A copy that several threads work on.
struct SharedCopy {
    from: usize,
    to: usize,
    len: usize,
    /// The offset of the first piece that no thread has taken.
    next: AtomicUsize,
    bytes_done: Mutex<usize>,
    is_done: Condvar,
}

impl SharedCopy {
    fn work(&self) {
        let pieces = std::iter::repeat_with(|| self.next.fetch_add(PIECE, Relaxed));
        let mut done = 0;
        for start in pieces.take_while(|&start| start < self.len) {
            let len = PIECE.min(self.len - start);
            let (from, to) = (self.from + start, self.to + start);
            // SAFETY: only this thread has taken the piece, and `Copiers::copy` keeps both slices borrowed
            // until the piece has been counted as done.
            unsafe {
                copy_past_caches(
                    std::slice::from_raw_parts(std::ptr::with_exposed_provenance(from), len),
                    std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(to), len),
                );
            }
            done += len;
        }
        *self.bytes_done.lock() += done;
        self.is_done.notify_one();
    }
}

impl Copiers {
    pub fn new() -> Self {
        Self(Workers::up_to(MAX_THREADS.min(cores())))
    }

    /// Copies between slices of equal length, on several threads if they are long. Blocks.
    pub fn copy(&self, from: &[u8], to: &mut [u8]) {
        if from.len() < MIN_SHARE || from.len() != to.len() {
            return to.copy_from_slice(from);
        }
        let (next, bytes_done, is_done) = Default::default();
        let (len, from, to) =
            (from.len(), from.as_ptr().expose_provenance(), to.as_mut_ptr().expose_provenance());
        let copy = Arc::new(SharedCopy { from, to, len, next, bytes_done, is_done });
        for _ in 1..(2 * threads_for(len)).min(MAX_THREADS + 1).min(cores()) {
            let copy = copy.clone();
            self.0.spawn(move || copy.work());
        }
        // The helpers may all be waiting for another copy's mapped file.
        copy.work();
        copy.is_done.wait_while(&mut copy.bytes_done.lock(), |done| *done < len);
    }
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
