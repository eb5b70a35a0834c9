//! Batched Fourier transforms in one or two dimensions: cuFFT on a GPU, and rustfft on the CPU.
//!
//! Each view is contiguous, and holds whole transforms one after another. Their number may follow a
//! [`Length`](crate::Length). As in both libraries nothing is scaled, so a transform and its inverse
//! multiply by the number of samples. The input is kept, unless it is the output too.
//!
//! ```
//! use overlane::ops::{expr::Complex, fft};
//! use overlane::{Executor, Graph};
//!
//! let mut graph = Graph::new();
//! let samples = graph.input::<f32>("samples", 2 * 4);
//! let spectra = graph.output::<Complex<f32>>("spectra", 2 * 3);
//! graph.add(fft::forward_real(4, samples, spectra))?;
//!
//! let program = Executor::new()?.load(graph.plan()?).wait()?;
//! let mut frame = program.frame().wait()?;
//! frame[samples].copy_from_slice(&[1.0, 1.0, 1.0, 1.0, 1.0, 0.0, -1.0, 0.0]);
//! assert_eq!(program.run(frame).wait()?[spectra], [4.0, 0.0, 0.0, 0.0, 2.0, 0.0].map(Complex::from));
//! # Ok::<(), overlane::Error>(())
//! ```

mod on_cpu;

use std::sync::{Arc, OnceLock};

use super::Real;
use super::expr::{Complex, Stored};
use super::library::{Call, address, count};
use crate::base::error::{Error, ErrorKind};
use crate::base::transform::{Batch, Transform, Way};
use crate::graph::{Access, Op, RawCall, View};
use crate::kernel::Mode;

/// The most samples in one transform.
const MAX_SAMPLES: u64 = 1 << 32;
/// A larger batch goes in pieces if it needs a workspace, which is no slower.
const MAX_PIECE_BYTES: u64 = 64 << 20;

/// The samples of one transform: a number, or `[rows, columns]` in row-major order.
#[derive(Clone, Copy, Debug)]
pub struct Size([usize; 2]);

impl From<usize> for Size {
    fn from(len: usize) -> Self {
        Self([1, len])
    }
}

impl From<[usize; 2]> for Size {
    fn from(sides: [usize; 2]) -> Self {
        Self(sides)
    }
}

/// `to[k] = Σ from[j] exp(−2πi jk / n)`. `to` may be the very same view as `from`.
#[track_caller]
pub fn forward<T: Real>(
    size: impl Into<Size>,
    from: impl Into<View<Complex<T>>>,
    to: impl Into<View<Complex<T>>>,
) -> Op
where
    Complex<T>: Stored,
{
    op::<T>(Way::Forward, size.into(), from.into().read(), to.into().write())
}

/// As [`forward`], with the opposite sign in the exponent.
#[track_caller]
pub fn inverse<T: Real>(
    size: impl Into<Size>,
    from: impl Into<View<Complex<T>>>,
    to: impl Into<View<Complex<T>>>,
) -> Op
where
    Complex<T>: Stored,
{
    op::<T>(Way::Inverse, size.into(), from.into().read(), to.into().write())
}

/// As [`forward`], of real samples. Of `n` columns it gives the first `n / 2 + 1`, which the others mirror.
#[track_caller]
pub fn forward_real<T: Real>(
    size: impl Into<Size>,
    from: impl Into<View<T>>,
    to: impl Into<View<Complex<T>>>,
) -> Op
where
    Complex<T>: Stored,
{
    op::<T>(Way::FromReal, size.into(), from.into().read(), to.into().write())
}

/// The inverse of [`forward_real`], for the same `size`. `from` must be the spectrum of some real samples:
/// with an imaginary part in its first bin, say, the result is unspecified.
#[track_caller]
pub fn inverse_real<T: Real>(
    size: impl Into<Size>,
    from: impl Into<View<Complex<T>>>,
    to: impl Into<View<T>>,
) -> Op
where
    Complex<T>: Stored,
{
    op::<T>(Way::ToReal, size.into(), from.into().read(), to.into().write())
}

/// Room for copies of one transform's input and output, and for what cuFFT may ask. It takes a side with a
/// large prime factor through a transform of up to four times the length.
fn workspace(each: Transform, count: u64) -> u64 {
    let is_smooth = |mut side: u64| {
        for prime in [2, 3, 5, 7] {
            while side.is_multiple_of(prime) {
                side /= prime;
            }
        }
        side == 1
    };
    let times = if is_smooth(each.rows) && is_smooth(each.columns) { 3 } else { 18 };
    let [input, output] = each.bytes();
    let piece = (input.max(output) * count * if each.way == Way::ToReal { 2 } else { 1 })
        .min(MAX_PIECE_BYTES);
    piece.max(times * 2 * each.real_bytes * each.rows * each.columns) + (1 << 20)
}

#[track_caller]
fn op<T: Real>(way: Way, Size(sides): Size, from: Access, to: Access) -> Op {
    let mut call = Call::new(
        if matches!(way, Way::Forward | Way::FromReal) { "fft" } else { "inverse fft" },
        0,
    );
    let samples = match sides[0] as u128 * sides[1] as u128 {
        0 => Err(Error::invalid("a transform needs at least one sample")),
        samples => ErrorKind::limit("the number of samples in a transform", samples, MAX_SAMPLES),
    };
    let [rows, columns] = if samples.is_ok() { sides.map(|side| side as u64) } else { [1, 1] };
    call.note(samples.map(drop));
    let each = Transform { way, rows, columns, real_bytes: size_of::<T>() as u64 };
    let [input, output] = [(each.bytes()[0], &from), (each.bytes()[1], &to)]
        .map(|(bytes, view)| bytes / view.element.size);
    let transforms = from.count().div_ceil(input);
    call.ensure(from.is_contiguous() && transforms.times(input) == from.count(), || {
        let hint = match from.count().varies() {
            true => format!(" in every run; give it a size such as `rows * {input}`"),
            false => String::new(),
        };
        [
            format!("a view of {} elements", from.count().max()),
            format!("whole transforms of {input}, contiguous{hint}"),
        ]
    });
    call.ensure(to.is_contiguous() && transforms.times(output) == to.count(), || {
        let wanted = format!("{output} for each of {} transforms, contiguous", transforms.max());
        [format!("a result of {} elements", to.count().max()), wanted]
    });
    let at = match from.names_same_bytes(&to) && from.element == to.element && to.error.is_none() {
        true => [call.access(Access { mode: Mode::Update, ..from }); 2],
        false => [call.access(from), call.access(to)],
    };
    call.workspace = workspace(each, transforms.max());
    let batch = Arc::new(Batch {
        each,
        max_count: transforms.max(),
        count_varies: transforms.varies(),
        workspace: call.workspace,
    });
    let flops = 5.0 * (batch.max_count * rows * columns) as f64 * ((rows * columns) as f64).log2();
    call.count(transforms.into());

    let own = batch.clone();
    let mut on_gpu = RawCall::new(move |lane| {
        let [from, to] = at.map(|at| address(lane.values, at));
        let addresses = [from, to, lane.workspace().unwrap_or_default()];
        // SAFETY: the views have been checked against this count, and the op may use them now.
        unsafe {
            lane.launcher.transform(lane.stream, &own, count(lane.values, at[1] + 1), addresses)
        }
    });
    on_gpu.0.transforms = Some(batch);
    let plan = OnceLock::new();
    call.finish::<T>(on_gpu, (each, at), flops, move |values| {
        let plan = plan.get_or_init(|| on_cpu::Plan::new(each));
        // SAFETY: as on the GPU.
        unsafe { plan.run::<T>(at.map(|at| address(values, at)), count(values, at[1] + 1)) };
        Ok(())
    })
}
