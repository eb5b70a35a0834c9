//! Names in files: quoting them, guessing at misspelt ones, and making them distinct.

use std::collections::HashMap;
use std::fmt;

const LONGEST_SHOWN: usize = 80;

/// A name as a message shows it: in quotes, escaped, and cut if it is long.
pub(super) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(LONGEST_SHOWN) {
            Some((end, _)) => write!(f, "{:?}...", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

/// Asks whether the nearest of `known` was meant, if any is near.
pub(super) fn guess<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
    // Comparing is quadratic in the length of a name, and a file may have millions.
    const MOST_COMPARED: usize = 200_000;
    let wrong = Some(wrong).filter(|wrong| wrong.len() <= LONGEST_SHOWN)?.to_lowercase();
    let slack = (wrong.len() / 3).clamp(1, 3);
    let distance = |name: &str| match name.starts_with(&wrong) && wrong.len() > 3 {
        true => 1,
        false => strsim::osa_distance(&wrong, &name.to_lowercase()),
    };
    let near = known.filter(|name| name.len().abs_diff(wrong.len()) <= 3).take(MOST_COMPARED);
    let (distance, name) = near.map(|name| (distance(name), name)).min()?;
    (distance <= slack).then(|| format!("did you mean {}?", Quoted(name)))
}

/// Hands out names, none of them twice.
#[derive(Default)]
pub(super) struct Distinct {
    /// Each name that is out, and the last number that was tried after it.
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
