//! The CPU twins of the neural network ops, which compute in `f64`.

use std::marker::PhantomData;

use super::{Pooling, Sliding};
use crate::base::tensor_shape::TensorShape;
use crate::ops::Float;
use crate::ops::float::{from_f64, to_f64};
use crate::ops::linalg::Strided;

/// An address and a shape.
type TensorArg = (u64, TensorShape);

/// A tensor in host memory, through an address that `new` requires to stay valid.
struct RawTensor<T> {
    address: usize,
    dims: [usize; 4],
    strides: [usize; 4],
    element: PhantomData<T>,
}

impl<T: Float> RawTensor<T> {
    /// # Safety
    /// While the result is in use, its memory must be valid for reads, and for writes if `set` is
    /// called.
    unsafe fn new((address, shape): TensorArg) -> Self {
        Self {
            address: address as usize,
            dims: shape.dims(),
            strides: shape.strides(),
            element: PhantomData,
        }
    }

    fn at(&self, index: [usize; 4]) -> *mut T {
        assert!((0..4).all(|axis| index[axis] < self.dims[axis]));
        let offset = (0..4).map(|axis| index[axis] * self.strides[axis]).sum();
        std::ptr::with_exposed_provenance_mut::<T>(self.address).wrapping_add(offset)
    }

    fn get(&self, index: [usize; 4]) -> f64 {
        // SAFETY: `at` checks the index, and `new` was promised that the tensor may be read.
        to_f64(unsafe { self.at(index).read() })
    }

    fn set(&self, index: [usize; 4], value: f64) {
        // SAFETY: `at` checks the index, and `new` was promised that a tensor that is set may be
        // written.
        unsafe { self.at(index).write(from_f64(value)) }
    }

    /// The elements of a window, row by row. Padding is `None`.
    fn window(
        &self,
        [n, c, y, x]: [usize; 4],
        size: [usize; 2],
        sliding: Sliding,
    ) -> impl Iterator<Item = Option<f64>> {
        pairs(size).map(move |tap| {
            let inside = |axis: usize| {
                let at = [y, x][axis] * sliding.stride[axis] + tap[axis] * sliding.dilation[axis];
                at.checked_sub(sliding.padding[axis]).filter(|&at| at < self.dims[2 + axis])
            };
            Some(self.get([n, c, inside(0)?, inside(1)?]))
        })
    }
}

fn pairs([first, second]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    (0..first).flat_map(move |a| (0..second).map(move |b| [a, b]))
}

/// Convolution by im2col: one matrix product for each row of the result.
///
/// # Safety
/// All tensors must be valid for reads, and the last, which is the result, for writes too.
pub(super) unsafe fn convolve<T: Float>(given: [TensorArg; 3], sliding: Sliding) {
    if given[2].1.is_empty() {
        return;
    }
    // SAFETY: the caller lends each tensor, and only the last is written.
    let [input, filters, output] = given.map(|it| unsafe { RawTensor::<T>::new(it) });
    let ([batch, channels, height, width], [_, depth, size @ ..]) = (output.dims, filters.dims);
    let filters = &filters;
    let weights = pairs([channels, depth])
        .flat_map(|[k, c]| pairs(size).map(move |[r, s]| filters.get([k, c, r, s])));
    let (mut weights, mut row, taps) =
        (Vec::from_iter(weights), vec![0.0; channels * width], depth * size[0] * size[1]);
    for [n, y] in pairs([batch, height]) {
        let windows =
            pairs([width, depth]).flat_map(|[x, c]| input.window([n, c, y, x], size, sliding));
        let mut windows = Vec::from_iter(windows.map(Option::unwrap_or_default));
        // SAFETY: each `Vec` has just its matrix's elements.
        unsafe {
            let (a, b) = (
                Strided::new(weights.as_mut_ptr(), [channels, taps], [taps, 1]),
                Strided::new(windows.as_mut_ptr(), [taps, width], [1, taps]),
            );
            Strided::new(row.as_mut_ptr(), [channels, width], [width, 1]).gemm([1.0, 0.0], a, b);
        }
        pairs([channels, width])
            .zip(&row)
            .for_each(|([k, x], &value)| output.set([n, k, y, x], value));
    }
}

/// # Safety
/// All tensors must be valid for reads, and the last, which is the result, for writes too.
pub(super) unsafe fn pool<T: Float>(
    given: [TensorArg; 2],
    (pooling, size, sliding): (Pooling, [usize; 2], Sliding),
) {
    // SAFETY: the caller lends each tensor, and only the last is written.
    let [input, output] = given.map(|it| unsafe { RawTensor::<T>::new(it) });
    let [batch, channels, sides @ ..] = output.dims;
    for index in
        pairs([batch, channels]).flat_map(|[n, c]| pairs(sides).map(move |[y, x]| [n, c, y, x]))
    {
        let [rows, columns] = [0, 1].map(|axis| {
            let (start, padding) = (index[2 + axis] * sliding.stride[axis], sliding.padding[axis]);
            start.saturating_sub(padding)..(start + size[axis] - padding).min(input.dims[2 + axis])
        });
        let window = || {
            pairs([rows.len(), columns.len()])
                .map(|[y, x]| input.get([index[0], index[1], rows.start + y, columns.start + x]))
        };
        let value = match pooling {
            Pooling::Max => window()
                .fold(f64::NEG_INFINITY, |max, it| if it > max || it.is_nan() { it } else { max }),
            Pooling::Mean => window().sum::<f64>() / window().count() as f64,
        };
        output.set(index, value);
    }
}

/// # Safety
/// All tensors must be valid for reads, and the last, which is the result, for writes too.
pub(super) unsafe fn softmax<T: Float>(given: [TensorArg; 2]) {
    // SAFETY: the caller lends each tensor, and only the last is written.
    let [input, output] = given.map(|it| unsafe { RawTensor::<T>::new(it) });
    let [batch, channels, sides @ ..] = input.dims;
    for (n, [y, x]) in (0..batch).flat_map(|n| pairs(sides).map(move |place| (n, place))) {
        let values = || (0..channels).map(|c| input.get([n, c, y, x]));
        let max = values().fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = values().map(|value| (value - max).exp()).sum();
        values()
            .enumerate()
            .for_each(|(c, value)| output.set([n, c, y, x], (value - max).exp() / sum));
    }
}
