//! Notes which features the cases have drawn, so that one cannot drop out of the generator unseen.

use std::collections::BTreeMap;

use overlane::{Plan, Resident};

use super::calls::{Call, End, Mode, RunCall};
use super::case::{
    Action, Amount, Case, Code, Count, HOST_LENGTHS, Kind, Move, Nesting, Options, Shape, Span,
    Varies, Via, actions,
};
use super::spans::{MAX_MEDIUM, MAX_SMALL};

/// For each feature, how many cases have had it.
#[derive(Default)]
pub struct Coverage(BTreeMap<&'static str, u64>);

/// Counts a feature for each pattern, which is also its name.
macro_rules! note {
    ($coverage:ident, $items:expr, $($pattern:pat $(if $guard:expr)?),+ $(,)?) => {$(
        let is_drawn = $items.iter().any(|item| matches!(*item, $pattern $(if $guard)?));
        $coverage.count(stringify!($pattern $(if $guard)?), is_drawn);
    )+};
}

impl Coverage {
    pub fn add(&mut self, case: &Case, plan: &Plan) {
        self.add_steps(case);
        self.add_sizes(case);
        note!(
            self,
            [case.options],
            Options { replay: false, .. },
            Options { records_in_background: true, .. },
            Options { searches: true, .. },
            Options { in_flight: 2.., always_cuts: true, .. },
            Options { has_variables: true, .. } if !case.stores.is_empty(),
            Options { programs: 2.., .. },
            Options { budget_slack: Some(0), .. },
            Options { resident: Resident::Auto, .. },
            Options { resident: Resident::Always, .. },
            Options { devices: 2.., peer_to_peer: true, .. },
            Options { devices: 2.., peer_to_peer: false, .. },
        );
        note!(self, case.script,
            Call::Run(RunCall { mode: Mode::Profile, .. }),
            Call::Run(RunCall { mode: Mode::Progress, .. }),
            Call::Run(RunCall { mode: Mode::Debug, .. }),
            Call::Run(RunCall { end: End::AwaitLater, .. }),
            Call::Run(RunCall { end: End::Drop, .. }),
            Call::Run(RunCall { end: End::Cancel { .. }, .. }),
            Call::Run(run) if run.takes_new_frame && run.is_lazy,
            Call::Run(run) if run.takes_new_frame && !run.is_lazy,
            Call::Run(run) if run.stages,
            Call::Run(run) if run.values.lengths.contains(&0),
            Call::Bind { to, .. } if to.start > 0,
            Call::Reallocate { .. },
            Call::Upload { .. },
            Call::Download(_),
            Call::Copy { .. },
            Call::Launch { .. },
            Call::Submit { is_on_stream: true, .. },
            Call::Submit { is_on_stream: false, .. },
            Call::Trim,
        );
        let budget = plan.memory().budget.as_ref();
        self.count("spills", budget.is_some_and(|budget| budget.spilled.get() > 0));
        self.count("regions", !plan.regions().is_empty());
    }

    fn add_steps(&mut self, case: &Case) {
        let all = actions(&case.steps);
        let kind = |span: &Span| case.buffers[span.buffer].kind;
        let is_nested = |action: &&Action| matches!(action, Action::Nested { .. });
        note!(self, all,
            Action::Copy { from, .. } if kind(from).is_on_host(),
            Action::Copy { to, .. } if kind(to).is_on_host(),
            Action::Copy { to: Span { shape: Shape::Rows { .. }, .. }, .. },
            Action::Copy { via: Via::Closure, .. } | Action::Fill { via: Via::Closure, .. },
            Action::Copy { via: Via::CapturableClosure, .. },
            Action::Copy { via: Via::TensorMap, .. },
            Action::Fill { via: Via::CapturableClosure, .. },
            Action::Copy { via: Via::AllocatingClosure, .. } | Action::Fill { via: Via::AllocatingClosure, .. },
            Action::Fill { value: Amount::Scalar(_), .. },
            Action::Binary { .. },
            Action::Scale { .. },
            Action::Shift { .. },
            Action::Axpy { .. },
            Action::Dot { .. },
            Action::LowBytes { .. },
            Action::Gemm { .. },
            Action::Binary { function: super::case::Function::PrefixSum, .. },
            Action::Binary { function: super::case::Function::Select, .. },
            Action::Stir { code: Code::Kernel, micros: 1.., .. },
            Action::Stir { code: Code::RestrictKernel, .. },
            Action::Stir { code: Code::EarlyKernel, .. },
            Action::Stir { code: Code::CooperativeKernel, .. },
            Action::Stir { code: Code::BlockTask, .. },
            Action::Stir { code: Code::HostTask, .. },
            Action::Stir { code: Code::AsyncHostTask, .. },
            Action::Paged { sum: None, .. },
            Action::Paged { sum: Some(_), .. },
            Action::SetLength { .. },
            Action::Send(_),
            Action::Nested { nesting: Nesting::RepeatFor { length: ..HOST_LENGTHS }, .. },
            Action::Nested { nesting: Nesting::RepeatFor { length: HOST_LENGTHS.. }, .. },
            Action::Nested { body, .. } if body.iter().any(|it| matches!(it.action, Action::Send(_))),
            Action::Nested { body, .. } if body.iter().any(|it| matches!(it.action, Action::SetLength { .. })),
            Action::Barrier,
            Action::Gate,
            Action::Checkpoint(_),
            Action::Nested { nesting: Nesting::Repeat { .. }, .. },
            Action::Nested { nesting: Nesting::While { .. }, .. },
            Action::Nested { nesting: Nesting::When { .. }, .. },
            Action::Nested { nesting: Nesting::Inline, .. },
            Action::Nested { body, .. } if actions(body).iter().any(is_nested),
        );
        let spans = Vec::from_iter(all.iter().flat_map(|it| it.spans()));
        note!(self, spans,
            Span { moves: Some(Move { length: ..HOST_LENGTHS, .. }), .. },
            Span { moves: Some(Move { length: HOST_LENGTHS.., .. }), .. },
            Span { moves: Some(Move { step: 1, .. }), shape: Shape::Rows { pitch: 2.., .. }, .. },
            Span { moves: Some(Move { step: 2.., .. }), shape: Shape::Rows { .. }, .. },
            Span { shape: Shape::Rows { varies: Varies::Rows(_), .. }, .. },
            Span { shape: Shape::Rows { varies: Varies::Columns(_), .. }, .. },
            Span { shape: Shape::Follows { count: Count::Sum(..), .. }, .. },
            Span { shape: Shape::Follows { count: Count::Product(..), .. }, .. },
            Span { shape: Shape::Follows { count: Count::Min(..), .. }, .. },
            Span { shape: Shape::Follows { count: Count::InSteps { length: HOST_LENGTHS.., .. }, .. }, .. },
            span @ Span { shape: Shape::Follows { .. }, .. }
                if kind(&span).first_store().is_some() && case.buffers[span.buffer].shape == span.shape,
        );
        let kinds = Vec::from_iter(all.iter().flat_map(|it| it.spans()).map(|span| kind(&span)));
        note!(self, kinds, Kind::Slot { .. }, Kind::HostSlot { .. }, Kind::Host, Kind::Arena);
    }

    /// The size of an op decides what kind of node it replays as, and each kind must follow a length.
    fn add_sizes(&mut self, case: &Case) {
        let all = actions(&case.steps);
        let following = |span: &Span| match span.shape {
            Shape::Follows { .. } => span.shape.count(case.bounds),
            _ => 0,
        };
        let is_small = |span| (1..=MAX_SMALL).contains(&following(span));
        note!(self, all,
            Action::Copy { to, .. } if is_small(to),
            Action::Copy { to, .. } if following(to) > MAX_MEDIUM,
            Action::Fill { to, value: Amount::Fixed(_), .. } if is_small(to),
            Action::Fill { to, value: Amount::Fixed(_), .. } if following(to) > MAX_SMALL,
            Action::Stir { to, .. } if is_small(to),
            Action::Stir { to, .. } if following(to) > MAX_SMALL,
            Action::Reduce { x, .. } if is_small(x),
            Action::Reduce { x, .. } if following(x) > MAX_SMALL,
        );
    }

    pub fn count(&mut self, feature: &'static str, is_drawn: bool) {
        *self.0.entry(feature).or_default() += u64::from(is_drawn);
    }

    pub fn cases_with(&self, feature: &str) -> u64 {
        self.0.get(feature).copied().unwrap_or(0)
    }

    pub fn missing(&self) -> Vec<&'static str> {
        self.0.iter().filter(|(_, count)| **count == 0).map(|(feature, _)| *feature).collect()
    }
}
