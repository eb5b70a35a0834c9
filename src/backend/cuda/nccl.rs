//! A rank on NCCL, which is loaded on first use.
//!
//! The communicator does not block, so that every wait for another rank can be given up.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::call::Handle;
use super::exit::{self, ExitDelay};
use super::{Gpu, janitor, libraries, raw_stream};
use crate::backend::StreamId;
use crate::backend::link::{Exchange, ID_BYTES, Link, Membership, aborted};
use crate::error::{Error, ErrorKind, Result, Verdict};
use crate::graph::{Pattern, Reduction};

pub(crate) const GET_NCCL: &str = "pip install nvidia-nccl-cu13";
/// Older ones may launch within a call, which can then block where no abort reaches it.
const OLDEST: c_int = 22_800;
/// One that has all of `Config`, and no more.
const CONFIG_VERSION: c_int = 22_600;
const IN_PROGRESS: c_int = 7;
const BYTES: c_int = 1;
/// How long a rank that is dropped may take to finish sending.
const FAREWELL: Duration = Duration::from_secs(3);
/// How long the process waits at its end for a join that was given up. No abort stops NCCL while it
/// loads its kernels, and the driver crashes if it is torn down meanwhile.
const LOADING: Duration = Duration::from_secs(120);

type Comm = *mut c_void;

#[repr(C)]
struct Id([u8; ID_BYTES]);

/// `ncclConfig_t` as version [`CONFIG_VERSION`] has it. Later ones go by the size and the version.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    cluster_size_and_blocks: [c_int; 3],
    network: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
}

fn library() -> Result<&'static libloading::Library> {
    static LOADED: OnceLock<Result<libloading::Library, String>> = OnceLock::new();
    let loaded = LOADED.get_or_init(|| {
        let path = libraries::nccl().and_then(|found| found.path).ok_or("was not found")?;
        let mut version = 0;
        // SAFETY: NVIDIA's libraries run only their own initialisers, and it is never unloaded. The
        // type is that of nccl.h.
        let library = unsafe {
            let library = libloading::Library::new(&path)
                .map_err(|error| format!("could not be loaded from {path:?}: {error}"))?;
            library
                .get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")
                .map(|get| get(&mut version))
                .ok();
            library
        };
        if version < OLDEST { Err(format!("at {path:?} is older than 2.28")) } else { Ok(library) }
    });
    loaded.as_ref().map_err(|why| {
        ErrorKind::Unavailable { what: format!("NCCL {why}"), remedy: GET_NCCL }.into()
    })
}

/// Whether the call is still in progress.
fn status(call: &'static str, code: c_int) -> Result<bool> {
    if code == 0 || code == IN_PROGRESS {
        return Ok(code == IN_PROGRESS);
    }
    // SAFETY: the type is that of nccl.h, and the text is NCCL's for good.
    let detail = unsafe {
        let get =
            library()?.get::<unsafe extern "C" fn(c_int) -> *const c_char>("ncclGetErrorString");
        get.map(|get| CStr::from_ptr(get(code)).to_string_lossy().into_owned()).unwrap_or_default()
    };
    Err(ErrorKind::Driver { call, code, message: detail }.into())
}

/// Calls a function by name, within `unsafe`. The arguments' types must be its parameters'.
macro_rules! nccl {
    ($name:ident($($argument:expr),*)) => {
        library().and_then(|library| {
            let found = library.get::<unsafe extern "C" fn($(nccl!(@type $argument)),*) -> c_int>(stringify!($name));
            let what = || concat!("this NCCL has no ", stringify!($name)).to_owned();
            let found = found.map_err(|_| ErrorKind::Unavailable { what: what(), remedy: GET_NCCL })?;
            status(stringify!($name), found($($argument),*))
        })
    };
    (@type $argument:expr) => { _ };
}

pub(super) fn new_id() -> Result<[u8; ID_BYTES]> {
    let mut id = Id([0; ID_BYTES]);
    // SAFETY: it fills the id.
    unsafe { nccl!(ncclGetUniqueId(&raw mut id)) }.map(|_| id.0)
}

/// # Safety
/// The communicator is live.
unsafe fn is_busy(comm: Comm) -> Result<bool> {
    let mut state: c_int = 0;
    // SAFETY: passed on from the caller.
    unsafe { nccl!(ncclCommGetAsyncError(comm, &raw mut state)) }?;
    status("NCCL's work with the other ranks", state)
}

/// Waits for a call that is in progress, for as long as `proceed` allows.
///
/// # Safety
/// The communicator is live.
unsafe fn settle(comm: Comm, proceed: impl Fn() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    // SAFETY: passed on from the caller.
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
    /// Locked for each call, and taken by whoever ends it.
    comm: Arc<Mutex<Option<Handle<Comm>>>>,
    failure: Verdict,
    /// How long an abort may hold up the end of the process.
    exit_limit: Duration,
}

/// Blocks until all have joined.
pub(super) fn join(gpu: &Arc<Gpu>, member: Membership) -> Result<Arc<dyn Link>> {
    let (_current, start, mut comm) = (gpu.context.enter()?, Instant::now(), null_mut::<c_void>());
    let mut config = Config {
        size: size_of::<Config>(),
        magic: 0xcafe_beef,
        version: CONFIG_VERSION,
        blocking: 0,
        cluster_size_and_blocks: [c_int::MIN; 3],
        network: null(),
        split_share: c_int::MIN,
        traffic_class: c_int::MIN,
    };
    let (world, rank) = (member.world as c_int, member.rank as c_int);
    // SAFETY: the types are those of nccl.h, and NCCL copies the configuration.
    unsafe {
        nccl!(ncclCommInitRankConfig(&raw mut comm, world, Id(member.id), rank, &raw mut config))
    }?;
    let mut this = Rank {
        gpu: gpu.clone(),
        comm: Arc::new(Mutex::new(Some(Handle(comm)))),
        failure: Verdict::default(),
        exit_limit: LOADING,
    };
    let in_time =
        || if start.elapsed() < member.limit { Ok(()) } else { Err(member.nobody_came()) };
    // SAFETY: nothing else has it yet.
    unsafe { settle(comm, in_time) }.map_err(|error| this.aborting(error))?;
    this.exit_limit = ExitDelay::BRIEF;
    Ok(Arc::new(this))
}

/// NCCL stops its kernels at once, but may then wait for the recordings that hold them to go.
fn abort_aside(gpu: Arc<Gpu>, comm: Arc<Mutex<Option<Handle<Comm>>>>, exit_limit: Duration) {
    exit::register_handler();
    let Some(busy) = ExitDelay::new(exit_limit) else { return };
    let abort = move || {
        let _busy = busy;
        let (mut held, _current) = (comm.lock(), gpu.context.enter());
        // SAFETY: it has been taken, so no other call can have it.
        held.take().map(|comm| unsafe { nccl!(ncclCommAbort(comm.0)) })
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

fn operator(reduction: Reduction) -> c_int {
    match reduction {
        Reduction::Sum => 0,
        Reduction::Product => 1,
        Reduction::Max => 2,
        Reduction::Min => 3,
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
        let (comm, stream) = (held.map_or(null_mut(), |comm| comm.0), raw_stream(stream));
        let (from, to, sent) =
            (exchange.from.start, exchange.to.start, exchange.from.bytes as usize);
        let (count, number) = (
            (exchange.to.bytes / exchange.element_bytes) as usize,
            exchange.collective.number.map_or(BYTES, |it| it.0),
        );
        // SAFETY: the types are those of nccl.h, and the caller lends the memory. Only an abort takes
        // the communicator, and that comes after the failure.
        let issued = unsafe {
            match exchange.collective.pattern {
                Pattern::AllReduce(how) => {
                    nccl!(ncclAllReduce(from, to, count, number, operator(how), comm, stream))
                }
                Pattern::ReduceScatter(how) => {
                    nccl!(ncclReduceScatter(from, to, count, number, operator(how), comm, stream))
                }
                Pattern::AllGather => nccl!(ncclAllGather(from, to, sent, BYTES, comm, stream)),
                Pattern::Broadcast { root } => {
                    nccl!(ncclBroadcast(from, to, sent, BYTES, root as c_int, comm, stream))
                }
                Pattern::Send { to: peer } => {
                    nccl!(ncclSend(from, sent, BYTES, peer as c_int, comm, stream))
                }
                Pattern::Receive { from: peer } => {
                    nccl!(ncclRecv(to, sent, BYTES, peer as c_int, comm, stream))
                }
            }
            // Until then its kernel may not be on the stream.
            .and_then(|_| settle(comm, || self.failure.result()))
        };
        drop(held);
        issued.map_err(|error| self.aborting(error)).inspect_err(|_| {
            // NCCL's own thread may still launch it, until the abort has stopped that.
            let start = Instant::now();
            while self.comm.try_lock().is_none_or(|comm| comm.is_some())
                && start.elapsed() < FAREWELL
            {
                std::thread::sleep(Duration::from_millis(1));
            }
        })
    }

    fn failure(&self) -> &Verdict {
        &self.failure
    }

    fn poll(&self) -> Result<()> {
        // A call that has the lock is looking by itself.
        let held = self.comm.try_lock();
        // SAFETY: it is live while it is in there.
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
        janitor::defer(move || {
            let _busy = busy;
            let (Some(Handle(comm)), start, _current) =
                (*slot.lock(), Instant::now(), gpu.context.enter())
            else {
                return;
            };
            let in_time = || {
                if start.elapsed() < FAREWELL {
                    Ok(())
                } else {
                    Err(aborted("it did not end in time".into()))
                }
            };
            // SAFETY: nothing else has it, and all its work has ended.
            unsafe {
                match nccl!(ncclCommFinalize(comm)).and_then(|_| settle(comm, in_time)) {
                    Ok(()) => _ = nccl!(ncclCommDestroy(comm)),
                    Err(_) => abort_aside(gpu.clone(), slot, ExitDelay::BRIEF),
                }
            }
        });
    }
}
