//! Work that is issued through cudarc, on a stream of its own, as one op of a graph.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_channel::{Sender, bounded};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DriverError, sys};

use crate::backend::cuda::cleanup;
use crate::base::byte_rect::ByteRect;
use crate::base::bytes::Bytes;
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Result, contain};
use crate::graph::raw::{value_at, wrong_argument};
use crate::graph::{RawCall, RawLane};
use crate::kernel::{Outcome, Param, Value};
use crate::nvidia::call::{Handle, cu, status};

/// Makes a closure that works on `stream` into a call for [`Op::raw`](crate::Op::raw). Runs replay
/// its work, with up to `temporaries` bytes of what it allocates planned in the arena: see
/// [`RawCall::temporaries`].
///
/// The closure is always called on one thread, which lives as long as the op, so it may have
/// thread-local state. Nothing else may use `stream` while a program with the op is loaded, as that
/// work could be captured too.
///
/// # Errors
/// [`Invalid`](crate::ErrorKind::Invalid) if `stream` is the default stream, or if its context
/// tracks events. Neither can be captured.
pub fn call<Out: Outcome>(
    stream: &Arc<CudaStream>,
    temporaries: impl Into<Bytes>,
    mut work: impl FnMut(&Views) -> Out + Send + 'static,
) -> Result<RawCall> {
    if stream.cu_stream().addr() <= LEGACY_STREAM {
        return Err(Error::invalid("the default stream cannot be captured; use `new_stream`"));
    } else if stream.context().is_event_tracking() {
        return Err(Error::invalid(
            "cudarc's own events cannot be captured; call `disable_event_tracking` on the context, \
             before it allocates anything",
        ));
    }
    let (event, stream) = (stream.context().new_event(None).map_err(driver)?, stream.clone());
    let (requests, received) = bounded::<Request>(0);
    let serve = move || {
        for Request { lane, values, reply } in received {
            let views = Views { stream: stream.clone(), values, deliveries: RefCell::default() };
            // SAFETY: the caller lends its stream until the reply, and the event is used by this thread alone.
            let follow = |later, earlier| unsafe {
                cu!(cuEventRecord(event.cu_event(), earlier))?;
                cu!(cuStreamWaitEvent(later, event.cu_event(), 0))
            };
            let forked = stream.context().bind_to_thread().map_err(driver);
            let result = forked.and_then(|()| follow(stream.cu_stream(), lane.0)).and_then(|()| {
                let worked = contain(|| work(&views).into_result());
                // cudarc keeps the errors of its drops for a later call.
                let dropped = stream.context().check_err().map_err(driver);
                worked.and(dropped).and(follow(lane.0, stream.cu_stream()))
            });
            _ = reply.send(result.map(|()| views.deliveries.into_inner()));
        }
    };
    let thread = std::thread::Builder::new().name("overlane-cudarc".into()).stack_size(STACK_BYTES);
    let server = Server(Some((requests, thread.spawn(serve).map_err(Error::no_thread)?)));
    Ok(RawCall::new(move |lane| server.ask(lane)).temporaries(temporaries))
}

const LEGACY_STREAM: usize = 1;
/// As a main thread has, on which such code is usually written.
const STACK_BYTES: usize = 8 << 20;

fn driver(error: DriverError) -> Error {
    status("cudarc", error.0).err().unwrap_or_else(|| Error::invalid("cudarc has failed"))
}

struct Request {
    lane: Handle<sys::CUstream>,
    values: Vec<Value>,
    reply: Sender<Result<Vec<[u64; 2]>>>,
}

/// The thread that owns the closure.
struct Server(Option<(Sender<Request>, JoinHandle<()>)>);

impl Server {
    fn ask(&self, lane: &RawLane<'_>) -> Result<()> {
        let (reply, answer) = bounded(1);
        let request =
            Request { lane: Handle(lane.stream.cast()), values: lane.values.to_vec(), reply };
        self.0.iter().zip([request]).for_each(|((requests, _), it)| _ = requests.send(it));
        lane.deliveries.replace(answer.recv().map_err(|_| ErrorKind::ShutDown)??);
        Ok(())
    }
}

impl Drop for Server {
    /// The closure's memory is freed as its thread ends, and the process must not exit meanwhile.
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.0.take() {
            cleanup::defer(move || {
                drop(requests);
                _ = thread.join();
            });
        }
    }
}

/// The arguments of a [`call`], by position from 0.
pub struct Views {
    stream: Arc<CudaStream>,
    values: Vec<Value>,
    deliveries: RefCell<Vec<[u64; 2]>>,
}

impl Views {
    fn rect<T: Element>(&self, index: usize, writes: bool) -> Result<ByteRect> {
        match self.values.get(index) {
            Some(Value::Memory(rect, mode, element))
                if element.is::<T>() && rect.is_contiguous() && (mode.writes() || !writes) =>
            {
                Ok(rect.flat())
            }
            _ => {
                let access = if writes { "writable " } else { "" };
                let wanted = format!("a contiguous {access}view of {}", std::any::type_name::<T>());
                Err(wrong_argument(&self.values, index, &wanted))
            }
        }
    }

    /// A view as a slice on the call's stream, with no copy.
    ///
    /// # Errors
    /// [`Arguments`](crate::ErrorKind::Arguments) unless that argument is a contiguous view of `T`.
    pub fn slice<T: Element>(&self, index: usize) -> Result<Lent<'_, T>> {
        let ByteRect { start, bytes, .. } = self.rect::<T>(index, false)?;
        // SAFETY: the op has these bytes, and `Lent` never frees them.
        let slice =
            unsafe { self.stream.upgrade_device_ptr(start, bytes as usize / size_of::<T>()) };
        Ok(Lent(ManuallyDrop::new(slice), PhantomData))
    }

    /// This run's value of a number, a scalar or a length.
    ///
    /// # Errors
    /// [`Arguments`](crate::ErrorKind::Arguments) if that argument does not fit a `T`.
    pub fn value<T: for<'a> Param<At<'a> = T>>(&self, index: usize) -> Result<T> {
        value_at(&self.values, index)
    }

    /// Gives a view the elements of `result`. If that is a whole temporary of this call, and the view
    /// starts at a multiple of 256 bytes, a replay copies nothing: the temporary lies in the view.
    ///
    /// # Errors
    /// [`Arguments`](crate::ErrorKind::Arguments) unless that argument is a contiguous view of `T` that
    /// the op writes, and [`ShapeMismatch`](crate::ErrorKind::ShapeMismatch) if the lengths differ.
    ///
    /// # Safety
    /// The closure uses the view for nothing else. While `result` lives, no kernel is given an address
    /// just past the end of a temporary.
    pub unsafe fn deliver<T: Element>(
        &self,
        index: usize,
        result: &impl DevicePtr<T>,
    ) -> Result<()> {
        let ByteRect { start, bytes, .. } = self.rect::<T>(index, true)?;
        if bytes != result.num_bytes() as u64 {
            let [first, second] = [result.len(), bytes as usize / size_of::<T>()];
            let (first, second) =
                (format!("a result of {first} elements"), format!("a view of {second}"));
            return Err(ErrorKind::ShapeMismatch { first, second }.into());
        } else if bytes == 0 {
            return Ok(());
        }
        let (from, _in_use) = result.device_ptr(&self.stream);
        self.deliveries.borrow_mut().push([from, start]);
        // SAFETY: both have that many bytes, and the op may write the view.
        unsafe { cu!(cuMemcpyDtoDAsync_v2(start, from, bytes as usize, self.stream.cu_stream())) }
    }
}

impl fmt::Debug for Views {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.values).finish()
    }
}

/// A view of an op, as a `CudaSlice` that frees nothing when it is dropped.
pub struct Lent<'a, T>(ManuallyDrop<CudaSlice<T>>, PhantomData<&'a Views>);

impl<T> Lent<'_, T> {
    /// The slice itself, for a type that must own one.
    ///
    /// # Safety
    /// It must not be dropped or used after the closure has returned. End it with `CudaSlice::leak`.
    pub unsafe fn into_inner(self) -> CudaSlice<T> {
        // SAFETY: `self` is never dropped, so the slice is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl<T> Deref for Lent<'_, T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Lent<'_, T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T> Drop for Lent<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the slice.
        unsafe { ManuallyDrop::take(&mut self.0) }.leak();
    }
}

impl<T> fmt::Debug for Lent<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lent").field("len", &self.0.len()).finish()
    }
}
