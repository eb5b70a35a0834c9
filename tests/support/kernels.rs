//! The test kernels, with their twins.

use std::time::Duration;

use overlane::{BlockTask, Kernel, Plain, RowsMut};

pub const NAMES: [&str; 6] =
    ["slow_increment", "mix", "affine<float>", "reverse", "cluster_rank", "trap_after"];

/// A kernel of `kernels.cu`, with no twin.
pub fn named(name: &str) -> Kernel {
    Kernel::cuda(name, include_str!("kernels.cu"))
}

fn increment_slowly(x: &mut [u32], micros: u32) {
    std::thread::sleep(Duration::from_micros(micros.into()));
    x[0] += 1;
}

pub fn slow_increment() -> Kernel {
    named("slow_increment").twin(increment_slowly)
}

pub fn slow_task() -> BlockTask {
    BlockTask::cuda("slow_increment", include_str!("tasks.cu")).twin(increment_slowly)
}

pub fn mixed(old: u32, i: usize, a: &[u32], b: &[u32], salt: u32) -> u32 {
    let terms = [
        (old, 31),
        (a[i % a.len()], 17),
        (b[(i + salt as usize) % b.len()], 13),
        (salt, 1),
        (i as u32, 1),
    ];
    terms
        .into_iter()
        .fold(0, |sum: u32, (term, factor)| sum.wrapping_add(term.wrapping_mul(factor)))
}

#[expect(clippy::too_many_arguments, reason = "they are the kernel's")]
fn mix_on_the_cpu(
    mut out: RowsMut<u32>,
    _: u32,
    _: u32,
    _: u32,
    keep: u32,
    a: &[u32],
    _: u32,
    b: &[u32],
    _: u32,
    salt: u32,
) {
    out.iter_mut().flatten().enumerate().for_each(|(i, at)| *at = mixed(*at * keep, i, a, b, salt));
}

pub fn mix() -> Kernel {
    named("mix").twin(mix_on_the_cpu)
}

pub fn mix_task() -> BlockTask {
    BlockTask::cuda("mix", include_str!("tasks.cu")).twin(mix_on_the_cpu)
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Affine {
    pub scale: f32,
    pub shift: i32,
}

pub fn affine() -> Kernel {
    named("affine<float>").twin(|x: &mut [f32], Plain(f): Plain<Affine>, n: usize| {
        x[..n].iter_mut().for_each(|x| *x = *x * f.scale + f.shift as f32);
    })
}
