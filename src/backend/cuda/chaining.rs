//! Lets a replay launch a kernel while the one before it is still retiring.
//!
//! A programmatic edge (compute capability 9.0 on) takes about 0.25 µs less than an ordinary one,
//! but the later kernel must wait for the earlier before it touches memory. So each kernel of a
//! CUDA source gets that wait as its first statement, which does nothing in any other launch.
//! Editing text can miss, so nothing rests on it: a kernel is chained only if its PTX shows the wait.

use crate::device::DeviceInfo;

const WAIT: &str = "griddepcontrol.wait";

pub(super) fn is_supported(device: &DeviceInfo) -> bool {
    device.compute_capability >= Some((9, 0))
}

/// The back end's own PTX has its waits in comments, as older devices refuse them.
pub(super) fn for_device(ptx: &str, device: &DeviceInfo) -> String {
    match is_supported(device) {
        true => ptx.replace("sm_52", "sm_90").replace(&format!("// {WAIT}"), WAIT),
        false => ptx.to_owned(),
    }
}

/// The source with the wait at the start of each `__global__` function. Lines keep their numbers.
pub(super) fn with_waits(source: &str) -> String {
    let (mut edited, mut rest) = (String::with_capacity(source.len()), source);
    // How deep in parentheses, while between the keyword and the body.
    let mut depth = None;
    while !rest.is_empty() {
        let (token, after) = rest.split_at(token_len(rest));
        edited.push_str(token);
        depth = match (token, depth) {
            ("__global__", _) => Some(0u32),
            ("(", Some(open)) => Some(open + 1),
            (")", Some(open)) => open.checked_sub(1),
            ("{", Some(0)) => {
                edited.push_str(&format!(r#"asm volatile("{WAIT};" ::: "memory");"#));
                None
            }
            (";" | "#", Some(0)) => None,
            _ => depth,
        };
        rest = after;
    }
    edited
}

/// A comment, a literal, a word or one other character.
fn token_len(text: &str) -> usize {
    let through = |end: &str| text[2..].find(end).map_or(text.len(), |at| at + 2 + end.len());
    let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
    match text.chars().next() {
        _ if text.starts_with("//") => through("\n"),
        _ if text.starts_with("/*") => through("*/"),
        Some(quote @ ('"' | '\'')) => {
            let mut is_escaped = false;
            let end = text[1..].find(|next| {
                let ends = (next == quote && !is_escaped) || next == '\n';
                is_escaped = next == '\\' && !is_escaped;
                ends
            });
            end.map_or(text.len(), |at| at + 2)
        }
        Some(first) if is_in_word(first) => {
            text.find(|next| !is_in_word(next)).unwrap_or(text.len())
        }
        first => first.map_or(0, char::len_utf8),
    }
}

/// Whether an entry is sure to touch no memory before the wait.
pub(super) fn waits_first(ptx: &str, symbol: &str) -> bool {
    let Some((_, entry)) = ptx.split_once(&format!(".entry {symbol}(")) else { return false };
    let entry = entry.split(".entry ").next().unwrap_or(entry);
    let body = entry.split_once('{').map_or("", |(_, body)| body);
    // The assembler takes these loads for constant, and may move them ahead of the wait. A function
    // that is called may be anywhere in the module.
    let reach = if body.contains("call") { ptx } else { body };
    if [".nc", "ldu.", "tex.", "tld4.", "suld."].iter().any(|load| reach.contains(load)) {
        return false;
    }
    let is_harmless = |line: &&str| {
        let starts = [".", "//", "ld.param", "mov.", "cvta.", "add.", "$L__"];
        line.is_empty() || starts.iter().any(|start| line.starts_with(start))
    };
    body.lines()
        .map(str::trim)
        .find(|line| !is_harmless(line))
        .is_some_and(|line| line.starts_with(WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_goes_only_into_the_bodies_of_kernels() {
        for marked in [
            "__global__ void a(S s = S{}) {@ {} } void b() {}",
            "/* __global__ */ void a() {} // __global__\nvoid b() {}",
            "auto s = \"\\\"__global__\"; void a() {} char c = '\"'; __global__ void é() {@}",
            "__global__ void a(); void b() {} int my__global__() {}",
            "__global__ /* never closed {",
        ] {
            let wait = format!(r#"asm volatile("{WAIT};" ::: "memory");"#);
            assert_eq!(with_waits(&marked.replace('@', "")), marked.replace('@', &wait));
        }
    }

    #[test]
    fn a_store_or_a_branch_ahead_of_the_wait_rules_a_kernel_out() {
        let waits = |first: &str| {
            let ptx = format!(".entry k(.param .u64 p)\n{{\n.reg .b64 %a;\n{first}\n{WAIT};\n}}");
            (waits_first(&ptx, "k"), waits_first(&ptx, "other"))
        };
        assert_eq!(waits("ld.param.u64 %a, [p];"), (true, false));
        for first in ["st.global.u64 [%a], 1;", "ld.global.u64 %a, [%a];", "@%p bra END;"] {
            assert_eq!(waits(first), (false, false), "{first}");
        }
    }
}
