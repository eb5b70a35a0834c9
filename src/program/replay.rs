//! Records a segment in the shape of its lanes, and keeps the recording up to date between runs.

use smallvec::SmallVec;

use super::resolve::{self, Inputs, Resolver};
use crate::backend::{Backend, Command, Node, Recording};
use crate::error::Result;
use crate::schedule::Segment;

#[derive(Default)]
pub(super) enum Replay {
    #[default]
    NotRecorded,
    /// The back end runs this segment on streams.
    Declined,
    Recorded(Recorded),
}

pub(super) struct Recorded {
    pub recording: Box<dyn Recording>,
    varying: Vec<Varying>,
    /// What the nodes were last made from, unless an update stopped half way.
    inputs: Option<Inputs>,
}

/// A node that depends on a run's inputs, and the command that it holds now.
struct Varying {
    node: usize,
    op: u32,
    index: usize,
    command: Command,
}

impl Replay {
    /// Each node follows the one before it on its lane, and its waits. Blocks.
    pub fn record(
        backend: &dyn Backend,
        resolver: Resolver<'_>,
        segment: &Segment,
    ) -> Result<Self> {
        let plan = resolver.plan;
        let (mut nodes, mut varying) = (Vec::<Node>::new(), Vec::new());
        let (mut last_on_lane, mut last_of_step) = (vec![None; plan.schedule.lanes], Vec::new());
        for step in &plan.schedule.steps[segment.steps.clone()] {
            let (op, lane) = (plan.shape.op(step.op), step.lane as usize);
            let mut after: SmallVec<_> = step
                .waits
                .iter()
                .map(|&wait| last_of_step[wait as usize - segment.steps.start])
                .collect();
            for index in 0..resolve::command_count(op) {
                let command = resolver.command(op, index);
                if resolve::varies(plan, op) {
                    varying.push(Varying {
                        node: nodes.len(),
                        op: step.op,
                        index,
                        command: command.clone(),
                    });
                }
                after.extend(last_on_lane[lane].replace(nodes.len() as u32));
                nodes.push(Node {
                    command,
                    op: op.label.clone(),
                    after: std::mem::take(&mut after),
                });
            }
            last_of_step.push(nodes.len() as u32 - 1);
        }
        let recorded = |recording| {
            Self::Recorded(Recorded { recording, varying, inputs: Some(resolver.inputs.clone()) })
        };
        Ok(backend.recording(&nodes)?.map_or(Self::Declined, recorded))
    }
}

impl Recorded {
    pub fn is_current(&self, inputs: &Inputs) -> bool {
        self.inputs.as_ref() == Some(inputs)
    }

    /// Returns false if a node cannot take this run's values.
    pub fn update(&mut self, resolver: Resolver<'_>) -> Result<bool> {
        if self.is_current(resolver.inputs) {
            return Ok(true);
        }
        self.inputs = None;
        for node in &mut self.varying {
            let op = resolver.plan.shape.op(node.op);
            let command = resolver.command(op, node.index);
            if command.has_changed_from(&node.command) {
                if !self
                    .recording
                    .update(node.node, &command)
                    .map_err(|error| error.in_op(&op.label))?
                {
                    return Ok(false);
                }
                node.command = command;
            }
        }
        self.inputs = Some(resolver.inputs.clone());
        Ok(true)
    }
}
