//! A count as a function of a graph's lengths, in a normal form: a constant plus a sum of products.
//!
//! Formulas that differ only in the order or the grouping of their sums and products are equal. No
//! formula falls when a length rises, so it is least with all lengths at 0 and greatest with all at
//! their bounds.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::handle::Key;

/// How many lengths, divisions and minimums a formula may have once it is multiplied out.
pub(super) const MAX_FACTORS: usize = 256;
/// How many divisions and minimums [`Formula::is_at_most`] looks into.
const PROOF_DEPTH: u32 = 6;

/// A length, as formulas know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Variable {
    pub key: Key,
    pub max: u64,
    pub is_on_device: bool,
}

/// Cheap to clone. Its arithmetic saturates, so that limits refuse what overflows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Formula {
    constant: u64,
    /// `None` if the formula is fixed.
    sum: Option<Arc<Sum>>,
}

#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Sum {
    max: u64,
    /// Counts those within other factors too.
    factors: usize,
    /// Sorted by their factors, which no two share.
    terms: Vec<Term>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Term {
    /// Sorted, and at least one.
    pub factors: Vec<Factor>,
    pub coefficient: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Factor {
    Length(Variable),
    DivCeil(Formula, u64),
    Min(Formula, Formula),
}

type SortKey<'a> = (u64, &'a [Term]);

/// An arbitrary order, for the normal form. `Formula` has none, as its `min` and `max` are numbers.
impl Ord for Factor {
    fn cmp(&self, other: &Self) -> Ordering {
        self.sort_key().cmp(&other.sort_key())
    }
}

impl PartialOrd for Factor {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Factor {
    fn sort_key(&self) -> (Option<SortKey<'_>>, Option<SortKey<'_>>, Option<Variable>, u64) {
        match self {
            Self::Length(length) => (None, None, Some(*length), 0),
            Self::DivCeil(dividend, divisor) => (Some(dividend.sort_key()), None, None, *divisor),
            Self::Min(a, b) => (Some(a.sort_key()), Some(b.sort_key()), None, 0),
        }
    }

    fn at(&self, value: &impl Fn(Variable) -> u64) -> u64 {
        match self {
            Self::Length(length) => value(*length),
            Self::DivCeil(dividend, divisor) => dividend.at(value).div_ceil(*divisor),
            Self::Min(a, b) => a.at(value).min(b.at(value)),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Length(_) => 1,
            Self::DivCeil(dividend, _) => 1 + dividend.size(),
            Self::Min(a, b) => 1 + a.size() + b.size(),
        }
    }
}

impl Term {
    fn at(&self, value: &impl Fn(Variable) -> u64) -> u64 {
        self.factors.iter().map(|it| it.at(value)).fold(self.coefficient, u64::saturating_mul)
    }
}

impl From<u64> for Formula {
    fn from(constant: u64) -> Self {
        Self { constant, sum: None }
    }
}

impl From<Variable> for Formula {
    fn from(length: Variable) -> Self {
        Self::of(Factor::Length(length))
    }
}

impl Formula {
    fn of(factor: Factor) -> Self {
        Self::of_terms(0, [Term { factors: vec![factor], coefficient: 1 }])
    }

    fn of_terms(mut constant: u64, terms: impl IntoIterator<Item = Term>) -> Self {
        let mut merged = BTreeMap::<Vec<Factor>, u64>::new();
        for Term { mut factors, coefficient } in terms.into_iter().filter(|it| it.coefficient > 0) {
            factors.sort_unstable();
            let total =
                if factors.is_empty() { &mut constant } else { merged.entry(factors).or_default() };
            *total = total.saturating_add(coefficient);
        }
        let terms = Vec::from_iter(
            merged.into_iter().map(|(factors, coefficient)| Term { factors, coefficient }),
        );
        let max = terms.iter().map(|it| it.at(&|length| length.max)).fold(0, u64::saturating_add);
        let factors = terms.iter().flat_map(|it| &it.factors).map(Factor::size).sum();
        let is_one_length = (constant, factors) == (0, 1) && terms[0].coefficient == 1;
        let overflows = factors > 0 && !is_one_length && max.saturating_add(constant) == u64::MAX;
        if overflows || factors > MAX_FACTORS {
            return Self::unusable(Key::TOO_LARGE, max.saturating_add(constant));
        }
        Self { constant, sum: (factors > 0).then(|| Arc::new(Sum { max, factors, terms })) }
    }

    /// Follows a length that no graph has, so every op that uses it is refused.
    pub(super) fn unusable(key: Key, max: u64) -> Self {
        Variable { key, max, is_on_device: false }.into()
    }

    fn sort_key(&self) -> SortKey<'_> {
        (self.constant, self.terms())
    }

    fn size(&self) -> usize {
        self.sum.as_ref().map_or(0, |sum| sum.factors)
    }

    pub fn constant(&self) -> u64 {
        self.constant
    }

    pub fn terms(&self) -> &[Term] {
        self.sum.as_ref().map_or(&[], |sum| &sum.terms)
    }

    pub fn without_constant(&self) -> Self {
        Self { constant: 0, sum: self.sum.clone() }
    }

    pub fn varies(&self) -> bool {
        self.sum.is_some()
    }

    pub fn max(&self) -> u64 {
        self.constant.saturating_add(self.sum.as_ref().map_or(0, |sum| sum.max))
    }

    /// For messages: its value, or "up to" its greatest.
    pub fn describe(&self) -> String {
        format!("{}{}", if self.varies() { "up to " } else { "" }, self.max())
    }

    pub fn min(&self) -> u64 {
        self.at(&|_| 0)
    }

    /// The value, given that of each length.
    pub fn at(&self, value: &impl Fn(Variable) -> u64) -> u64 {
        self.terms().iter().map(|term| term.at(value)).fold(self.constant, u64::saturating_add)
    }

    /// Calls `visit` for each mention of a length.
    pub fn each_length(&self, visit: &mut impl FnMut(Variable)) {
        for factor in self.terms().iter().flat_map(|term| &term.factors) {
            match factor {
                Factor::Length(length) => visit(*length),
                Factor::DivCeil(dividend, _) => dividend.each_length(visit),
                Factor::Min(a, b) => [a, b].into_iter().for_each(|it| it.each_length(visit)),
            }
        }
    }

    /// Its lengths, sorted, and each once.
    pub fn lengths(&self) -> Vec<Variable> {
        let mut lengths = Vec::new();
        self.each_length(&mut |length| lengths.push(length));
        lengths.sort_unstable();
        lengths.dedup();
        lengths
    }

    pub fn follows_device(&self) -> bool {
        let mut follows = false;
        self.each_length(&mut |length| follows |= length.is_on_device);
        follows
    }

    pub fn add(&self, other: &Self) -> Self {
        let constant = self.constant.saturating_add(other.constant);
        if !self.varies() && !other.varies() {
            return constant.into();
        }
        Self::of_terms(constant, self.terms().iter().chain(other.terms()).cloned())
    }

    pub fn mul(&self, other: &Self) -> Self {
        if !self.varies() && !other.varies() {
            return self.constant.saturating_mul(other.constant).into();
        }
        let [ours, theirs] = [self, other].map(|it| {
            let constant = Term { factors: Vec::new(), coefficient: it.constant };
            Vec::from_iter(it.terms().iter().cloned().chain([constant]))
        });
        let product = |a: &Term, b: &Term| Term {
            factors: [&a.factors[..], &b.factors].concat(),
            coefficient: a.coefficient.saturating_mul(b.coefficient),
        };
        Self::of_terms(0, ours.iter().flat_map(|a| theirs.iter().map(|b| product(a, b))))
    }

    pub fn times(&self, factor: u64) -> Self {
        self.mul(&factor.into())
    }

    pub fn div_ceil(&self, divisor: u64) -> Self {
        if divisor == 0 {
            return Self::unusable(Key::DIVIDED_BY_ZERO, self.max());
        } else if !self.varies() {
            return self.constant.div_ceil(divisor).into();
        } else if self.terms().iter().any(|term| !term.coefficient.is_multiple_of(divisor)) {
            return Self::of(Factor::DivCeil(self.clone(), divisor));
        }
        let divided =
            |term: &Term| Term { coefficient: term.coefficient / divisor, ..term.clone() };
        Self::of_terms(self.constant.div_ceil(divisor), self.terms().iter().map(divided))
    }

    pub fn minimum(&self, other: &Self) -> Self {
        if self.is_at_most(other) {
            self.clone()
        } else if other.is_at_most(self) {
            other.clone()
        } else if self.sort_key() < other.sort_key() {
            Self::of(Factor::Min(self.clone(), other.clone()))
        } else {
            Self::of(Factor::Min(other.clone(), self.clone()))
        }
    }

    /// The formula with another in the place of each length.
    pub fn substitute(&self, new: &impl Fn(Variable) -> Self) -> Self {
        let factor = |factor: &Factor| match factor {
            Factor::Length(length) => new(*length),
            Factor::DivCeil(dividend, divisor) => dividend.substitute(new).div_ceil(*divisor),
            Factor::Min(a, b) => a.substitute(new).minimum(&b.substitute(new)),
        };
        let term = |term: &Term| {
            term.factors.iter().fold(Self::from(term.coefficient), |all, it| all.mul(&factor(it)))
        };
        self.terms().iter().fold(self.constant.into(), |all, it| all.add(&term(it)))
    }

    /// True only if it exceeds `other` for no values of the lengths. May give a false negative.
    pub fn is_at_most(&self, other: &Self) -> bool {
        self.proves_at_most(other, PROOF_DEPTH)
    }

    /// True only if it is 0 whenever `other` is.
    pub fn vanishes_with(&self, other: &Self) -> bool {
        const MAX_LENGTHS: usize = 12;
        // Whether a formula is 0 depends only on which of its lengths are.
        let lengths = other.lengths();
        let holds = |zeros: u32| {
            let value = |it: Variable| match lengths.binary_search(&it) {
                Ok(at) if zeros >> at & 1 == 1 => 0,
                _ => it.max,
            };
            other.at(&value) > 0 || self.at(&value) == 0
        };
        other.min() > 0 || (lengths.len() <= MAX_LENGTHS && (0..1 << lengths.len()).all(holds))
    }

    fn proves_at_most(&self, other: &Self, depth: u32) -> bool {
        if self == other || self.max() <= other.min() {
            return true;
        } else if self.max() > other.max() || self.min() > other.min() {
            return false;
        }
        let (left, right) = (self.beyond(other), other.beyond(self));
        if left.max() <= right.min() {
            return true;
        }
        let holds = |left: &Self, right: &Self| depth > 0 && left.proves_at_most(right, depth - 1);
        // Each formula is taken as `rest + scale * factor`.
        match (left.split(), right.split()) {
            (_, Some((rest, scale, Factor::Min(a, b)))) => {
                [a, b].into_iter().all(|it| holds(&left, &rest.add(&scale.mul(it))))
            }
            (Some((rest, scale, Factor::Min(a, b))), _) => {
                [a, b].into_iter().any(|it| holds(&rest.add(&scale.mul(it)), &right))
            }
            (_, Some((rest, scale, Factor::DivCeil(dividend, divisor)))) => {
                holds(&left.times(*divisor), &rest.times(*divisor).add(&scale.mul(dividend)))
            }
            (Some((rest, scale, Factor::DivCeil(dividend, _))), _) => {
                holds(&rest.add(&scale.mul(dividend)), &right)
            }
            _ => false,
        }
    }

    /// What is left of its constant and of each term, when those of `other` are taken away.
    fn beyond(&self, other: &Self) -> Self {
        let left = |term: &Term| {
            let same = other.terms().iter().find(|it| it.factors == term.factors);
            let taken = same.map_or(0, |it| it.coefficient);
            Term { coefficient: term.coefficient.saturating_sub(taken), ..term.clone() }
        };
        Self::of_terms(self.constant.saturating_sub(other.constant), self.terms().iter().map(left))
    }

    /// Finds a division or a minimum. Returns the other terms, the rest of its term, and itself.
    fn split(&self) -> Option<(Self, Self, &Factor)> {
        self.terms().iter().find_map(|term| {
            let at = term.factors.iter().rposition(|it| !matches!(it, Factor::Length(_)))?;
            let mut scale = term.clone();
            scale.factors.remove(at);
            let rest = self.beyond(&Self::of_terms(0, [term.clone()]));
            Some((rest, Self::of_terms(0, [scale]), &term.factors[at]))
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn lengths() -> [Variable; 2] {
        [(0, 5), (1, 7)].map(|(at, max)| Variable { key: Key::new(at), max, is_on_device: false })
    }

    fn all_values() -> impl Iterator<Item = [u64; 2]> {
        (0..=5).flat_map(|a| (0..=7).map(move |b| [a, b]))
    }

    /// A formula, and its value for each of `all_values`, found without it.
    pub fn draw(
        random: &mut fastrand::Rng,
        lengths: [Variable; 2],
        depth: u32,
    ) -> (Formula, Vec<u64>) {
        let (number, kind) = (random.u64(..4), random.u8(..if depth == 0 { 3 } else { 9 }));
        if let Some(&length) = lengths.get(kind as usize) {
            return (length.into(), all_values().map(|it| it[kind as usize]).collect());
        } else if kind == 2 {
            return (number.into(), all_values().map(|_| number).collect());
        }
        let [(a, of_a), (b, of_b)] = [(); 2].map(|()| draw(random, lengths, depth - 1));
        let zip =
            |f: &dyn Fn(u64, u64) -> u64| of_a.iter().zip(&of_b).map(|(a, b)| f(*a, *b)).collect();
        match kind {
            3 | 4 => (a.add(&b), zip(&|a, b| a + b)),
            5 | 6 => (a.mul(&b), zip(&|a, b| a * b)),
            7 => (a.minimum(&b), zip(&u64::min)),
            _ => (a.div_ceil(number + 1), zip(&|a, _| a.div_ceil(number + 1))),
        }
    }

    #[test]
    fn values_bounds_and_comparisons_agree_with_plain_arithmetic() {
        let (mut random, lengths, mut proved) = (fastrand::Rng::with_seed(1), lengths(), 0);
        for _ in 0..3000 {
            let [(a, of_a), (b, of_b)] = [(); 2].map(|()| draw(&mut random, lengths, 3));
            let found = all_values().map(|values| a.at(&|length| values[length.key.index()]));
            assert_eq!(Vec::from_iter(found), of_a, "{a:?}");
            assert_eq!(Some(&a.min()), of_a.iter().min());
            assert_eq!(Some(&a.max()), of_a.iter().max());
            assert_eq!(a.substitute(&Formula::from).max(), a.max());
            let vanishes = of_a.iter().zip(&of_b).all(|(&a, &b)| b > 0 || a == 0);
            assert_eq!(a.vanishes_with(&b), vanishes, "{a:?} with {b:?}");
            if a.is_at_most(&b) {
                assert!(of_a.iter().zip(&of_b).all(|(a, b)| a <= b), "{a:?} <= {b:?}");
                proved += 1;
            }
        }
        assert!(proved > 500, "{proved}");
    }

    #[test]
    fn the_comparisons_that_programs_need_are_proved() {
        let [a, b] = lengths().map(Formula::from);
        let stepped = b.div_ceil(4).times(4).minimum(&7.into());
        assert_eq!(a.add(&b).times(3), b.times(3).add(&Formula::from(3).mul(&a)));
        assert_eq!(a.times(8).div_ceil(4), a.times(2));
        for (less, more) in [
            (a.times(2), a.times(3)),
            (a.clone(), a.add(&b)),
            (b.times(3), stepped.times(3)),
            (b.div_ceil(2), b.clone()),
            (a.minimum(&b).mul(&a), a.mul(&b)),
        ] {
            assert!(less.is_at_most(&more) && !more.is_at_most(&less), "{less:?} <= {more:?}");
        }
    }
}
