//! ndarray 0.17: tensors to and from arrays, whose axes are in the order of the tensor's layout.
//!
//! ```
//! # use ndarray_0_17 as ndarray;
//! use overlane::Layout;
//! use overlane::interop::ndarray_0_17::{from_array, to_array};
//!
//! # let gpu = overlane::Executor::open(overlane::Device::Cpu)?;
//! let array = ndarray::array![[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
//! let tensor = from_array(&gpu, "x", Layout::Batch, &array).wait()?;
//! assert_eq!(to_array(&tensor)?, array.into_dyn());
//! # Ok::<(), overlane::Error>(())
//! ```

use ndarray_0_17::{ArrayD, ArrayRef, Dimension};

use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::pending::Pending;
use crate::base::tensor_shape::{Layout, TensorShape};
use crate::buffer::tensor::Tensor;
use crate::executor::Executor;

/// A tensor whose host side is a copy of `array`, which is read before this returns. The array has
/// two axes for [`Layout::Batch`] and otherwise four, and may have any strides.
///
/// # Errors
/// [`ShapeMismatch`](crate::ErrorKind::ShapeMismatch) if the number of axes does not suit `layout`,
/// and otherwise as for [`Executor::tensor`].
pub fn from_array<T: Element, D: Dimension>(
    gpu: &Executor,
    name: &str,
    layout: Layout,
    array: &ArrayRef<T, D>,
) -> Pending<Tensor<T>> {
    let started = shape_of(array.shape(), layout).and_then(|shape| {
        let mut copy = gpu.0.host_vec(&name.into(), array.len())?;
        copy.elements.iter_mut().zip(array).for_each(|(to, from)| *to = *from);
        Ok((Tensor::zeros(&gpu.0, name, shape), copy))
    });
    let runtime = gpu.0.clone();
    Pending::new(async move {
        let (tensor, copy) = started?;
        let tensor = tensor.await?;
        let fill = move |_: &_| {
            copy.copy_to(&mut tensor.as_mut_slice()?);
            Ok(tensor)
        };
        runtime.blocking(fill).await
    })
}

/// A copy of the tensor's host side.
///
/// # Errors
/// As for [`Tensor::as_slice`], and [`Invalid`](crate::ErrorKind::Invalid) if ndarray cannot hold
/// the shape.
pub fn to_array<T: Element>(tensor: &Tensor<T>) -> Result<ArrayD<T>> {
    let shape = tensor.shape();
    ArrayD::from_shape_vec(shape.in_memory(), tensor.as_slice()?.to_vec())
        .map_err(|error| Error::invalid(format!("no array has the shape {shape}: {error}")))
}

fn shape_of(axes: &[usize], layout: Layout) -> Result<TensorShape> {
    match (layout, axes) {
        (Layout::Batch, &[n, features]) => Ok(TensorShape::batch(n, features)),
        (Layout::Nchw, &[n, c, h, w]) => Ok(TensorShape::nchw(n, c, h, w)),
        (Layout::Nhwc, &[n, h, w, c]) => Ok(TensorShape::nhwc(n, h, w, c)),
        _ => {
            let (first, second) = (format!("an array of {axes:?}"), format!("the {layout} layout"));
            Err(ErrorKind::ShapeMismatch { first, second }.into())
        }
    }
}
