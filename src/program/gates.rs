//! A run's gates, and the detection of deadlocks on them.
//!
//! Work can be held up by a gate that it does not follow in the graph: an earlier run keeps the
//! instance at that gate, or a budget has reordered the plan. Another tokio task may yet open the
//! gate, or the one that should open it may be the one that waits. Only a timeout tells the two
//! apart.

use std::fmt;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use fixedbitset::FixedBitSet;
use futures::FutureExt;
use futures_timer::Delay;

use super::gate_latch::{Blocker, GateLatch};
use super::loaded::LoadedProgram;
use super::run_state::RunState;
use crate::base::error::{Error, ErrorKind};
use crate::graph::Body;
use crate::runtime::reactor::Latch;

/// How long a checkpoint waits for a gate that only a budget has put before it. It is short, as
/// opening gates out of order is then a mistake.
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

/// What holds some work up. Empty if nothing does.
type Blockers = Vec<Blocker>;

/// A timeout on a wait for gates. It checks twice in each `limit`, and gives up when three checks
/// in a row find the same gates.
#[derive(Default)]
pub(super) struct GateWatch {
    timer: Option<Delay>,
    /// What the last check found.
    suspects: Blockers,
    /// How many checks in a row have found `suspects`.
    checks: u32,
}

impl GateWatch {
    /// Resolves to an error if the run waits for an instance, and each is kept by a run that waits for
    /// the user.
    pub fn poll_instance(
        &mut self,
        run_state: &RunState,
        context: &mut Context<'_>,
    ) -> Poll<Error> {
        if !run_state.program.waits_for_user() || run_state.has_instance() {
            return Poll::Pending;
        }
        let find = || {
            let holders = run_state.program.instances.ahead_of(run_state)?;
            holders.into_iter().map(|holder| holder.blocker()).collect()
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

    /// Resolves to an error if a checkpoint's own gates are open, and one that the budget added
    /// stays shut.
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
            (!has_own_gate_shut).then(|| shut.iter().map(GateLatch::blocker).collect())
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
            self.checks = if found == self.suspects { self.checks + 1 } else { 1 };
            self.suspects = found;
            let (graph, waited) = (&program.plan.0.graph, limit);
            let error = match (self.suspects.first(), self.checks) {
                (Some(&Blocker::Gate { op, .. }), 3..) => {
                    ErrorKind::Gated { gate: graph.op(op).name().to_owned(), waited, why }
                }
                (Some(&Blocker::Receiver { channel, .. }), 3..) => ErrorKind::Unreceived {
                    channel: graph.buffers.list[channel].name.to_string(),
                    waited,
                },
                _ => continue,
            };
            return Poll::Ready(error.into());
        }
    }
}

/// The gates ahead of a checkpoint, by op.
#[derive(Default)]
pub(super) struct CheckpointGates {
    /// The gates that the checkpoint follows in the user's graph.
    own: Vec<u32>,
    /// The gates that it follows only because of the plan's budget.
    imposed: Vec<u32>,
}

impl CheckpointGates {
    pub fn of(program: &LoadedProgram, segment: usize) -> Self {
        let plan = &*program.plan.0;
        if !program.has_gates || plan.options.budget.is_none() {
            return Self::default();
        }
        let (dag, schedule) = (&plan.graph.dag, &plan.schedule);
        // The copies that planning has added come after the user's ops.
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

/// The nodes from which `of` can be reached through nodes below `count`. `before` gives predecessors.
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
