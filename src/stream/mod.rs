//! A stream of the pool, used directly and with no graph.

mod handles;
pub(crate) mod stopwatch;

use std::ffi::c_void;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crate::buffer::arg::{self, StreamArg};
use crate::runtime::enqueue::destination::Destination;
use crate::runtime::enqueue::leased_stream::{LeasedStream, Reporting};
use crate::runtime::enqueue::transfer;

use crate::backend::{Command, Function, Timer};
use crate::base::device::DeviceInfo;
use crate::base::element::Element;
use crate::base::error::{Error, Failed, Label, Name, Result};
use crate::base::host_data::HostData;
use crate::base::pending::Pending;
use crate::buffer::device_buffer::DeviceBuffer;
use crate::graph::{ArgList, Grid, Op};
use crate::job::{self, Job, Submitted};
use crate::kernel::{Kernel, Mode};
use crate::runtime::Runtime;
use crate::runtime::marker::Marker;
use crate::runtime::reactor::Submission;

/// How long the driver may still call a stream busy after the host has seen its last signal.
const SIGNAL_LAG: Duration = Duration::from_micros(50);

/// A stream on lease from [`Executor::stream`](crate::Executor::stream). Its work happens in the
/// order of the calls, none of which blocks. It may be dropped with work in flight.
///
/// # Errors
/// Any call that starts work can fail with [`DeviceFault`](crate::ErrorKind::DeviceFault),
/// [`ShutDown`](crate::ErrorKind::ShutDown) or [`Forked`](crate::ErrorKind::Forked). It fails with
/// [`Foreign`](crate::ErrorKind::Foreign) for another executor's buffer, and with
/// [`OutOfRange`](crate::ErrorKind::OutOfRange) for a range past a buffer's end.
///
/// An error that shows only after its call has returned is reported by the next
/// [`idle`](Self::idle), and by every download until then. It poisons what the work had started to
/// write.
pub struct Stream {
    runtime: Arc<Runtime>,
    lease: LeasedStream,
    jobs: Arc<job::Cache>,
    /// No other stream has had it.
    number: u64,
    /// By library, whether the user has lent this stream a handle.
    borrowed: [AtomicBool; crate::base::device::Library::COUNT],
    /// Whether the user has its raw handle, and so may have work on it that we do not know of.
    is_exposed: AtomicBool,
}

impl Stream {
    #[track_caller]
    pub(crate) fn lease(runtime: &Arc<Runtime>, jobs: &Arc<job::Cache>) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        runtime.reactor.ensure_open()?;
        let (stream, taken_at) = (runtime.reactor.take_stream()?, Location::caller());
        runtime.leases.take(taken_at)?;
        Ok(Self {
            runtime: runtime.clone(),
            lease: LeasedStream { stream, fifo: Default::default(), taken_at },
            jobs: jobs.clone(),
            number: NEXT.fetch_add(1, Relaxed),
            borrowed: Default::default(),
            is_exposed: AtomicBool::new(false),
        })
    }

    fn destination(&self) -> Destination<'_> {
        Destination { runtime: &self.runtime, lease: Some(&self.lease) }
    }

    /// The stream's device: its id and its properties.
    pub fn device(&self) -> &DeviceInfo {
        self.runtime.backend().info()
    }

    /// Overwrites `to` with `data`, which has as many elements, and gives `data` back.
    ///
    /// # Errors
    /// As for [`DeviceBuffer::upload`].
    pub fn upload<T: Element>(
        &self,
        data: Vec<T>,
        to: &DeviceBuffer<T>,
    ) -> Pending<Vec<T>, Failed<Vec<T>>> {
        self.upload_from(data, to)
    }

    /// As [`upload`](Self::upload), from any [ordinary memory](HostData), such as a mapped file.
    ///
    /// # Errors
    /// As for `upload`.
    pub fn upload_from<T: Element, D: HostData<T>>(
        &self,
        data: D,
        to: &DeviceBuffer<T>,
    ) -> Pending<D, Failed<D>> {
        transfer::upload(self.destination(), data, to.claim(Mode::Write))
    }

    /// Copies `from` to the host.
    ///
    /// # Errors
    /// As for [`DeviceBuffer::download`], or the unreported error of earlier work on this stream.
    pub fn download<T: Element>(&self, from: &DeviceBuffer<T>) -> Pending<Vec<T>> {
        transfer::download(self.destination(), from.claim(Mode::Read))
    }

    /// Copies between buffers with equally many elements.
    ///
    /// # Errors
    /// [`ShapeMismatch`](crate::ErrorKind::ShapeMismatch) if the lengths differ, and
    /// [`SelfOverlap`](crate::ErrorKind::SelfOverlap) if the two overlap.
    #[track_caller]
    pub fn copy<T: Element>(&self, from: &DeviceBuffer<T>, to: &DeviceBuffer<T>) -> Result<()> {
        let op = Label::here(Name::Fixed("copy"));
        let checked = arg::resolve((from.read(), to.write())).and_then(|(_, claims)| {
            transfer::ensure_same_len(from.len(), to.len())?;
            Ok((from.claim(Mode::Read)?.rect(), to.claim(Mode::Write)?.rect(), claims))
        });
        let (from, to, claims) = checked.map_err(|error| error.in_op(&op))?;
        // SAFETY: the copy reads `from` and writes `to`, which is what `claims` declare.
        unsafe { self.destination().command(Command::copy(from, to), claims, op) }.map(drop)
    }

    /// Launches a kernel. Its first launch compiles it in the background, and then a wrong argument
    /// is reported by `idle`; after [`Executor::prepare`](crate::Executor::prepare), by this call.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) or [`Limit`](crate::ErrorKind::Limit) for a grid that
    /// cannot be launched, [`Arguments`](crate::ErrorKind::Arguments) if `args` do not fit the
    /// kernel, and [`SelfOverlap`](crate::ErrorKind::SelfOverlap) if a written buffer overlaps
    /// another argument.
    ///
    /// # Safety
    /// The kernel must touch only the buffers that it is given, and only as they are declared.
    #[track_caller]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        grid: Grid,
        args: impl ArgList<StreamArg>,
    ) -> Result<()> {
        let op = Label::here(Name::Shared(kernel.shared_name()));
        let checked = grid.check().and_then(|()| {
            if grid.varies() {
                return Err(Error::invalid("a grid on a stream cannot follow a graph's length"));
            }
            let (values, claims) = arg::resolve(args)?;
            kernel
                .host_code()
                .and_then(|twin| twin.check)
                .map_or(Ok(()), |check| check(&values))?;
            Ok((values, claims))
        });
        let (values, claims) = checked.map_err(|error| error.in_op(&op))?;
        let command = Command::Launch {
            kernel: kernel.clone(),
            function: Function::default(),
            geometry: grid.geometry(),
            values,
            packing: None,
        };
        // SAFETY: the caller promises that the kernel touches only its arguments, as declared, and
        // `claims` were made from those arguments.
        unsafe { self.destination().command(command, claims, op) }.map(drop)
    }

    /// Adds any op, such as an expression or a library call. `make` gets a job to [share](Job::share) its
    /// buffers with: `stream.add(|job| ops::scale(job.share(&x), 2.0))`.
    ///
    /// # Errors
    /// As for [`Graph::add`](crate::Graph::add), or if its buffers cannot be used together. Later
    /// errors come from [`idle`](Self::idle).
    pub fn add(&self, make: impl FnOnce(&mut Job) -> Op) -> Result<()> {
        let mut job = Job::new();
        let op = make(&mut job);
        job.add(op)?;
        self.start(job, Reporting::NextIdle).end.map(drop)
    }

    /// As [`Executor::submit`](crate::Executor::submit), in its place among this stream's work.
    pub fn submit(&self, job: impl Into<Job>) -> Submitted {
        self.start(job.into(), Reporting::Awaited)
    }

    fn start(&self, job: Job, reporting: Reporting) -> Submitted {
        let submitted =
            job::submit(&self.runtime, &self.jobs, job, Some((self.number, self.into())));
        if let Ok(Marker(Some(end))) = &submitted.end {
            self.destination().join(end, reporting);
        }
        submitted
    }

    /// Records the moment at which the work so far ends. Returns the timer, and the submission that
    /// sets it.
    pub(crate) fn time(&self) -> Result<(Arc<dyn Timer>, Arc<Submission>)> {
        let timer = self.runtime.reactor.stop_on_fault(self.runtime.backend().timer())?;
        let op = Label { name: Name::Fixed("stopwatch"), location: None };
        // SAFETY: recording a timer touches no memory, so it needs no claims.
        let submission =
            unsafe { self.destination().command(Command::Time(timer.clone()), Vec::new(), op) }?;
        Ok((timer, submission))
    }

    /// Makes later work on this stream wait for a run, or for another stream's work so far.
    ///
    /// # Errors
    /// If the executor has shut down, or its device has faulted.
    pub fn wait_for(&self, earlier: impl Into<Marker>) -> Result<()> {
        self.runtime.reactor.ensure_open()?;
        self.destination().mark(earlier.into().0.as_ref());
        Ok(())
    }

    /// Resolves when all that was enqueued before this call has ended.
    ///
    /// # Errors
    /// The stream's first error since one was last reported.
    pub fn idle(&self) -> Pending<()> {
        let (mark, errors) = (self.destination().mark(None), self.lease.fifo.lock().errors.clone());
        Pending::new(async move {
            let result = mark.ended().await;
            std::mem::take(&mut *errors.lock()).first.map_or(result, Err)
        })
    }

    /// Blocks until the stream is [`idle`](Self::idle).
    ///
    /// # Errors
    /// As for `idle`.
    pub fn wait(&self) -> Result<()> {
        self.idle().wait()
    }

    /// Whether all that was enqueued has ended. It does not wait.
    ///
    /// # Errors
    /// If the device has faulted.
    pub fn is_idle(&self) -> Result<bool> {
        let reactor = &self.runtime.reactor;
        reactor.check()?;
        let last = self.lease.fifo.lock().last();
        if !last.is_none_or(|last| last.flush_and_check()) {
            return Ok(false);
        }
        if !self.is_exposed.load(Relaxed) {
            return Ok(true);
        }
        // The driver learns of the end of our last signal a moment after the host has seen it.
        let start = Instant::now();
        while !reactor.stop_on_fault(self.runtime.backend().query(self.lease.stream.id))? {
            if start.elapsed() > SIGNAL_LAG {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The `CUstream`, or `None` on the CPU back end. `idle` and markers cover work put on it.
    ///
    /// Work that is given to this type may reach the driver after its call has returned. To put work
    /// of your own behind it, await `idle` first.
    ///
    /// # Safety
    /// The handle must not be destroyed, captured, or used after this `Stream` is dropped.
    pub unsafe fn raw(&self) -> Option<*mut c_void> {
        self.is_exposed.store(self.device().is_gpu(), Relaxed);
        self.device()
            .is_gpu()
            .then(|| std::ptr::with_exposed_provenance_mut(self.lease.stream.id.0))
    }
}

impl From<&Stream> for Marker {
    fn from(stream: &Stream) -> Self {
        Self(Some(stream.destination().mark(None)))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.return_borrowed();
        // The mark keeps the stream out of the pool until raw work on it has ended too.
        self.destination().mark(None);
        self.runtime.leases.give_back(self.lease.taken_at);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.device().id)
    }
}
