//! The choices that a plan is made with.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::base::bytes::Bytes;
use crate::base::card::Card;
use crate::base::error::{Error, Result};

/// The default for [`PlanOptions::waits_for_recordings`]. Only the tests set it.
pub(crate) static WAITS_FOR_RECORDINGS: AtomicBool = AtomicBool::new(false);

/// Options for [`Graph::plan_with`](crate::Graph::plan_with), which refuses any that are out of
/// range.
///
/// ```
/// let options = overlane::PlanOptions::new().lanes(4).in_flight(2);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PlanOptions {
    pub(crate) lanes: usize,
    pub(crate) in_flight: usize,
    /// Whether the user has chosen `in_flight`.
    pub(crate) has_in_flight: bool,
    pub(crate) check: bool,
    pub(crate) replay: bool,
    pub(crate) priority: Priority,
    pub(crate) budget: Option<Bytes>,
    pub(crate) effort: Option<Duration>,
    pub(crate) resident: Resident,
    pub(crate) blocks: usize,
    pub(crate) devices: usize,
    pub(crate) peer_to_peer: bool,
    pub(crate) stall_limit: Duration,
    pub(crate) card: Card,
    /// Less memory than this, over all runs in flight, is not worth adding waits for, sharing between
    /// programs, or taking out of the frame.
    pub(crate) min_saving: u64,
    /// False if its runs are called by work that later runs may wait for, so that they must not wait for those.
    pub(crate) may_share_arena: bool,
    /// Cuts segments round their uses of slots whatever that gains or costs, so that small tests do too.
    pub(crate) always_cuts: bool,
    /// Makes the run that asks for a recording wait for it, so that tests know which runs replay.
    pub(crate) waits_for_recordings: bool,
}

/// Which program's kernels go first when the device is full. A running block is never preempted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// The default priority of a CUDA stream.
    #[default]
    Normal,
    /// Ahead of `Normal`.
    High,
    /// Ahead of `High`.
    Highest,
}

/// Whether regions of [block tasks](crate::BlockTask) run inside one kernel that stays on the chip.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Resident {
    /// Only if the ops' costs predict a shorter run, and any budget has room for the task lists.
    #[default]
    Auto,
    /// Every block task that is not in a loop or a branch. A plan for several devices refuses this.
    Always,
    /// Each task is a kernel of its own.
    Never,
}

impl Default for PlanOptions {
    fn default() -> Self {
        Self {
            lanes: 8,
            in_flight: 1,
            has_in_flight: false,
            check: cfg!(debug_assertions),
            replay: true,
            priority: Priority::Normal,
            budget: None,
            effort: None,
            resident: Resident::Auto,
            blocks: 256,
            devices: 1,
            peer_to_peer: true,
            stall_limit: Duration::from_secs(10),
            card: Card::default(),
            min_saving: 1 << 20,
            may_share_arena: true,
            always_cuts: false,
            waits_for_recordings: WAITS_FOR_RECORDINGS.load(Ordering::Relaxed),
        }
    }
}

impl PlanOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The maximum number of lanes, from 1 to 64. With 3 or more, uploads and downloads get one
    /// each. The default is 8, a GPU's default number of hardware queues.
    pub fn lanes(self, lanes: usize) -> Self {
        Self { lanes, ..self }
    }

    /// How many runs of the program may be on the device at once, from 1 (the default) to 4,096.
    /// Each has an arena of its own. Further runs wait their turn.
    ///
    /// If neither this nor a budget is set, [`Program::map`](crate::Program::map) may overlap three runs.
    pub fn in_flight(self, in_flight: usize) -> Self {
        Self { in_flight, has_in_flight: true, ..self }
    }

    /// The most device memory that the program's arenas may take, for all runs in flight together.
    ///
    /// To stay within the budget, the planner reorders ops, then adds waits, then spills buffers
    /// to pinned host memory and fetches the parts that are read. It refuses a budget below what
    /// one op needs, and names the smallest budget that works.
    pub fn budget(self, bytes: impl Into<Bytes>) -> Self {
        Self { budget: Some(bytes.into()), ..self }
    }

    /// How long to search for a shorter schedule and a smaller arena, up to a day. The time is
    /// converted to search steps at a fixed rate that suits a release build, so plans are
    /// reproducible.
    ///
    /// The default is 25 µs for each op, and 30 ms at most. Zero turns the search off.
    pub fn effort(self, effort: Duration) -> Self {
        Self { effort: Some(effort), ..self }
    }

    /// The GPU for which to estimate the ops that have no [cost](crate::Op::cost). The default is an
    /// H200, and [`Executor::plan_options`](crate::Executor::plan_options) has an executor's own.
    /// A plan runs on any device, with the same results.
    pub fn card(self, card: Card) -> Self {
        Self { card, ..self }
    }

    /// Whether planning ends with [`Plan::check`](crate::Plan::check). On in debug builds.
    pub fn check(self, check: bool) -> Self {
        Self { check, ..self }
    }

    /// Whether runs are replayed as a CUDA Graph, once the second has had one
    /// [recorded](crate::Program::recorded) in the background. On by default.
    pub fn replay(self, replay: bool) -> Self {
        Self { replay, ..self }
    }

    /// The program's priority over others on the same GPU. Within a program, the critical path goes
    /// first. The CPU back end has no priorities.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// How many devices to spread the graph over, from 1 (the default) to 64. The lanes and the
    /// budget apply to each device. A [`DeviceGroup`](crate::DeviceGroup) runs such a plan.
    pub fn devices(self, devices: usize) -> Self {
        Self { devices, ..self }
    }

    /// Whether copies between devices are direct, as by default, or go through pinned memory in the
    /// frame. [`DeviceGroup::plan_options`](crate::DeviceGroup::plan_options) knows what the cards allow.
    pub fn peer_to_peer(self, peer_to_peer: bool) -> Self {
        Self { peer_to_peer, ..self }
    }

    /// Whether block tasks run in resident kernels. With one lane, `Auto` means never.
    pub fn resident(self, resident: Resident) -> Self {
        Self { resident, ..self }
    }

    /// The maximum number of blocks of a resident kernel, from 1 to 1,024. The default is 256. If
    /// the GPU cannot hold that many at once, the blocks that it does hold share the others' tasks.
    pub fn blocks(self, blocks: usize) -> Self {
        Self { blocks, ..self }
    }

    /// How long work may wait when nothing can unblock it, from 1 ms to an hour. The default is 10
    /// s.
    ///
    /// A run that is awaited while every arena is held by runs at shut gates then fails with
    /// [`ErrorKind::Gated`](crate::ErrorKind::Gated). A resident kernel in which every block waits
    /// fails with [`ErrorKind::Stalled`](crate::ErrorKind::Stalled). A task that runs is never cut short.
    pub fn stall_limit(self, stall_limit: Duration) -> Self {
        Self { stall_limit, ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (name, value, max) in [
            ("lanes", self.lanes, 64),
            ("in_flight", self.in_flight, 4096),
            ("blocks", self.blocks, 1024),
            ("devices", self.devices, 64),
        ] {
            if !(1..=max).contains(&value) {
                return Err(Error::invalid(format!("`{name}` is {value}; use 1 to {max}")));
            }
        }
        if !(Duration::from_millis(1)..=Duration::from_secs(3600)).contains(&self.stall_limit) {
            let limit = self.stall_limit;
            return Err(Error::invalid(format!("`stall_limit` is {limit:?}; use 1 ms to an hour")));
        }
        if let Some((name, _)) = self.card.rates().into_iter().find(|rate| rate.1 == 0) {
            return Err(Error::invalid(format!("the `{name}` of `card` is 0")));
        }
        if self.resident == Resident::Always && self.devices > 1 {
            return Err(Error::invalid(
                "a plan for several devices has no resident kernels; use `Resident::Auto`",
            ));
        }
        match self.effort.filter(|&effort| effort > Duration::from_secs(86_400)) {
            Some(effort) => {
                Err(Error::invalid(format!("`effort` is {effort:?}; use a day at most")))
            }
            None => Ok(()),
        }
    }
}
