//! The scalars and lengths that an op depends on: listing them, and putting others in their place.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Body, Formula, Key, Op, Operand, Variable};

/// What takes the place of each scalar and each length.
pub(super) struct Renaming<'a> {
    pub scalar: &'a dyn Fn(Key) -> Key,
    pub length: &'a dyn Fn(Variable) -> Variable,
}

impl Op {
    /// The arguments of its closure, or of all its launches.
    fn operands(&self) -> impl Iterator<Item = &Operand> {
        let own = match &self.body {
            Body::Raw(_, operands) | Body::Host(_, operands) | Body::AsyncHost(_, operands) => {
                operands.as_slice()
            }
            _ => &[],
        };
        own.iter().chain(self.launches().iter().flat_map(|launch| &launch.operands))
    }

    /// Some may come more than once.
    pub(crate) fn scalars(&self) -> impl Iterator<Item = Key> {
        let of_body = if let Body::Loop(looped) = &self.body { &looped.scalars[..] } else { &[] };
        let own = self.operands().filter_map(|operand| match operand {
            Operand::Scalar(key, _) => Some(*key),
            _ => None,
        });
        own.chain(of_body.iter().copied())
    }

    /// The lengths that it follows, each once.
    pub(crate) fn lengths(&self) -> SmallVec<[Variable; 2]> {
        let mut all = SmallVec::new();
        let mut note = |formula: &Formula| formula.each_length(&mut |length| all.push(length));
        for operand in self.operands() {
            if let Operand::Count(count) = operand {
                note(count);
            }
        }
        self.launches().iter().flat_map(|it| it.blocks.as_deref()).flatten().for_each(&mut note);
        let varying = self.accesses.iter().flat_map(|access| &access.varying);
        varying.flat_map(|it| it.formulas()).for_each(&mut note);
        if let Body::Loop(looped) = &self.body {
            note(&looped.turns);
            all.extend_from_slice(&looped.lengths);
        }
        all.sort_unstable();
        all.dedup();
        all
    }

    pub(crate) fn device_lengths(&self) -> impl Iterator<Item = Variable> + use<> {
        self.lengths().into_iter().filter(|length| length.is_on_device)
    }

    /// Renames all that it uses or sets, also within a loop's body.
    pub(super) fn rename(&mut self, new: &Renaming<'_>) {
        let length = &|length| Formula::from((new.length)(length));
        let formula = |formula: &mut Formula| *formula = formula.substitute(length);
        let operand = |operand: &mut Operand| match operand {
            Operand::Scalar(key, _) => *key = (new.scalar)(*key),
            Operand::Count(count) => formula(count),
            Operand::Access(_) | Operand::Value(_) => {}
        };
        self.accesses.iter_mut().for_each(|access| access.substitute(length));
        match &mut self.body {
            Body::Raw(_, operands) | Body::Host(_, operands) | Body::AsyncHost(_, operands) => {
                operands.iter_mut().for_each(operand);
            }
            Body::Launch { launches, .. } => {
                for launch in launches {
                    launch.operands.iter_mut().for_each(operand);
                    launch.blocks.iter_mut().flat_map(|it| &mut **it).for_each(formula);
                }
            }
            Body::SetLength(set) => *set = (new.length)(*set),
            Body::Loop(looped) => {
                let looped = Arc::make_mut(looped);
                formula(&mut looped.turns);
                looped.scalars.iter_mut().for_each(|key| *key = (new.scalar)(*key));
                for length in looped.lengths.iter_mut().chain(&mut looped.lengths_set) {
                    *length = (new.length)(*length);
                }
                Arc::make_mut(&mut looped.body)
                    .dag
                    .node_weights_mut()
                    .for_each(|op| op.rename(new));
            }
            _ => {}
        }
    }
}
