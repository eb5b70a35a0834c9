//! Writes a program as CUDA C++: a struct that loads and computes one chunk, for `patterns.cu` to call.

use std::fmt::Write;

use super::node::{Axis, Fold, Indexing, Operation, Position};
use super::program::{Action, Pattern, Program, Scope, Store, ViewKind};

pub(super) const FIRST: &str = "expression";
pub(super) const SECOND: &str = "expression_end";

const PRELUDE: &str =
    concat!(include_str!("../number.cu"), include_str!("operations.cu"), include_str!("pack.cu"));

fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(parts).join(separator)
}

/// The type that holds a view's elements for one chunk.
fn pack(view: ViewKind) -> String {
    let is_vector =
        matches!(view.indexing, Indexing::Element | Indexing::Column | Indexing::Packed);
    format!(
        "Pack<{}, {} * {}>",
        view.of.info().name,
        if is_vector { "WIDTH" } else { "1" },
        view.parts
    )
}

impl Program {
    /// The address of the first number of a view's row.
    fn row_of(&self, view: usize, row: &str) -> String {
        let kind = self.views[view];
        match self.has_pitch(kind) {
            true => format!("view{view} + {row} * pitch{view} * {}", kind.parts),
            false => format!("view{view}"),
        }
    }

    /// The arguments of `load` and `store` for the chunk `at`.
    fn chunk_of(&self, view: usize) -> String {
        let parts = self.views[view].parts;
        match self.views[view].indexing {
            Indexing::Row => format!("view{view} + at.row * {parts}, 0, {parts}"),
            Indexing::Single => format!("view{view}, 0, {parts}"),
            _ => format!("{}, at.first * {parts}, columns * {parts}", self.row_of(view, "at.row")),
        }
    }

    /// A constant `sN` for each step.
    fn steps(&self, scope: &Scope, is_after: bool) -> String {
        let value = |action, of: &str| match action {
            Action::Load { view, part } => {
                let ViewKind { parts, indexing, .. } = self.views[view as usize];
                match indexing {
                    Indexing::Line => format!("view{view}[line * {parts} + {part}]"),
                    _ if is_after => format!("view{view}[{part}]"),
                    Indexing::Row | Indexing::Single => format!("in.view{view}.get({part})"),
                    _ => format!("in.view{view}.get(k * {parts} + {part})"),
                }
            }
            Action::Number(number) => format!("number{number}"),
            Action::Position(_) if is_after => "line".to_owned(),
            Action::Position(Position::Index) => "at.row * columns + at.first + k".to_owned(),
            Action::Position(Position::Row) => "at.row".to_owned(),
            Action::Position(Position::Column) => "at.first + k".to_owned(),
            Action::Total(fold) => format!("Cast<{of}>(totals.fold{fold}.result())"),
            Action::Apply(operation, inputs, count) => {
                let inputs = inputs[..count as usize].iter().map(|step| format!("s{step}"));
                match operation {
                    Operation::Cast => format!("Cast<{of}>({})", join(inputs, "")),
                    Operation::Function(name) => format!(
                        "Cast<{of}>({name}({}))",
                        join(inputs.map(|it| format!("up({it})")), ", ")
                    ),
                    _ => format!("{operation:?}({})", join(inputs, ", ")),
                }
            }
        };
        let line = |(nth, step): (usize, &super::program::Step)| {
            let of = step.of.info().name;
            format!("const {of} s{nth} = {};\n", value(step.action, of))
        };
        scope.steps.iter().enumerate().map(line).collect()
    }

    fn fold_type(&self, fold: Fold, step: u16) -> String {
        let of = self.type_of(step).info().name;
        match fold {
            Fold::Sum => format!("Sum<{of}>"),
            _ => format!(
                "Extreme<{of}, {}, {}>",
                matches!(fold, Fold::Max | Fold::ArgMax),
                matches!(fold, Fold::ArgMin | Fold::ArgMax)
            ),
        }
    }

    /// The kernels' parameters, as types and names.
    fn parameters(&self) -> Vec<(String, String)> {
        let (mut all, is_split) = (Vec::new(), self.layout.second_team.is_some());
        let counts = [("rows", self.has_rows), ("columns", true), ("parts", is_split)];
        all.extend(
            counts.into_iter().filter(|it| it.1).map(|it| ("u64".to_owned(), it.0.to_owned())),
        );
        for (nth, &view) in self.views.iter().enumerate() {
            all.push((format!("{}*", view.of.info().name), format!("view{nth}")));
            all.extend(self.has_pitch(view).then(|| ("u64".to_owned(), format!("pitch{nth}"))));
        }
        all.extend(
            self.numbers
                .iter()
                .enumerate()
                .map(|(nth, of)| (of.info().name.to_owned(), format!("number{nth}"))),
        );
        all.extend(is_split.then(|| ("void*".to_owned(), "workspace".to_owned())));
        all
    }

    /// The members `Loaded`, `load` and `compute`. `per_element` is what the pattern adds for element `k`.
    fn chunk_members(&self, per_element: &str) -> String {
        let is_loaded = |view: &usize| {
            self.each.steps.iter().any(
                |it| matches!(it.action, Action::Load { view: its, .. } if its as usize == *view),
            )
        };
        let loaded = || (0..self.views.len()).filter(is_loaded);
        let fields =
            join(loaded().map(|view| format!("{} view{view};", pack(self.views[view]))), " ");
        let loads = join(
            loaded()
                .map(|view| format!("{}::load({})", pack(self.views[view]), self.chunk_of(view))),
            ",\n",
        );
        let each = |line: &dyn Fn(&Store, usize) -> String| {
            join(self.each.stores.iter().map(|it| line(it, it.view as usize)), "\n")
        };
        let (outputs, sets, stores) = (
            each(&|_, view| format!("{} out{view} = {{}};", pack(self.views[view]))),
            each(&|store, view| set(&format!("out{view}"), store)),
            each(&|_, view| format!("out{view}.store({});", self.chunk_of(view))),
        );
        let steps = self.steps(&self.each, false);
        format!(
            "struct Loaded {{ {fields} }};
            __device__ __forceinline__ Loaded load(At at) const {{ return {{{loads}}}; }}
            template <class Out> __device__ __forceinline__ void compute(At at, const Loaded& in, Out* out) const {{
                const int valid = WIDTH == 1 ? 1 : min((i64)columns - at.first, (i64)WIDTH);
                {outputs}
                #pragma unroll
                for (int k = 0; k < WIDTH; k++) {{\n{steps}{sets}\n{per_element}\n}}
                {stores}
            }}\n"
        )
    }

    /// The members that `patterns.cu` asks of a map.
    fn map_members(&self) -> String {
        let view = self.each.stores[0].view as usize;
        let (pack, bytes) = (pack(self.views[view]), self.views[view].bytes());
        let pitch = if self.has_rows { format!("pitch{view} * {bytes}") } else { "0".to_owned() };
        self.chunk_members("")
            + &format!(
                "static constexpr u64 ALIGN = {pack}::ALIGN, BYTES = {bytes};
                __device__ u64 first_address() const {{ return (u64)view{view}; }}
                __device__ u64 first_pitch() const {{ return {pitch}; }}"
            )
    }

    fn reduce_members(&self, axis: Axis) -> String {
        let each = |line: &dyn Fn(usize, Fold, u16) -> String| {
            join(
                self.folds.iter().enumerate().map(|(nth, &(fold, step))| line(nth, fold, step)),
                " ",
            )
        };
        let (totals, position) = match axis {
            Axis::Whole => (0.to_string(), "at.row * columns + at.first + k"),
            Axis::PerRow => (0.to_string(), "at.first + k"),
            Axis::PerColumn => ("k".to_owned(), "at.row"),
        };
        let adds =
            each(&|nth, _, step| format!("out[{totals}].fold{nth}.add(s{step}, {position});"));
        let store = |Store { view, steps }: &Store| {
            let part =
                |(part, step)| format!("view{view}[line * {} + {part}] = s{step};", steps.len());
            join(steps.iter().enumerate().map(part), " ")
        };
        format!(
            "struct Totals {{
                {}
                __device__ __forceinline__ void settle() {{ {} }}
                __device__ __forceinline__ void merge(const Totals& other) {{ {} }}
            }};
            __device__ __forceinline__ void finish(u64 line, const Totals& totals) const {{\n{}{}\n}}\n{}",
            each(&|nth, fold, step| format!("{} fold{nth};", self.fold_type(fold, step))),
            each(&|nth, _, _| format!("fold{nth}.settle();")),
            each(&|nth, _, _| format!("fold{nth}.merge(other.fold{nth});")),
            self.steps(&self.after, true),
            join(self.after.stores.iter().map(store), "\n"),
            self.chunk_members(&format!("if (k < valid) {{ {adds} }}")),
        )
    }

    /// `term` is the step that is summed, and `store` has the view that gets the results.
    fn scan_members(&self, term: u16, store: &Store, per_element: &str, rest: &str) -> String {
        let (of, kind) = (self.type_of(term), self.views[store.view as usize]);
        let running = if of.is_float() { of.working() } else { of.wide() };
        let per_element = format!("out->terms[k] = k < valid ? up(s{term}) : 0;\n{per_element}");
        format!(
            "typedef {} Wide; typedef {} Running; typedef {} Part; typedef {} Values;
            static constexpr int PARTS = {};\n{}{rest}",
            if of.is_float() { "f64" } else { "u64" },
            if of.is_float() { running.info().name } else { "u64" },
            kind.of.info().name,
            pack(kind),
            kind.parts,
            self.chunk_members(&per_element),
        )
    }
}

/// Puts element `k` of a store into a pack.
fn set(pack: &str, store: &Store) -> String {
    let part = |(part, step)| format!("{pack}.set(k * {} + {part}, s{step});", store.steps.len());
    join(store.steps.iter().enumerate().map(part), " ")
}

pub(super) fn source(program: &Program) -> String {
    let (layout, parameters) = (program.layout, program.parameters());
    let is_split = layout.second_team.is_some();
    let scan = |then: &str| match is_split {
        true => vec!["total_blocks".to_owned(), then.to_owned()],
        false => vec![then.to_owned()],
    };
    let (files, members, patterns) = match &program.pattern {
        Pattern::Map => ("", program.map_members(), vec!["map".to_owned()]),
        &Pattern::Reduce(axis) => {
            let first = match axis {
                Axis::PerColumn => "fold_columns".to_owned(),
                _ => format!("fold_lines<{}, {}>", layout.team, axis == Axis::PerRow),
            };
            let lines = match axis {
                Axis::Whole => "1",
                Axis::PerRow => "rows",
                Axis::PerColumn => "columns",
            };
            let members = program.reduce_members(axis)
                + &format!("__device__ u64 lines() const {{ return {lines}; }}");
            let second = layout.second_team.map(|team| format!("merge_parts<{team}>"));
            (include_str!("folds.cu"), members, [first].into_iter().chain(second).collect())
        }
        Pattern::PrefixSum(store) => {
            let put = format!(
                "__device__ void put(At at, const Values& it) const {{ it.store({}); }}",
                program.chunk_of(store.view as usize)
            );
            (
                include_str!("scans.cu"),
                program.scan_members(store.steps[0], store, "", &put),
                scan("prefix_sum"),
            )
        }
        Pattern::Select { test, values } => {
            let rest = format!(
                "__device__ Part* kept() const {{ return view{}; }}
                __device__ u32* count() const {{ return view{}; }}
                __device__ u64 bound() const {{ return number{}; }}",
                values.view,
                program.views.len() - 1,
                program.numbers.len() - 1,
            );
            (
                include_str!("scans.cu"),
                program.scan_members(*test, values, &set("out->values", values), &rest),
                scan("keep"),
            )
        }
    };
    let mut text = format!("{PRELUDE}{}{files}", include_str!("patterns.cu"));
    _ = writeln!(
        text,
        "struct Expression {{\nstatic constexpr int WIDTH = {}, DEPTH = {};",
        layout.width, layout.depth
    );
    _ = writeln!(
        text,
        "static constexpr bool HAS_ROWS = {}, IS_SPLIT = {is_split};",
        program.has_rows
    );
    text.extend((!program.has_rows).then_some("static constexpr u64 rows = 1;\n"));
    text.extend((!is_split).then_some(
        "static constexpr u64 parts = 1; static constexpr void* workspace = nullptr;\n",
    ));
    parameters.iter().for_each(|(of, name)| _ = writeln!(text, "{of} {name};"));
    _ = writeln!(text, "{members}\n}};");
    let declared = join(parameters.iter().map(|(of, name)| format!("{of} {name}")), ", ");
    let given = join(parameters.into_iter().map(|it| it.1), ", ");
    for (kernel, pattern) in [FIRST, SECOND].into_iter().zip(patterns) {
        _ = writeln!(
            text,
            "__global__ void {kernel}({declared}) {{ {pattern}(Expression{{{given}}}); }}"
        );
    }
    text
}
