//! The ranges that one run gives for its graph's lists of pages.

use std::ops::Range;

use super::bindings::{Bound, misbound};
use super::frame::Frame;
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::{PageList, Pages};
use crate::plan::Planned;
use crate::runtime::lasting::Spans;

/// For each list in use, its bytes as offsets in its slot.
#[derive(Default)]
pub(super) struct RunPages(Vec<(PageList, Spans)>);

/// Each list of pages that a plan has.
pub(super) fn lists(plan: &Planned) -> Vec<PageList> {
    let mut lists = Vec::from_iter(plan.graph.buffers.list.iter().filter_map(|it| it.page_list()));
    // A spilled list, or one on several devices, has several buffers.
    lists.sort_unstable_by_key(|list| list.in_frame);
    lists.dedup();
    lists
}

impl Frame {
    /// Sets a list of pages for this frame's runs: ranges of elements of its slot, in any order. They may
    /// overlap. A new frame has none.
    ///
    /// # Errors
    /// If there are more ranges than the list's bound, a range reaches outside the slot, or the list is of
    /// another graph. The list then stays as it was.
    pub fn set_pages<T: Element>(
        &mut self,
        pages: Pages<T>,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<()> {
        let buffers = &self.0.plan.graph.buffers;
        let (name, slot) = (&*buffers.buffer(pages.list.key)?.name, buffers.buffer(pages.slot)?);
        let (max, len) = (pages.count.0.max as usize, slot.len.max());
        let ranges = ranges.into_iter().take(max.saturating_add(1));
        let ranges = Vec::from_iter(ranges.map(|range| [range.start as u64, range.end as u64]));
        if ranges.len() > max {
            return Err(Error::invalid(format!("`{name}` takes {max} ranges at most")));
        }
        if let Some([start, end]) = ranges.iter().find(|[start, end]| start > end) {
            return Err(Error::invalid(format!(
                "the page {start}..{end} of `{name}` ends before it starts"
            )));
        }
        if let Some(&[start, end]) = ranges.iter().find(|[_, end]| *end > len) {
            return Err(
                ErrorKind::OutOfRange { buffer: slot.name.to_string(), start, end, len }.into()
            );
        }
        self.get(pages.list)?;
        self.set_len(pages.count, ranges.len())?;
        self.get_mut(pages.list).map(|list| list.copy_from_slice(&ranges))
    }
}

impl RunPages {
    /// Reads the lists from a frame, and refuses a range past the end of the buffer that is `bound`.
    pub fn read(lists: &[PageList], frame: &Frame, bound: &[&Bound]) -> Result<Self> {
        let (plan, mut all) = (&*frame.0.plan, Vec::new());
        for &list in lists {
            let Some(Bound { range, .. }) = bound.iter().find(|it| it.slot == list.slot) else {
                continue;
            };
            let size = plan.graph.buffers.list[list.slot.index()].element.size;
            let ranges: &[[u64; 2]] = bytemuck::cast_slice(frame.bytes_of(list.in_frame)?);
            let len = range.rect.bytes / size;
            if let Some([start, end]) = ranges.iter().find(|[_, end]| *end > len) {
                let name = &range.memory.name;
                let problem =
                    format!("has the page {start}..{end}, but `{name}` has {len} elements");
                return Err(misbound(plan, list.slot.index(), problem));
            }
            all.push((list, ranges.iter().map(|[start, end]| start * size..end * size).collect()));
        }
        Ok(Self(all))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, list: PageList) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().filter(move |it| it.0 == list).flat_map(|it| it.1.shifted(0))
    }
}
