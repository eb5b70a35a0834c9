//! When to check for a submission's end.
//!
//! A hop between threads costs 20 µs or more. So while the predicted end is near, a future polls
//! the pinned counter itself and yields in between. Before that the future is parked, and the
//! watcher wakes it just ahead of time. If the work is late the future parks again, and the watcher
//! polls at a rate that falls with the wait.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long before the predicted end a future is woken. It covers the watcher's oversleeping and
/// the hop to the future's thread.
const LEAD: Duration = Duration::from_micros(350);
/// Bounds on how long a future goes on polling past the predicted end.
const MIN_TAIL: Duration = Duration::from_micros(250);
const MAX_TAIL: Duration = Duration::from_millis(2);
/// Bounds on the watcher's sleep between checks of a submission, with `MAX_SLEEP`.
pub(super) const MIN_SLEEP: Duration = Duration::from_micros(30);
pub(super) const TICK: Duration = Duration::from_millis(1);
pub(super) const MAX_SLEEP: Duration = Duration::from_millis(4);

/// An [`Estimate`]'s learned time before its first sample.
const UNLEARNED: u64 = 0;

/// When work went to the device, and how long it should take there.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub submitted: Instant,
    pub expected: Duration,
}

impl Timing {
    fn due(&self) -> Instant {
        self.submitted + self.expected
    }

    fn near_from(&self) -> Instant {
        self.submitted + self.expected.saturating_sub(LEAD)
    }

    /// Whether the end is close enough for the future to poll rather than park.
    pub fn is_near(&self, now: Instant) -> bool {
        let tail = (self.expected / 16).clamp(MIN_TAIL, MAX_TAIL);
        (self.near_from()..self.due() + tail).contains(&now)
    }

    /// When the watcher should check next, if no future is polling.
    pub fn next_check(&self, now: Instant) -> Instant {
        let sleep =
            |since: Instant| (now.saturating_duration_since(since) / 8).clamp(MIN_SLEEP, MAX_SLEEP);
        match now < self.near_from() {
            true => self.near_from().min(now + sleep(self.submitted).max(TICK / 2)),
            false => now + sleep(self.due()),
        }
    }
}

/// How long some work takes, learned from its runs, in nanoseconds.
pub(crate) struct Estimate {
    guess: u64,
    learned: AtomicU64,
}

impl Estimate {
    pub fn new(guess: Duration) -> Self {
        Self {
            guess: guess.min(Duration::from_secs(3600)).as_nanos() as u64,
            learned: AtomicU64::new(UNLEARNED),
        }
    }

    pub fn get(&self) -> Duration {
        Duration::from_nanos(match self.learned.load(Relaxed) {
            UNLEARNED => self.guess,
            learned => learned,
        })
    }

    /// An end is seen late but never early, so the estimate falls at once and rises slowly.
    pub fn learn(&self, took: Duration) {
        let (took, old) = (took.as_nanos() as u64, self.learned.load(Relaxed));
        let new = if old == UNLEARNED || took < old {
            took
        } else {
            old + (took - old).min(old + 100_000) / 4
        };
        self.learned.store(new, Relaxed);
    }
}
