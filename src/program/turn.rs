//! Gives runs that cannot start yet their place on lasting buffers: the chunks of `map_chunks`, or a job
//! whose program has still to be loaded.
//!
//! One submission claims the buffers at the call, and starts the runs when its turn has come. They are
//! bound to aliases of the buffers, so they are ordered among themselves and by nothing else.

use std::sync::Arc;

use foldhash::HashMap;

use crate::base::error::{FirstError, Name, Result};
use crate::graph::{Footprint, GraphData, Length, Topology, usage};
use crate::program::bindings::Bound;
use crate::runtime::Runtime;
use crate::runtime::lasting::{BufferRange, Caller, Claims, Effect, Follows, Scope};
use crate::runtime::marker::Marker;
use crate::runtime::reactor::{Ending, Latch, Pace, Start, Submission, Work};

/// The work that does all the runs, within its `start`.
struct Turn<F> {
    /// Gets the aliases, and a flag to set before the first run starts.
    run_all: Option<F>,
    has_started: bool,
    graph: Arc<GraphData>,
    /// The graph's ops in topological order.
    order: Vec<u32>,
    /// The length that differs between the runs.
    items: Option<Length>,
    shared: Vec<Bound>,
    claims: Arc<Claims>,
    /// Holds the submission that the caller awaits, until this work has finished.
    end: Arc<Latch>,
}

/// Claims the `shared` buffers and submits `run_all`. Returns a submission that ends after the
/// last run.
pub(crate) fn take(
    runtime: &Arc<Runtime>,
    (name, after): (&'static str, Option<Marker>),
    graph: Arc<GraphData>,
    items: Option<Length>,
    mut shared: Vec<Bound>,
    run_all: impl FnOnce(Vec<Bound>, &mut bool) -> Result<()> + Send + 'static,
) -> Result<Arc<Submission>> {
    runtime.reactor.ensure_open()?;
    let order = Topology::new(&graph.dag)?.order;
    let usage = usage::analyse(&graph, &order)?;
    for bound in &shared {
        graph.buffers.buffer(bound.slot)?;
        runtime.ensure_owns(&bound.range.memory.runtime, "buffer")?;
    }
    shared.retain(|bound| usage[bound.slot.index()].used);

    let in_order = runtime.order.lock();
    let claims = Arc::new(Claims::checked(shared.iter().map(|it| it.claim(&usage)).collect())?);
    let first_error = Arc::<FirstError>::default();
    let last = Submission::empty(&runtime.reactor, first_error.clone());
    // The runs have yet to allocate. Like a gate, the latch keeps a budget from waiting for
    // memory that is held by work ordered after them.
    let end = Latch::new(&last);
    let turn = Turn {
        run_all: Some(run_all),
        has_started: false,
        graph,
        order,
        items,
        shared,
        claims: claims.clone(),
        end,
    };
    let first = Submission::new(&runtime.reactor, first_error, false, turn);
    after.and_then(|marker| marker.0).inspect(|earlier| first.follow(earlier));
    last.follow(&first);
    claims.enlist_whole([&first, &last], Follows::AllOfIt, &Caller::Job(Name::Fixed(name)));
    drop((in_order, claims));
    last.go();
    first.go();
    Ok(last)
}

impl<F> Turn<F> {
    fn aliases(&self) -> Vec<Bound> {
        let mut by_memory = HashMap::default();
        Vec::from_iter(self.shared.iter().map(|Bound { slot, range }| {
            // SAFETY: only those runs get the alias. They happen within `start`, which is this
            // submission's turn on `part`, and the claims come from the same graph.
            let new_alias = || unsafe { range.alias() };
            let alias = by_memory.entry(Arc::as_ptr(&range.memory)).or_insert_with(new_alias);
            let range = BufferRange { rect: range.rect, is_whole: range.is_whole, ..alias.clone() };
            Bound { slot: *slot, range }
        }))
    }

    /// A safe bound for all runs: none needs or writes more than the longest does, and each overwrites at
    /// least what a run of one item does.
    fn footprints(&self, scope: Scope) -> Vec<Footprint> {
        let parameters = &self.graph.buffers.parameters;
        let longest = Vec::from_iter(parameters.iter().map(|it| it.default.unwrap_or(0)));
        let mut shortest = longest.clone();
        self.items.inspect(|items| shortest[items.0.key.index()] = 1);
        let [mut longest, mut shortest] = [longest, shortest].map(|parameters| {
            let ops =
                self.order.iter().copied().filter(|_| scope == Scope::All || self.has_started);
            let is_shared = |buffer| self.shared.iter().any(|it| it.slot.index() == buffer);
            self.graph.footprints(ops, &parameters, &is_shared)
        });
        let footprint = |slot: usize| Footprint {
            overwrites: shortest.remove(&slot).unwrap_or_default().overwrites,
            ..longest.remove(&slot).unwrap_or_default()
        };
        self.shared.iter().map(|bound| bound.slot.index()).map(footprint).collect()
    }
}

impl<F: FnOnce(Vec<Bound>, &mut bool) -> Result<()> + Send> Work for Turn<F> {
    fn pace(&self) -> Pace {
        Pace::Slow
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        if !self.claims.may_start(start, Effect::Seen, |scope| self.footprints(scope))? {
            return Ok(());
        }
        let aliases = self.aliases();
        self.run_all.take().map_or(Ok(()), |run| run(aliases, &mut self.has_started))
    }

    fn finish(self: Box<Self>, ending: Ending<'_>) {
        self.claims.settle(ending.first_error, |scope| self.footprints(scope));
        self.end.open_into(ending.ready);
    }
}
