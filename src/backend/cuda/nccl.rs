//! A rank on NCCL, which is loaded on first use.
//!
//! The communicator does not block, so that every wait for another rank can be given up.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::lock::Mutex;

use super::{Gpu, cleanup, raw_stream};
use crate::backend::StreamId;
use crate::backend::link::{Exchange, ID_BYTES, Link, Membership, aborted};
use crate::base::error::{Error, ErrorKind, FirstError, Result};
use crate::graph::{Pattern, Reduction};
use crate::nvidia::call::Handle;
use crate::nvidia::exit::{self, ExitDelay};
use crate::nvidia::ffi::Returned;
use crate::nvidia::ffi::{self, ncclComm_t};
use crate::nvidia::files::NCCL;
use crate::nvidia::status::Progress;

/// The version whose `ncclConfig_t` is declared in [`ffi`].
const CONFIG_VERSION: c_uint = 22_600;
/// As `NCCL_CONFIG_INITIALIZER` sets it.
const CONFIG_MAGIC: c_uint = 0xcafe_beef;
/// `NCCL_CONFIG_UNDEF_INT`, which leaves a setting to NCCL.
const UNDEFINED: c_int = c_int::MIN;
/// How long a rank that is dropped may take to finish sending.
const FINALIZE_LIMIT: Duration = Duration::from_secs(3);
/// How long the process waits at its end for a join that was given up. No abort stops NCCL while it
/// loads its kernels, and the driver crashes if it is torn down meanwhile.
const LOADING_LIMIT: Duration = Duration::from_secs(120);

/// What an [`ncclComm_t`] holds.
type Comm = *mut c_void;

pub(super) fn new_id() -> Result<[u8; ID_BYTES]> {
    NCCL.load()?;
    let mut id = ffi::ncclUniqueId { internal: [0; ID_BYTES] };
    // SAFETY: it writes only the id.
    unsafe { ffi::ncclGetUniqueId(&raw mut id) }?;
    Ok(bytemuck::cast(id.internal))
}

/// # Safety
/// The communicator is live.
unsafe fn is_busy(comm: Comm) -> Result<bool> {
    let mut state = ffi::ncclSuccess;
    // SAFETY: the communicator is live, and the call writes only the state.
    unsafe { ffi::ncclCommGetAsyncError(ncclComm_t(comm), &raw mut state) }?;
    Ok(state.check("NCCL's work with the other ranks")? == Progress::InProgress)
}

/// Waits for a call that is in progress, for as long as `proceed` allows.
///
/// # Safety
/// The communicator is live.
unsafe fn settle(comm: Comm, proceed: impl Fn() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    // SAFETY: the caller keeps the communicator live throughout.
    while unsafe { is_busy(comm) }? {
        proceed()?;
        match start.elapsed() / 8 {
            nap if nap < Duration::from_micros(50) => std::thread::yield_now(),
            nap => std::thread::sleep(nap.min(Duration::from_millis(5))),
        }
    }
    Ok(())
}

struct Rank {
    gpu: Arc<Gpu>,
    /// Locked for each call. An abort or the drop takes the communicator out.
    comm: Arc<Mutex<Option<Handle<Comm>>>>,
    failure: FirstError,
    /// How long an abort may hold up the end of the process.
    exit_limit: Duration,
}

/// Blocks until all have joined.
pub(super) fn join(gpu: &Arc<Gpu>, member: Membership) -> Result<Arc<dyn Link>> {
    let (_current, start) = (gpu.context.enter()?, Instant::now());
    NCCL.load()?;
    let mut config = ffi::ncclConfig_t {
        size: size_of::<ffi::ncclConfig_t>(),
        magic: CONFIG_MAGIC,
        version: CONFIG_VERSION,
        blocking: false.into(),
        cgaClusterSize: UNDEFINED,
        minCTAs: UNDEFINED,
        maxCTAs: UNDEFINED,
        netName: null(),
        splitShare: UNDEFINED,
        trafficClass: UNDEFINED,
    };
    let (world, rank) = (member.world as c_int, member.rank as c_int);
    let id = ffi::ncclUniqueId { internal: bytemuck::cast(member.id) };
    let mut joined = ncclComm_t(null_mut());
    // SAFETY: the context is current. NCCL writes `joined` and copies the configuration at once.
    unsafe { ffi::ncclCommInitRankConfig(&raw mut joined, world, id, rank, &raw mut config) }?;
    let comm = joined.0;
    let mut this = Rank {
        gpu: gpu.clone(),
        comm: Arc::new(Mutex::new(Some(Handle(comm)))),
        failure: FirstError::default(),
        exit_limit: LOADING_LIMIT,
    };
    let in_time =
        || if start.elapsed() < member.limit { Ok(()) } else { Err(member.nobody_came()) };
    // SAFETY: the communicator is new, so no other thread can abort it yet.
    unsafe { settle(comm, in_time) }.map_err(|error| this.aborting(error))?;
    this.exit_limit = ExitDelay::BRIEF;
    Ok(Arc::new(this))
}

/// Aborts on a thread of its own: NCCL stops its kernels at once, but then waits until every CUDA Graph
/// that holds them is destroyed.
fn abort_aside(gpu: Arc<Gpu>, comm: Arc<Mutex<Option<Handle<Comm>>>>, exit_limit: Duration) {
    exit::register_handler();
    let Some(busy) = ExitDelay::new(exit_limit) else { return };
    let abort = move || {
        let _busy = busy;
        let (mut held, _current) = (comm.lock(), gpu.context.enter());
        // SAFETY: the communicator has left its lock, so no other call can use it.
        held.take().map(|comm| unsafe { ffi::ncclCommAbort(ncclComm_t(comm.0)) })
    };
    if let Err(error) = std::thread::Builder::new().name("overlane-abort".into()).spawn(abort) {
        tracing::error!(%error, "no thread could be started to abort a communicator");
    }
}

impl Rank {
    fn aborting(&self, error: Error) -> Error {
        let is_ours = matches!(error.kind(), ErrorKind::Aborted { .. });
        self.abort(if is_ours { error.clone() } else { aborted(error.to_string()) });
        self.failure.result().err().unwrap_or(error)
    }
}

fn operator(reduction: Reduction) -> ffi::ncclRedOp_t {
    match reduction {
        Reduction::Sum => ffi::ncclSum,
        Reduction::Product => ffi::ncclProd,
        Reduction::Max => ffi::ncclMax,
        Reduction::Min => ffi::ncclMin,
    }
}

impl Link for Rank {
    unsafe fn issue(&self, stream: StreamId, exchange: &Exchange) -> Result<()> {
        // An abort keeps the lock for as long as it takes.
        let held = loop {
            let held = self.comm.try_lock_for(Duration::from_millis(10));
            self.failure.result()?;
            if let Some(held) = held {
                break held;
            }
        };
        let comm = ncclComm_t(held.map_or(null_mut(), |comm| comm.0));
        let stream = ffi::cudaStream_t(raw_stream(stream).cast());
        let [from, to] =
            [exchange.from.start, exchange.to.start].map(ffi::device_pointer::<c_void>);
        // What is not reduced goes as bytes.
        let (sent, byte) = (exchange.from.bytes as usize, ffi::ncclUint8);
        let count = (exchange.to.bytes / exchange.element_bytes) as usize;
        let number =
            exchange.collective.reducer.map_or(byte, |it| ffi::ncclDataType_t(it.nccl_type));
        // SAFETY: the caller lends the stream and both sides, which hold the counts given. The
        // communicator is live: an abort sets the failure first, and takes it under this lock.
        let issued = unsafe {
            match exchange.collective.pattern {
                Pattern::AllReduce(how) => {
                    ffi::ncclAllReduce(from, to, count, number, operator(how), comm, stream)
                }
                Pattern::ReduceScatter(how) => {
                    ffi::ncclReduceScatter(from, to, count, number, operator(how), comm, stream)
                }
                Pattern::AllGather => ffi::ncclAllGather(from, to, sent, byte, comm, stream),
                Pattern::Broadcast { root } => {
                    ffi::ncclBroadcast(from, to, sent, byte, root as c_int, comm, stream)
                }
                Pattern::Send { to: peer } => {
                    ffi::ncclSend(from, sent, byte, peer as c_int, comm, stream)
                }
                Pattern::Receive { from: peer } => {
                    ffi::ncclRecv(to, sent, byte, peer as c_int, comm, stream)
                }
            }
            // While the call is in progress, its kernel may not be on the stream yet.
            .and_then(|_| settle(comm.0, || self.failure.result()))
        };
        drop(held);
        issued.map_err(|error| self.aborting(error)).inspect_err(|_| {
            // NCCL's own thread may still launch it, until the abort has stopped that.
            let start = Instant::now();
            while self.comm.try_lock().is_none_or(|comm| comm.is_some())
                && start.elapsed() < FINALIZE_LIMIT
            {
                std::thread::sleep(Duration::from_millis(1));
            }
        })
    }

    fn failure(&self) -> &FirstError {
        &self.failure
    }

    fn poll(&self) -> Result<()> {
        // A call that holds the lock polls for errors itself.
        let held = self.comm.try_lock();
        // SAFETY: an abort takes the communicator out under this lock, so one that is here is live.
        let state = held.as_deref().copied().flatten().map(|comm| unsafe { is_busy(comm.0) });
        state.transpose().map(drop).map_err(|error| aborted(error.to_string()))
    }

    fn abort(&self, cause: Error) {
        if !self.failure.has_failed() {
            self.failure.fail(cause);
            abort_aside(self.gpu.clone(), self.comm.clone(), self.exit_limit);
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if self.failure.has_failed() {
            return;
        }
        // What it has sent may still be on its way, so the process waits for this.
        exit::register_handler();
        let (gpu, slot, busy) =
            (self.gpu.clone(), self.comm.clone(), ExitDelay::new(ExitDelay::BRIEF));
        cleanup::defer(move || {
            let _busy = busy;
            let (Some(Handle(comm)), start, _current) =
                (*slot.lock(), Instant::now(), gpu.context.enter())
            else {
                return;
            };
            let in_time = || {
                if start.elapsed() < FINALIZE_LIMIT {
                    Ok(())
                } else {
                    Err(aborted("it did not end in time".into()))
                }
            };
            // SAFETY: the rank is gone, so nothing else has the communicator, and its work has ended.
            unsafe {
                match ffi::ncclCommFinalize(ncclComm_t(comm)).and_then(|_| settle(comm, in_time)) {
                    Ok(()) => _ = ffi::ncclCommDestroy(ncclComm_t(comm)),
                    Err(_) => abort_aside(gpu.clone(), slot, ExitDelay::BRIEF),
                }
            }
        });
    }
}
