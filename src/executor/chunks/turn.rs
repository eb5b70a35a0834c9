//! Orders all chunks of a `map_chunks` call as one piece of work on the lasting buffers they share.
//!
//! One submission claims those buffers at the call, and runs the chunks when its turn has come. The
//! chunks are bound to aliases of the buffers, so they are ordered among themselves and by nothing
//! else.

use std::sync::Arc;

use foldhash::HashMap;

use crate::base::error::{FirstError, Name, Result};
use crate::graph::{Footprint, GraphData, Length, Topology, usage};
use crate::program::bindings::{Bindings, Bound};
use crate::runtime::Runtime;
use crate::runtime::lasting::{BufferRange, Caller, Claims, Effect, Follows, Scope};
use crate::runtime::reactor::{Ending, Latch, Pace, Start, Submission, Work};

/// The work that runs all chunks, within its `start`.
struct Turn<F> {
    /// Gets the aliases, and a flag to set before the first chunk starts.
    run_chunks: Option<F>,
    has_started: bool,
    graph: Arc<GraphData>,
    /// The graph's ops in topological order.
    order: Vec<u32>,
    items: Length,
    shared: Vec<Bound>,
    claims: Arc<Claims>,
    /// Holds the submission that the caller awaits, until this work has finished.
    end: Arc<Latch>,
}

/// Claims the `shared` buffers and submits `run_chunks`. Returns a submission that ends after the
/// last chunk.
pub(super) fn take(
    runtime: &Arc<Runtime>,
    graph: Arc<GraphData>,
    items: Length,
    mut shared: Vec<Bound>,
    run_chunks: impl FnOnce(Bindings, &mut bool) -> Result<()> + Send + 'static,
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
    // The chunks have yet to allocate. Like a gate, the latch keeps a budget from waiting for
    // memory that is held by work ordered after them.
    let end = Latch::new(&last);
    let turn = Turn {
        run_chunks: Some(run_chunks),
        has_started: false,
        graph,
        order,
        items,
        shared,
        claims: claims.clone(),
        end,
    };
    let first = Submission::new(&runtime.reactor, first_error, false, turn);
    last.follow(&first);
    claims.enlist_whole([&first, &last], Follows::AllOfIt, &Caller::Job(Name::Fixed("map_chunks")));
    drop((in_order, claims));
    last.go();
    first.go();
    Ok(last)
}

impl<F> Turn<F> {
    fn aliases(&self) -> Bindings {
        let mut by_memory = HashMap::default();
        Bindings::of(self.shared.iter().map(|Bound { slot, range }| {
            // SAFETY: only the chunks get the alias. They run within `start`, which is this
            // submission's turn on `part`, and the claims come from the same graph.
            let new_alias = || unsafe { range.alias() };
            let alias = by_memory.entry(Arc::as_ptr(&range.memory)).or_insert_with(new_alias);
            let range = BufferRange { rect: range.rect, is_whole: range.is_whole, ..alias.clone() };
            Bound { slot: *slot, range }
        }))
    }

    /// A safe bound for all chunks: none needs or writes more than the longest chunk does, and each
    /// overwrites at least what a chunk of one item does.
    fn footprints(&self, scope: Scope) -> Vec<Footprint> {
        let parameters = &self.graph.buffers.parameters;
        let longest = Vec::from_iter(parameters.iter().map(|it| it.default.unwrap_or(0)));
        let mut shortest = longest.clone();
        shortest[self.items.0.key.index()] = 1;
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

impl<F: FnOnce(Bindings, &mut bool) -> Result<()> + Send> Work for Turn<F> {
    fn pace(&self) -> Pace {
        Pace::Slow
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        if !self.claims.may_start(start, Effect::Seen, |scope| self.footprints(scope))? {
            return Ok(());
        }
        let aliases = self.aliases();
        self.run_chunks.take().map_or(Ok(()), |run| run(aliases, &mut self.has_started))
    }

    fn finish(self: Box<Self>, ending: Ending<'_>) {
        self.claims.settle(ending.first_error, |scope| self.footprints(scope));
        self.end.open_into(ending.ready);
    }
}
