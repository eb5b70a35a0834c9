//! Passes an op's views to candle and back, with no copy.

use std::ops::Deref;

use candle_core::cuda::CudaDType;
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, InplaceOp1, Layout, Shape, Storage, Tensor,
};
use overlane::interop::cudarc_0_19::Views;
use overlane::{BoxError, Element};

/// A view as a tensor. candle would free its memory, so that is taken back when this is dropped.
pub struct Borrowed<T: CudaDType>(Tensor, TakeBack<T>);

struct TakeBack<T>(std::marker::PhantomData<T>);

impl<T: CudaDType + Element> Borrowed<T> {
    /// # Safety
    /// The result is dropped before the closure returns, and no tensor that shares its storage is used after that.
    pub unsafe fn new(
        views: &Views,
        index: usize,
        shape: impl Into<Shape>,
        device: &CudaDevice,
    ) -> Result<Self, BoxError> {
        let (slice, shape) = (views.slice::<T>(index)?, shape.into());
        if slice.len() != shape.elem_count() {
            return Err(format!("a view of {} elements cannot be {shape:?}", slice.len()).into());
        }
        // SAFETY: `drop` leaks the slice.
        let storage = CudaStorage::wrap_cuda_slice(unsafe { slice.into_inner() }, device.clone());
        let tensor = Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false);
        Ok(Self(tensor, TakeBack(std::marker::PhantomData)))
    }
}

impl<T: CudaDType> Deref for Borrowed<T> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl<T: CudaDType> InplaceOp1 for TakeBack<T> {
    fn name(&self) -> &'static str {
        "take back"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        let slice = storage.as_cuda_slice_mut::<T>()?;
        // SAFETY: freeing a null address does nothing.
        let empty = unsafe { slice.stream().upgrade_device_ptr(0, 0) };
        std::mem::replace(slice, empty).leak();
        Ok(())
    }
}

impl<T: CudaDType> Drop for Borrowed<T> {
    fn drop(&mut self) {
        self.0.inplace_op1(&self.1).expect("its storage is of this type");
    }
}

/// Gives a view the elements of `result`.
///
/// # Safety
/// As for [`Views::deliver`].
pub unsafe fn deliver<T: CudaDType + Element>(
    views: &Views,
    index: usize,
    result: &Tensor,
) -> Result<(), BoxError> {
    let result = result.contiguous()?;
    let (storage, layout) = result.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        return Err("the result is not on the GPU".into());
    };
    let elements = storage
        .as_cuda_slice::<T>()?
        .slice(layout.start_offset()..layout.start_offset() + result.elem_count());
    // SAFETY: the caller vouches for the view's uses.
    Ok(unsafe { views.deliver(index, &elements) }?)
}
