//! The names in a module: as its source knows them, and in the error for one that it lacks.

use super::nvrtc::failure;
use crate::base::error::Error;
use crate::kernel::Kernel;

/// Lists the names of the module's kernels.
pub(super) fn no_such_kernel(kernel: &Kernel, names: Vec<String>) -> Error {
    let list = most_alike_first(kernel.name(), names);
    failure(kernel.name(), format!("there is no kernel of that name; the code has {list}"))
}

pub(super) fn most_alike_first(name: &str, mut names: Vec<String>) -> String {
    const SHOWN: usize = 20;
    names.sort_by_cached_key(|it| (!it.contains(name), strsim::levenshtein(it, name)));
    match names.len() {
        0 => "none".to_owned(),
        1..=SHOWN => names.join(", "),
        all => format!("{} and {} more", names[..SHOWN].join(", "), all - SHOWN),
    }
}

/// The name by which a source knows a function or a variable: `a::f` for `_ZN1a1fEPi`.
pub(super) fn in_source(symbol: &str) -> String {
    let Some(rest) = symbol.strip_prefix("_Z") else { return symbol.to_owned() };
    let (mut rest, most) = rest.strip_prefix('N').map_or((rest, 1), |rest| (rest, usize::MAX));
    let parts = std::iter::from_fn(|| {
        // The letter marks a static name.
        rest = rest.trim_start_matches('L');
        let (len, after) = rest.split_at(rest.find(|it: char| !it.is_ascii_digit())?);
        let part;
        (part, rest) = after.split_at_checked(len.parse().ok()?)?;
        Some(part)
    });
    let is_named = |part: &&str| !part.starts_with("_GLOBAL__N") && !part.starts_with("_INTERNAL_");
    Some(Vec::from_iter(parts.take(most).filter(is_named)).join("::"))
        .filter(|it| !it.is_empty())
        .unwrap_or(symbol.to_owned())
}
