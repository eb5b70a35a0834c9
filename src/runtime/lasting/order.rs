//! Gives work its place among the earlier work on the same bytes of lasting buffers.
//!
//! 1. A part of the work starts after each earlier part that it conflicts with.
//! 2. The work ends after all work that it conflicts with. So poison changes in the order of the calls,
//!    and work that has used the results of a run which fails later on fails too.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;
use smallvec::SmallVec;

use super::history::{Caller, User};
use super::{Claims, Spans};
use crate::runtime::reactor::Submission;

/// Bytes of one claim that some ops read, or else may write.
pub(crate) struct Touch {
    /// An index into the work's claims.
    pub claim: usize,
    /// From the start of the claim.
    pub offsets: Spans,
    pub writes: bool,
}

/// Ops that wait for earlier work together, from the start of `first` to the end of `last`.
pub(crate) struct Part<'a> {
    /// Still held.
    pub first: &'a Arc<Submission>,
    pub last: &'a Arc<Submission>,
    pub touches: Arc<[Touch]>,
}

/// How much of some earlier work a conflicting part waits for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Follows {
    ItsParts,
    AllOfIt,
}

/// Earlier work that was in flight when a part that conflicts with it was called.
pub(crate) struct Conflict {
    /// An index into the parts.
    pub part: usize,
    /// An index into the claims.
    pub claim: usize,
    pub user: Arc<User>,
}

/// What work keeps of its place in the order.
pub(super) struct Place {
    touches: SmallVec<[Arc<[Touch]>; 1]>,
    /// One part of each piece of earlier work that it conflicts with.
    earlier: SmallVec<[Arc<User>; 1]>,
}

/// All that a part writes in one buffer, and one of its claims on that buffer.
struct Write {
    part: usize,
    claim: usize,
    addresses: Spans,
}

impl Claims {
    /// Orders the work, which ends with `end`, after all earlier work that conflicts with it, and
    /// records it in each buffer's history. `end` is still held.
    pub fn enlist(
        self: &Arc<Self>,
        parts: &[Part<'_>],
        end: &Arc<Submission>,
        follows: Follows,
        caller: &Caller,
    ) -> Vec<Conflict> {
        let mut writes = self.writes(parts);
        let conflicts = self.conflicts(parts, &mut writes);
        for Conflict { part, user, .. } in &conflicts {
            parts[*part].first.follow(user.awaited(follows));
        }
        let mut earlier = SmallVec::<[_; 1]>::from_iter(conflicts.iter().map(|it| it.user.clone()));
        earlier.sort_unstable_by_key(|user| Arc::as_ptr(&user.end));
        earlier.dedup_by_key(|user| Arc::as_ptr(&user.end));
        // Following the end itself orders the two ends already.
        let is_implied = |user: &User| Arc::ptr_eq(user.awaited(follows), &user.end);
        earlier.iter().filter(|it| !is_implied(it)).for_each(|it| end.end_after(&it.end));
        let touches = parts.iter().map(|part| part.touches.clone()).collect();
        _ = self.place.set(Place { touches, earlier });

        let users = SmallVec::<[_; 1]>::from_iter(parts.iter().map(|part| {
            let (part, end, claims) = (part.last.clone(), end.clone(), Arc::downgrade(self));
            Arc::new(User { part, end, claims, caller: caller.clone() })
        }));
        for Write { part, claim, addresses } in writes {
            self.list[claim].memory.history.lock().add_write(addresses, users[part].clone());
        }
        for (part, touch) in reads(parts) {
            let mut history = self.list[touch.claim].memory.history.lock();
            history.add_read(self.touched(touch).collect(), users[part].clone());
        }
        let written = self.list.iter().filter(|claim| claim.mode.writes());
        written.for_each(|claim| claim.memory.note_write(claim.sides_after));
        conflicts
    }

    /// As [`enlist`](Self::enlist), for work in one part that uses every claimed byte.
    pub fn enlist_whole(
        self: &Arc<Self>,
        [first, last]: [&Arc<Submission>; 2],
        follows: Follows,
        caller: &Caller,
    ) {
        let claims = self.list.iter().enumerate();
        let touches = claims.map(|(at, claim)| Touch {
            claim: at,
            offsets: (0..claim.rect().bytes).into(),
            writes: claim.mode.writes(),
        });
        if !self.list.is_empty() {
            self.enlist(&[Part { first, last, touches: touches.collect() }], last, follows, caller);
        }
    }

    fn touched<'a>(&self, touch: &'a Touch) -> impl Iterator<Item = Range<u64>> + use<'a> {
        touch.offsets.shifted(self.list[touch.claim].rect().start)
    }

    /// Many slots can be ranges of one buffer, and its history gets a single write for them.
    fn writes(&self, parts: &[Part<'_>]) -> SmallVec<[Write; 2]> {
        let (mut all, memory) =
            (SmallVec::new(), |touch: &Touch| Arc::as_ptr(&self.list[touch.claim].memory));
        for (part, Part { touches, .. }) in parts.iter().enumerate() {
            let written = touches.iter().filter(|it| it.writes && !it.offsets.is_empty());
            let mut written = SmallVec::<[_; 8]>::from_iter(written);
            written.sort_unstable_by_key(|touch| memory(touch));
            all.extend(written.chunk_by(|a, b| memory(a) == memory(b)).map(|touches| Write {
                part,
                claim: touches[0].claim,
                addresses: touches.iter().flat_map(|touch| self.touched(touch)).collect(),
            }));
        }
        all
    }

    /// Each earlier part once for each of `parts`. A write to a crowded buffer is widened to all of it.
    fn conflicts(&self, parts: &[Part<'_>], writes: &mut [Write]) -> Vec<Conflict> {
        let mut found = Vec::new();
        for &mut Write { part, claim, ref mut addresses } in writes {
            let mut history = self.list[claim].memory.history.lock();
            history.prune();
            if history.is_crowded() {
                *addresses = (0..u64::MAX).into();
            }
            let users = history.conflicts(addresses, true).cloned();
            found.extend(users.map(|user| Conflict { part, claim, user }));
        }
        for (part, touch @ &Touch { claim, .. }) in reads(parts) {
            let history = self.list[claim].memory.history.lock();
            let addresses = self.touched(touch).collect();
            let users = history.conflicts(&addresses, false).cloned();
            found.extend(users.map(|user| Conflict { part, claim, user }));
        }
        let key = |it: &Conflict| (it.part, Arc::as_ptr(&it.user));
        found.sort_by_key(key);
        found.dedup_by_key(|it| key(it));
        found
    }

    /// The earlier work in flight that this work conflicts with.
    fn earlier(&self) -> impl Iterator<Item = &Arc<User>> {
        self.place.get().into_iter().flat_map(|it| &it.earlier).filter(|it| !it.end.is_finished())
    }

    /// The ends of the earlier work in flight that this work conflicts with.
    pub fn earlier_ends(&self) -> Vec<Arc<Submission>> {
        self.earlier().map(|user| user.end.clone()).collect()
    }

    /// The ends of a few pieces of the work in flight which that work conflicts with in its turn.
    pub fn second_earlier_ends(&self) -> Vec<Arc<Submission>> {
        const FEW: usize = 4;
        let (earlier, mut ends) = (self.earlier().filter_map(|it| it.claims.upgrade()), Vec::new());
        for claims in earlier.take(FEW) {
            ends.extend(claims.earlier().take(FEW).map(|user| user.end.clone()));
        }
        ends
    }

    /// Whether some of that work has failed, and so has poison to leave when it ends.
    pub(super) fn follows_failure(&self) -> bool {
        self.earlier().any(|user| user.end.first_error.has_failed())
    }

    /// Whether bytes may have come to this work from a failure, through any work in flight.
    pub(super) fn may_inherit_failure(&self) -> bool {
        let (mut found, mut seen) = (Vec::from_iter(self.earlier().cloned()), HashSet::default());
        let mut at = 0;
        while let Some(user) = found.get(at) {
            let claims = user.claims.upgrade();
            let earlier = claims.iter().flat_map(|claims| claims.earlier());
            found.extend(earlier.filter(|it| seen.insert(Arc::as_ptr(&it.end))).cloned());
            at += 1;
        }
        // Work that ends leaves its poison first, and work that meets poison fails before that can be
        // cured. So these checks miss nothing that has ended since the walk.
        found.iter().any(|user| {
            user.claims.upgrade().is_some_and(|claims| claims.overlap_poison())
                || user.end.first_error.has_failed()
        })
    }

    /// Whether the work may touch a poisoned byte. It is quick, and can give a false positive.
    pub(super) fn overlap_poison(&self) -> bool {
        let mut touches = self.place.get().into_iter().flat_map(|it| &it.touches);
        touches.any(|touches| {
            touches.iter().any(|touch| {
                let poison = &self.list[touch.claim].memory.poison;
                poison.has_any() && self.touched(touch).any(|it| poison.first_within(it).is_some())
            })
        })
    }
}

impl User {
    /// The submission that a conflicting part waits for.
    pub fn awaited(&self, follows: Follows) -> &Arc<Submission> {
        if follows == Follows::ItsParts { &self.part } else { &self.end }
    }
}

/// Each touch that only reads, with the index of its part.
fn reads<'a>(parts: &'a [Part<'_>]) -> impl Iterator<Item = (usize, &'a Touch)> {
    let all = parts.iter().enumerate();
    let touches = all.flat_map(|(at, part)| part.touches.iter().map(move |touch| (at, touch)));
    touches.filter(|(_, touch)| !touch.writes && !touch.offsets.is_empty())
}
