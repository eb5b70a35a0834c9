//! What a module's PTX says of its kernels and variables.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::names::in_source;
use super::tokens::tokens;

/// It is empty for a cubin, which has no PTX.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outline {
    /// By symbol.
    pub kernels: BTreeMap<String, Entry>,
    /// The symbol of each name that NVRTC was asked for, by that name without its spaces.
    instances: BTreeMap<String, String>,
    /// The symbol of each `__device__` and `__constant__` variable, and whether the code may write it.
    pub variables: BTreeMap<String, bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// Its text from its parameters up to its body.
    pub declaration: String,
    /// Whether it starts with `griddepcontrol.wait`: see [`pdl`](super::pdl).
    pub supports_pdl: bool,
}

fn without_spaces(name: &str) -> String {
    name.split_whitespace().collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && !"_$%.".contains(it)).filter(|it| !it.is_empty())
}

/// The name of each entry, and the text that follows it.
pub(super) fn entries(ptx: &str) -> impl Iterator<Item = (&str, &str)> {
    ptx.split(".entry").skip(1).map(str::trim_start).map(|entry| {
        entry.split_at(entry.find(|it: char| "({".contains(it) || it.is_whitespace()).unwrap_or(0))
    })
}

impl Outline {
    pub fn of(ptx: &str) -> Self {
        let is_code = |token: &&str| !token.starts_with("//") && !token.starts_with("/*");
        let ptx = String::from_iter(tokens(ptx).filter(is_code));
        let kernels = entries(&ptx).map(|(symbol, rest)| {
            let declaration = rest.split('{').next().unwrap_or_default().to_owned();
            (symbol.to_owned(), Entry { declaration, supports_pdl: false })
        });
        let functions =
            Vec::from_iter(ptx.split(".entry").flat_map(|it| it.split(".func")).map(Function::new));
        let variables = ptx.lines().filter_map(|line| {
            let mut words = words(line).skip_while(|it| [".visible", ".weak"].contains(it));
            let space = words.next().filter(|it| [".global", ".const"].contains(it))?;
            let symbol =
                words.find(|it| !it.starts_with(|it: char| it == '.' || it.is_numeric()))?;
            // The compiler's own strings and tables have such names.
            let is_users = !symbol.starts_with('$') && !symbol.starts_with("__");
            let is_written =
                || space == ".global" && functions.iter().any(|it| it.may_write(symbol));
            is_users.then(|| (symbol.to_owned(), is_written()))
        });
        Self { kernels: kernels.collect(), variables: variables.collect(), ..Self::default() }
    }

    pub fn add_instance(&mut self, name: &str, symbol: String) {
        self.instances.insert(without_spaces(name), symbol);
    }

    /// The symbol of a kernel of CUDA C++. `None` if it has no kernel of that name, or several.
    pub fn symbol(&self, name: &str) -> Option<&str> {
        let mut named = self.kernels.keys().filter(|symbol| in_source(symbol) == name);
        let only = || named.next().filter(|_| named.next().is_none());
        self.instances.get(&without_spaces(name)).or_else(only).map(String::as_str)
    }

    pub fn written_variable(&self) -> Option<&str> {
        self.variables.iter().find(|it| *it.1).map(|it| it.0.as_str())
    }
}

/// A function's text, split once: a source that includes CUB has hundreds of variables to ask about.
struct Function<'a> {
    /// The words of each, without its predicate.
    instructions: Vec<Vec<&'a str>>,
    words: BTreeSet<&'a str>,
}

impl<'a> Function<'a> {
    fn new(text: &'a str) -> Self {
        let split = |line: &'a str| {
            Vec::from_iter(words(line).skip(usize::from(line.trim_start().starts_with('@'))))
        };
        let instructions =
            text.lines().map(split).filter(|it| it.len() > 1 && !it[0].starts_with('.'));
        let instructions = Vec::from_iter(instructions);
        Self { words: instructions.iter().flatten().copied().collect(), instructions }
    }

    /// Whether it does anything with a variable's address but compute with it and load from it.
    fn may_write(&self, symbol: &str) -> bool {
        // The registers that may hold an address within it. A loop can add to them on a second pass.
        let (mut derived, mut known) = (BTreeSet::from_iter(self.words.get(symbol).copied()), 0);
        while std::mem::replace(&mut known, derived.len()) < derived.len() {
            for words in &self.instructions {
                if !words[1..].iter().any(|word| derived.contains(word)) {
                    continue;
                }
                match words[0].split('.').next() {
                    Some("ld" | "ldu" | "setp") => {}
                    Some("mov" | "cvta" | "add" | "sub" | "mad" | "selp" | "and" | "or") => {
                        derived.insert(words[1]);
                    }
                    _ => return true,
                }
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_variables_take_no_time_for_each_other() {
        let ptx =
            String::from_iter((0..20_000).map(|nth| format!(".global .b8 unused{nth}[1];\n")));
        let outline = Outline::of(&(ptx + ".entry k() {\nst.global.u8 [unused7], 1;\n}"));
        assert_eq!(
            (outline.variables.len(), outline.written_variable()),
            (20_000, Some("unused7"))
        );
    }

    #[test]
    fn a_variable_is_written_only_if_its_address_reaches_more_than_loads() {
        let outline = Outline::of(
            ".global .align 4 .b8 table[8] = {1};\n.visible .global .u32 counts[4];\n\
             .const .u32 factor;\n.global .u32 passed;\n.global .b8 $str[2];\n\
             .entry k() {\nmov.u64 %a, table;\nadd.s64 %b, %a, 4;\nld.global.u32 %r, [%b];\n\
             L: @%p st.global.u32 [%d], %r;\n@!%p red.global.add.u32 [%d+4], %r;\n\
             add.s64 %d, %c, 4;\nmov.u64 %c, counts;\n}\n\
             .func f() {\nmov.u64 %b, passed;\nst.param.b64 [param0], %b;\n}",
        );
        let found = Vec::from_iter(outline.variables.iter().map(|it| (it.0.as_str(), *it.1)));
        assert_eq!(
            found,
            [("counts", true), ("factor", false), ("passed", true), ("table", false)]
        );
    }
}
