//! The search against brute force and against packings that are perfect by construction.

use super::*;

/// Enough for every search here to end by itself.
const AMPLE: Duration = Duration::from_secs(1);

struct Case {
    sizes: Vec<u64>,
    spans: Vec<(u32, u32)>,
    conflicts: Lists,
}

impl Case {
    /// Items are `(first, last, grains, lane)`. Bytes take `lag` steps to reach another lane.
    fn new(mut items: Vec<(u32, u32, u64, u32)>, lag: u32) -> Self {
        items.sort_by_key(|item| item.0);
        let mut pairs = Vec::new();
        for (later, &(first, _, _, lane)) in (0..).zip(&items) {
            for (earlier, other) in (0..later).zip(&items) {
                if first <= other.1 + lag * u32::from(lane != other.3) {
                    pairs.extend([(earlier, later), (later, earlier)]);
                }
            }
        }
        Self {
            sizes: items.iter().map(|item| item.2 * GRAIN).collect(),
            spans: items.iter().map(|item| (item.0, item.1)).collect(),
            conflicts: Lists::new(items.len(), pairs.into_iter()),
        }
    }

    fn random(count: u32, lag: u32, rng: &mut Rng) -> Self {
        let item = |_| {
            let first = rng.u32(..count);
            (first, first + rng.u32(..6), rng.u64(1..12), rng.u32(..3))
        };
        Self::new((0..count).map(item).collect(), lag)
    }

    /// Each step is filled to `grains` with new items, wherever they would have to go.
    fn full(steps: u32, grains: u64, rng: &mut Rng) -> Self {
        let mut items: Vec<(u32, u32, u64, u32)> = Vec::new();
        for step in 0..steps {
            let live = items.iter().filter(|item| item.1 >= step);
            let mut free = grains - live.map(|item| item.2).sum::<u64>();
            while free > 0 {
                let size = rng.u64(1..=grains / 2).min(free);
                items.push((step, (step + rng.u32(..3)).min(steps - 1), size, 0));
                free -= size;
            }
        }
        Self::new(items, 0)
    }

    /// A rectangle of time and `grains`, cut up at random.
    fn perfect(count: usize, grains: u64, rng: &mut Rng) -> Self {
        let mut items = vec![(0, 999, grains, 0)];
        while items.len() < count {
            let index = rng.usize(..items.len());
            let (first, last, size, _) = items[index];
            if rng.bool() && first < last {
                items[index].1 = rng.u32(first..last);
                items.push((items[index].1 + 1, last, size, 0));
            } else if size > 1 {
                items[index].2 = rng.u64(1..size);
                items.push((first, last, size - items[index].2, 0));
            }
        }
        Self::new(items, 0)
    }

    fn problem(&self) -> PackProblem<'_> {
        PackProblem { sizes: &self.sizes, spans: &self.spans, conflicts: &self.conflicts }
    }

    fn others(&self, item: usize) -> impl Iterator<Item = usize> {
        self.conflicts.of(item as u32).iter().map(|&other| other as usize)
    }

    fn is_clear(&self, item: usize, at: u64, offsets: &[Option<u64>]) -> bool {
        self.others(item).all(|other| {
            offsets[other]
                .is_none_or(|to| at + self.sizes[item] <= to || to + self.sizes[other] <= at)
        })
    }

    /// First fit, by falling size.
    fn greedy(&self) -> Vec<u64> {
        let mut order: Vec<usize> = (0..self.sizes.len()).collect();
        order.sort_by_key(|&item| std::cmp::Reverse(self.sizes[item]));
        let mut offsets = vec![None; order.len()];
        for item in order {
            let tops =
                self.others(item).filter_map(|other| Some(offsets[other]? + self.sizes[other]));
            offsets[item] = tops.chain([0]).filter(|&at| self.is_clear(item, at, &offsets)).min();
        }
        offsets.into_iter().flatten().collect()
    }

    /// Tries every offset for every item from `item` on.
    fn fits(&self, capacity: u64, item: usize, offsets: &mut [Option<u64>]) -> bool {
        let Some(size) = self.sizes.get(item) else { return true };
        (0..capacity).step_by(GRAIN as usize).filter(|at| at + size <= capacity).any(|at| {
            offsets[item] = Some(at);
            let fits = self.is_clear(item, at, offsets) && self.fits(capacity, item + 1, offsets);
            offsets[item] = None;
            fits
        })
    }

    /// Improves the greedy packing, and checks that the result is valid and no higher.
    fn improved(&self, enough: u64, effort: Duration) -> (u64, Vec<u64>) {
        let (problem, mut offsets) = (self.problem(), self.greedy());
        let before = problem.height(&offsets);
        improve(&problem, &mut offsets, enough, effort);
        let placed: Vec<_> = offsets.iter().copied().map(Some).collect();
        for (item, &at) in offsets.iter().enumerate() {
            assert!(at % GRAIN == 0 && self.is_clear(item, at, &placed), "item {item} at {at}");
        }
        let height = problem.height(&offsets);
        assert!((lower_bound(&problem)..=before).contains(&height));
        (height, offsets)
    }
}

#[test]
fn a_packing_stays_valid_wherever_the_effort_runs_out() {
    let rng = &mut Rng::with_seed(1);
    let mut lowered = [0, 0];
    for round in 0..200 {
        let case = Case::random(rng.u32(..80), round % 2 * 3, rng);
        let (height, _) = case.improved(0, Duration::from_micros((1 << rng.u32(..12)) - 1));
        lowered[round as usize % 2] += u32::from(height < case.problem().height(&case.greedy()));
    }
    assert!(lowered.iter().all(|&count| count > 5), "{lowered:?}");
}

#[test]
fn small_problems_get_the_least_height_and_then_the_search_stops() {
    let mut above_the_bound = 0;
    for seed in 0..1_200 {
        let rng = &mut Rng::with_seed(seed);
        let case = Case::full(rng.u32(6..14), rng.u64(5..9), rng);
        let (height, _) = case.improved(0, Duration::MAX);
        if height > lower_bound(&case.problem()) {
            above_the_bound += 1;
            assert!(!case.fits(height - GRAIN, 0, &mut vec![None; case.sizes.len()]));
        }
    }
    assert!(above_the_bound > 0);
}

#[test]
fn perfect_packings_that_greedy_misses_are_found() {
    let rng = &mut Rng::with_seed(3);
    let mut missed = 0;
    for _ in 0..20 {
        let case = Case::perfect(150, 1_000, rng);
        missed += u32::from(case.problem().height(&case.greedy()) > 1_000 * GRAIN);
        assert_eq!(case.improved(0, AMPLE).0, 1_000 * GRAIN);
    }
    assert!(missed >= 10, "{missed}");
}

#[test]
fn the_bound_is_the_heaviest_set_of_items_that_all_conflict() {
    let rng = &mut Rng::with_seed(4);
    for round in 0..300 {
        let case = Case::random(rng.u32(..40), round % 4, rng);
        let (mut heaviest, mut pending) = (0, vec![(0, Vec::from_iter(0..case.sizes.len()))]);
        while let Some((weight, mut joinable)) = pending.pop() {
            heaviest = heaviest.max(weight);
            while let Some(item) = joinable.pop() {
                let rest: Vec<_> =
                    case.others(item).filter(|other| joinable.contains(other)).collect();
                let weight = weight + case.sizes[item];
                if weight + rest.iter().map(|&other| case.sizes[other]).sum::<u64>() > heaviest {
                    pending.push((weight, rest));
                }
            }
        }
        assert_eq!(lower_bound(&case.problem()), heaviest);
    }
}

#[test]
fn a_packing_that_is_low_enough_is_left_alone() {
    let case = Case::random(100, 0, &mut Rng::with_seed(5));
    let greedy = case.greedy();
    assert_eq!(case.improved(case.problem().height(&greedy), AMPLE).1, greedy);
}

#[test]
fn the_same_effort_gives_the_same_packing() {
    for lag in [0, 3] {
        let case = Case::random(200, lag, &mut Rng::with_seed(6));
        let packing = || case.improved(0, Duration::from_millis(5)).1;
        assert_eq!(packing(), packing());
        assert_ne!(packing(), case.greedy());
    }
}
