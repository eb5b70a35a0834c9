//! The layout of a region's task lists in the arena, and the inputs that each launch supplies.

use crate::graph::{ALIGN, Formula, GraphData, Key, Op, Operand, Storage};
use crate::schedule::{ResidentSteps, Step};

/// A task's header has 18 bits for its number.
pub(super) const MAX_TASKS: usize = 1 << 18;
/// Kernel parameters hold 32,764 bytes.
pub(super) const MAX_INPUTS: usize = 2048;
/// `FLAG_WORDS` in `resident.cu`.
const FLAG_BYTES: u64 = 128;

/// A value that is known only at run time, and is added to a task's argument. The task lists hold
/// the constant part, and never change.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Input {
    /// The start of the arena, or of the slot with this index, plus as much as a view has moved.
    Address(Option<usize>, Formula),
    Scalar(Key),
    Count(Formula),
}

pub(crate) fn input(graph: &GraphData, op: &Op, operand: &Operand) -> Option<Input> {
    match operand {
        Operand::Access(access) => {
            let (buffer, offset) = (op.accesses[*access].buffer(), op.accesses[*access].offset());
            let is_slot = graph.buffers.list[buffer].storage == Storage::Slot;
            Some(Input::Address(is_slot.then_some(buffer), offset))
        }
        Operand::Scalar(key, _) => Some(Input::Scalar(*key)),
        Operand::Count(count) => count.varies().then(|| Input::Count(count.clone())),
        Operand::Value(_) => None,
    }
}

/// The most words that a task takes in its list: a header, its waits and its arguments.
pub(crate) fn words(graph: &GraphData, step: &Step) -> usize {
    let operands = graph.task(step.op).map(|task| task.operands).unwrap_or_default();
    1 + step.waits.len() + operands.iter().map(Operand::words).sum::<usize>()
}

/// Byte offsets of the arrays of `Launch` in `resident.cu`. The flags are at offset 0.
pub(crate) struct Layout {
    pub blocks: usize,
    pub order: u64,
    pub words: u64,
    pub sources: u64,
    pub bytes: u64,
}

impl Layout {
    /// The layout is also large enough for the same tasks on fewer blocks.
    pub fn new(graph: &GraphData, steps: &[Step], region: &ResidentSteps) -> Self {
        let own = &steps[region.steps.clone()];
        let lanes = || own.iter().map(|step| step.lane as usize);
        let blocks = lanes().max().zip(lanes().min()).map_or(0, |(last, first)| last - first + 1);
        let count = (blocks + 1 + own.iter().map(|step| words(graph, step)).sum::<usize>()) as u64;
        let order = (blocks as u64 + 1) * FLAG_BYTES;
        let words = order + 8 * own.len() as u64;
        let sources = words + 8 * count;
        Self { blocks, order, words, sources, bytes: (sources + 2 * count).next_multiple_of(ALIGN) }
    }
}
