//! Pooled CUDA events with timing.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::Gpu;
use crate::backend::Timer;
use crate::base::error::Result;
use crate::nvidia::call::{Handle, cu_get};
use crate::nvidia::newer;

pub(super) struct TimingEvent(Arc<Gpu>, Handle<sys::CUevent>);

pub(super) fn event(timer: &dyn Timer) -> sys::CUevent {
    std::ptr::with_exposed_provenance_mut(timer.raw())
}

impl TimingEvent {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let (_current, spare) = (gpu.context.enter()?, gpu.context.owned.lock().spare_timers.pop());
        // SAFETY: a context is current.
        let make = || unsafe { cu_get!(cuEventCreate(0)) }.map(Handle);
        Ok(Self(gpu.clone(), spare.map_or_else(make, Ok)?))
    }
}

impl Timer for TimingEvent {
    fn raw(&self) -> usize {
        self.1.0.expose_provenance()
    }

    fn is_reached(&self) -> bool {
        // SAFETY: the event is ours.
        self.0
            .context
            .enter()
            .is_ok_and(|_current| unsafe { sys::cuEventQuery(self.1.0) } == CUresult::CUDA_SUCCESS)
    }

    fn micros_since(&self, other: &dyn Timer) -> Result<f64> {
        let _current = self.0.context.enter()?;
        let mut millis = 0.0;
        // SAFETY: both are events of this context.
        unsafe { newer::cuEventElapsedTime_v2(&mut millis, event(other), self.1.0) }?;
        Ok(f64::from(millis) * 1e3)
    }
}

impl Drop for TimingEvent {
    fn drop(&mut self) {
        self.0.context.owned.lock().spare_timers.push(self.1);
    }
}
