//! The submissions that copy between a run's frame and ordinary memory, before and after all others.
//!
//! Neither needs the run's arena, so they go on beside the device's work for other runs.

use std::sync::Arc;

use super::run_state::RunState;
use crate::base::error::Result;
use crate::runtime::reactor::{Ending, GatedMemory, Pace, Start, Work};

pub(super) enum Staging {
    In(Arc<RunState>),
    Out(Arc<RunState>),
}

impl Work for Staging {
    /// Even a small copy can wait for a mapped file.
    fn pace(&self) -> Pace {
        Pace::Slow
    }

    fn start(&mut self, _: &mut Start<'_>) -> Result<()> {
        match self {
            Self::In(run_state) => run_state.with_frame(|frame| {
                frame.copy_in();
                frame.define_for_run(&run_state.program.frame_uses);
                Ok(())
            }),
            Self::Out(run_state) => run_state.with_frame(|frame| frame.copy_out()),
        }
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        if let Self::In(run_state) = *self {
            run_state.submission_ended(None, &mut ending);
        }
    }

    fn add_gated(&self, gated: &mut GatedMemory) {
        let (Self::In(run_state) | Self::Out(run_state)) = self;
        run_state.add_gated(gated);
    }
}
