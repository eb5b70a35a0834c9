//! The source of a block task, and which tasks can share a resident kernel.

use std::borrow::Cow;
use std::sync::Arc;

pub(super) const DEFAULT_THREADS: usize = 128;

/// A device function, and what it needs of its block.
#[derive(Clone)]
pub(crate) struct TaskCode {
    pub name: Arc<str>,
    pub unit: Unit,
    pub kind: TaskKind,
    pub shared_bytes: usize,
}

/// Who wrote a task, which decides the blocks that can run it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TaskKind {
    /// A built-in op, which works with any block size.
    BuiltIn,
    /// A [`BlockTask`](crate::BlockTask), which needs exactly this block size.
    User { threads: usize },
}

/// A source, and all that decides what it compiles to.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Unit {
    pub source: Cow<'static, str>,
    /// The `-D` options, which can differ within one module.
    pub defines: Vec<String>,
    pub options: Vec<String>,
    pub headers: Vec<(String, String)>,
}

/// Tasks can share a resident kernel if their families are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Family<'a> {
    pub threads: usize,
    pub options: &'a [String],
    /// A module has room for one source that needs the global scope.
    global: Option<&'a Unit>,
}

impl Default for Family<'_> {
    fn default() -> Self {
        Self { threads: DEFAULT_THREADS, options: &[], global: None }
    }
}

impl TaskCode {
    /// The function `name` in one of this crate's own sources.
    pub fn built_in(name: &str, source: impl Into<Cow<'static, str>>) -> Self {
        let unit = Unit { source: source.into(), ..Unit::default() };
        Self { name: name.into(), unit, kind: TaskKind::BuiltIn, shared_bytes: 0 }
    }

    pub fn is_built_in(&self) -> bool {
        self.kind == TaskKind::BuiltIn
    }

    /// The block size that the task needs, or `None` if any will do.
    pub fn threads(&self) -> Option<usize> {
        match self.kind {
            TaskKind::BuiltIn => None,
            TaskKind::User { threads } => Some(threads),
        }
    }

    /// `None` for a built-in op, which can join any family that has no options.
    pub fn family(&self) -> Option<Family<'_>> {
        let global = needs_global_scope(&self.unit).then_some(&self.unit);
        Some(Family { threads: self.threads()?, options: &self.unit.options, global })
    }
}

/// True if the source cannot be wrapped in a namespace: headers expect the global scope, and a
/// namespace does not keep `extern "C"` names apart.
pub(super) fn needs_global_scope(unit: &Unit) -> bool {
    directives(&unit.source, "include").next().is_some() || unit.source.contains("extern \"C\"")
}

/// The rest of each line that is the preprocessor directive `#word`.
pub(super) fn directives<'a>(source: &'a str, word: &'a str) -> impl Iterator<Item = &'a str> {
    let rest =
        move |line: &'a str| line.trim_start().strip_prefix('#')?.trim_start().strip_prefix(word);
    source.lines().filter_map(rest).map(str::trim_start)
}
