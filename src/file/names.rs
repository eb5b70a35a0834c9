//! Names in files: finding and quoting them, guessing at misspelt ones, and making them distinct.

use std::collections::HashMap;
use std::fmt;

use indexmap::IndexSet;

use super::file_error;
use crate::base::error::Result;

const MAX_CHARS_SHOWN: usize = 80;

/// The names in one of a file's two lists, in order.
pub(super) struct Index<'a> {
    list: &'static str,
    names: IndexSet<&'a str, foldhash::fast::RandomState>,
}

impl<'a> Index<'a> {
    pub fn new(list: &'static str, all: impl ExactSizeIterator<Item = &'a str>) -> Result<Self> {
        let mut names = IndexSet::with_capacity_and_hasher(all.len(), Default::default());
        for (at, name) in all.enumerate() {
            if let (first, false) = names.insert_full(name) {
                let problem = format!("the name is repeated; {list}[{first}] has it already");
                return Err(file_error(place(list, at, name), problem));
            }
        }
        Ok(Self { list, names })
    }

    pub fn place(&self, at: usize) -> String {
        place(self.list, at, self.names[at])
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.names.get_index_of(name)
    }

    pub fn find(&self, name: &str) -> Result<usize, String> {
        self.position(name).ok_or_else(|| {
            let advice = guess(name, self.names.iter().copied());
            let advice = advice.unwrap_or_else(|| format!("it is not in \"{}\"", self.list));
            format!("unknown {} {}; {advice}", self.list.trim_end_matches('s'), Quoted(name))
        })
    }
}

fn place(list: &str, at: usize, name: &str) -> String {
    format!("{list}[{at}] {}", Quoted(name))
}

/// A name as a message shows it: in quotes, escaped, and cut if it is long.
pub(super) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(MAX_CHARS_SHOWN) {
            Some((end, _)) => write!(f, "{:?}...", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

/// A "did you mean" hint with the name in `known` that is closest to `wrong`, if any is close.
pub(super) fn guess<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
    // Comparing is quadratic in the length of a name, and a file may have millions.
    const MAX_COMPARED: usize = 200_000;
    let wrong = Some(wrong).filter(|wrong| wrong.len() <= MAX_CHARS_SHOWN)?.to_lowercase();
    let slack = (wrong.len() / 3).clamp(1, 3);
    let distance = |name: &str| match name.starts_with(&wrong) && wrong.len() > 3 {
        true => 1,
        false => strsim::osa_distance(&wrong, &name.to_lowercase()),
    };
    let near = known.filter(|name| name.len().abs_diff(wrong.len()) <= 3).take(MAX_COMPARED);
    let (distance, name) = near.map(|name| (distance(name), name)).min()?;
    (distance <= slack).then(|| format!("did you mean {}?", Quoted(name)))
}

/// Hands out names, none of them twice.
#[derive(Default)]
pub(super) struct Distinct {
    /// Each name that has been handed out, and the last suffix that was tried for it.
    taken: HashMap<String, u32>,
}

impl Distinct {
    pub fn has(&self, name: &str) -> bool {
        self.taken.contains_key(name)
    }

    /// `wanted` itself, or else the first of `wanted#2`, `wanted#3` and so on that is free.
    pub fn take(&mut self, wanted: &str, is_reserved: impl Fn(&str) -> bool) -> String {
        let mut name = wanted.to_owned();
        while self.has(&name) || is_reserved(&name) {
            let number = self.taken.entry(wanted.to_owned()).or_insert(1);
            *number += 1;
            name = format!("{wanted}#{number}");
        }
        self.taken.insert(name.clone(), 1);
        name
    }
}
