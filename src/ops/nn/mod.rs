//! The forward pass of convolution, pooling and softmax, with twins on the CPU. On a GPU,
//! convolution is cuDNN's, and the others are built-in kernels.
//!
//! The functions that make ops neither fail nor panic: [`Graph::add`](crate::Graph::add) refuses an
//! op whose shapes do not match, or which has a tensor of 2³¹ elements or more. All tensors of an
//! op have one [`Layout`]. `f32` is computed as `f32`, never as TF32.

mod convolve;
mod on_cpu;
mod on_gpu;
mod pool;
mod softmax;

pub use on_gpu::TensorDescriptor;

use super::Float;
use super::library::{Call, address};
use super::template::Template;
use crate::base::device::Library;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::tensor_shape::{Layout, TensorShape};
use crate::graph::{Op, View};
use crate::kernel::{HostCode, Mode};
use crate::nvidia::ffi::cudnnHandle_t;

const CONVOLUTION_WORKSPACE: u64 = 16 << 20;

/// A contiguous view, taken as a tensor with as many elements.
#[derive(Clone, Copy, Debug)]
pub struct Shaped<T> {
    view: View<T>,
    shape: TensorShape,
}

/// How a window moves over an image. Each pair is `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Sliding {
    padding: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
}

/// What [`pool`] makes of a window. Padding is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The greatest element, or NaN if any element is NaN.
    Max,
    /// The mean.
    Mean,
}

impl Default for Sliding {
    fn default() -> Self {
        Self { padding: [0; 2], stride: [1; 2], dilation: [1; 2] }
    }
}

impl Sliding {
    /// No padding, a stride of 1 and no dilation.
    pub fn new() -> Self {
        Self::default()
    }

    /// The zeros on each side of the image.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding, ..self }
    }

    /// The step from one window to the next.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// The step from one tap of a filter to the next. Pooling allows no dilation.
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// The shape of the result, with `channels` channels, of sliding `window` over `input`.
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if `input` is not an image, the window is empty or larger than the
    /// padded image, a stride or a dilation is 0, or any of those sizes is 2³⁰ or more.
    pub fn output(
        &self,
        input: TensorShape,
        channels: usize,
        window: [usize; 2],
    ) -> Result<TensorShape> {
        let [n, _, sides @ ..] = input.dims();
        let side = |axis: usize| {
            let all = [sides, window, self.padding, self.stride, self.dilation]
                .map(|pair| pair[axis] as u64);
            let [side, window, padding, stride, dilation] =
                all.iter().all(|&it| it < 1 << 30).then_some(all)?;
            let reach = window.checked_sub(1)? * dilation + 1;
            (side + 2 * padding)
                .checked_sub(reach)?
                .checked_div(stride)
                .filter(|_| dilation > 0)
                .map(|steps| steps as usize + 1)
        };
        match (input.layout(), side(0), side(1)) {
            (Layout::Nchw, Some(h), Some(w)) => Ok(TensorShape::nchw(n, channels, h, w)),
            (Layout::Nhwc, Some(h), Some(w)) => Ok(TensorShape::nhwc(n, h, w, channels)),
            _ => Err(Error::invalid(format!(
                "a window of {window:?} with {self:?} does not fit {input}"
            ))),
        }
    }
}

impl<T: Float> Shaped<T> {
    /// Pairs a view with a shape. If they do not match, the op that uses them is refused when
    /// added.
    pub fn new(view: impl Into<View<T>>, shape: TensorShape) -> Self {
        Self { view: view.into(), shape }
    }

    fn pass(self, call: &mut Call, mode: Mode) {
        let (access, len) = (self.view.read(), self.shape.len());
        let fits = access.is_contiguous() && access.count() == (len as u64).into();
        call.ensure(fits, || {
            [
                format!("a view of {} elements", self.view.len()),
                format!("{}, contiguous and fixed", self.shape),
            ]
        });
        call.note(
            ErrorKind::limit("the number of a tensor's elements", len as u128, i32::MAX as u64)
                .map(drop),
        );
        if len == 0 && self.shape.dims()[0] > 0 {
            call.note(Err(Error::invalid(format!(
                "only the batch of {} may be empty",
                self.shape
            ))));
        }
        call.access(crate::graph::Access { mode, ..access });
    }
}

fn expect_output(call: &mut Call, expected: Result<TensorShape>, given: TensorShape) {
    match expected {
        Ok(expected) => call
            .ensure(expected == given, || [format!("a result of {expected}"), given.to_string()]),
        Err(error) => call.note(Err(error)),
    }
}

/// Cross-correlates `x` with `filters`, as neural networks do. In the shape of `filters`, `n` is
/// the number of output channels and `c` the number of input channels.
#[track_caller]
pub fn convolve<T: Float>(x: Shaped<T>, filters: Shaped<T>, sliding: Sliding, y: Shaped<T>) -> Op {
    let (mut call, shapes) =
        (Call::new("convolve", CONVOLUTION_WORKSPACE), [x.shape, filters.shape, y.shape]);
    call.kernels.extend(convolve::KERNELS.map(Template::instance::<T>));
    let [channels, depth, window @ ..] = filters.shape.dims();
    let suits = depth == x.shape.dims()[1] && filters.shape.layout() == x.shape.layout();
    call.ensure(suits, || [x.shape.to_string(), format!("filters of {}", filters.shape)]);
    expect_output(&mut call, sliding.output(x.shape, channels, window), y.shape);
    [(x, Mode::Read), (filters, Mode::Read), (y, Mode::Write)]
        .into_iter()
        .for_each(|(it, mode)| it.pass(&mut call, mode));
    // SAFETY: the shapes match, and the op's accesses cover the three tensors.
    unsafe {
        call.op::<T>(
            Library::Dnn,
            (shapes, sliding),
            2.0 * y.shape.len() as f64 * filters.shape.len() as f64 / channels.max(1) as f64,
            move |handle, lane| on_gpu::convolve::<T>(cudnnHandle_t(handle), shapes, sliding, lane),
            move |values| {
                on_cpu::convolve::<T>(
                    [0, 1, 2].map(|at| (address(values, at), shapes[at])),
                    sliding,
                );
                Ok(())
            },
        )
    }
}

/// Reduces each window of each channel to one element. The padding is less than the window.
#[track_caller]
pub fn pool<T: Float>(
    pooling: Pooling,
    window: [usize; 2],
    x: Shaped<T>,
    sliding: Sliding,
    y: Shaped<T>,
) -> Op {
    let (mut call, shapes) = (Call::new("pool", 0), [x.shape, y.shape]);
    if sliding.dilation != [1; 2] || (0..2).any(|axis| sliding.padding[axis] >= window[axis]) {
        call.note(Err(Error::invalid(
            "pooling takes no dilation, and less padding than its window",
        )));
    }
    expect_output(&mut call, sliding.output(x.shape, x.shape.dims()[1], window), y.shape);
    x.pass(&mut call, Mode::Read);
    y.pass(&mut call, Mode::Write);
    let how = (pooling, window, sliding);
    let twin = HostCode::on_values(move |values| {
        // SAFETY: the shapes match, and the op's accesses cover both tensors.
        unsafe { on_cpu::pool::<T>([0, 1].map(|at| (address(values, at), shapes[at])), how) };
        Ok(())
    });
    call.launch(pool::launch::<T>(shapes, how, twin))
}

/// The softmax over the channels at each pixel, or over the features of a batch.
#[track_caller]
pub fn softmax<T: Float>(x: Shaped<T>, y: Shaped<T>) -> Op {
    let (mut call, shape) = (Call::new("softmax", 0), x.shape);
    expect_output(&mut call, Ok(shape), y.shape);
    x.pass(&mut call, Mode::Read);
    y.pass(&mut call, Mode::Write);
    let twin = HostCode::on_values(move |values| {
        // SAFETY: the shapes match, and the op's accesses cover both tensors.
        unsafe { on_cpu::softmax::<T>([0, 1].map(|at| (address(values, at), shape))) };
        Ok(())
    });
    call.launch(softmax::launch::<T>(shape, twin))
}
