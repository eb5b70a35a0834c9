//! Finds the addresses of temporaries in a capture, and gives them new ones.
//!
//! The driver has already let temporaries share bytes where their lives allow. Those that touch form an
//! *island*, which moves as a whole, so an address just past the end of one stays right too.

use std::ops::Range;

use super::steps::{Kind, Step};
use crate::base::error::{Error, Result};
use crate::graph::ALIGN;

/// The driver pads each allocation to this.
const GRANULE: u64 = 512;

pub(super) struct Relocation {
    /// Sorted by address.
    islands: Vec<Island>,
    delivered: Vec<Delivered>,
    /// What the islands take together.
    pub bytes: u64,
}

struct Island {
    addresses: Range<u64>,
    /// How much higher it lies in the second capture.
    shift: u64,
    /// In the workspace.
    offset: u64,
}

/// A temporary that takes the place of the view which it was to be copied to.
struct Delivered {
    addresses: Range<u64>,
    /// From its allocation to that copy.
    steps: Range<usize>,
    view: u64,
}

fn differs() -> Error {
    Error::invalid("it enqueues different work when it is called again")
}

impl Relocation {
    /// `others` are the steps of a second capture. Each delivery is the source and the target of a copy.
    pub fn new(steps: &[Step], others: &[Step], deliveries: &[[u64; 2]]) -> Result<Self> {
        let (mut all, mut live, mut delivered) = (Vec::new(), Vec::new(), Vec::<Delivered>::new());
        if steps.len() != others.len() {
            return Err(differs());
        }
        for (at, (step, other)) in steps.iter().zip(others).enumerate() {
            match (&step.kind, &other.kind) {
                (Kind::Allocate(own), Kind::Allocate(its)) => {
                    let addresses = own.start..own.end.next_multiple_of(GRANULE);
                    all.push(Island {
                        addresses,
                        shift: its.start.wrapping_sub(own.start),
                        offset: 0,
                    });
                    live.push((own.clone(), at));
                }
                (Kind::Free(start), Kind::Free(_)) => live.retain(|it| it.0.start != *start),
                (Kind::Copy(copy), Kind::Copy(_))
                    if deliveries.iter().any(|it| *it == *step.words) =>
                {
                    let (from, view) = (step.words[0], step.words[1]);
                    let whole =
                        live.iter().find(|it| it.0 == (from..from + copy.WidthInBytes as u64));
                    let mut until_free = (steps[at + 1..].iter())
                        .take_while(|it| !matches!(it.kind, Kind::Free(start) if start == from));
                    // Libraries choose kernels by the alignment of their addresses.
                    if let Some((addresses, first)) =
                        whole.filter(|_| view.is_multiple_of(ALIGN)).cloned()
                        && !until_free
                            .any(|it| it.words.iter().any(|word| addresses.contains(word)))
                    {
                        delivered.push(Delivered { addresses, steps: first..at, view });
                    }
                }
                (own, its) if std::mem::discriminant(own) == std::mem::discriminant(its) => {}
                _ => return Err(differs()),
            }
        }
        if !live.is_empty() {
            return Err(Error::invalid("it keeps memory that it has allocated; a replay cannot"));
        }
        all.sort_unstable_by_key(|island| island.addresses.start);
        let mut islands = Vec::<Island>::new();
        for next in all {
            match islands.last_mut().filter(|last| next.addresses.start <= last.addresses.end) {
                Some(last) if last.shift != next.shift => return Err(differs()),
                Some(last) => last.addresses.end = last.addresses.end.max(next.addresses.end),
                None => islands.push(next),
            }
        }
        let mut bytes = 0;
        for island in &mut islands {
            island.offset = bytes;
            bytes += (island.addresses.end - island.addresses.start).next_multiple_of(GRANULE);
        }
        Ok(Self { islands, delivered, bytes })
    }

    /// Moves the temporaries to the workspace at `start`, and drops the copies that deliver them.
    pub fn apply(&self, steps: &mut [Step], others: &[Step], start: u64) -> Result<()> {
        for (at, (step, other)) in steps.iter_mut().zip(others).enumerate() {
            for (word, &other) in step.words.iter_mut().zip(&other.words) {
                *word = self.moved(at, *word, other, start)?;
            }
        }
        self.delivered.iter().for_each(|it| steps[it.steps.end].kind = Kind::Nothing);
        Ok(())
    }

    /// What a word of a step becomes. `other` is the same word in the second capture.
    fn moved(&self, step: usize, word: u64, other: u64, start: u64) -> Result<u64> {
        let shift = other.wrapping_sub(word);
        let holds = |it: &&Island| {
            it.shift == shift && (it.addresses.start..=it.addresses.end).contains(&word)
        };
        let Some(island) = self.islands.iter().find(holds) else {
            // Padding may differ by anything. An address that has been scaled differs by the shift's bits.
            let bits =
                |number: u64| (number as i64).unsigned_abs().checked_shr(number.trailing_zeros());
            return match shift != 0 && self.islands.iter().any(|it| bits(it.shift) == bits(shift)) {
                true => Err(Error::invalid(
                    "a kernel gets the address of a temporary in a form that cannot be moved",
                )),
                false => Ok(word),
            };
        };
        let is_its = |it: &&Delivered| it.steps.contains(&step) && it.addresses.contains(&word);
        Ok(match self.delivered.iter().find(is_its) {
            Some(delivered) => delivered.view + (word - delivered.addresses.start),
            None => start + island.offset + (word - island.addresses.start),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: u64 = 0x3_0200_0000;
    const FAR: u64 = 64 << 20;

    /// The words of the one step that uses three temporaries, of which the first two touch.
    fn relocated(words: impl Fn(u64) -> Vec<u64>, frees: usize) -> Result<(u64, Vec<u64>)> {
        let capture = |base: u64| {
            let all = [base..base + 1000, base + 1024..base + 2048, base + FAR..base + FAR + 8];
            let step = |kind| Step { kind, words: Vec::new() };
            let mut steps = Vec::from_iter(all.clone().map(Kind::Allocate).map(step));
            steps.push(Step { kind: Kind::Nothing, words: words(base) });
            steps.extend(all[..frees].iter().map(|it| step(Kind::Free(it.start))));
            steps
        };
        let (mut steps, others) = (capture(FIRST), capture(FIRST + 0x3800_0000));
        let relocation = Relocation::new(&steps, &others, &[])?;
        relocation.apply(&mut steps, &others, 1 << 20)?;
        Ok((relocation.bytes, steps.swap_remove(3).words))
    }

    #[test]
    fn addresses_move_and_numbers_that_look_like_them_stay() {
        let words = |base| vec![base + 4, base + 2048, base + FAR, FIRST + 4, 7];
        let moved = vec![(1 << 20) + 4, (1 << 20) + 2048, (1 << 20) + 2048, FIRST + 4, 7];
        assert_eq!(relocated(words, 3).unwrap(), (2560, moved));
    }

    #[test]
    fn what_cannot_be_moved_is_refused() {
        for (result, words) in [
            (relocated(|base| vec![base >> 4], 3), "cannot be moved"),
            (relocated(|base| vec![base - 64], 3), "cannot be moved"),
            (relocated(|base| vec![base], 2), "keeps memory"),
        ] {
            assert!(result.unwrap_err().to_string().contains(words));
        }
    }
}
