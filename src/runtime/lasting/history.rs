//! The work in flight on one lasting buffer, by the bytes that it reads and writes.

use std::sync::{Arc, Weak};

use super::{Claims, Spans};
use crate::base::error::Name;
use crate::runtime::reactor::{Submission, push_pruned};

/// A write compares its bytes with those of every use in flight. Past this many uses it follows them
/// all and takes their place, so that the cost of a call stays bounded.
const MAX_USES: usize = 1024;

/// Who has asked for a piece of work, as a profile names it.
#[derive(Clone)]
pub(crate) enum Caller {
    /// `reading` is the number of the run's times, if it is measured.
    Run {
        graph: Name,
        reading: Option<u64>,
    },
    Job(Name),
}

/// A part of some work, as the histories of the buffers that it uses know it.
pub(crate) struct User {
    /// The part has finished with the buffers when this has ended.
    pub part: Arc<Submission>,
    /// The end of the whole work. Until then the work can fail, and poison what the part wrote.
    pub end: Arc<Submission>,
    pub(super) claims: Weak<Claims>,
    pub caller: Caller,
}

struct Use {
    addresses: Spans,
    user: Arc<User>,
}

/// The accesses that a new one may have to wait for, or be refused by.
///
/// A use is dropped once its work has ended, or once a later write has covered it. That write follows
/// it, so whatever follows the write does too.
#[derive(Default)]
pub(super) struct History {
    writes: Vec<Use>,
    reads: Vec<Use>,
    /// How many [`HostBorrow`](super::HostBorrow)s are alive.
    pub borrows: usize,
    /// Whether the host is writing. `borrows` is then 1.
    pub is_borrowed_mutably: bool,
}

impl Use {
    fn is_in_flight(&self) -> bool {
        !self.user.end.is_finished()
    }
}

impl History {
    fn rivals(&self, writes: bool) -> impl Iterator<Item = &Use> {
        self.writes.iter().chain(if writes { &self.reads[..] } else { &[] })
    }

    /// The work in flight that conflicts with a read or a write of any byte.
    pub fn users(&self, writes: bool) -> impl Iterator<Item = &Arc<User>> {
        self.rivals(writes).filter(|it| it.is_in_flight()).map(|it| &it.user)
    }

    /// The work in flight that conflicts with a read or a write of these bytes.
    pub fn conflicts(&self, addresses: &Spans, writes: bool) -> impl Iterator<Item = &Arc<User>> {
        let overlapping = self.rivals(writes).filter(|it| it.addresses.overlaps(addresses));
        overlapping.filter(|it| it.is_in_flight()).map(|it| &it.user)
    }

    /// Forgets the work that has ended.
    pub fn prune(&mut self) {
        self.writes.retain(Use::is_in_flight);
        self.reads.retain(Use::is_in_flight);
    }

    /// Whether the next write must count as one of the whole buffer.
    pub fn is_crowded(&self) -> bool {
        self.writes.len() + self.reads.len() >= MAX_USES
    }

    pub fn add_read(&mut self, addresses: Spans, user: Arc<User>) {
        push_pruned(&mut self.reads, Use { addresses, user }, Use::is_in_flight);
    }

    /// The user follows all [`conflicts`](Self::conflicts) of other work, but not its own other parts.
    pub fn add_write(&mut self, addresses: Spans, user: Arc<User>) {
        let stays =
            |it: &Use| Arc::ptr_eq(&it.user.end, &user.end) || !addresses.covers(&it.addresses);
        self.writes.retain(stays);
        self.reads.retain(stays);
        self.writes.push(Use { addresses, user });
    }
}
