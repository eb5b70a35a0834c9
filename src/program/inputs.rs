//! All that can differ between two runs of one instance, as a list of words.

use smallvec::SmallVec;

use crate::graph::{Formula, Variable, host_value};

/// The bits of each scalar and length, then the frame's address, then the turns that a sending loop
/// may make at a time, and then the address of each slot in use. A device length is 0 here.
#[derive(Clone, PartialEq)]
pub(super) struct Inputs {
    pub words: SmallVec<[u64; 8]>,
    parameters: usize,
}

impl Inputs {
    /// With no slots yet.
    pub fn new(parameters: &[u64], frame: u64) -> Self {
        Self {
            words: parameters.iter().copied().chain([frame, 0]).collect(),
            parameters: parameters.len(),
        }
    }

    pub fn parameters(&self) -> &[u64] {
        &self.words[..self.parameters]
    }

    pub fn frame_index(&self) -> usize {
        self.parameters
    }

    pub fn batch_index(&self) -> usize {
        self.parameters + 1
    }

    /// `nth` counts the slots in use.
    pub fn slot_index(&self, nth: usize) -> usize {
        self.parameters + 2 + nth
    }

    pub fn frame(&self) -> u64 {
        self.words[self.frame_index()]
    }
}

/// A number as a function of a run's inputs: one of their words, plus a formula of the lengths.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Source {
    /// The index of a scalar or an address.
    pub word: Option<usize>,
    pub formula: Formula,
}

impl Source {
    pub fn varies(&self) -> bool {
        self.word.is_some() || self.formula.varies()
    }

    /// Its value in a run, given that of each length.
    pub fn with_lengths(&self, inputs: &Inputs, value: &impl Fn(Variable) -> u64) -> u64 {
        self.word.map_or(0, |word| inputs.words[word]) + self.formula.at(value)
    }

    /// Its value in a run, with any device length at 0.
    pub fn at(&self, inputs: &Inputs) -> u64 {
        self.with_lengths(inputs, &host_value(inputs.parameters()))
    }

    /// The indices of the words that the host gives it.
    pub fn words(&self) -> impl Iterator<Item = usize> + use<> {
        let lengths = self.formula.lengths().into_iter().filter(|length| !length.is_on_device);
        self.word.into_iter().chain(lengths.map(|length| length.key.index()))
    }
}

impl From<Formula> for Source {
    fn from(formula: Formula) -> Self {
        Self { word: None, formula }
    }
}

impl From<u64> for Source {
    fn from(constant: u64) -> Self {
        Formula::from(constant).into()
    }
}
