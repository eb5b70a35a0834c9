//! The cuFFT plans of a context, and how a batch is cut into pieces that they take.
//!
//! A plan is for one number of transforms, and says only once it is made how much workspace it needs. So
//! a batch that varies, or that needs more workspace than its op has, goes in pieces of powers of two.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUstream;

use crate::backend::stalls::SlowCall;
use crate::base::error::{ErrorKind, Result};
use crate::base::lock::Mutex;
use crate::base::transform::{Batch, Transform, Way};
use crate::graph::ALIGN;
use crate::nvidia::call::cu;
use crate::nvidia::exit;
use crate::nvidia::ffi::{self, cudaStream_t, device_pointer};

/// Plans that no op uses are kept up to this number, for graphs that are built anew.
const MAX_UNUSED: usize = 64;

/// By the transform, and their number.
#[derive(Default)]
pub(super) struct Plans(Mutex<HashMap<(Transform, u64), Entry>>);

struct Entry {
    plan: Arc<Plan>,
    /// An op outlives its runs and their recordings' launches.
    users: Vec<Weak<Batch>>,
}

struct Plan {
    /// Locked while it is set to a stream and a work area.
    raw: Mutex<c_int>,
    work_bytes: u64,
}

impl Plan {
    fn new(each: Transform, count: u64) -> Result<Self> {
        let (_call, _slow) = (exit::Call::begin_load()?, SlowCall::begin());
        let kind = match each.way {
            Way::Forward | Way::Inverse => [ffi::CUFFT_C2C, ffi::CUFFT_Z2Z],
            Way::FromReal => [ffi::CUFFT_R2C, ffi::CUFFT_D2Z],
            Way::ToReal => [ffi::CUFFT_C2R, ffi::CUFFT_Z2D],
        }[usize::from(each.real_bytes == 8)];
        let (mut raw, mut work_bytes, mut sides) = (0, 0, [each.rows as i64, each.columns as i64]);
        let sides = &mut sides[usize::from(each.rows == 1)..];
        // SAFETY: `sides` has as many numbers as the rank says, and null layouts mean contiguous data.
        unsafe {
            ffi::cufftCreate(&mut raw)?;
            exit::register_handler();
            let (rank, sides, count) = (sides.len() as c_int, sides.as_mut_ptr(), count as i64);
            ffi::cufftSetAutoAllocation(raw, 0)
                .and_then(|()| {
                    ffi::cufftMakePlanMany64(
                        raw,
                        rank,
                        sides,
                        null_mut(),
                        1,
                        0,
                        null_mut(),
                        1,
                        0,
                        kind,
                        count,
                        &mut work_bytes,
                    )
                })
                .inspect_err(|_| _ = ffi::cufftDestroy(raw))?;
        }
        Ok(Self { raw: Mutex::new(raw), work_bytes: work_bytes as u64 })
    }
}

/// The workspace that `count` transforms take for copies of their input, and of their output.
fn staging(each: Transform, count: u64, addresses: [u64; 2]) -> [u64; 2] {
    // cuFFT wants real numbers aligned as complex ones, and overwrites the input of a transform to real.
    let mut is_staged = addresses.map(|address| address % (2 * each.real_bytes) != 0);
    is_staged[0] |= each.way == Way::ToReal;
    [0, 1].map(|side| {
        u64::from(is_staged[side]) * (count * each.bytes()[side]).next_multiple_of(ALIGN)
    })
}

/// All calls need the context to be current.
impl Plans {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    fn get(&self, batch: &Arc<Batch>, count: u64) -> Result<Arc<Plan>> {
        let way = if batch.each.way == Way::Inverse { Way::Forward } else { batch.each.way };
        let (key, user) = ((Transform { way, ..batch.each }, count), Arc::downgrade(batch));
        if let Some(Entry { plan, users }) = self.0.lock().get_mut(&key) {
            if !users.iter().rev().any(|it| it.ptr_eq(&user)) {
                users.retain(|it| it.strong_count() > 0);
                users.push(user);
            }
            return Ok(plan.clone());
        }
        let made = Entry { plan: Arc::new(Plan::new(key.0, count)?), users: Vec::new() };
        let (mut all, raw) = (self.0.lock(), *made.plan.raw.lock());
        let is_second = all.contains_key(&key);
        let entry = all.entry(key).or_insert(made);
        entry.users.push(user);
        let plan = entry.plan.clone();
        drop(all);
        // SAFETY: another thread made the same plan first, and this one has never been used.
        is_second.then(|| unsafe { ffi::cufftDestroy(raw) }).transpose().map(|_| plan)
    }

    /// The next piece of a batch that has `left` transforms to go: their number, and the plan.
    fn piece(
        &self,
        batch: &Arc<Batch>,
        left: u64,
        addresses: [u64; 2],
    ) -> Result<(u64, Arc<Plan>)> {
        let mut count = if left == batch.max_count { left } else { 1 << left.ilog2() };
        loop {
            let staged: u64 = staging(batch.each, count, addresses).iter().sum();
            if staged <= batch.workspace || count == 1 {
                let plan = self.get(batch, count)?;
                let needed = staged + plan.work_bytes;
                if needed <= batch.workspace || count == 1 {
                    ErrorKind::limit(
                        "the workspace that cuFFT asks for",
                        needed.into(),
                        batch.workspace,
                    )?;
                    return Ok((count, plan));
                }
            }
            count = count.next_power_of_two() / 2;
        }
    }

    /// Makes the plans that runs on aligned data will use. Blocks.
    pub fn prepare(&self, batch: &Arc<Batch>) -> Result<()> {
        let mut left = batch.max_count;
        while left > 0 {
            left %= self.piece(batch, left, [0; 2])?.0;
        }
        let powers = (0..u64::BITS).map(|power| 1 << power);
        for count in powers.take_while(|&count| batch.count_varies && count < batch.max_count) {
            self.piece(batch, count, [0; 2])?;
        }
        self.destroy_unused(MAX_UNUSED)
    }

    /// # Safety
    /// The caller has the stream. The input, the output and the workspace have room for `count`
    /// transforms, and are its to use until the work has ended.
    pub unsafe fn enqueue(
        &self,
        stream: CUstream,
        batch: &Arc<Batch>,
        count: u64,
        [from, to, workspace]: [u64; 3],
    ) -> Result<()> {
        let (mut done, [in_bytes, out_bytes]) = (0, batch.each.bytes());
        let direction = if matches!(batch.each.way, Way::Forward | Way::FromReal) { -1 } else { 1 };
        while done < count {
            let [from, to] = [from + done * in_bytes, to + done * out_bytes];
            let (count, plan) = self.piece(batch, count - done, [from, to])?;
            let staged = staging(batch.each, count, [from, to]);
            let input = if staged[0] > 0 { workspace } else { from };
            let output = if staged[1] > 0 { workspace + staged[0] } else { to };
            let raw = plan.raw.lock();
            // SAFETY: the piece lies within the batch, and `piece` has fitted it to the workspace.
            unsafe {
                if input != from {
                    cu!(cuMemcpyDtoDAsync_v2(input, from, (count * in_bytes) as usize, stream))?;
                }
                ffi::cufftSetStream(*raw, cudaStream_t(stream.cast()))?;
                ffi::cufftSetWorkArea(*raw, device_pointer(workspace + staged[0] + staged[1]))?;
                ffi::cufftXtExec(*raw, device_pointer(input), device_pointer(output), direction)?;
                if output != to {
                    cu!(cuMemcpyDtoDAsync_v2(to, output, (count * out_bytes) as usize, stream))?;
                }
            }
            done += count;
        }
        Ok(())
    }

    /// Destroys the plans that no op uses, if there are more than `kept`. Blocks.
    pub fn destroy_unused(&self, kept: usize) -> Result<()> {
        let is_unused = |entry: &Entry| entry.users.iter().all(|it| it.strong_count() == 0);
        let mut all = self.0.lock();
        if all.values().filter(|it| is_unused(it)).count() <= kept {
            return Ok(());
        }
        let unused = Vec::from_iter(all.extract_if(|_, entry| is_unused(entry)));
        drop(all);
        let _slow = SlowCall::begin();
        // SAFETY: no op is left that could have work which uses them.
        unused
            .iter()
            .try_for_each(|(_, entry)| unsafe { ffi::cufftDestroy(*entry.plan.raw.lock()) })
    }

    /// # Safety
    /// All work of the context has ended.
    pub unsafe fn release(self) {
        for entry in self.0.into_inner().into_values() {
            // SAFETY: the caller has waited for its work.
            _ = unsafe { ffi::cufftDestroy(*entry.plan.raw.lock()) };
        }
    }
}
