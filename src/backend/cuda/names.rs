//! The error for a kernel's name that its code does not have.

use super::nvrtc::failure;
use crate::base::error::Error;
use crate::kernel::Kernel;

/// Lists the symbols of the module's kernels, the most alike first.
pub(super) fn no_such_kernel(kernel: &Kernel, symbols: &[String]) -> Error {
    const SHOWN: usize = 20;
    let mut symbols = Vec::from_iter(symbols.iter().map(String::as_str));
    symbols.sort_by_cached_key(|it| {
        (!it.contains(kernel.name()), strsim::levenshtein(it, kernel.name()))
    });
    let list = match symbols.len() {
        0 => "none".to_owned(),
        1..=SHOWN => symbols.join(", "),
        all => format!("{} and {} more", symbols[..SHOWN].join(", "), all - SHOWN),
    };
    failure(kernel, format!("there is no kernel of that name; the code has {list}"))
}

/// The name by which a source knows a function: `a::f` for `_ZN1a1fEPi`.
pub(super) fn in_source(symbol: &str) -> String {
    let Some(rest) = symbol.strip_prefix("_Z") else { return symbol.to_owned() };
    let (mut rest, most) = rest.strip_prefix('N').map_or((rest, 1), |rest| (rest, usize::MAX));
    let parts = std::iter::from_fn(|| {
        let (len, after) = rest.split_at(rest.find(|it: char| !it.is_ascii_digit())?);
        let part;
        (part, rest) = after.split_at_checked(len.parse().ok()?)?;
        Some(part)
    });
    Some(Vec::from_iter(parts.take(most)).join("::"))
        .filter(|it| !it.is_empty())
        .unwrap_or(symbol.to_owned())
}
