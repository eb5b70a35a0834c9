//! Puts block tasks into the source of a kernel: one alone, or many behind the resident scheduler.
//!
//! Each source gets a namespace and its macros are undefined after it, so that sources cannot
//! clash. A task that runs alone is wrapped the same way, so its names mean the same.

use std::fmt::Write;

use indexmap::IndexMap;

use super::Kernel;
use super::task_code::{TaskCode, Unit, directives, needs_global_scope};

const TASK: &str = include_str!("task.cu");
const RESIDENT: &str = include_str!("resident.cu");

/// Makes a task see itself as the only block of its grid.
const ONE_BLOCK: [(&str, &str); 2] =
    [("blockIdx", "(uint3{0, 0, 0})"), ("gridDim", "(dim3{1, 1, 1})")];
/// Disables non-coherent loads. With `__restrict__` or `__ldg` the compiler assumes that memory is
/// constant until the kernel ends, not just the task.
const COHERENT_LOADS: [(&str, &str); 3] =
    [("__restrict__", ""), ("__restrict", ""), ("__ldg", "overlane_plain_load")];
/// These headers declare overloads of `__ldg`, so they are included before it is redefined.
const EARLY_HEADERS: [&str; 2] = ["cuda_fp16.h", "cuda_bf16.h"];

fn define(text: &mut String, macros: &[(&str, &str)]) {
    macros
        .iter()
        .for_each(|(name, value)| _ = writeln!(text, "#undef {name}\n#define {name} {value}"));
}

/// Appends a source, and for each of its tasks a struct `overlane_task_N` that calls it.
fn append(text: &mut String, unit: &Unit, tasks: &[(usize, &str)]) {
    let space = (!needs_global_scope(unit)).then(|| format!("overlane_unit_{}", tasks[0].0));
    for define in &unit.defines {
        let (name, value) = define.split_once('=').unwrap_or((define, "1"));
        _ = writeln!(text, "#define {name} {value}");
    }
    space.iter().for_each(|space| _ = writeln!(text, "namespace {space} {{"));
    _ = writeln!(text, "#line 1 \"task.cu\"\n{}\n\n#line 1 \"name of the task\"", unit.source);
    for (number, name) in tasks {
        _ = writeln!(text, "OVERLANE_TASK(overlane_task_{number}, {name})");
    }
    if let Some(space) = space {
        text.push_str("}\n");
        tasks
            .iter()
            .for_each(|(number, _)| _ = writeln!(text, "using {space}::overlane_task_{number};"));
    }
    for define in directives(&unit.source, "define").chain(unit.defines.iter().map(String::as_str))
    {
        let mut words = define.split(|it: char| !it.is_alphanumeric() && it != '_');
        // Sources define the compiler's own names for other compilers, in branches that are not
        // taken.
        words
            .next()
            .filter(|name| !name.is_empty() && !name.starts_with("__"))
            .inspect(|name| _ = writeln!(text, "#undef {name}"));
    }
}

fn kernel<'a>(
    name: &str,
    entry: String,
    text: String,
    units: impl Iterator<Item = &'a Unit>,
) -> Kernel {
    // The tasks are of one family, so all units that have options have the same options.
    let last = units.max_by_key(|unit| (needs_global_scope(unit), unit.options.len()));
    let (options, headers) =
        last.map(|it| (it.options.clone(), it.headers.clone())).unwrap_or_default();
    let kernel =
        options.into_iter().fold(Kernel::cuda(name, text).with_entry(entry), Kernel::option);
    headers.into_iter().fold(kernel, |kernel, (name, text)| kernel.header(name, text))
}

/// The kernel that runs one task as a grid of one block.
pub(super) fn alone(task: &TaskCode) -> Kernel {
    let mut text = TASK.to_owned();
    define(&mut text, &ONE_BLOCK);
    append(&mut text, &task.unit, &[(0, &task.name)]);
    let entry = "overlane::Alone<overlane_task_0>::kernel".to_owned();
    kernel(&task.name, entry, text, [&task.unit].into_iter())
}

/// The kernel that runs any of `tasks`, by its position. `inputs` is the length of
/// `Launch::inputs`.
pub(crate) fn resident(tasks: &[&TaskCode], threads: usize, inputs: usize) -> Kernel {
    let mut units = IndexMap::<&Unit, Vec<(usize, &str)>>::new();
    for (number, task) in tasks.iter().enumerate() {
        units.entry(&task.unit).or_default().push((number, &task.name));
    }
    // The unit that needs the global scope goes last, where its names cannot affect the others.
    units.sort_by_cached_key(|unit, _| needs_global_scope(unit));
    let mut text = format!("{TASK}{RESIDENT}");
    let texts = || {
        units
            .keys()
            .flat_map(|unit| unit.headers.iter().map(|header| &*header.1).chain([&*unit.source]))
    };
    let included = Vec::from_iter(texts().flat_map(|text| directives(text, "include")));
    for header in
        EARLY_HEADERS.into_iter().filter(|header| included.iter().any(|line| line.contains(header)))
    {
        _ = writeln!(text, "#if __has_include(<{header}>)\n#include <{header}>\n#endif");
    }
    for (unit, tasks) in &units {
        define(&mut text, &ONE_BLOCK);
        define(&mut text, &COHERENT_LOADS);
        append(&mut text, unit, tasks);
    }
    let all = Vec::from_iter((0..tasks.len()).map(|number| format!("overlane_task_{number}")));
    let entry = format!("overlane::resident<{threads}, {inputs}, {}>", all.join(", "));
    kernel("resident tasks", entry, text, units.keys().copied())
}
