//! What the public types of one executor share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use futures::channel::oneshot;
use parking_lot::Mutex;
use tracing::Span;

use crate::backend::Backend;
use crate::device::Space;
use crate::driver::Driver;
use crate::error::{Error, ErrorKind, Result, contain};
use crate::memory::{Block, Memory};
use crate::stream::Leases;

pub(crate) struct Runtime {
    pub driver: Arc<Driver>,
    pub memory: Arc<Memory>,
    pub leases: Leases,
    /// Held while work takes its place on lasting buffers, so that all of them agree on one order.
    pub order: Mutex<()>,
    pub on_streams: AtomicU64,
    pub replayed: AtomicU64,
}

impl Runtime {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self {
            memory: Memory::new(backend.clone()),
            driver: Driver::new(backend),
            leases: Leases::default(),
            order: Mutex::new(()),
            on_streams: AtomicU64::new(0),
            replayed: AtomicU64::new(0),
        })
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.driver.backend
    }

    /// May block.
    pub fn allocate(&self, space: Space, bytes: u64, owner: &Arc<str>) -> Result<Block> {
        self.driver.noting(self.memory.allocate(space, bytes, owner))
    }

    /// Starts `job` on a worker now, within the caller's span.
    pub fn blocking<T, F>(
        self: &Arc<Self>,
        job: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    {
        let (runtime, span, (sender, receiver)) =
            (self.clone(), Span::current(), oneshot::channel());
        self.driver.workers.spawn(move || {
            let result = span.in_scope(|| contain(|| job(&runtime)));
            _ = sender.send(runtime.driver.noting(result));
        });
        async { receiver.await.unwrap_or_else(|_| Err(ErrorKind::ShutDown.into())) }
    }

    pub fn ensure_owns(&self, other: &Self, what: &'static str) -> Result<(), Error> {
        match std::ptr::eq(self, other) {
            true => Ok(()),
            false => Err(ErrorKind::Foreign { what, owner: "executor" }.into()),
        }
    }
}
