//! cudarc 0.19: await its streams, run on its context, use its memory with no copy, and replay its work.
//!
//! ```no_run
//! use overlane::interop::cudarc_0_19::{self as interop, CudaStreamExt};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let context = cudarc::driver::CudaContext::new(0)?;
//! let stream = context.new_stream()?;
//! let weights = stream.clone_htod(&[1.0f32, 2.0, 3.0])?;
//! stream.idle().await?;
//!
//! let gpu = interop::executor(&context)?;
//! let weights = interop::adopt(&gpu, "weights", weights)?;
//! # Ok(())
//! # }
//! ```

mod call;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::lock::{Mutex, rank};
pub use call::{Lent, Views, call};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};

use crate::backend::StreamId;
use crate::backend::cuda::{Cuda, cleanup};
use crate::base::byte_rect::ByteRect;
use crate::base::element::{Element, ElementType};
use crate::base::error::{Error, ErrorKind, Failed, Result};
use crate::base::pending::Pending;
use crate::buffer::device_buffer::DeviceBuffer;
use crate::executor::Executor;
use crate::graph::checked_bytes;
use crate::kernel::Mode;
use crate::runtime::enqueue::destination::{Destination, Job, Mark};
use crate::runtime::lasting::{BufferRange, Claim, Lasting};
use crate::runtime::memory::Liveness;
use crate::runtime::reactor::{Pace, Start, Submission};

/// Makes a cudarc stream awaitable. Sealed.
pub trait CudaStreamExt: sealed::Sealed {
    /// Resolves when all that was enqueued before this call has ended.
    ///
    /// The first call for a context blocks for some milliseconds, and keeps that context alive
    /// until the process ends.
    ///
    /// # Errors
    /// [`DeviceFault`](crate::ErrorKind::DeviceFault) if the device has faulted, and
    /// [`Driver`](crate::ErrorKind::Driver) if the driver refuses the stream or its context.
    fn idle(&self) -> Pending<()>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::CudaStream {}
}

impl CudaStreamExt for CudaStream {
    fn idle(&self) -> Pending<()> {
        let submission = watcher(self.context()).and_then(|gpu| follow(&gpu, self, Vec::new()));
        Pending::new(async { submission?.ended().await })
    }
}

/// The executor whose reactor watches this context's streams. It is opened on first use.
fn watcher(context: &Arc<CudaContext>) -> Result<Executor> {
    static BY_CONTEXT: Mutex<BTreeMap<usize, Executor>, { rank::CONTEXTS }> =
        Mutex::new(BTreeMap::new());
    let (mut known, key) = (BY_CONTEXT.lock(), context.cu_ctx().addr());
    let gpu = known.get(&key).cloned().map_or_else(|| executor(context), Ok)?;
    Ok(known.entry(key).or_insert(gpu).clone())
}

/// A job that ends after a foreign stream's work so far. It has no predecessors, so it starts
/// within the call that submits it, while that stream is still borrowed.
struct Follow(StreamId);

impl Job for Follow {
    fn pace(&self) -> Pace {
        Pace::Immediate
    }

    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()> {
        start.backend().join(stream, (start.backend(), self.0))
    }
}

fn follow(gpu: &Executor, stream: &CudaStream, claims: Vec<Claim>) -> Result<Arc<Submission>> {
    Destination::pool(&gpu.0)
        .submit(Follow(StreamId(stream.cu_stream().expose_provenance())), claims)
}

/// An executor on a cudarc context, which it keeps alive and leaves as it is.
///
/// # Errors
/// [`Driver`](crate::ErrorKind::Driver) if the driver refuses a call on the context.
pub fn executor(context: &Arc<CudaContext>) -> Result<Executor> {
    Cuda::borrow(context.cu_ctx(), context.ordinal(), context.clone()).map(Executor::on)
}

/// Dropping a slice can wait for the device, so the clean-up thread does it.
struct Adopted<T: Element>(Option<(CudaSlice<T>, Liveness)>);

impl<T: Element> Drop for Adopted<T> {
    fn drop(&mut self) {
        if let Some((slice, liveness)) = self.0.take() {
            cleanup::defer(|| {
                liveness.end();
                drop(slice);
            });
        }
    }
}

/// Makes a slice a lasting buffer, with no copy. Work on it starts after what its own stream has
/// been given so far, and after any use that cudarc's event tracking knows of.
///
/// # Errors
/// [`Foreign`](crate::ErrorKind::Foreign) if the slice is of another context than `gpu`. Otherwise
/// as for [`Executor::zeros`], except that nothing is allocated. The slice comes back with the
/// error.
pub fn adopt<T: Element>(
    gpu: &Executor,
    name: &str,
    mut slice: CudaSlice<T>,
) -> Result<DeviceBuffer<T>, Failed<CudaSlice<T>>> {
    let ours = gpu.0.backend().as_any().downcast_ref::<Cuda>().map(Cuda::context);
    let checked = match ours == Some(slice.context().cu_ctx()) {
        true => gpu
            .0
            .reactor
            .ensure_open()
            .and_then(|()| checked_bytes(name, ElementType::of::<T>(), slice.len() as u64)),
        false => Err(ErrorKind::Foreign { what: "slice", owner: "CUDA context" }.into()),
    };
    let bytes = match checked {
        Ok(bytes) => bytes,
        Err(error) => return Err(Failed::new(error, Some(slice))),
    };
    let stream = slice.stream().clone();
    let address = if bytes == 0 { crate::graph::ALIGN } else { slice.device_ptr_mut(&stream).0 };
    let (rect, liveness) = (ByteRect::line(address, bytes), Liveness::default());
    let owner = Mutex::<_>::new(Adopted(Some((slice, liveness.clone()))));
    // SAFETY: `owner` holds the slice, which owns `rect` in this executor's context. `follow`
    // orders all later work after the slice's earlier uses.
    let mut memory = unsafe { Lasting::new(&gpu.0, name.into(), rect, owner) };
    memory.liveness = liveness;
    let whole = BufferRange::whole(memory);
    match follow(gpu, &stream, vec![whole.claim(Mode::Write)]) {
        Ok(_) => Ok(DeviceBuffer::new(whole)),
        Err(error) => Err(Failed::new(error, take_slice(&whole.memory).map(|it| it.0))),
    }
}

fn take_slice<T: Element>(memory: &Lasting) -> Option<(CudaSlice<T>, Liveness)> {
    memory.owner.downcast_ref::<Mutex<Adopted<T>>>()?.lock().0.take()
}

/// Gives an adopted slice back, after the work on it so far.
///
/// # Errors
/// [`Invalid`](crate::ErrorKind::Invalid) if the buffer was not adopted, or a clone, a program or a
/// frame still holds it. [`Poisoned`](crate::ErrorKind::Poisoned) if it is poisoned. The buffer
/// comes back with the error.
pub fn release<T: Element>(
    buffer: DeviceBuffer<T>,
) -> Pending<CudaSlice<T>, Failed<DeviceBuffer<T>>> {
    let claim = buffer.whole.claim(Mode::Update);
    let submission = Destination::pool(&buffer.whole.memory.runtime).submit(Mark, vec![claim]);
    Pending::new(async move {
        let taken = async { submission?.ended().await }.await.and_then(|()| {
            let refusal = |why| Error::invalid(format!("`{}` {why}", buffer.name()));
            // If ours is the only `Arc`, nobody can clone it meanwhile.
            if Arc::strong_count(&buffer.whole.memory) > 1 {
                return Err(refusal("is still held by a clone, a program or a frame"));
            }
            take_slice(&buffer.whole.memory).ok_or_else(|| refusal("was not adopted from cudarc"))
        });
        let runtime = buffer.whole.memory.runtime.clone();
        let (slice, liveness) = taken.map_err(|error| Failed::new(error, Some(buffer)))?;
        // The user may free it at once. The job cannot fail, and the slice is whole in any case.
        let ending = runtime.blocking(|_| {
            liveness.end();
            Ok(())
        });
        _ = ending.await;
        Ok(slice)
    })
}
