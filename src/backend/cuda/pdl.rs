//! Programmatic dependent launch (PDL): a kernel starts while the one before it is still retiring.
//!
//! A programmatic edge (compute capability 9.0 on) takes about 0.25 µs less than an ordinary one,
//! but the later kernel must wait for the earlier before it touches memory. So each kernel of a
//! CUDA source gets that wait as its first statement, which does nothing in any other launch.
//! Editing text can miss, so nothing rests on it: a kernel gets such an edge only if its PTX
//! shows the wait.

use super::names::in_source;
use super::outline::entries;
use super::tokens::tokens;
use crate::base::device::DeviceInfo;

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

/// The source with the wait at the start of each `__global__` function, except those named. Lines
/// keep their numbers.
pub(super) fn with_waits(source: &str, except: &[String]) -> String {
    let mut edited = String::with_capacity(source.len());
    // Whether this is between the keyword and the body, and whether it is in a directive.
    let (mut is_in_header, mut is_in_directive) = (false, false);
    // A keyword within parentheses is a macro's argument, which may become a string.
    let mut depth = 0u32;
    for token in tokens(source) {
        edited.push_str(token);
        match token {
            "__global__" if depth == 0 => is_in_header = true,
            _ if depth == 0 && except.iter().any(|name| name == token) => is_in_header = false,
            "(" => depth += 1,
            ")" => depth = depth.saturating_sub(1),
            "{" if is_in_header && depth == 0 => {
                edited.push_str(&format!(r#"asm volatile("{WAIT};" ::: "memory");"#));
                is_in_header = false;
            }
            ";" if depth == 0 => is_in_header = false,
            "#" if !is_in_directive => {
                is_in_directive = true;
                is_in_header &= depth > 0;
            }
            "\n" if is_in_directive => {
                is_in_directive = false;
                is_in_header &= depth > 0;
            }
            _ => {}
        }
    }
    edited
}

/// The names, without their scopes, of the kernels that have a wait of their own beside the added one.
pub(super) fn waiting_twice(ptx: &str) -> Vec<String> {
    let twice = entries(ptx).filter(|(_, rest)| {
        rest.split(".func ").next().is_some_and(|body| body.matches(WAIT).count() > 1)
    });
    twice
        .filter_map(|(symbol, _)| Some(in_source(symbol).rsplit("::").next()?.to_owned()))
        .collect()
}

/// Whether an edit may have missed, and put a wait in a function that is no kernel.
pub(super) fn has_stray_wait(ptx: &str) -> bool {
    let mut functions = ptx.split(".func ").skip(1).filter_map(|it| it.split(".entry ").next());
    functions.any(|function| function.contains(WAIT))
}

/// Whether an entry is sure to touch no memory before the wait.
pub(super) fn waits_first(ptx: &str, symbol: &str) -> bool {
    let Some((_, entry)) = ptx.split_once(&format!(".entry {symbol}(")) else { return false };
    let entry = entry.split(".entry ").next().unwrap_or(entry);
    let body = entry.split_once('{').map_or("", |(_, body)| body);
    // The assembler takes these loads for constant, and may move them ahead of the wait. A function
    // that is called may be anywhere in the module.
    let reachable = if body.contains("call") { ptx } else { body };
    if [".nc", "ldu.", "tex.", "tld4.", "suld."].iter().any(|load| reachable.contains(load)) {
        return false;
    }
    // A programmatic edge into a kernel that calls the device runtime faults the device now and then.
    if ["cudaGraph", "__cudaCDP"].iter().any(|call| reachable.contains(call)) {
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
            "__global__ void own() {} __global__ void a(int own) {@}",
            "__global__ /* never closed {",
            "auto s = R\"x(\n)\" __global__ void a() {}\n)x\"; __global__ void b() {@}",
            "auto s = u8R\"(\n__global__ void a() {})\"; int n = 1'000; __global__ void b() {@}",
            "#define KERNEL __global__\n__device__ void helper() {}",
            "#define KERNEL __global__ // note\r\n__device__ void helper() {}",
            "#define MAKE(n) __global__ void n##_k() \\\r\n{@}",
            "#define TEXT(x) #x\nauto s = TEXT(__global__ void a() {});",
            "// a spliced comment \\\n__global__ void a()\n{}",
            "__global__ void a(int x\n#ifdef Y\n, int y\n#endif\n) {@}",
            "#if X\n__global__\n#else\n__device__\n#endif\nvoid a() {}",
        ] {
            let wait = format!(r#"asm volatile("{WAIT};" ::: "memory");"#);
            assert_eq!(
                with_waits(&marked.replace('@', ""), &["own".into()]),
                marked.replace('@', &wait)
            );
        }
    }

    #[test]
    fn a_wait_in_a_helper_is_stray_and_a_second_one_in_a_kernel_is_its_own() {
        let is_stray = |ptx: &str| has_stray_wait(&ptx.replace('@', WAIT));
        assert!(!is_stray(".func f() {} .entry a() {@} .entry b() {@}"));
        assert!(is_stray(".entry a() {} .func f() {@}"));
        let ptx = ".entry _ZN1a1bEv() {@ @} .entry c() {@} .func f() {@}".replace('@', WAIT);
        assert_eq!(waiting_twice(&ptx), ["b"]);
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
