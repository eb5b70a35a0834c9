//! A CUDA context, and every driver object that was made in it.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::ptr::NonNull;

use crate::base::lock::{Mutex, rank};
use cudarc::driver::sys::{self, CUcontext, CUresult};

use super::current::Current;
use super::handles::Handles;
use super::{cleanup, discover};
use crate::backend::PinnedCounter;
use crate::backend::stalls::SlowCall;
use crate::base::device::Space;
use crate::base::error::{Error, Result};
use crate::nvidia::call::{Handle, cu, cu_get, status};
use crate::nvidia::{exit, newer};

/// Each pinned counter has a cache line to itself.
const COUNTER_STRIDE: u64 = 64;
const COUNTER_PAGE: u64 = 256 << 10;

pub(super) struct Context {
    pub raw: Handle<CUcontext>,
    /// Whether the context is a user's, and so may end before the process does.
    is_lent: bool,
    pub device: sys::CUdevice,
    /// The stream on which calls are captured, one at a time.
    pub capturing: Mutex<Option<Handle<sys::CUstream>>, { rank::CAPTURE }>,
    pub owned: Mutex<Owned>,
    pub handles: Handles,
}

#[derive(Default)]
pub(super) struct Owned {
    pub streams: Vec<Handle<sys::CUstream>>,
    /// Those of `streams` that `upload.rs` is not using now.
    pub spare_streams: Vec<Handle<sys::CUstream>>,
    pub spare_events: Vec<Handle<sys::CUevent>>,
    pub spare_timers: Vec<Handle<sys::CUevent>>,
    pub modules: Vec<Handle<sys::CUmodule>>,
    pub spare_counters: Vec<PinnedCounter>,
    /// By space and size: see `slab.rs`.
    pub spare_pieces: HashMap<(Space, u64), Vec<u64>>,
    /// The green context in which closures are captured. It is made for the first capture.
    pub green: Option<Handle<newer::CUgreenCtx>>,
    memory: HashMap<u64, Space>,
    lender: Option<Box<dyn Any + Send>>,
}

impl Context {
    /// The primary context, which is the one that cudarc and the CUDA runtime use. It is retained
    /// for good: making it again would take a third of a second.
    pub fn primary(index: usize) -> Result<Self> {
        static RETAINED: Mutex<BTreeMap<usize, Handle<CUcontext>>> = Mutex::new(BTreeMap::new());
        let _call = exit::Call::begin()?;
        let (device, mut retained) = (discover::device(index)?, RETAINED.lock());
        let raw = match retained.get(&index) {
            Some(&raw) => raw,
            // SAFETY: the device is valid.
            None => Handle(unsafe { cu_get!(cuDevicePrimaryCtxRetain(device)) }?),
        };
        retained.insert(index, raw);
        Ok(Self {
            raw,
            is_lent: false,
            device,
            capturing: Mutex::new(None),
            owned: Mutex::default(),
            handles: Handles::default(),
        })
    }

    /// A context that stays alive as long as `lender` does.
    #[cfg(feature = "cudarc_0_19")]
    pub fn lent(raw: CUcontext, device: sys::CUdevice, lender: Box<dyn Any + Send>) -> Self {
        let owned = Mutex::new(Owned { lender: Some(lender), ..Owned::default() });
        Self {
            raw: Handle(raw),
            is_lent: true,
            device,
            capturing: Mutex::new(None),
            owned,
            handles: Handles::default(),
        }
    }

    pub fn enter(&self) -> Result<Current> {
        Current::enter(self.raw, self.is_lent)
    }

    /// A stream that lives as long as the context, which is current.
    pub fn new_stream(&self) -> Result<sys::CUstream> {
        // SAFETY: a context is current.
        let stream =
            unsafe { cu_get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        self.owned.lock().streams.push(Handle(stream));
        Ok(stream)
    }

    /// Whether one of its streams has nothing left to do.
    pub fn query(&self, stream: sys::CUstream) -> Result<bool> {
        let _current = self.enter()?;
        // SAFETY: the stream is valid.
        match unsafe { sys::cuStreamQuery(stream) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => status("cuStreamQuery", result).map(|()| true),
        }
    }

    /// The driver's own wait spins on a core for as long as it lasts.
    pub fn synchronize(&self, stream: sys::CUstream) -> Result<()> {
        let start = std::time::Instant::now();
        while !self.query(stream)? {
            match start.elapsed().as_micros() as u64 {
                0..500 => std::thread::yield_now(),
                us => std::thread::sleep(std::time::Duration::from_micros((us / 8).min(4000))),
            }
        }
        Ok(())
    }

    /// Turns on access to another context's memory, and says whether there is any.
    pub fn enable_peer_access(&self, other: &Self) -> Result<bool> {
        if self.device == other.device {
            return Ok(self.raw.0 == other.raw.0);
        }
        let _current = self.enter()?;
        // SAFETY: both devices and both contexts are valid.
        unsafe {
            if cu_get!(cuDeviceCanAccessPeer(self.device, other.device))? == 0 {
                return Ok(false);
            }
            match sys::cuCtxEnablePeerAccess(other.raw.0, 0) {
                CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(true),
                CUresult::CUDA_ERROR_TOO_MANY_PEERS
                | CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => Ok(false),
                result => status("cuCtxEnablePeerAccess", result).map(|()| true),
            }
        }
    }

    pub fn allocate(&self, space: Space, bytes: u64) -> Result<Option<u64>> {
        let _current = self.enter()?;
        let _slow = SlowCall::begin();
        let (mut device, mut host) = (0, std::ptr::null_mut());
        // SAFETY: each writes one pointer. Pinned memory is not write-combined, so it reads fast.
        let (call, result) = unsafe {
            match space {
                Space::Device => ("cuMemAlloc", sys::cuMemAlloc_v2(&mut device, bytes as usize)),
                Space::Pinned | Space::Host => {
                    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
                    ("cuMemHostAlloc", sys::cuMemHostAlloc(&mut host, bytes as usize, flags))
                }
            }
        };
        if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Ok(None);
        }
        status(call, result)?;
        let address = device | host.expose_provenance() as u64;
        self.owned.lock().memory.insert(address, space);
        Ok(Some(address))
    }

    /// # Safety
    /// Nothing uses the allocation any more.
    pub unsafe fn free(&self, space: Space, address: u64) -> Result<()> {
        let _current = self.enter()?;
        let _slow = SlowCall::begin();
        self.owned.lock().memory.remove(&address);
        // SAFETY: the caller gives up the allocation, and the context is current.
        unsafe { free(space, address) }
    }

    /// # Safety
    /// This context is current, and nothing uses the module any more.
    pub unsafe fn unload(&self, module: Handle<sys::CUmodule>) -> Result<()> {
        self.owned.lock().modules.retain(|other| other.0 != module.0);
        // SAFETY: the caller guarantees that no launch or recording uses the module.
        unsafe { cu!(cuModuleUnload(module.0)) }
    }

    /// A pinned counter, set to 0. With unified addressing, the device reaches it at the same address.
    pub fn counter(&self) -> Result<PinnedCounter> {
        loop {
            if let Some(counter) = self.owned.lock().spare_counters.pop() {
                counter.set(0);
                return Ok(counter);
            }
            let page = self.allocate(Space::Pinned, COUNTER_PAGE)?;
            let page = page.ok_or_else(|| {
                Error::out_of_memory(Space::Pinned, COUNTER_PAGE, None, Vec::new())
            })?;
            let addresses = (page..page + COUNTER_PAGE).step_by(COUNTER_STRIDE as usize);
            let counters = addresses
                .filter_map(|at| NonNull::new(std::ptr::with_exposed_provenance_mut(at as usize)));
            self.owned.lock().spare_counters.extend(counters.map(PinnedCounter));
        }
    }
}

unsafe fn free(space: Space, address: u64) -> Result<()> {
    // SAFETY: the caller gives up an allocation of this space.
    unsafe {
        match space {
            Space::Device => cu!(cuMemFree_v2(address)),
            Space::Pinned | Space::Host => {
                cu!(cuMemFreeHost(std::ptr::with_exposed_provenance_mut(address as usize)))
            }
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let (raw, owned) = (self.raw, std::mem::take(self.owned.get_mut()));
        let handles = std::mem::take(&mut self.handles);
        handles.guard_exit();
        cleanup::defer(move || owned.release(raw, handles));
    }
}

impl Owned {
    /// After a fault every call fails, and there is nobody left to tell.
    fn release(self, context: Handle<CUcontext>, handles: Handles) {
        if let Ok(_current) = Current::enter(context, true) {
            // SAFETY: whatever used these objects kept the `Context` alive, so nothing uses them now.
            unsafe {
                handles.release();
                self.streams.iter().for_each(|stream| _ = sys::cuStreamDestroy_v2(stream.0));
                self.spare_events
                    .iter()
                    .chain(&self.spare_timers)
                    .for_each(|event| _ = sys::cuEventDestroy_v2(event.0));
                self.memory.iter().for_each(|(&address, &space)| _ = free(space, address));
                self.modules.iter().for_each(|module| _ = sys::cuModuleUnload(module.0));
                self.green.inspect(|green| _ = newer::cuGreenCtxDestroy(green.0));
            }
        }
        drop(self.lender);
    }
}
