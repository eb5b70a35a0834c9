//! How a program's elements are dealt out to threads. `patterns.cu` has the other half.
//!
//! It goes by the shape's bounds alone. So the order of a sum depends on no address, card or run, nor on
//! whether the op is a kernel or a block task.

use super::node::{Axis, Indexing};
use super::program::{Pattern, Program};
use super::shape::Shape;
use crate::graph::{Formula, MAX_TASK_ELEMENTS};

/// The threads of a block. `patterns.cu` has the same number.
pub(super) const THREADS: u64 = 256;
const WARP: u64 = 32;
/// Several waves of blocks on a large chip, so that the last one matters little.
const MAX_BLOCKS: u64 = 4096;
/// Enough threads to keep a large chip's memory busy with four loads each: 1,024 on each of Hopper's 132
/// multiprocessors.
const BUSY_THREADS: u64 = 132 << 10;
/// Each block of a scan adds up the totals of all the others.
const MAX_SCAN_BLOCKS: u64 = 1024;
/// The size of a fold's state. `folds.cu` asserts it.
const FOLD_BYTES: u64 = 16;

/// The part of it that the kernel is compiled for.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    /// The elements of a *chunk*, which are neighbours in a row and loaded at once.
    pub width: u64,
    /// How many chunks a thread loads before it uses any.
    pub depth: u64,
    /// How many threads reduce a line together, or a part of one.
    pub team: u64,
    /// Set if a second kernel follows: how many threads merge the parts of a line.
    pub second_team: Option<u64>,
}

pub(super) struct Launches {
    pub blocks: Formula,
    /// Into how many parts each line is split.
    pub parts: u64,
    pub second_blocks: u64,
    pub workspace: u64,
}

/// A team for so many turns of work.
fn team_for(turns: u64) -> u64 {
    match turns {
        ..=8 => 1,
        9..=256 => WARP,
        _ => THREADS,
    }
}

fn blocks_for(threads: u64) -> u64 {
    threads.div_ceil(THREADS).clamp(1, MAX_BLOCKS)
}

pub(super) fn choose(program: &Program, shape: &Shape) -> (Layout, Launches) {
    let (rows, columns, is_small) =
        (shape.rows().max(), shape.columns.max(), shape.max_count() <= MAX_TASK_ELEMENTS);
    let vectors = program
        .views
        .iter()
        .filter(|it| matches!(it.indexing, Indexing::Element | Indexing::Column));
    let sizes = vectors.map(|view| view.bytes() as u64);
    let (narrowest, widest) = (sizes.clone().min().unwrap_or(4), sizes.clone().max().unwrap_or(4));
    let width = Some((16 / narrowest).min(32 / widest))
        .filter(|width| !is_small && columns >= 2 * width)
        .unwrap_or(1);
    let per_row = columns.div_ceil(width);
    let chunks = rows.saturating_mul(per_row);
    // More would take registers from other threads, and time to compile.
    let depth = |most: u64| match width * sizes.clone().sum::<u64>() {
        _ if program.each.steps.len() > 64 => 1,
        ..=32 => most,
        33..=64 => 2,
        _ => 1,
    };
    let layout = |depth, team, second_team| Layout { width, depth, team, second_team };
    let axis = match program.pattern {
        Pattern::Reduce(axis) => axis,
        Pattern::Map => {
            let layout = layout(depth(if width == 1 { 4 } else { 2 }), 1, None);
            let blocks =
                shape.rows().mul(&shape.columns.div_ceil(width)).div_ceil(THREADS * layout.depth);
            return (layout, Launches { blocks, parts: 1, second_blocks: 0, workspace: 0 });
        }
        Pattern::PrefixSum(_) | Pattern::Select { .. } => {
            let parts =
                if is_small { 1 } else { chunks.div_ceil(4 * THREADS).min(MAX_SCAN_BLOCKS) };
            let launches = Launches {
                blocks: parts.into(),
                parts,
                second_blocks: parts,
                workspace: 8 * parts,
            };
            return (layout(1, THREADS, (parts > 1).then_some(THREADS)), launches);
        }
    };
    let (lines, depth) = (shape.lines(axis).max().max(1), depth(4));
    let (team, tasks, parts) = match axis {
        Axis::PerColumn => {
            (1, per_row, rows.div_ceil(2 * depth).min(BUSY_THREADS / per_row.max(1)))
        }
        _ => {
            let along = if axis == Axis::Whole { chunks } else { per_row };
            let team = if lines == 1 && along > WARP { THREADS } else { team_for(along) };
            (team, lines, (along / (THREADS * depth)).min(MAX_BLOCKS / lines))
        }
    };
    let parts = if is_small { 1 } else { parts.max(1) };
    let second_team =
        (parts > 1).then(|| if lines >= 4096 && parts <= 64 { 1 } else { team_for(parts) });
    let launches = Launches {
        blocks: blocks_for(tasks.saturating_mul(parts * team)).into(),
        parts,
        second_blocks: blocks_for(lines.saturating_mul(second_team.unwrap_or(1))),
        workspace: lines.saturating_mul(parts * FOLD_BYTES * program.folds.len() as u64),
    };
    (layout(depth, team, second_team), launches)
}
