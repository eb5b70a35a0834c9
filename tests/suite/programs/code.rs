//! The kernels, block tasks, host tasks and closures that random programs run, with their twins.

use std::sync::LazyLock;
use std::time::Duration;

use cudarc::driver::sys;
use overlane::args::Arg;
use overlane::{BlockTask, Kernel, Op, RawCall, RawLane, RowsMut};

use crate::harness::Outcome;

const SOURCE: &str = include_str!("stir.cu");

pub static PLAIN_KERNEL: LazyLock<Kernel> =
    LazyLock::new(|| Kernel::cuda("stir_plain", SOURCE).option("-DPLAIN_KERNEL").twin(stir));
pub static RESTRICT_KERNEL: LazyLock<Kernel> =
    LazyLock::new(|| Kernel::cuda("stir_restrict", SOURCE).option("-DRESTRICT_KERNEL").twin(stir));
pub static REMAINDER: LazyLock<Kernel> = LazyLock::new(|| {
    let source = "__global__ void rest(unsigned* to, const unsigned* from, unsigned by) { *to = *from % by; }";
    Kernel::cuda("rest", source).twin(|to: &mut [u32], from: &[u32], by: u32| to[0] = from[0] % by)
});
pub static STIR_PAGES: LazyLock<Kernel> = LazyLock::new(|| {
    let twin = |slot: &mut [u32], pages: &[[u64; 2]], _: u32, salt: u32| {
        for at in pages.iter().flat_map(|&[start, end]| start as usize..end as usize) {
            slot[at] = slot[at].wrapping_mul(31).wrapping_add(salt);
        }
    };
    Kernel::cuda("stir_pages", include_str!("pages.cu")).twin(twin)
});
pub static SUM_PAGES: LazyLock<Kernel> = LazyLock::new(|| {
    let twin = |slot: &[u32], pages: &[[u64; 2]], _: u32, sum: &mut [u32]| {
        let elements = pages.iter().flat_map(|&[start, end]| &slot[start as usize..end as usize]);
        sum[0] = elements.copied().fold(0, u32::wrapping_add);
    };
    Kernel::cuda("sum_pages", include_str!("pages.cu")).twin(twin)
});
pub static BLOCK_TASK: LazyLock<BlockTask> =
    LazyLock::new(|| BlockTask::cuda("stir_task", SOURCE).twin(stir));

#[expect(clippy::too_many_arguments, reason = "they are the kernel's")]
fn stir(
    mut to: RowsMut<u32>,
    _columns: u32,
    _pitch: u32,
    _n: u32,
    keeps_old: u32,
    from: &[u32],
    from_len: usize,
    salt: u32,
    micros: u32,
) {
    std::thread::sleep(Duration::from_micros(micros.into()));
    for (i, at) in to.iter_mut().flatten().enumerate() {
        let old = if keeps_old != 0 { *at } else { 0 };
        let other = if from_len > 0 { from[from_len - 1 - i % from_len] } else { 0 };
        *at =
            old.wrapping_mul(31).wrapping_add(other.wrapping_mul(17)).wrapping_add(salt ^ i as u32);
    }
}

/// `args` are those of the kernel.
pub fn host_task(args: Vec<Arg>) -> Op {
    Op::host(args, stir)
}

pub fn async_host_task(args: Vec<Arg>) -> Op {
    Op::host_async(args, |args| {
        Box::pin(async move {
            tokio::task::yield_now().await;
            let (to, columns, pitch, n, keeps_old, from, from_len, salt, micros) = args.unpack()?;
            stir(to, columns, pitch, n, keeps_old, from, from_len, salt, micros);
            Ok(())
        })
    })
}

/// Takes a contiguous view to write, its length and a value.
pub fn fill_closure() -> RawCall {
    let enqueue = |lane: &RawLane| -> Outcome {
        let to = lane.address(0)?;
        let len: usize = lane.value(1)?;
        if len > 0 {
            // SAFETY: the view has `len` elements.
            unsafe { sys::cuMemsetD32Async(to, lane.value(2)?, len, lane.stream().cast()) }
                .result()?;
        }
        Ok(())
    };
    RawCall::new(enqueue).twin(|to: &mut [u32], _: usize, value: u32| to.fill(value))
}

/// Takes a contiguous view to write, its length and one as long to read.
pub fn copy_closure() -> RawCall {
    let enqueue = |lane: &RawLane| -> Outcome {
        let to = lane.address(0)?;
        let bytes = lane.value::<usize>(1)? * size_of::<u32>();
        if bytes > 0 {
            // SAFETY: both views have that many bytes, and they do not overlap.
            unsafe { sys::cuMemcpyDtoDAsync_v2(to, lane.address(2)?, bytes, lane.stream().cast()) }
                .result()?;
        }
        Ok(())
    };
    RawCall::new(enqueue).twin(|to: &mut [u32], _: usize, from: &[u32]| to.copy_from_slice(from))
}
