//! Imports go one way, down the table of ARCHITECTURE.md.

use std::path::{Path, PathBuf};

/// A module may name only those on later lines, and the others of its own line.
const ORDER: &str = "
    testing
    model
    file
    interop
    chunks
    group
    communicator
    executor
    program
    frame
    bindings
    ranks
    stopwatch
    tensor
    ops
    tensor_shape
    host_buffer
    device_buffer stream
    lasting
    measure runtime
    leases
    marker
    devices
    driver
    memory
    backend
    profile
    plan
    check
    graph
    schedule
    kernel
    pending
    threads
    fork
    region
    element
    printable
    error bytes device";

/// What is further down and still out of bounds.
const APART: [(&str, &str); 3] = [("backend", "plan"), ("backend", "schedule"), ("memory", "plan")];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let all = entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == "rs")).collect()
}

#[test]
fn each_module_names_only_those_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let rank = |module: &str| {
        ORDER.lines().position(|line| line.split_whitespace().any(|it| it == module))
    };
    let (mut wrong, mut seen) = (Vec::new(), 0);
    for path in sources(&root) {
        let within = path.strip_prefix(&root).unwrap();
        let module = within.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        let text = std::fs::read_to_string(&path).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code = String::from_iter(
            lines
                .filter(|line| !line.trim_start().starts_with("//"))
                .map(|line| format!("{line}\n")),
        );
        if code.contains("cudarc::") && !within.starts_with("backend/cuda") && module != "interop" {
            wrong.push(format!("{within:?} names cudarc"));
        }
        if ["bin", "lib"].contains(&module) {
            continue;
        }
        let own = rank(module).unwrap_or_else(|| panic!("`{module}` has no place in the order"));
        for rest in code.split("crate::").skip(1) {
            let other = rest.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap();
            seen += 1;
            // A name that is re-exported at the root would hide its module.
            if rank(other).is_none_or(|theirs| theirs < own) || APART.contains(&(module, other)) {
                wrong.push(format!("{within:?} names `crate::{other}`"));
            }
        }
    }
    assert!(seen > 500 && wrong.is_empty(), "{wrong:#?}");
}
