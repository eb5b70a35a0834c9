//! Checks at load that the ranks' collectives match. Each rank gathers the lists of all, so all
//! find the same mismatch.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Ranks;
use crate::backend::link::{Exchange, aborted};
use crate::backend::{Command, Origin};

use crate::base::error::{Error, ErrorKind, Label, Name, Result};
use crate::graph::{Body, Collective, Op, Pattern};
use crate::runtime::reactor::Submission;

use crate::base::byte_rect::ByteRect;
use crate::plan::Planned;

/// How much of its list each rank sends at a time.
pub(super) const PIECE_BYTES: usize = 2048;
/// No rank's list is longer. A greater length must be the data of some other collective.
const MAX_BYTES: u64 = 1 << 28;

/// One collective of a plan, as other ranks are told of it.
#[derive(Serialize, Deserialize)]
struct Call {
    op: String,
    pattern: Pattern,
    /// The elements that it sends and receives, and their type.
    counts: [u64; 2],
    element: String,
}

/// What one rank tells the others.
#[derive(Serialize, Deserialize)]
struct Proposal {
    /// The rank's collectives in order, or why it could not load.
    calls: Result<Vec<Call>, String>,
    can_replay: bool,
    in_flight: usize,
}

/// One rank's part in the check. It has a place in the order of the communicator's work, and aborts
/// the communicator if it is dropped before it has met the other ranks.
pub(crate) struct Agreement {
    pub ranks: Arc<Ranks>,
    earlier: Option<Arc<Submission>>,
    /// Held until this is dropped, so that later work of the communicator waits.
    own: Arc<Submission>,
    has_met: bool,
}

impl Agreement {
    pub fn enlist(ranks: Arc<Ranks>) -> Self {
        let own = Submission::new(&ranks.runtime.reactor, Arc::default(), false, ());
        let earlier = {
            let _order = ranks.runtime.order.lock();
            ranks.enlist(&own, &own)
        };
        Self { ranks, earlier, own, has_met: false }
    }

    /// Meets the other ranks, whether or not this one could load. `loaded` and the result say
    /// whether collectives can be replayed, which NCCL needs of all ranks or of none. Blocks.
    pub fn reach(mut self, plan: &Planned, loaded: Result<bool>) -> Result<bool> {
        let watchdog = self.ranks.watchdog();
        while self.earlier.as_ref().is_some_and(|earlier| !earlier.has_ended()) {
            self.ranks.link.failure().result()?;
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(watchdog);
        let ops = plan.schedule.steps.iter().map(|step| plan.graph.op(step.op));
        let calls = || {
            ops.filter_map(|op| self.call(op).map_err(|error| error.in_op(&op.label)).transpose())
        };
        let own = loaded.clone().and_then(|_| calls().collect::<Result<Vec<_>>>());
        let refusal = own.as_ref().err().cloned();
        let proposal = Proposal {
            calls: own.map_err(|error| error.to_string()),
            can_replay: loaded.unwrap_or(false),
            in_flight: plan.options.in_flight,
        };
        let all = self.gather(&proposal).map_err(|error| refusal.clone().unwrap_or(error))?;
        self.has_met = true;
        refusal.map_or(Ok(()), Err)?;
        let lists = all.iter().enumerate().map(|(rank, it)| {
            it.calls
                .as_deref()
                .map_err(|why| format!("rank {rank} could not load its program: {why}"))
        });
        let matched = lists.collect::<Result<Vec<_>, _>>().and_then(pair_off);
        matched.map_err(|problem| ErrorKind::Disagreement { problem })?;
        Ok(all.iter().all(|it| it.can_replay && it.in_flight == proposal.in_flight))
    }

    /// Describes the op if it is a collective. Fails if it does not suit this rank or the number of
    /// ranks.
    fn call(&self, op: &Op) -> Result<Option<Call>> {
        let (Body::Collective(Collective { pattern, .. }), [first, ..]) =
            (&op.body, &op.accesses[..])
        else {
            return Ok(None);
        };
        let (rank, world) = (self.ranks.member.rank, self.ranks.member.world);
        let counts = [first, &op.accesses[op.accesses.len() - 1]].map(|it| it.count().max());
        let problem = match (*pattern, counts) {
            (Pattern::AllGather, [part, all]) | (Pattern::ReduceScatter(_), [all, part])
                if part.checked_mul(world as u64) != Some(all) =>
            {
                let (first, second) =
                    (format!("{all} elements"), format!("{part} for each of {world} ranks"));
                return Err(ErrorKind::ShapeMismatch { first, second }.into());
            }
            (
                Pattern::Broadcast { root: other }
                | Pattern::Send { to: other }
                | Pattern::Receive { from: other },
                _,
            ) if other >= world => format!("there is no rank {other} of {world}"),
            (Pattern::Send { to: other } | Pattern::Receive { from: other }, _)
                if other == rank =>
            {
                format!("rank {rank} is this one; use a copy")
            }
            _ => {
                return Ok(Some(Call {
                    op: op.name().to_owned(),
                    pattern: *pattern,
                    counts,
                    element: format!("{:?}", first.element),
                }));
            }
        };
        Err(Error::invalid(problem))
    }

    fn gather(&self, own: &Proposal) -> Result<Vec<Proposal>> {
        let out_of_step = || {
            aborted("another rank was not loading; load and run in the same order on all".into())
        };
        let mut text =
            serde_json::to_vec(own).map_err(|error| Error::invalid(error.to_string()))?;
        let lengths = bytemuck::pod_collect_to_vec::<u8, u64>(
            &self.all_gather(&(text.len() as u64).to_ne_bytes())?,
        );
        let longest = lengths
            .into_iter()
            .max()
            .filter(|&longest| longest <= MAX_BYTES)
            .ok_or_else(out_of_step)?;
        text.resize(text.len().max(longest as usize), b' ');
        let mut all = vec![Vec::new(); self.ranks.member.world];
        for piece in text.chunks(PIECE_BYTES) {
            all.iter_mut()
                .zip(self.all_gather(piece)?.chunks(piece.len()))
                .for_each(|(text, piece)| text.extend(piece));
        }
        all.iter().map(|text| serde_json::from_slice(text).map_err(|_| out_of_step())).collect()
    }

    fn all_gather(&self, own: &[u8]) -> Result<Vec<u8>> {
        let (Ranks { runtime, link, member, scratch: [host, device], .. }, len) =
            (&*self.ranks, own.len() as u64);
        let queue = runtime.reactor.take_stream()?;
        let parts = |start: u64| {
            [ByteRect::line(start, len), ByteRect::line(start + len, len * member.world as u64)]
        };
        let ([host_own, host_all], [from, to]) = (parts(host.address), parts(device.address));
        let exchange = Exchange {
            collective: Collective { pattern: Pattern::AllGather, reducer: None },
            from,
            to,
            element_bytes: 1,
        };
        let (first_error, op) =
            (&Arc::default(), &Label { name: Name::Fixed("agreement"), location: None });
        let (origin, _watchdog) =
            (Origin { first_error, op, priority: 0, is_early: false }, self.ranks.watchdog());
        let commands = [
            Command::copy(host_own, from),
            Command::Collective(link.clone(), exchange),
            Command::copy(to, host_all),
        ];
        // SAFETY: only the load whose place in the order has come uses the scratch memory. That is
        // kept until the stream has been synchronised, or leaked if synchronising fails.
        let enqueued = unsafe {
            (&mut *host.host_bytes())[..own.len()].copy_from_slice(own);
            commands
                .into_iter()
                .try_for_each(|command| runtime.backend().enqueue(queue.id, command, origin))
        };
        if let Err(error) = runtime.backend().synchronize(queue.id) {
            std::mem::forget(self.ranks.clone());
            return Err(error);
        }
        link.failure().result().and(enqueued).and(first_error.result())?;
        // SAFETY: the stream has been synchronised, so the device no longer writes the scratch memory.
        Ok(unsafe { &*host.host_bytes() }[own.len()..][..to.bytes as usize].to_vec())
    }
}

impl Drop for Agreement {
    fn drop(&mut self) {
        if !self.has_met {
            self.ranks.link.abort(aborted("a load ended before it had met the other ranks".into()));
        }
        self.own.go();
    }
}

/// Checks that all ranks can get through their lists. A send blocks until its receive, as NCCL's may.
fn pair_off(mut lists: Vec<&[Call]>) -> Result<(), String> {
    while let Some(first) = lists.iter().position(|list| !list.is_empty()) {
        let pattern = |rank: usize| lists[rank].first().map(|call| call.pattern);
        let partners = |rank: usize| match pattern(rank) {
            Some(Pattern::Send { to: other } | Pattern::Receive { from: other }) => {
                vec![rank, other]
            }
            _ => (0..lists.len()).collect(),
        };
        let fits = |rank: usize, other: usize| {
            let (Some(ours), Some(theirs)) = (lists[rank].first(), lists[other].first()) else {
                return false;
            };
            let wanted = match ours.pattern {
                Pattern::Send { .. } if other != rank => Pattern::Receive { from: rank },
                Pattern::Receive { .. } if other != rank => Pattern::Send { to: rank },
                same => same,
            };
            (wanted, ours.counts, &ours.element) == (theirs.pattern, theirs.counts, &theirs.element)
        };
        let misfit = |rank: usize| partners(rank).into_iter().find(|&other| !fits(rank, other));
        match (first..lists.len()).find(|&rank| misfit(rank).is_none()) {
            Some(rank) => {
                partners(rank).into_iter().for_each(|rank| lists[rank] = &lists[rank][1..])
            }
            None => {
                let describe = |rank: usize| match lists[rank].first() {
                    Some(Call { op, pattern, counts, element }) => {
                        format!("rank {rank} comes to `{op}`, {pattern} of {} {element}", counts[0])
                    }
                    None => format!("rank {rank} has no more collectives"),
                };
                return Err(format!(
                    "{}, while {}",
                    describe(first),
                    describe(misfit(first).unwrap_or(first))
                ));
            }
        }
    }
    Ok(())
}
