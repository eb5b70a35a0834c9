//! Splits a problem into components that can be packed independently, at no loss of height.

use super::PackProblem;
use super::work::Work;
use crate::graph::Lists;

/// Items that conflict only with each other and with items that lie below `base`.
pub(super) struct Component {
    pub items: Vec<u32>,
    pub base: u64,
}

/// An item that conflicts with all the others can lie at the bottom at no loss, and removing it may
/// disconnect the rest. Moves such items down in `offsets`, which stays valid and gets no higher.
pub(super) fn split(
    problem: &PackProblem<'_>,
    offsets: &mut [u64],
    work: &mut Work,
) -> Vec<Component> {
    let PackProblem { sizes, conflicts, .. } = *problem;
    let all: Vec<u32> = (0..sizes.len() as u32).collect();
    let mut is_down = vec![false; all.len()];
    let mut components = Vec::new();
    // Each component is paired with the number of items below it, which all conflict with every
    // item in it.
    let mut pending = vec![(Component { items: all, base: 0 }, 0)];
    while let Some((Component { items, base }, below)) = pending.pop() {
        if !work.afford(60 + 8 * items.len() + problem.degrees(&items)) {
            components.push(Component { items, base });
            continue;
        }
        // Items are sorted consistently with happens-before, whose complement the conflicts are. So
        // each connected group is a run of consecutive items.
        let (mut start, mut reach) = (0, 0);
        for (index, &item) in items.iter().enumerate() {
            let others = conflicts.of(item).iter().filter(|&&other| !is_down[other as usize]);
            reach = others.fold(reach, |reach, &other| reach.max(other));
            if reach > item {
                continue;
            }
            let group = &items[std::mem::replace(&mut start, index + 1)..=index];
            work.spend(100);
            let (mut down, rest): (Vec<u32>, Vec<u32>) = group
                .iter()
                .partition(|&&item| conflicts.of(item).len() + 1 == below + group.len());
            if down.is_empty() {
                components.push(Component { items: rest, base });
                continue;
            }
            down.sort_unstable_by_key(|&item| offsets[item as usize]);
            let mut tops = vec![base];
            tops.extend(down.iter().scan(base, |top, &item| {
                *top += sizes[item as usize];
                Some(*top)
            }));
            let top = tops[down.len()];
            for &item in &rest {
                let offset = offsets[item as usize];
                let under = down.partition_point(|&other| offsets[other as usize] < offset);
                offsets[item as usize] += top - tops[under];
            }
            for (&item, &offset) in down.iter().zip(&tops) {
                (offsets[item as usize], is_down[item as usize]) = (offset, true);
            }
            if !rest.is_empty() {
                pending.push((Component { items: rest, base: top }, below + down.len()));
            }
        }
    }
    components
}

/// A component as a problem of its own, with its items numbered from 0.
pub(super) struct Subproblem {
    sizes: Vec<u64>,
    spans: Vec<(u32, u32)>,
    conflicts: Lists,
}

impl Subproblem {
    /// `numbers` is scratch space, one entry for each item of `whole`, and left all `None`.
    pub fn new(whole: &PackProblem<'_>, items: &[u32], numbers: &mut [Option<u32>]) -> Self {
        (0..).zip(items).for_each(|(number, &item)| numbers[item as usize] = Some(number));
        let known = &*numbers;
        let pairs = (0..).zip(items).flat_map(|(number, &item)| {
            let others = whole.conflicts.of(item).iter();
            others.filter_map(move |&other| Some((number, known[other as usize]?)))
        });
        let conflicts = Lists::new(items.len(), pairs);
        items.iter().for_each(|&item| numbers[item as usize] = None);
        Self {
            sizes: items.iter().map(|&item| whole.sizes[item as usize]).collect(),
            spans: items.iter().map(|&item| whole.spans[item as usize]).collect(),
            conflicts,
        }
    }

    pub fn problem(&self) -> PackProblem<'_> {
        PackProblem { sizes: &self.sizes, spans: &self.spans, conflicts: &self.conflicts }
    }
}
