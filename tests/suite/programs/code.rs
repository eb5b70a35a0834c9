//! The kernels, block tasks, host tasks and closures that random programs run, with their twins.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use cudarc::driver::sys;
use overlane::args::Arg;
use overlane::{BlockTask, Kernel, Module, Op, RawCall, RawLane, RowsMut};

use crate::harness::Outcome;

const SOURCE: &str = include_str!("stir.cu");

pub static PLAIN_KERNEL: LazyLock<Kernel> =
    LazyLock::new(|| Kernel::cuda("stir_plain", SOURCE).option("-DPLAIN_KERNEL").twin(stir));
pub static RESTRICT_KERNEL: LazyLock<Kernel> =
    LazyLock::new(|| Kernel::cuda("stir_restrict", SOURCE).option("-DRESTRICT_KERNEL").twin(stir));
// SAFETY: it waits before it touches `to`.
pub static EARLY_KERNEL: LazyLock<Kernel> = LazyLock::new(|| unsafe {
    Kernel::cuda("stir_early", SOURCE).option("-DEARLY_KERNEL").twin(stir).waits_itself()
});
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
pub static COPY_TILES: LazyLock<Kernel> = LazyLock::new(|| {
    let twin = |from: &[u32], to: &mut [u32]| to.copy_from_slice(from);
    crate::launches::MODULE.kernel("copy_tiles").twin(twin)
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

/// A new module, whose variable `store` has `len` elements.
pub fn with_variable(len: usize) -> Module {
    // Modules with the same code would share it.
    static COUNT: AtomicU64 = AtomicU64::new(0);
    Module::ptx(format!(
        ".version 7.8\n.target sm_52\n.address_size 64\n.visible .global .align 4 .u32 store[{len}];\n\
         .visible .entry k{}() {{ ret; }}",
        COUNT.fetch_add(1, Relaxed)
    ))
}

/// Each takes a contiguous view to write and its length.
#[derive(Clone, Copy)]
pub enum Closure {
    /// And a value.
    Fill,
    /// And a view to read, which is as long.
    Copy,
}

/// With `allocates`, the result goes through a temporary.
pub fn closure(kind: Closure, allocates: bool) -> RawCall {
    let call = RawCall::new(move |lane: &RawLane| -> Outcome {
        let (to, len, stream) = (lane.address(0)?, lane.value::<usize>(1)?, lane.stream().cast());
        if len == 0 {
            return Ok(());
        }
        let (mut first, bytes) = (to, len * size_of::<u32>());
        // SAFETY: each view and the temporary have `len` elements, and none overlaps another.
        unsafe {
            allocates
                .then(|| sys::cuMemAllocAsync(&mut first, bytes, stream).result())
                .transpose()?;
            match kind {
                Closure::Fill => sys::cuMemsetD32Async(first, lane.value(2)?, len, stream),
                Closure::Copy => sys::cuMemcpyDtoDAsync_v2(first, lane.address(2)?, bytes, stream),
            }
            .result()?;
            if allocates {
                sys::cuMemcpyDtoDAsync_v2(to, first, bytes, stream).result()?;
                sys::cuMemFreeAsync(first, stream).result()?;
            }
        }
        Ok(())
    });
    match kind {
        Closure::Fill => call.twin(|to: &mut [u32], _: usize, value: u32| to.fill(value)),
        Closure::Copy => {
            call.twin(|to: &mut [u32], _: usize, from: &[u32]| to.copy_from_slice(from))
        }
    }
}
