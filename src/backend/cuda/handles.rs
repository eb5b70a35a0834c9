//! The cuBLAS, cuSOLVER and cuDNN handles of each stream of a context, and its cuFFT plans.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;

use super::transforms::Plans;
use crate::base::device::{HandleState, Library};
use crate::base::error::Result;
use crate::base::lock::Mutex;
use crate::nvidia::call::Handle;
use crate::nvidia::exit;
use crate::nvidia::ffi::cudaStream_t;

#[derive(Default)]
pub(super) struct Handles {
    /// By the address of the stream, and the library.
    by_stream: Mutex<HashMap<(usize, Library), Entry>>,
    pub plans: Plans,
}

#[derive(Clone, Copy)]
struct Entry {
    raw: Handle<*mut c_void>,
    state: HandleState,
}

impl Handles {
    /// A library adds exit handlers as it is used, and ours must run before those.
    pub fn guard_exit(&self) {
        if !self.by_stream.lock().is_empty() || !self.plans.is_empty() {
            exit::register_handler();
        }
    }

    /// Destroys the handles that are not borrowed.
    ///
    /// # Safety
    /// Their context is current, and their work has ended.
    pub unsafe fn release(self) {
        // SAFETY: the caller has waited for their work.
        unsafe { self.plans.release() };
        for ((_, library), entry) in self.by_stream.into_inner() {
            if entry.state == HandleState::Owned {
                // SAFETY: the handle is ours, and the caller has waited for its work.
                _ = unsafe { (library.entry().destroy)(entry.raw.0) };
            }
        }
    }

    pub fn state(&self, stream: CUstream, library: Library) -> HandleState {
        self.by_stream
            .lock()
            .get(&(stream.addr(), library))
            .map_or(HandleState::Absent, |it| it.state)
    }

    /// The stream's handle, set to that stream and to a workspace. Blocks if it has to make the handle.
    /// The caller has the stream to itself, and the context is current.
    pub fn get(
        &self,
        stream: CUstream,
        library: Library,
        workspace: Option<(u64, u64)>,
    ) -> Result<*mut c_void> {
        let (key, calls) = ((stream.addr(), library), library.entry());
        let known = self.by_stream.lock().get(&key).copied();
        let mut entry =
            known.unwrap_or(Entry { raw: Handle(null_mut()), state: HandleState::Owned });
        // SAFETY: the context is current, and only the holder of the stream uses its handle.
        unsafe {
            if known.is_none() {
                (calls.create)(&mut entry.raw.0)?;
                self.by_stream.lock().insert(key, entry);
                exit::register_handler();
            }
            (calls.set_stream)(entry.raw.0, cudaStream_t(stream.cast()))?;
            if let (Some(reset), HandleState::Owned) = (calls.reset, entry.state) {
                reset(entry.raw.0, workspace)?;
            }
        }
        Ok(entry.raw.0)
    }

    /// Puts a borrowed handle, or none, in the place of the stream's.
    ///
    /// # Safety
    /// The context is current, the caller has the stream to itself, and the stream's work has ended.
    pub unsafe fn replace(
        &self,
        stream: CUstream,
        library: Library,
        borrowed: Option<*mut c_void>,
    ) -> Result<()> {
        let key = (stream.addr(), library);
        let old = match borrowed.map(Handle) {
            Some(raw) => {
                self.by_stream.lock().insert(key, Entry { raw, state: HandleState::Borrowed })
            }
            None => self.by_stream.lock().remove(&key),
        };
        match old.filter(|old| old.state == HandleState::Owned) {
            // SAFETY: the handle is ours and has left the map, and the caller has waited for its work.
            Some(old) => unsafe { (library.entry().destroy)(old.raw.0) },
            None => Ok(()),
        }
    }
}
