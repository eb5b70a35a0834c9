//! Checks for data races within each buffer: a write is ordered against every other access to the
//! same bytes.

use rangemap::RangeMap;

use super::ensure;
use super::order::{Latest, Order};
use crate::base::error::Result;

#[derive(Clone, Default, PartialEq, Eq)]
struct LastAccesses {
    writer: Option<usize>,
    readers: Latest,
}

pub(super) fn check(order: &Order<'_>) -> Result<()> {
    let buffers = &order.graph.buffers.list;
    let mut touched = vec![RangeMap::<u64, LastAccesses>::new(); buffers.len()];
    for step in 0..order.schedule.steps.len() {
        for access in &order.op(step).accesses {
            let (info, map) = (&buffers[access.buffer()], &mut touched[access.buffer()]);
            let because = || format!("they conflict on `{}`", &*info.name);
            for run in access.rect.runs() {
                ensure(run.end <= info.bytes(), "an access leaves its buffer")?;
                let known = map.overlapping(&run).map(|(part, state)| {
                    (part.start.max(run.start)..part.end.min(run.end), state.clone())
                });
                let parts: Vec<_> =
                    known.chain(map.gaps(&run).map(|gap| (gap, LastAccesses::default()))).collect();
                for (part, mut state) in parts {
                    let readers = state.readers.iter().filter(|_| access.mode.writes());
                    for &earlier in state.writer.iter().chain(readers) {
                        order.require(earlier, step, because)?;
                    }
                    match access.mode.writes() {
                        true => state = LastAccesses { writer: Some(step), readers: Latest::new() },
                        false => order.keep_latest(&mut state.readers, step),
                    }
                    map.insert(part, state);
                }
            }
        }
    }
    Ok(())
}
