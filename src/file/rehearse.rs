//! Runs a graph file's plan, with real copies and a stand-in for every other op.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::lock::{Mutex, rank};
use futures::StreamExt;
use hmac_sha256::Hash as Sha256;

use super::{GraphFile, stand_in};
use crate::base::bytes::Bytes;
use crate::base::device::Space;
use crate::base::error::Result;
use crate::base::pending::block_on;
use crate::executor::Executor;
use crate::graph::{Body, Buffer, Storage, View, Window};
use crate::plan::{Plan, PlanOptions};
use crate::program::frame::Frame;
use crate::program::{Progress, RunOptions};

/// The result of [`GraphFile::rehearse`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rehearsal {
    /// The plan that ran: the one that [`GraphFile::plan`] gives for the same options.
    pub plan: Plan,
    /// A hash, in hexadecimal, of the outputs and of the host buffers that were written. It is the
    /// same on every back end and with all options.
    pub digest: String,
    /// The most device memory that the executor has had in use at once, since it was opened.
    pub peak: Bytes,
    /// How long the run took, with the upload of its inputs and the download of its outputs.
    pub elapsed: Duration,
}

impl GraphFile {
    /// Plans the graph and runs it once, on seeded inputs. Copies are real. Every other op gets a
    /// stand-in, which mixes all that it reads into all that it writes and lasts at least its cost.
    ///
    /// The call blocks, and only one rehearsal runs at a time in a process.
    ///
    /// ```
    /// use overlane::{Executor, GraphFile, PlanOptions};
    ///
    /// let file = GraphFile::parse(br#"{
    ///     "buffers": [{"name": "y", "bytes": 100, "kind": "output"}],
    ///     "ops": [{"name": "f", "writes": ["y"]}]
    /// }"#)?;
    /// let rehearsal = file.rehearse(&Executor::new()?, PlanOptions::new())?;
    /// assert_eq!(rehearsal.peak, rehearsal.plan.memory().device);
    /// # Ok::<(), overlane::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`](crate::ErrorKind::Invalid) if an op costs more than a minute, and any
    /// error of planning, loading or running.
    pub fn rehearse(&self, executor: &Executor, options: PlanOptions) -> Result<Rehearsal> {
        self.rehearse_watched(executor, options, None)
    }

    /// Like [`rehearse`](Self::rehearse), but calls `watch` as ops complete. Reporting progress
    /// adds a few microseconds to each op.
    ///
    /// # Errors
    /// As for [`rehearse`](Self::rehearse).
    pub fn rehearse_with_progress(
        &self,
        executor: &Executor,
        options: PlanOptions,
        mut watch: impl FnMut(Progress),
    ) -> Result<Rehearsal> {
        self.rehearse_watched(executor, options, Some(&mut watch))
    }

    fn rehearse_watched(
        &self,
        executor: &Executor,
        options: PlanOptions,
        watch: Option<&mut dyn FnMut(Progress)>,
    ) -> Result<Rehearsal> {
        // All stand-ins keep their running sums in one global table.
        static ONE_AT_A_TIME: Mutex<(), { rank::REHEARSAL }> = Mutex::new(());
        let plan = self.plan(options)?;
        let program = executor.load(with_stand_ins(&plan)?).wait()?;
        let mut frame = program.frame().wait()?;
        self.seed(&mut frame)?;
        let (frame, elapsed) = {
            let (_guard, start) = (ONE_AT_A_TIME.lock(), Instant::now());
            let run = program.run_with(frame, RunOptions::new().progress(watch.is_some()));
            if let Some(watch) = watch {
                block_on(run.progress()?.map(watch).collect::<()>());
            }
            (run.wait()?, start.elapsed())
        };
        let mut hash = Sha256::new();
        for &result in self.results.iter() {
            hash.update((result.len() as u64).to_le_bytes());
            hash.update(frame.get(result)?);
        }
        let digest = hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        let peak = executor.tracker().total(Space::Device).peak_bytes;
        Ok(Rehearsal { plan, digest, peak, elapsed })
    }

    /// Fills every host buffer with pseudo-random bytes, seeded by the buffer's name.
    fn seed(&self, frame: &mut Frame) -> Result<()> {
        for info in self.graph.buffers.list.iter().filter(|info| info.storage == Storage::Frame) {
            let buffer = Buffer {
                view: View::new(info.key, Window::whole(info.len.clone().into())),
                in_frame: None,
            };
            stand_in::fill(frame.get_mut(buffer)?, &mut stand_in::key_of(&info.name));
        }
        Ok(())
    }
}

/// A copy of the plan whose ops have stand-ins as code. Made only here, so that plain planning does
/// not pay for it.
fn with_stand_ins(plan: &Plan) -> Result<Plan> {
    let mut planned = (*plan.0).clone();
    let dag = &mut Arc::make_mut(&mut planned.graph).dag;
    for step in &planned.schedule.steps {
        let op = &mut dag[petgraph::graph::NodeIndex::new(step.op as usize)];
        let needs_code = match op.body {
            Body::Raw(..) => true,
            Body::Barrier => !op.accesses.is_empty() || op.cost_us > Some(0.0),
            _ => false,
        };
        if needs_code {
            op.body = stand_in::body(op, step.lane)?;
        }
    }
    Ok(Plan(Arc::new(planned)))
}
