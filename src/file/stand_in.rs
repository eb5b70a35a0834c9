//! The code that a rehearsal runs in place of an op: launches of `stand_in.cu`, and its twin.
//!
//! Every word that is read is hashed with its position, the hashes are added up, and every word
//! that is written comes from that sum. Addition commutes, so the split into threads and launches
//! does not change the result. Between launches the sum is kept in a global table with an entry for
//! each lane. That takes nothing from the arena, but allows only one rehearsal at a time.

use std::ptr::with_exposed_provenance_mut;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::base::lock::Mutex;
use bytemuck::{Pod, Zeroable};

use crate::base::byte_rect::ByteRect;
use crate::base::error::{Error, Result};
use crate::graph::{Access, Body, Grid, Launch, Op, Operand};
use crate::kernel::{HostCode, Kernel, Value};

// These must match `stand_in.cu`.
const THREADS: usize = 512;
const MAX_BLOCKS: u64 = 128;
const MAX_LANES: usize = 64;
const SPANS: usize = 4;
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;
const MAX_DURATION: Duration = Duration::from_secs(60);

/// An op that touches at most this many bytes runs as one block, and so can be one launch.
const BYTES_PER_BLOCK: u64 = 32 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Span {
    bytes: u64,
    rows: u64,
    pitch: u64,
    /// A hash seed that differs for every span of every op.
    key: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Step {
    spans: [Span; SPANS],
    /// The minimum time from the start of the op's first launch to the end of this one.
    nanos: u64,
    lane: u32,
    reads: u32,
    writes: u32,
    is_first: u32,
    /// Whether the op reads anything.
    has_sums: u32,
    unused: u32,
}

/// A read or a write of one of the op's accesses. An update is one of each.
#[derive(Clone, Copy)]
struct Use {
    access: usize,
    is_write: bool,
}

static KERNEL: LazyLock<Kernel> = LazyLock::new(|| {
    Kernel::cuda("stand_in", include_str!("stand_in.cu")).with_host_code(HostCode::unchecked(twin))
});

/// The body that stands in for `op` on `lane`.
pub(super) fn body(op: &Op, lane: u32) -> Result<Body> {
    let cost_us = op.cost_us.unwrap_or(0.0);
    if cost_us > MAX_DURATION.as_micros() as f64 {
        let problem =
            format!("it costs {cost_us} µs, and a stand-in lasts {MAX_DURATION:?} at most");
        return Err(Error::invalid(problem).in_op(&op.label));
    }
    let accesses = || op.accesses.iter().enumerate();
    let reads = accesses()
        .filter(|(_, access)| access.mode.reads())
        .map(|(at, _)| Use { access: at, is_write: false });
    let writes = accesses()
        .filter(|(_, access)| access.mode.writes())
        .map(|(at, _)| Use { access: at, is_write: true });
    let uses: Vec<Use> = reads.chain(writes).collect();
    let bytes = op.accesses.iter().map(|access| access.rect.total()).fold(0, u64::saturating_add);
    let blocks = bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, MAX_BLOCKS) as usize;

    // Blocks cannot wait for one another, so with several blocks the writes get later launches.
    let phases = uses.chunk_by(|a, b| blocks == 1 || a.is_write == b.is_write);
    let mut groups: Vec<_> = phases.flat_map(|phase| phase.chunks(SPANS)).collect();
    groups.resize(groups.len().max(1), &[]);
    let mut key = key_of(op.name());
    let launch = |(nth, group): (usize, &&[Use])| {
        let writes = group.iter().filter(|used| used.is_write).count();
        let mut step = Step {
            nanos: if nth + 1 == groups.len() { (cost_us * 1e3).ceil() as u64 } else { 0 },
            lane,
            reads: (group.len() - writes) as u32,
            writes: writes as u32,
            is_first: (nth == 0).into(),
            has_sums: uses.first().is_some_and(|used| !used.is_write).into(),
            ..Step::zeroed()
        };
        for (span, used) in step.spans.iter_mut().zip(*group) {
            let Access { rect, .. } = op.accesses[used.access];
            let ByteRect { bytes, rows, pitch, .. } = rect.flat();
            key = mix(key.wrapping_add(STRIDE));
            *span = Span { bytes, rows, pitch, key };
        }
        let mut operands = vec![Operand::Value(Value::of(step))];
        operands.extend(group.iter().map(|used| Operand::Access(used.access)));
        operands.resize(1 + SPANS, Operand::Count(0.into()));
        Launch::new(KERNEL.clone(), Grid::new(blocks, THREADS), operands)
    };
    Ok(Body::Launch { launches: groups.iter().enumerate().map(launch).collect(), scratch: 0 })
}

/// The finaliser of SplitMix64. It is a bijection.
fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

pub(super) fn key_of(name: &str) -> u64 {
    hash(name.as_bytes(), &mut (name.len() as u64))
}

/// Hashes `row`, and advances `key` by one step for each word, as `fill` does.
fn hash(row: &[u8], key: &mut u64) -> u64 {
    let (words, rest) = row.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    words.iter().chain((!rest.is_empty()).then_some(&last)).fold(0, |sum: u64, word| {
        sum.wrapping_add(mix(u64::from_le_bytes(*word).wrapping_add(advance(key))))
    })
}

pub(super) fn fill(row: &mut [u8], key: &mut u64) {
    let (words, rest) = row.as_chunks_mut::<8>();
    words.iter_mut().for_each(|word| *word = mix(advance(key)).to_le_bytes());
    if !rest.is_empty() {
        rest.copy_from_slice(&mix(advance(key)).to_le_bytes()[..rest.len()]);
    }
}

fn advance(key: &mut u64) -> u64 {
    std::mem::replace(key, key.wrapping_add(STRIDE))
}

/// # Safety
/// `values` are the arguments of a launch from [`body`], and their views are host memory that may
/// be used as their modes say.
unsafe fn twin(values: &[Value]) {
    static LANES: [Mutex<Option<(Instant, u64)>>; MAX_LANES] =
        [const { Mutex::new(None) }; MAX_LANES];
    let [Value::Bytes(step, _), views @ ..] = values else { unreachable!("`body` laid them out") };
    let step: Step = bytemuck::pod_read_unaligned(step);
    let mut lane = LANES[step.lane as usize].lock();
    lane.take_if(|_| step.is_first == 1);
    let (start, sum) = lane.get_or_insert_with(|| (Instant::now(), 0));
    for (nth, (view, span)) in views.iter().zip(step.spans).enumerate() {
        let Value::Memory(rect, ..) = view else { break };
        let is_read = nth < step.reads as usize;
        let mut key = if is_read { span.key } else { span.key.wrapping_add(mix(*sum)) };
        for run in rect.runs() {
            let first = with_exposed_provenance_mut(run.start as usize);
            let row = std::ptr::slice_from_raw_parts_mut(first, (run.end - run.start) as usize);
            match is_read {
                // SAFETY: the row is in a view that the caller lets us read.
                true => *sum = sum.wrapping_add(hash(unsafe { &*row }, &mut key)),
                // SAFETY: `body` lists only writable views as writes, and no other row is borrowed.
                false => fill(unsafe { &mut *row }, &mut key),
            }
        }
    }
    std::thread::sleep(Duration::from_nanos(step.nanos).saturating_sub(start.elapsed()));
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_bit_and_every_position_of_a_row_counts() {
        let mut row = [0; 29];
        fill(&mut row, &mut 1);
        let mut hashes = HashSet::from([hash(&row, &mut 2)]);
        for at in 0..row.len() {
            for bit in 0..8 {
                let mut changed = row;
                changed[at] ^= 1 << bit;
                assert!(hashes.insert(hash(&changed, &mut 2)), "byte {at}, bit {bit}");
            }
        }
        row[..16].rotate_left(8);
        assert!(hashes.insert(hash(&row, &mut 2)), "two words changed places");
    }
}
