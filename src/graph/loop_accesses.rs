//! Sums up what a loop's body does to a buffer, as accesses of the loop's own op.

use std::ops::Range;

use rangemap::RangeMap;

use super::{Access, Formula, Variable};
use crate::base::byte_rect::ByteRect;
use crate::kernel::Mode;

/// Merges a body's accesses to one buffer, given in order, into accesses of the loop op: at least
/// one, and no two that overlap. Old contents count as read unless a turn is sure to overwrite them
/// first.
pub(super) fn merge_accesses(
    uses: &[&Access],
    has_a_turn: bool,
    lengths_set: &[Variable],
) -> Vec<Access> {
    let first_mode = |access: &Access, is_exact: bool| match access.mode {
        Mode::Write if !(has_a_turn && is_exact) => Mode::Update,
        mode => mode,
    };
    let first = uses[0];
    let widest = uses.iter().copied().fold(first, |widest, it| {
        let is_wider = !it.rect.is_empty() && !contains(widest, it) && contains(it, widest);
        if is_wider { it } else { widest }
    });
    // Outside the body, a length that it sets has no value.
    let formulas = widest.varying.iter().flat_map(|it| it.formulas());
    let is_known = formulas.flat_map(Formula::lengths).all(|it| !lengths_set.contains(&it));
    if is_known && uses.iter().all(|it| contains(widest, it)) {
        let is_changed = uses.iter().any(|access| access.mode.writes() && !access.rect.is_empty());
        let mode = match first.mode {
            _ if !is_changed => Mode::Read,
            Mode::Write => first_mode(first, first.names_same_bytes(widest)),
            _ => Mode::Update,
        };
        return vec![Access { mode, ..widest.clone() }];
    }
    let modes = uses.iter().map(|it| (it.rect, first_mode(it, it.is_exact())));
    let access = |(rect, mode)| Access { rect, varying: None, mode, ..first.clone() };
    partition(&Vec::from_iter(modes)).into_iter().map(access).collect()
}

/// Whether `outer` can stand for `inner`. Accesses that are the same in every run and differ are
/// told apart, so that bytes which are only read stay so.
fn contains(outer: &Access, inner: &Access) -> bool {
    inner.rect.is_empty()
        || outer.names_same_bytes(inner)
        || (!outer.is_exact()
            && outer.rect.surely_contains(inner.rect)
            && outer.surely_contains(inner))
}

/// Cuts rectangles, given in order, into ones that do not overlap. Each byte has the mode of the
/// first rectangle that holds it, but a read becomes an update if a later one writes the byte.
fn partition(uses: &[(ByteRect, Mode)]) -> Vec<(ByteRect, Mode)> {
    // The buffer is seen as a grid with the pitch of the tallest rectangle, or as one long row.
    let strided = uses.iter().map(|it| it.0).filter(|rect| !rect.is_contiguous());
    let width = strided.max_by_key(|rect| rect.rows).map_or(u64::MAX, |rect| rect.pitch);
    let parts =
        || uses.iter().flat_map(|&(rect, mode)| rect.on_grid(width).map(move |it| (it, mode)));
    let mut cuts = Vec::from_iter(parts().flat_map(|((rows, _), _)| [rows.start, rows.end]));
    cuts.sort_unstable();
    cuts.dedup();
    // The modes of the columns, for the rows from each cut to the next.
    let mut bands = vec![RangeMap::new(); cuts.len()];
    for ((rows, columns), mode) in parts() {
        let [first, end] = [rows.start, rows.end].map(|row| cuts.partition_point(|&cut| cut < row));
        bands[first..end].iter_mut().for_each(|band| add(band, &columns, mode));
    }
    let mut rects = Vec::<(ByteRect, Mode)>::new();
    for (band, rows) in bands.into_iter().zip(cuts.windows(2)) {
        for (Range { start, end }, mode) in band {
            let (start, bytes) = (rows[0] * width + start, end - start);
            let rect = ByteRect { start, bytes, rows: rows[1] - rows[0], pitch: width }.flat();
            match rects.last_mut() {
                Some((last, its_mode))
                    if (last.rows, rect.rows, last.end(), *its_mode) == (1, 1, start, mode) =>
                {
                    *last = ByteRect::line(last.start, last.bytes + rect.bytes);
                }
                _ => rects.push((rect, mode)),
            }
        }
    }
    rects
}

fn add(modes: &mut RangeMap<u64, Mode>, columns: &Range<u64>, mode: Mode) {
    let fresh = modes.gaps(columns).map(|gap| (gap, mode));
    let read = modes.overlapping(columns).filter(|(_, old)| **old == Mode::Read && mode.writes());
    let changed = read
        .map(|(part, _)| (part.start.max(columns.start)..part.end.min(columns.end), Mode::Update));
    modes.extend(Vec::from_iter(fresh.chain(changed)));
}
