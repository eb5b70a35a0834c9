//! The library handles of each stream.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;

use super::context::Context;
use crate::base::device::{HandleState, Library};
use crate::base::error::Result;
use crate::nvidia::call::Handle;
use crate::nvidia::exit;
use crate::nvidia::ffi::cudaStream_t;

/// By the address of the stream, and the library.
#[derive(Default)]
pub(super) struct Handles(HashMap<(usize, Library), (Handle<*mut c_void>, HandleState)>);

impl Handles {
    /// A library sets up more of itself as it is used, and tears that down first at exit.
    pub fn guard_exit(&self) {
        if !self.0.is_empty() {
            exit::register_handler();
        }
    }

    /// # Safety
    /// Their context is current, and their work has ended.
    pub unsafe fn release(self) {
        for ((_, library), (raw, _)) in
            self.0.into_iter().filter(|(_, it)| it.1 == HandleState::Owned)
        {
            // SAFETY: the handle is ours, and the caller has waited for its work.
            _ = unsafe { (library.entry().destroy)(raw.0) };
        }
    }
}

impl Context {
    pub fn handle_state(&self, stream: CUstream, library: Library) -> HandleState {
        self.owned
            .lock()
            .handles
            .0
            .get(&(stream.addr(), library))
            .map_or(HandleState::Absent, |it| it.1)
    }

    /// The stream's handle, set to work on it and in a workspace. The caller has the stream, and this
    /// context is current. Blocks to make one.
    pub fn handle(
        &self,
        stream: CUstream,
        library: Library,
        workspace: Option<(u64, u64)>,
    ) -> Result<*mut c_void> {
        let (key, entry) = ((stream.addr(), library), library.entry());
        let known = self.owned.lock().handles.0.get(&key).map(|it| (it.0.0, it.1));
        let (mut raw, state) = known.unwrap_or((null_mut(), HandleState::Owned));
        // SAFETY: the context is current, and only the holder of the stream uses its handle.
        unsafe {
            if known.is_none() {
                (entry.create)(&mut raw)?;
                self.owned.lock().handles.0.insert(key, (Handle(raw), state));
                exit::register_handler();
            }
            (entry.set_stream)(raw, cudaStream_t(stream.cast()))?;
            if let (Some(reset), HandleState::Owned) = (entry.reset, state) {
                reset(raw, workspace)?;
            }
        }
        Ok(raw)
    }

    /// Puts a borrowed handle, or none, in the place of the stream's.
    ///
    /// # Safety
    /// The caller has the stream, and the work of a handle that it owns has ended.
    pub unsafe fn replace_handle(
        &self,
        stream: CUstream,
        library: Library,
        borrowed: Option<*mut c_void>,
    ) -> Result<()> {
        let (key, mut owned) = ((stream.addr(), library), self.owned.lock());
        let old = owned.handles.0.remove(&key).filter(|old| old.1 == HandleState::Owned);
        owned.handles.0.extend(borrowed.map(|raw| (key, (Handle(raw), HandleState::Borrowed))));
        drop(owned);
        let Some((raw, _)) = old else { return Ok(()) };
        let _current = self.enter()?;
        // SAFETY: the handle is ours and has left the map, and the caller has waited for its work.
        unsafe { (library.entry().destroy)(raw.0) }
    }
}
