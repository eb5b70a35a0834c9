//! The heaviest clique of the interference graph, which is a lower bound on any packing's height.
//!
//! An item (the giver) can hand its bytes on to later items (takers) that it does not conflict
//! with. By Dilworth's theorem, the clique's weight is the demand that a maximum flow of such
//! handovers leaves unmet.

use super::PackProblem;
use super::sections::Sections;
use super::work::Work;

/// The clique's weight, or the peak of live bytes if `work` runs out first.
pub(super) fn lower_bound(problem: &PackProblem<'_>, sections: &Sections, work: &mut Work) -> u64 {
    let clique = (!problem.is_interval_graph(sections)).then(|| heaviest_clique(problem, work));
    clique.flatten().unwrap_or_else(|| sections.max_live())
}

fn heaviest_clique(problem: &PackProblem<'_>, work: &mut Work) -> Option<u64> {
    let count = problem.sizes.len();
    if !work.afford(30 * count) {
        return None;
    }
    let mut flow = Flow {
        problem,
        spare: problem.sizes.to_vec(),
        handovers: vec![Vec::new(); count],
        holders: Vec::new(),
        emptied: Vec::new(),
        barred: vec![usize::MAX; count],
    };
    let mut weight = 0;
    for (taker, &size) in problem.sizes.iter().enumerate() {
        let mut wanted = size;
        while let Some(given) = (wanted > 0).then(|| flow.augment(taker, wanted, work)).flatten() {
            wanted -= given;
        }
        if work.is_spent() {
            return None;
        }
        weight += wanted;
        flow.holders.push(taker);
    }
    Some(weight)
}

struct Flow<'a> {
    problem: &'a PackProblem<'a>,
    /// For each item, the bytes that it has not handed on.
    spare: Vec<u64>,
    /// For each giver, its takers and how many bytes each got.
    handovers: Vec<Vec<(usize, u64)>>,
    /// The items so far that have bytes to spare.
    holders: Vec<usize>,
    /// The items with no spare bytes, whose takers might be rerouted to other givers.
    emptied: Vec<usize>,
    /// For each item, the last taker that was seen to conflict with it.
    barred: Vec<usize>,
}

/// A taker that the breadth-first search for an augmenting path has reached.
#[derive(Clone, Copy)]
struct Visit {
    taker: usize,
    /// The most bytes that the path to here can carry.
    bytes: u64,
    /// The previous visit on the path, then the giver and the index of the handover that the
    /// previous taker would take over from this one.
    from: Option<(usize, usize, usize)>,
}

impl Flow<'_> {
    /// Finds up to `bytes` for `taker` along one shortest augmenting path, and returns how many.
    fn augment(&mut self, taker: usize, bytes: u64, work: &mut Work) -> Option<u64> {
        let mut visits = vec![Visit { taker, bytes, from: None }];
        // The givers from this index on have been seen.
        let mut unseen = self.emptied.len();
        let mut index = 0;
        while let Some(&Visit { taker, bytes, .. }) = visits.get(index).filter(|_| !work.is_spent())
        {
            let others = self.problem.conflicts.of(taker as u32);
            others.iter().for_each(|&other| self.barred[other as usize] = taker);
            work.spend(30 + others.len() + self.holders.len());
            let may_give = |giver: usize| giver < taker && self.barred[giver] != taker;
            if let Some(holder) = self.holders.iter().rposition(|&giver| may_give(giver)) {
                return Some(self.hand_on(holder, &visits, index));
            }
            work.spend(2 * unseen);
            for place in (0..unseen).rev() {
                let giver = self.emptied[place];
                if may_give(giver) {
                    unseen -= 1;
                    self.emptied.swap(place, unseen);
                    work.spend(5 + 5 * self.handovers[giver].len());
                    let handovers = self.handovers[giver]
                        .iter()
                        .enumerate()
                        .filter(|(_, handover)| handover.1 > 0);
                    visits.extend(handovers.map(|(handover, &(taker, given))| Visit {
                        taker,
                        bytes: bytes.min(given),
                        from: Some((index, giver, handover)),
                    }));
                }
            }
            index += 1;
        }
        // No spare bytes can be reached from these givers, and none ever will be.
        self.emptied.truncate(unseen);
        None
    }

    fn hand_on(&mut self, holder: usize, visits: &[Visit], last: usize) -> u64 {
        let (giver, mut visit) = (self.holders[holder], visits[last]);
        let bytes = visit.bytes.min(self.spare[giver]);
        self.spare[giver] -= bytes;
        if self.spare[giver] == 0 {
            self.emptied.push(self.holders.remove(holder));
        }
        self.handovers[giver].push((visit.taker, bytes));
        while let Some((earlier, giver, handover)) = visit.from {
            visit = visits[earlier];
            self.handovers[giver][handover].1 -= bytes;
            self.handovers[giver].push((visit.taker, bytes));
        }
        bytes
    }
}
