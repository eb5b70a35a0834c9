//! Greedy packing, largest item first: each goes into a gap among the items that it conflicts with.

use crate::graph::Lists;

/// The offset of an item that has none yet.
const UNPLACED: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) enum Fit {
    Lowest,
    Tightest,
}

/// Returns each item's offset. `ties` orders items of equal size.
pub(super) fn pack(
    sizes: &[u64],
    conflicts: &Lists,
    fit: Fit,
    ties: impl Fn(u32) -> usize,
) -> Vec<u64> {
    let mut order: Vec<u32> = (0..sizes.len() as u32).collect();
    order.sort_unstable_by_key(|&item| (std::cmp::Reverse(sizes[item as usize]), ties(item)));
    let (mut offsets, mut taken) = (vec![UNPLACED; sizes.len()], Vec::new());
    for item in order {
        let others = conflicts.of(item).iter().map(|&other| other as usize);
        let placed = others.filter(|&other| offsets[other] != UNPLACED);
        taken.clear();
        taken.extend(placed.map(|other| (offsets[other], offsets[other] + sizes[other])));
        taken.sort_unstable();
        let (mut top, mut best) = (0, None::<(u64, u64)>);
        for &(start, end) in &taken {
            let gap = start.saturating_sub(top);
            let is_better = best.is_none_or(|best| matches!(fit, Fit::Tightest) && gap < best.0);
            if gap >= sizes[item as usize] && is_better {
                best = Some((gap, top));
            }
            top = top.max(end);
        }
        offsets[item as usize] = best.map_or(top, |best| best.1);
    }
    offsets
}
