//! A run's gates, and the watch for waits on a gate that the waiting work does not follow.
//!
//! Such a gate may yet be opened by another task, or its holder may be the very one that waits. Only
//! time tells the two apart.

use std::fmt;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use fixedbitset::FixedBitSet;
use futures::FutureExt;
use futures_timer::Delay;

use super::gate_latch::GateLatch;
use super::loaded::LoadedProgram;
use super::run_state::RunState;
use crate::base::error::{Error, ErrorKind};
use crate::graph::Body;
use crate::runtime::reactor::Latch;

/// For a gate that only a budget has put in the way. Opening gates out of order is a mistake then.
const BUDGET_PATIENCE: Duration = Duration::from_secs(1);

/// A shut gate of one run. Dropping it unopened cancels that run.
#[must_use = "dropping a gate cancels its run"]
pub struct Gate {
    pub(super) latch: Arc<Latch>,
    pub(super) run_state: Weak<RunState>,
}

impl Gate {
    /// Lets the gate's successors go.
    pub fn open(self) {
        self.latch.open();
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if self.latch.submission().is_some() {
            self.latch
                .fail(|| ErrorKind::Cancelled { reason: "a gate was dropped unopened" }.into());
            self.run_state
                .upgrade()
                .filter(|it| it.first_error.has_failed())
                .inspect(|it| it.interrupt());
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}

/// The shut gates, by op, that keep some work from going on. Empty if none does.
type Blockers = Vec<GateLatch>;

/// Looks twice in each `limit`, and gives up when three looks in a row find the same gates.
#[derive(Default)]
pub(super) struct GateWatch {
    timer: Option<Delay>,
    suspects: Blockers,
    checks: u32,
}

impl GateWatch {
    /// Resolves if the run waits for an instance, and every instance stays with a run at a shut gate.
    pub fn poll_instance(
        &mut self,
        run_state: &RunState,
        context: &mut Context<'_>,
    ) -> Poll<Error> {
        if !run_state.program.has_gates || run_state.has_instance() {
            return Poll::Pending;
        }
        let find = || {
            let holders = run_state.program.instances.ahead_of(run_state)?;
            holders.into_iter().map(|holder| holder.reached_gate()).collect()
        };
        let why = "at which an earlier run holds the arena; open that gate, or raise `in_flight` or `stall_limit`";
        self.poll(
            &run_state.program,
            run_state.program.plan.0.options.stall_limit,
            why,
            find,
            context,
        )
    }

    /// Resolves if a checkpoint's own gates are open, and one that the budget has added stays shut.
    pub fn poll_budget(
        &mut self,
        run_state: &RunState,
        gates: &CheckpointGates,
        context: &mut Context<'_>,
    ) -> Poll<Error> {
        if gates.imposed.is_empty() {
            return Poll::Pending;
        }
        let find = || {
            let mut shut = run_state.gates();
            shut.retain(|gate| gate.latch.submission().is_some());
            let has_own_gate_shut = shut.iter().any(|gate| gates.own.contains(&gate.op));
            shut.retain(|gate| gates.imposed.contains(&gate.op));
            (!has_own_gate_shut).then_some(shut)
        };
        let why = "whose ops the plan's budget has put first; open gates in the order of adding, or raise the budget";
        self.poll(&run_state.program, BUDGET_PATIENCE, why, find, context)
    }

    fn poll(
        &mut self,
        program: &LoadedProgram,
        limit: Duration,
        why: &'static str,
        find: impl Fn() -> Option<Blockers>,
        context: &mut Context<'_>,
    ) -> Poll<Error> {
        loop {
            ready!(self.timer.get_or_insert_with(|| Delay::new(limit / 2)).poll_unpin(context));
            self.timer = None;
            let found = find().unwrap_or_default();
            let address = |gate: &GateLatch| Arc::as_ptr(&gate.latch);
            let is_same = found.iter().map(address).eq(self.suspects.iter().map(address));
            self.checks = if is_same { self.checks + 1 } else { 1 };
            self.suspects = found;
            if let (Some(GateLatch { op, .. }), 3..) = (self.suspects.first(), self.checks) {
                let gate = program.plan.0.graph.op(*op).name().to_owned();
                return Poll::Ready(ErrorKind::Gated { gate, waited: limit, why }.into());
            }
        }
    }
}

/// The gates ahead of a checkpoint, by op.
#[derive(Default)]
pub(super) struct CheckpointGates {
    /// Those that it follows in the graph.
    own: Vec<u32>,
    /// Those that it follows only in the plan.
    imposed: Vec<u32>,
}

impl CheckpointGates {
    pub fn of(program: &LoadedProgram, segment: usize) -> Self {
        let plan = &*program.plan.0;
        if !program.has_gates || plan.options.budget.is_none() {
            return Self::default();
        }
        let (dag, schedule) = (&plan.graph.dag, &plan.schedule);
        let own_ops = dag.node_count() - schedule.transfers - schedule.spills.copies;
        let in_graph = ancestors(program.steps(segment)[0].op as usize, own_ops, |op| {
            let before = dag.neighbors_directed((op as u32).into(), petgraph::Incoming);
            before.map(|earlier| earlier.index())
        });
        let in_plan = ancestors(segment, schedule.segments.len(), |segment| {
            schedule.segments[segment].after.iter().map(|&earlier| earlier as usize)
        });
        let gates = in_plan.ones().filter(|&it| matches!(program.first_op(it).body, Body::Gate));
        let gates = gates.map(|segment| program.steps(segment)[0].op);
        let (own, imposed) = gates.partition(|&op| in_graph.contains(op as usize));
        Self { own, imposed }
    }
}

/// Among the numbers below `count`.
fn ancestors<I: Iterator<Item = usize>>(
    of: usize,
    count: usize,
    before: impl Fn(usize) -> I,
) -> FixedBitSet {
    let (mut found, mut left) = (FixedBitSet::with_capacity(count), vec![of]);
    while let Some(next) = left.pop() {
        left.extend(before(next).filter(|&earlier| earlier < count && !found.put(earlier)));
    }
    found
}
