//! The state behind an executor, which its programs, buffers and streams share.

pub(crate) mod enqueue;
pub(crate) mod host_copy;
pub(crate) mod lasting;
pub(crate) mod lease_registry;
pub(crate) mod marker;
pub(crate) mod measure;
pub(crate) mod memory;
pub(crate) mod reactor;
pub(crate) mod shared_arena;
mod variables;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::base::lock::{Mutex, rank};
use futures::channel::oneshot;
use futures::future::{Either, select};
use tracing::Span;

use crate::backend::Backend;
use crate::base::device::Space;
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Result, contain};
use crate::base::threads;
use crate::nvidia::nvtx;
use crate::profile::ReplayMiss;
use crate::runtime::lease_registry::LeaseRegistry;
use crate::runtime::measure::{Captures, Clock};
use crate::runtime::memory::{Booking, Grant, Memory, Need, PoolAlloc, Request};
use crate::runtime::reactor::{GatedMemory, Reactor, Workers};
use crate::runtime::shared_arena::SharedArena;

pub(crate) struct Runtime {
    pub reactor: Arc<Reactor>,
    pub memory: Arc<Memory>,
    pub shared_arena: SharedArena,
    pub leases: LeaseRegistry,
    pub copiers: host_copy::Copiers,
    variables: variables::Variables,
    /// Held while work is ordered on lasting buffers, so that all buffers agree on one order.
    pub order: Mutex<(), { rank::ORDER }>,
    /// How many segments have been submitted op by op, for each reason.
    pub on_streams: [AtomicU64; ReplayMiss::ALL.len()],
    /// How many segments have been replayed as a CUDA Graph.
    pub replayed: AtomicU64,
    /// A GPU's free memory before this executor took any.
    pub free_at_start: Option<u64>,
    pub captures: Captures,
    /// Set by the first run that is measured on a GPU.
    pub clock: Mutex<Option<Clock>, { rank::CLOCK }>,
    /// Whether every run is in debug mode.
    pub debugs_all: bool,
    /// Held by the segment that runs in debug mode.
    pub debugging: Mutex<(), { rank::DEBUGGING }>,
}

/// A `Vec` of a user's data, which shows in the tracker while the library holds it.
#[derive(Debug)]
pub(crate) struct HostVec<T> {
    pub elements: Vec<T>,
    _booking: Option<Booking>,
}

impl<T> From<Vec<T>> for HostVec<T> {
    /// Wraps a `Vec` that the user allocated, which is not tracked.
    fn from(elements: Vec<T>) -> Self {
        Self { elements, _booking: None }
    }
}

impl<T: Element> HostVec<T> {
    pub fn copy_to(self, to: &mut [T]) {
        to.copy_from_slice(&self.elements);
    }
}

impl Runtime {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        let reactor = Reactor::new(backend.clone());
        GatedMemory::watch(&reactor);
        nvtx::load();
        let free = backend.info().is_gpu().then(|| backend.free_bytes(Space::Device));
        Arc::new(Self {
            free_at_start: free.and_then(Result::ok).flatten(),
            memory: Memory::new(backend),
            reactor,
            shared_arena: SharedArena::default(),
            leases: LeaseRegistry::default(),
            copiers: host_copy::Copiers::new(),
            variables: Default::default(),
            order: Mutex::new(()),
            on_streams: Default::default(),
            replayed: AtomicU64::new(0),
            captures: Captures::default(),
            clock: Mutex::new(None),
            debugs_all: std::env::var_os("OVERLANE_DEBUG")
                .is_some_and(|value| !value.is_empty() && value != "0"),
            debugging: Mutex::new(()),
        })
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.reactor.backend
    }

    /// `len` elements of zero.
    pub fn host_vec<T: Element>(&self, owner: &Arc<str>, len: usize) -> Result<HostVec<T>> {
        let (space, items) = (Space::Host, len as u64);
        let bytes = items.saturating_mul(size_of::<T>() as u64);
        let elements = bytemuck::try_zeroed_vec(len).map_err(|()| {
            Error::out_of_memory(space, bytes, None, self.memory.holders(space, Vec::new()))
        })?;
        let request = Request { owner: owner.clone(), space, bytes, items };
        Ok(HostVec { elements, _booking: (bytes > 0).then(|| self.memory.book(request)) })
    }

    /// Splits `job` into a closure that runs it in the caller's span, and a future of its result.
    fn with_result_channel<A, T, F>(
        self: &Arc<Self>,
        job: F,
    ) -> (impl FnOnce(A) + Send + use<A, T, F>, impl Future<Output = Result<T>> + Send + use<A, T, F>)
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>, A) -> Result<T> + Send + 'static,
    {
        let (runtime, span, (sender, receiver)) =
            (self.clone(), Span::current(), oneshot::channel());
        let call = move |argument| {
            let result = span.in_scope(|| contain(|| job(&runtime, argument)));
            _ = sender.send(runtime.reactor.stop_on_fault(result));
        };
        let received = self.reactor.process.awaits(receiver);
        (call, async { received.await?.unwrap_or_else(|_| Err(ErrorKind::ShutDown.into())) })
    }

    /// Starts `job` on a worker now.
    pub fn blocking<T, F>(
        self: &Arc<Self>,
        job: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    {
        self.spawn(&self.reactor.workers, job)
    }

    /// Starts `job` on one of `workers` now.
    pub fn spawn<T, F>(
        self: &Arc<Self>,
        workers: &Workers,
        job: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    {
        let (call, result) = self.with_result_channel(|runtime, ()| job(runtime));
        if self.reactor.process.is_current() {
            workers.spawn(|| call(()));
        }
        result
    }

    /// Starts `job` on one of `workers` once the budgets have room for `need`, unless the future is
    /// dropped before that.
    ///
    /// If the request is refused, `job` gets the error, on any thread, so that it can give back
    /// what it owns.
    pub fn spawn_within_budget<T, F>(
        self: &Arc<Self>,
        workers: fn(&Reactor) -> &Workers,
        need: Result<Need>,
        job: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>, Result<Grant>) -> Result<T> + Send + 'static,
    {
        let ((call, result), runtime) = (self.with_result_channel(job), self.clone());
        let on_answer = move |grant: Result<Grant>| match grant {
            Ok(_) => {
                let reactor = runtime.reactor.clone();
                workers(&runtime.reactor).spawn(move || call(reactor.ensure_open().and(grant)));
            }
            Err(_) => call(grant),
        };
        let waiter = match self.reactor.ensure_open().and(need) {
            Ok(need) => self.memory.request(need, GatedMemory::memory, Box::new(on_answer)),
            Err(error) => {
                on_answer(Err(error));
                None
            }
        };
        let waiting = waiter.map(|waiter| (waiter, self.reactor.idle(), self.clone()));
        if waiting.is_some() {
            self.refuse_waiters_if_stopped();
        }
        async move {
            let Some((_waiter, work_ended, runtime)) = waiting else { return result.await };
            match select(std::pin::pin!(result), std::pin::pin!(work_ended)).await {
                Either::Left((result, _)) => result,
                // A fault ends all work, but its memory may leak rather than come back.
                Either::Right((_, result)) => {
                    runtime.refuse_waiters_if_stopped();
                    result.await
                }
            }
        }
    }

    /// As [`spawn_within_budget`](Self::spawn_within_budget), for one allocation. `job` runs on a
    /// pool of fixed size, so it must not wait for other calls of the user's.
    pub fn allocating<T, F>(
        self: &Arc<Self>,
        request: Result<Request>,
        job: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>, Result<PoolAlloc>) -> Result<T> + Send + 'static,
    {
        let need = request.clone().map(|request| Need::of(&[request], 1));
        self.spawn_within_budget(
            |reactor| &reactor.allocators,
            need,
            |runtime, grant| {
                job(
                    runtime,
                    runtime
                        .reactor
                        .stop_on_fault(grant.and_then(|grant| grant.allocate(&request?))),
                )
            },
        )
    }

    /// After a fault or a shutdown, fails the requests that wait for room in a budget.
    pub fn refuse_waiters_if_stopped(&self) {
        if let Err(error) = self.reactor.ensure_open() {
            self.memory.refuse_waiters(&error);
        }
    }

    /// Fails unless `other`, the runtime of a `what`, is this one.
    pub fn ensure_owns(&self, other: &Self, what: &'static str) -> Result<(), Error> {
        match std::ptr::eq(self, other) {
            true => Ok(()),
            false => Err(ErrorKind::Foreign { what, owner: "executor" }.into()),
        }
    }
}
