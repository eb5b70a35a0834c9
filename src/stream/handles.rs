//! A leased stream's library handles, and closures that use them.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Stream, StreamArg, arg};
use crate::backend::cuda::{Cuda, HandleChange};
use crate::backend::{Backend, Command, StreamId};
use crate::base::device::{HandleState, Library};
use crate::base::error::{Error, ErrorKind, Label, Name, Result};
use crate::base::pending::Pending;
use crate::graph::{ArgList, RawCall};
use crate::runtime::enqueue::destination::Job;
use crate::runtime::memory::make_room;
use crate::runtime::reactor::{Pace, Start};

/// A job that creates, destroys or borrows the stream's handle for a library.
struct Change(Library, HandleChange);

fn cuda(backend: &dyn Backend) -> Result<&Cuda> {
    let what = "the CPU back end has no library handles".to_owned();
    backend
        .as_any()
        .downcast_ref()
        .ok_or_else(|| ErrorKind::Unavailable { what, remedy: "run on a GPU" }.into())
}

impl Job for Change {
    fn pace(&self) -> Pace {
        Pace::Slow
    }

    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()> {
        make_room(start.backend())?;
        cuda(start.backend())?.change_handle(stream, self.0, self.1)
    }
}

/// Each stream of the pool has a handle of its own for each [`Library`], made on first use. A change
/// takes its place in the stream's order.
impl Stream {
    /// Whether the stream has a handle now, and whose it is.
    pub fn handle_state(&self, library: Library) -> HandleState {
        cuda(self.runtime.backend())
            .map_or(HandleState::Absent, |it| it.handle_state(self.lease.stream.id, library))
    }

    /// Creates the stream's handle unless it has one, so that the first use need not wait for that.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) on the CPU back end or if the library is
    /// missing, and [`Driver`](crate::ErrorKind::Driver) if the library refuses.
    pub fn create_handle(&self, library: Library) -> Pending<()> {
        self.change(library, HandleChange::Create)
    }

    /// Destroys the stream's handle after the work so far, or lets go of a borrowed one.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) on the CPU back end.
    pub fn destroy_handle(&self, library: Library) -> Pending<()> {
        self.change(library, HandleChange::Destroy)
    }

    /// Uses a handle of yours until [`destroy_handle`](Self::destroy_handle) or the end of the
    /// lease. Overlane sets the handle's stream and nothing else, and never destroys the handle.
    ///
    /// # Errors
    /// As for [`create_handle`](Self::create_handle).
    ///
    /// # Safety
    /// `handle` is a handle of `library` in the executor's context. It stays valid, and is not used
    /// elsewhere, until the stream has let go of it and that work has ended.
    pub unsafe fn borrow_handle(&self, library: Library, handle: *mut c_void) -> Pending<()> {
        self.borrowed[library as usize].store(true, Relaxed);
        self.change(library, HandleChange::Borrow(handle.expose_provenance()))
    }

    /// Calls a closure that enqueues work on this stream, on a thread of the executor. It can have
    /// no workspace, as there is no arena.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if `call` asks for a workspace, and
    /// [`SelfOverlap`](crate::ErrorKind::SelfOverlap) if a written buffer overlaps another
    /// argument. The closure's own error is reported by [`idle`](Self::idle).
    ///
    /// # Safety
    /// As for [`Op::raw`](crate::Op::raw).
    #[track_caller]
    pub unsafe fn call(&self, call: RawCall, args: impl ArgList<StreamArg>) -> Result<()> {
        let op = Label::here(Name::Fixed("raw call"));
        if call.0.workspace > 0 {
            return Err(
                Error::invalid("a call on a stream has no workspace; pass a buffer").in_op(&op)
            );
        }
        let (values, claims) = arg::resolve(args).map_err(|error| error.in_op(&op))?;
        // SAFETY: the caller promises that the closure touches only its arguments, as declared, and
        // `claims` were made from those arguments.
        unsafe {
            self.destination().command(Command::Raw { code: Arc::new(call.0), values }, claims, op)
        }
        .map(drop)
    }

    fn change(&self, library: Library, change: HandleChange) -> Pending<()> {
        let submission = cuda(self.runtime.backend())
            .and_then(|_| self.destination().submit(Change(library, change), Vec::new()));
        Pending::new(async { submission?.ended().await })
    }

    /// Lets go of all borrowed handles, which the stream's next user must not get.
    pub(super) fn return_borrowed(&self) {
        for library in
            Library::ALL.into_iter().filter(|&it| self.borrowed[it as usize].load(Relaxed))
        {
            drop(self.change(library, HandleChange::Destroy));
        }
    }
}
