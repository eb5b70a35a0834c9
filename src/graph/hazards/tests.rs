//! Inferred edges against a comparison of every pair of ops.

use fixedbitset::FixedBitSet;

use super::*;
use crate::base::element::ElementType;
use crate::base::error::Name;
use crate::graph::{Access, Body, Key};
use crate::kernel::Mode;

/// Ops of one access each, of a few shapes that the seed picks. Long runs of reads or of writes
/// make the large fan-ins that joins are for.
fn random_ops(seed: u64) -> Vec<Op> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (key, element, mut mode) = (Key::new(0), ElementType::of::<u8>(), Mode::Write);
    let shapes = [(); 3].map(|()| {
        let pitch = [0, 0, 64, 64, 128, 96][random.usize(..6)];
        let max_bytes = if pitch == 0 { 1 << random.u8(..13) } else { pitch >> random.u8(..6) };
        (pitch, max_bytes, [64, 4096][random.usize(..2)])
    });
    let (mut shape, run) = (shapes[0], [2, 30, 150][random.usize(..3)]);
    let op = |_| {
        if random.usize(..run) == 0 {
            mode = [Mode::Read, Mode::Read, Mode::Write, Mode::Update][random.usize(..4)];
            shape = shapes[random.usize(..3)];
        }
        let (pitch, max_bytes, reach) = shape;
        let (start, bytes) = (random.u64(..reach), random.u64(1..=max_bytes));
        let rect = match pitch {
            0 => ByteRect::line(start, bytes),
            _ => ByteRect { start, bytes, rows: random.u64(1..64), pitch },
        };
        let access = Access::fixed(key, rect, mode, element);
        Op::new(Name::Fixed("op"), [access].into_iter().collect(), Body::Barrier)
    };
    (0..500).map(op).collect()
}

/// `ancestors` has a set for each earlier node.
fn ancestors_of(before: impl Iterator<Item = usize>, ancestors: &[FixedBitSet]) -> FixedBitSet {
    let mut all = FixedBitSet::new();
    before.for_each(|earlier| all.union_with(&ancestors[earlier]));
    all
}

#[test]
fn summaries_give_every_true_order_and_no_other() {
    let mut joins = 0;
    for seed in 0..60 {
        let ops = random_ops(seed);
        let mut hazards = Hazards { credit: 0, ..Hazards::default() };
        // The ops that precede or are each node, and each op.
        let (mut inferred, mut expected) = (Vec::new(), Vec::new());
        for (index, op) in ops.iter().enumerate() {
            let before = hazards.conflicts(op, |members| {
                inferred.push(ancestors_of(members.iter().map(|&it| it as usize), &inferred));
                joins += 1;
                inferred.len() as u32 - 1
            });
            hazards.record(inferred.len() as u32, op, &before);
            let conflicts = |&earlier: &usize| {
                let (a, b) = (&ops[earlier].accesses[0], &op.accesses[0]);
                (a.mode.writes() || b.mode.writes()) && a.rect.overlaps(b.rect)
            };
            let mut ours = ancestors_of(before.iter().map(|&it| it as usize), &inferred);
            let mut theirs = ancestors_of((0..index).filter(conflicts), &expected);
            assert!(ours.ones().eq(theirs.ones()), "seed {seed}, op {index}");
            ours.grow_and_insert(index);
            theirs.grow_and_insert(index);
            inferred.push(ours);
            expected.push(theirs);
        }
    }
    assert!(joins > 100, "only {joins} joins were tried");
}
