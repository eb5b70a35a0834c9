//! Starts a job: on the caller's thread if nothing has to be compiled or allocated, and otherwise in its turn.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;

use super::cache::{Cache, Place};
use super::shape::Shape;
use super::{Job, Results};
use crate::base::device::Space;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::pending::Pending;
use crate::graph::Body;
use crate::plan::{Plan, PlanOptions, Resident};
use crate::program::bindings::Bindings;
use crate::program::{Program, RunOptions, turn};
use crate::runtime::Runtime;
use crate::runtime::marker::Marker;

/// The future of a submitted [`Job`]. The job goes on if this is dropped.
#[must_use = "the job goes on, but its results and its error are lost"]
pub struct Submitted {
    results: Pending<Results>,
    /// The job's end, or why it was refused at the call.
    pub(crate) end: Result<Marker>,
}

impl Submitted {
    /// Blocks until the job has ended.
    ///
    /// # Errors
    /// As for awaiting it.
    pub fn wait(self) -> Result<Results> {
        self.results.wait()
    }
}

impl Future for Submitted {
    type Output = Result<Results>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.results.poll_unpin(context)
    }
}

impl From<&Submitted> for Marker {
    fn from(submitted: &Submitted) -> Self {
        submitted.end.clone().unwrap_or(Self(None))
    }
}

impl fmt::Debug for Submitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submitted").finish_non_exhaustive()
    }
}

/// `stream` has a stream's number, and the end of its work so far.
pub(crate) fn submit(
    runtime: &Arc<Runtime>,
    cache: &Arc<Cache>,
    job: Job,
    stream: Option<(u64, Marker)>,
) -> Submitted {
    start(runtime, cache, job, stream).unwrap_or_else(|error| Submitted {
        results: Pending::ready(Err(error.clone())),
        end: Err(error),
    })
}

/// A shape that may never come again is not worth a search.
fn plan(runtime: &Runtime, job: &Job, is_hasty: bool) -> Result<Plan> {
    let options = PlanOptions::new()
        .card(runtime.backend().info().card.unwrap_or_default())
        .resident(Resident::Never);
    let options = PlanOptions {
        may_share_arena: false,
        effort: is_hasty.then_some(Duration::ZERO),
        ..options
    };
    job.plan_with(options)
}

fn start(
    runtime: &Arc<Runtime>,
    cache: &Arc<Cache>,
    mut job: Job,
    stream: Option<(u64, Marker)>,
) -> Result<Submitted> {
    runtime.reactor.ensure_open()?;
    job.check()?;
    let (graph, shared, (stream, after)) =
        (job.data.clone(), std::mem::take(&mut job.shared), stream.unzip());
    let hash = Shape::hash_of(&graph);
    let shape = hash.filter(|&it| cache.has_seen(it)).and_then(|_| Shape::of(&graph)).map(Arc::new);
    let place = Place { stream, buffers: shared.iter().map(|it| it.range.rect).collect() };
    let (known, program) = shape.as_ref().and_then(|shape| cache.take(shape, &place)).unzip();
    let plan = known.map_or_else(|| plan(runtime, &job, shape.is_none()), Ok)?;
    job.check_inputs(&plan.0)?;
    let may_load_library = || {
        shape.is_none()
            && graph.dag.node_weights().any(|op| matches!(op.body, Body::Raw(..) | Body::Loop(_)))
    };
    let program = match program.flatten() {
        None if !may_load_library() => Program::load_at_once(runtime, &plan).transpose()?,
        program => program,
    };
    // A program that is kept holds its arena, which a budget forbids.
    let (cache, keeps_program) = (cache.clone(), runtime.memory.budget(Space::Device).is_none());
    let remember = move |program: Program, end| match shape {
        Some(shape) => cache.keep(
            shape,
            program.plan().clone(),
            keeps_program.then_some((program, place, end)),
        ),
        None => hash.into_iter().for_each(|hash| cache.note(hash)),
    };

    if let Some((program, mut frame)) =
        program.as_ref().and_then(|it| Some((it.clone(), it.spare_frame()?)))
    {
        job.fill(&mut frame, shared)?;
        let run =
            program.run_with(frame, after.into_iter().fold(RunOptions::new(), RunOptions::after));
        let end = run.refusal().map_or(Ok(Marker::from(&run)), Err)?;
        remember(program, end.clone());
        return Ok(Submitted {
            results: Pending::new(async { Ok(Results::new(run.await?, graph)) }),
            end: Ok(end),
        });
    }

    // A later run could take a cached program's arena and then wait for this turn. So this loads its own.
    drop(program);
    let (own_runtime, tokio) = (runtime.clone(), tokio::runtime::Handle::try_current().ok());
    let (sender, receiver) = oneshot::channel();
    let end =
        turn::take(runtime, ("job", after), graph, None, shared, move |aliases, has_started| {
            let program = Program::load(vec![own_runtime], plan, Bindings::new()).wait()?;
            let mut frame = program.lazy_frame().wait()?;
            job.fill(&mut frame, aliases)?;
            let run = {
                let _for_async_host_tasks = tokio.as_ref().map(|it| it.enter());
                program.run(frame)
            };
            *has_started = run.refusal().is_none();
            _ = sender.send(Results::new(run.wait()?, job.data.clone()));
            remember(program, Marker(None));
            Ok(())
        })?;
    let ended = end.clone().ended();
    let results = async {
        ended.await?;
        receiver.await.map_err(|_| Error::from(ErrorKind::ShutDown))
    };
    Ok(Submitted { results: Pending::new(results), end: Ok(Marker(Some(end))) })
}
