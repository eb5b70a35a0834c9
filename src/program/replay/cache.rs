//! The recordings of one segment in one instance, and the choice of which to make.
//!
//! There is one for each [`Key`], and most segments have only one key. Making a recording slows the
//! runs beside it, and it takes several replays to win that back. So another key is recorded only when
//! it comes back, and later ones only if they do so often. Replays must also pay for new recordings,
//! so that shapes which push each other out cannot keep a thread recording for ever.

use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use smallvec::SmallVec;

use super::{SegmentGraph, Variation};
use crate::base::error::Result;
use crate::profile::ReplayMiss;
use crate::program::inputs::Inputs;
use crate::program::run_state::RunState;

/// How many recordings are kept: as many as have this many commands together, within a range.
const MAX_COMMANDS: usize = 16_384;
const MIN_KEPT: usize = 32;
const MAX_KEPT: usize = 1024;
/// How many keys are recorded at their second run. Any more must have a third before they are forgotten.
const RECORDED_EAGERLY: usize = 32;

// The cache starts with the credit to fill itself, and never has more.
const CREDIT_PER_RECORDING: usize = 1024;
const CREDIT_PER_REPLAY: usize = 32;
const CREDIT_PER_MISS: usize = 1;

/// Once words have become live this many times, all of them do.
const MAX_WIDENINGS: u32 = 3;

/// The most that is launched without going to a worker thread: about 100 µs of work.
const MAX_QUICK_COPIES: usize = 64;
const MAX_QUICK_COMMANDS: usize = 4096;

/// The values of the numbers that a recording cannot follow.
pub(in crate::program) type Key = SmallVec<[u64; 2]>;

#[derive(Default)]
pub(in crate::program) struct GraphCache {
    kept: HashMap<Key, Kept>,
    /// How many runs have had each key without a recording. It has no more keys than `kept` can.
    seen: HashMap<Key, u32>,
    /// Counts the replays.
    clock: u64,
    /// The credit that has been spent and not earned back.
    debt: usize,
    /// The words that new recordings follow.
    live: FixedBitSet,
    widenings: u32,
    /// The inputs of the last run that had no recording.
    last_missed: Option<Inputs>,
    pub is_recording: bool,
    /// Set if the back end has declined to record the segment, which then runs on streams.
    pub is_declined: bool,
}

struct Kept {
    graph: SegmentGraph,
    last_use: u64,
}

fn capacity(commands: usize) -> usize {
    (MAX_COMMANDS / commands.max(1)).clamp(MIN_KEPT, MAX_KEPT)
}

impl GraphCache {
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// Whether launching the recording for `key`, if there is one, cannot block.
    pub fn is_quick(&self, key: &Key, commands: usize) -> bool {
        self.kept.get(key).is_none_or(|Kept { graph, .. }| {
            graph.has_launched
                && commands <= MAX_QUICK_COMMANDS
                && graph.engine_copies.len() <= MAX_QUICK_COPIES
        })
    }

    /// Whether there is a recording for the run, which is then ready for it. One that is of no more
    /// use is dropped.
    pub fn prepare(
        &mut self,
        key: &Key,
        run_state: &RunState,
        variation: &Variation,
    ) -> Result<bool> {
        let Some(Kept { graph, last_use }) = self.kept.get_mut(key) else { return Ok(false) };
        let outdated = Vec::from_iter(graph.values.outdated(&run_state.inputs));
        let is_ready = match outdated.is_empty() && !graph.is_stale() {
            true => graph.update_copies(run_state, variation),
            false => Ok(false),
        };
        if let Ok(true) = is_ready {
            self.clock += 1;
            *last_use = self.clock;
            self.debt = self.debt.saturating_sub(CREDIT_PER_REPLAY);
        } else {
            self.kept.remove(key);
            self.seen.insert(key.clone(), u32::MAX);
            self.widen(outdated, &run_state.inputs);
        }
        is_ready
    }

    /// # Panics
    /// Unless [`prepare`](Self::prepare) has just found it.
    pub fn get(&mut self, key: &Key) -> &mut SegmentGraph {
        &mut self.kept.get_mut(key).expect("the recording has just been prepared").graph
    }

    /// Has new recordings follow these words too.
    pub fn widen(&mut self, words: impl IntoIterator<Item = usize>, inputs: &Inputs) {
        self.live.grow(inputs.words.len());
        let is_wider = words.into_iter().fold(false, |any, word| !self.live.put(word) | any);
        self.widenings += u32::from(is_wider && self.clock > 0);
        if self.widenings >= MAX_WIDENINGS {
            self.live.insert_range(..);
        }
    }

    pub fn live(&self) -> FixedBitSet {
        self.live.clone()
    }

    /// Learns from a run with no recording which words differ between runs.
    pub fn note_inputs(&mut self, inputs: &Inputs) {
        let last = self.last_missed.replace(inputs.clone());
        let pairs = last.iter().flat_map(|last| last.words.iter().zip(&inputs.words).enumerate());
        self.widen(pairs.filter(|(_, (was, is))| was != is).map(|it| it.0), inputs);
    }

    fn count_run(&mut self, key: &Key, capacity: usize) -> u32 {
        if self.seen.len() >= capacity && !self.seen.contains_key(key) {
            self.seen.clear();
        }
        let runs = self.seen.entry(key.clone()).or_default();
        *runs = runs.saturating_add(1);
        *runs
    }

    /// Decides whether to record a run that has no recording. If not, says why. `key` is `None` for
    /// the segment's first recording.
    pub fn admit(&mut self, key: Option<&Key>, commands: usize) -> Result<(), ReplayMiss> {
        self.debt = self.debt.saturating_sub(CREDIT_PER_MISS);
        let runs = key.map_or(u32::MAX, |key| self.count_run(key, capacity(commands)));
        let is_new = runs < if self.kept.len() < RECORDED_EAGERLY { 2 } else { 3 };
        if self.debt + CREDIT_PER_RECORDING > capacity(commands) * CREDIT_PER_RECORDING {
            Err(ReplayMiss::TooManyShapes)
        } else if is_new && !self.kept.is_empty() {
            Err(ReplayMiss::NewShape)
        } else if self.is_recording {
            Err(ReplayMiss::Recording)
        } else {
            self.debt += CREDIT_PER_RECORDING;
            Ok(())
        }
    }

    /// Keeps a new recording, in the place of the one that has gone unused for longest.
    pub fn keep(&mut self, key: Key, graph: SegmentGraph, commands: usize) {
        if self.kept.len() >= capacity(commands) {
            let oldest = self.kept.iter().min_by_key(|it| it.1.last_use).map(|it| it.0.clone());
            oldest.inspect(|oldest| drop(self.kept.remove(oldest)));
        }
        self.seen.remove(&key);
        self.kept.insert(key, Kept { graph, last_use: self.clock });
    }
}
