//! Ranks inside one process. Each pair of sender and receiver has a queue of messages.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Weak};

use crate::base::lock::{Condvar, Mutex};

use crate::backend::StreamId;
use crate::backend::link::{Exchange, ID_BYTES, Link, Membership, aborted};
use crate::base::byte_rect::ByteRect;
use crate::base::error::{Error, FirstError, Result};
use crate::graph::{Pattern, Reduction};

static WORLDS: Mutex<BTreeMap<[u8; ID_BYTES], Weak<World>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct World {
    size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The ranks that have joined, and whether each is still there.
    ranks: BTreeMap<usize, bool>,
    /// By sender and receiver.
    mail: BTreeMap<(usize, usize), VecDeque<Arc<[u8]>>>,
}

struct Rank {
    world: Arc<World>,
    rank: usize,
    failure: FirstError,
}

pub(super) fn new_id() -> [u8; ID_BYTES] {
    static MADE: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    let mut id = [0; ID_BYTES];
    id[..8].copy_from_slice(&MADE.fetch_add(1, std::sync::atomic::Ordering::Relaxed).to_le_bytes());
    id[8..12].copy_from_slice(&std::process::id().to_le_bytes());
    id
}

/// Blocks until all have joined.
pub(super) fn join(member: Membership) -> Result<Arc<dyn Link>> {
    let Membership { id, rank, world: size, limit } = member;
    if id[8..12] != std::process::id().to_le_bytes() || id[12..] != [0; ID_BYTES - 12] {
        return Err(Error::invalid(
            "the id is of a GPU or of another process; ranks of the CPU share one process",
        ));
    }
    let mut worlds = WORLDS.lock();
    worlds.retain(|_, world| world.strong_count() > 0);
    let world = worlds
        .get(&id)
        .and_then(Weak::upgrade)
        .unwrap_or_else(|| Arc::new(World { size, ..World::default() }));
    worlds.insert(id, Arc::downgrade(&world));
    drop(worlds);
    let mut state = world.state.lock();
    if world.size != size || state.ranks.contains_key(&rank) {
        let problem = format!(
            "rank {rank} of {size} cannot join: the id is of {} ranks, and has {:?}",
            world.size,
            state.ranks.keys()
        );
        return Err(Error::invalid(problem));
    }
    state.ranks.insert(rank, true);
    world.changed.notify_all();
    world.changed.wait_while_for(&mut state, |state| state.ranks.len() < size, limit);
    if state.ranks.len() < size {
        state.ranks.remove(&rank);
        return Err(member.nobody_came());
    }
    drop(state);
    Ok(Arc::new(Rank { world, rank, failure: FirstError::default() }))
}

impl Rank {
    fn send(&self, to: usize, bytes: Arc<[u8]>) {
        self.world.state.lock().mail.entry((self.rank, to)).or_default().push_back(bytes);
        self.world.changed.notify_all();
    }

    fn receive(
        &self,
        from: usize,
        into: &mut [u8],
        combine: impl FnOnce(&mut [u8], &[u8]),
    ) -> Result<()> {
        let mut state = self.world.state.lock();
        let bytes = loop {
            self.failure.result()?;
            match state.mail.get_mut(&(from, self.rank)).and_then(VecDeque::pop_front) {
                Some(bytes) => break bytes,
                None if !state.ranks[&from] => {
                    return Err(aborted(format!("rank {from} has left")));
                }
                None => self.world.changed.wait(&mut state),
            }
        };
        drop(state);
        if bytes.len() != into.len() {
            return Err(aborted(format!(
                "rank {from} is in another collective; start runs in the same order on all"
            )));
        }
        combine(into, &bytes);
        Ok(())
    }

    fn leave(&self) {
        self.world.state.lock().ranks.insert(self.rank, false);
        self.world.changed.notify_all();
    }

    /// Every rank folds in the order of the ranks, so all get the same bits.
    fn reduce(&self, exchange: &Exchange, reduction: Reduction, into: &mut [u8]) -> Result<()> {
        (0..self.world.size).try_for_each(|from| {
            self.receive(from, into, |into, bytes| match exchange.collective.reducer {
                Some(reducer) if from > 0 => (reducer.fold)(reduction, into, bytes),
                _ => into.copy_from_slice(bytes),
            })
        })
    }

    unsafe fn exchange(&self, exchange: &Exchange) -> Result<()> {
        self.failure.result()?;
        let bytes = |it: ByteRect| {
            slice_from_raw_parts_mut(
                with_exposed_provenance_mut::<u8>(it.start as usize),
                it.bytes as usize,
            )
        };
        let (pattern, everyone) = (exchange.collective.pattern, 0..self.world.size);
        // SAFETY: the caller vouches for `from`. This slice ends before `to`, which may alias it, is borrowed.
        let sent = || unsafe { &*bytes(exchange.from) };
        match pattern {
            Pattern::Send { to } => {
                self.send(to, sent().into());
                return Ok(());
            }
            Pattern::ReduceScatter(_) => sent()
                .chunks(exchange.to.bytes as usize)
                .enumerate()
                .for_each(|(to, part)| self.send(to, part.into())),
            Pattern::Receive { .. } => {}
            Pattern::Broadcast { root } if root != self.rank => {}
            _ => {
                let shared = Arc::<[u8]>::from(sent());
                everyone.for_each(|to| self.send(to, shared.clone()));
            }
        }
        // SAFETY: the caller vouches for `to`, and no slice of `from` is left.
        let into = unsafe { &mut *bytes(exchange.to) };
        match pattern {
            Pattern::AllReduce(reduction) | Pattern::ReduceScatter(reduction) => {
                self.reduce(exchange, reduction, into)
            }
            Pattern::Broadcast { root: from } | Pattern::Receive { from } => {
                self.receive(from, into, <[u8]>::copy_from_slice)
            }
            _ => {
                let mut parts = into.chunks_mut(exchange.from.bytes as usize).enumerate();
                parts.try_for_each(|(from, part)| self.receive(from, part, <[u8]>::copy_from_slice))
            }
        }
    }
}

impl Link for Rank {
    unsafe fn issue(&self, _: StreamId, exchange: &Exchange) -> Result<()> {
        // SAFETY: the caller keeps both sides of the exchange valid until this call has returned.
        unsafe { self.exchange(exchange) }.inspect_err(|error| self.abort(error.clone()))
    }

    fn failure(&self) -> &FirstError {
        &self.failure
    }

    fn abort(&self, cause: Error) {
        self.failure.fail(cause);
        self.leave();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.leave();
    }
}
