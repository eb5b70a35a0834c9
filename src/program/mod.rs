//! A loaded plan, and its runs.

mod arenas;
pub(crate) mod bindings;
mod check;
mod dispatch;
pub(crate) mod frame;
mod functions;
mod gate_latch;
mod gates;
mod inputs;
mod instances;
mod launch;
mod loaded;
mod map;
mod measured;
mod on_device;
mod on_host;
mod options;
mod pages;
mod prepare;
mod private_loops;
mod probe;
pub(crate) mod ranks;
mod receiver;
mod replay;
mod resident;
mod resolve;
mod run;
mod run_state;
mod segment;
mod sending;
mod slot_uses;
mod snapshot;
mod staging;
mod status;
mod streams;
mod submitter;
pub(crate) mod turn;

use std::fmt;
use std::sync::Arc;

use loaded::ProgramOwner;
pub use measured::Progress;
pub use options::RunOptions;
#[cfg(feature = "testing")]
pub(crate) use resident::kernels as resident_kernels;

pub use gates::Gate;
pub use receiver::Receiver;
pub use run::Run;
pub use snapshot::Snapshot;

use crate::base::error::Error;
use crate::base::pending::Pending;
use crate::nvidia::nvtx;
use crate::plan::Plan;
use crate::program::bindings::Bindings;
use crate::program::frame::Frame;
use crate::program::ranks::agreement::Agreement;
use crate::runtime::Runtime;
use crate::runtime::marker::Marker;

/// A plan on a device, with its kernels and its arenas. Clones share it, and may run it at once.
///
/// The first runs are submitted op by op on streams, while a CUDA Graph is recorded in the background.
/// Later runs replay that where it is faster. Programs that take turns share the memory of their arenas.
#[derive(Clone)]
pub struct Program(Arc<ProgramOwner>);

impl Program {
    /// Loads the plan on a worker thread. The first device has the program's frames and submissions.
    pub(crate) fn load(
        mut devices: Vec<Arc<Runtime>>,
        plan: Plan,
        bindings: Bindings,
    ) -> Pending<Self> {
        let _span = tracing::info_span!("load", graph = plan.0.graph.name()).entered();
        let (agreement, wanted) =
            (bindings.ranks.clone().map(Agreement::enlist), plan.0.options.devices);
        let problem = format!(
            "the plan is for {wanted} devices, and there are {}; load it on a `DeviceGroup` of that many",
            devices.len()
        );
        let need = if wanted <= devices.len() {
            Ok(arenas::need(&plan, &devices[0]))
        } else {
            Err(Error::invalid(problem))
        };
        devices.truncate(wanted);
        Pending::new(devices[0].clone().spawn_within_budget(
            |reactor| &reactor.workers,
            need,
            |_, grant| {
                let _range = nvtx::Range::start("load", plan.0.graph.name());
                match (grant, agreement) {
                    (Err(refusal), Some(agreement)) => {
                        // The other ranks must be told. That blocks, and this may be the caller's thread.
                        let told = Err(refusal.clone());
                        devices[0]
                            .reactor
                            .workers
                            .spawn(move || drop(agreement.reach(&plan.0, told)));
                        Err(refusal)
                    }
                    (grant, agreement) => {
                        ProgramOwner::new(devices, plan, bindings, agreement, grant?)
                    }
                }
                .map(|owner| Self(Arc::new(owner)))
            },
        ))
    }

    /// As `load`, if that needs no wait: see [`ProgramOwner::at_once`].
    pub(crate) fn load_at_once(
        runtime: &Arc<Runtime>,
        plan: &Plan,
    ) -> Option<crate::base::error::Result<Self>> {
        ProgramOwner::at_once(runtime, plan).map(|owner| Ok(Self(Arc::new(owner?))))
    }

    /// A frame that is zeroed only where it must be, if the pool has one to spare.
    pub(crate) fn spare_frame(&self) -> Option<Frame> {
        Frame::reuse(&self.0.devices, &self.0.plan.0, &self.0.frame_owner, true)
    }

    /// The plan that the program was loaded from.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// A frame of zeros, from the executor's pool of pinned memory. It waits only under a budget,
    /// and then only for runs that were dropped.
    ///
    /// # Errors
    /// If the memory cannot be had, or the executor has stopped.
    pub fn frame(&self) -> Pending<Frame> {
        Frame::acquire(&self.0.devices, &self.0.plan.0, &self.0.frame_owner, false)
    }

    /// Starts a run. The run takes its place now, whether or not the result is ever polled: runs
    /// get their arenas, and their turns on lasting buffers, in the order of these calls. A run
    /// with gates asks for its arena only when it has work to do.
    ///
    /// Errors come from awaiting the [`Run`]. It is refused if the frame is of another plan or
    /// executor, a scalar is not set, its lengths take a view outside its buffer, or a slot is not
    /// bound, is too short or overlaps one that is written.
    ///
    /// The frame moves into the run, so safe code cannot touch it until it comes back:
    ///
    /// ```
    /// # fn with(program: overlane::Program, mut frame: overlane::Frame, x: overlane::Buffer<f32>) -> overlane::Result<()> {
    /// let run = program.run(frame);
    /// let mut frame = run.wait()?;
    /// frame[x][0] = 1.0;
    /// # Ok(()) }
    /// ```
    /// ```compile_fail,E0382
    /// # fn with(program: overlane::Program, mut frame: overlane::Frame, x: overlane::Buffer<f32>) {
    /// let run = program.run(frame);
    /// frame[x][0] = 1.0;
    /// # }
    /// ```
    #[cfg_attr(doctest, doc = include_str!("../../tests/compile_fail.md"))]
    pub fn run(&self, frame: Frame) -> Run {
        self.run_with(frame, RunOptions::new())
    }

    /// As [`run`](Self::run), with a profile, with progress, or in debug mode.
    pub fn run_with(&self, frame: Frame, options: RunOptions) -> Run {
        launch::launch(&self.0, frame, options)
    }

    /// As [`run`](Self::run), after another run or after a stream's work so far.
    pub fn run_after(&self, frame: Frame, earlier: impl Into<Marker>) -> Run {
        self.run_with(frame, RunOptions::new().after(earlier))
    }

    /// Resolves when the CUDA Graphs that runs so far have begun to record are ready. No run waits for
    /// one, so this is only for warming up: run each shape twice, and then await this.
    pub fn recorded(&self) -> Pending<()> {
        let recorders = self.0.recorders.clone();
        if recorders.is_idle() {
            return Pending::ready(Ok(()));
        }
        Pending::new(self.0.runtime.blocking(move |_| {
            recorders.wait();
            Ok(())
        }))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Program").field(self.plan()).finish()
    }
}
