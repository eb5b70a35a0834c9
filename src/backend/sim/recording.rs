//! The simulator's replay: the nodes in a new random order each time, as far as their edges allow.

use std::sync::Arc;

use super::Simulator;
use crate::backend::cpu::{Engine, Item};
use crate::backend::{Command, GraphExec, Node, PinnedCounter, StreamId};
use crate::base::error::{FirstError, Label, Result};
use crate::graph::Topology;

pub(super) struct Shuffled {
    device: Simulator,
    random: fastrand::Rng,
    commands: Vec<(Command, Label)>,
    edges: Topology,
}

impl Shuffled {
    pub fn new(device: Simulator, random: fastrand::Rng, nodes: &[Node]) -> Self {
        let edges =
            (0..).zip(nodes).flat_map(|(to, node)| node.after.iter().map(move |&from| (from, to)));
        let commands = nodes.iter().map(|node| (node.command.clone(), node.op.clone())).collect();
        Self { device, random, commands, edges: Topology::from_edges(nodes.len(), edges) }
    }
}

impl GraphExec for Shuffled {
    fn update(&mut self, node: usize, command: &Command) -> Result<bool> {
        self.device.call("update")?;
        // It refuses the updates that a CUDA Graph refuses.
        let is_switched = command.is_empty() != self.commands[node].0.is_empty();
        let is_frozen = (is_switched && self.binds_allocations(node))
            || matches!(
                command,
                Command::Raw { .. }
                    | Command::Copy { to: crate::base::byte_rect::ByteRect { rows: 2.., .. }, .. }
            );
        if !is_frozen {
            self.commands[node].0 = command.clone();
        }
        Ok(!is_frozen)
    }

    fn binds_allocations(&self, node: usize) -> bool {
        !matches!(
            self.commands[node].0,
            Command::Launch { .. } | Command::Copies(_) | Command::Copy { suits_kernel: true, .. }
        )
    }

    unsafe fn launch(
        &mut self,
        stream: StreamId,
        first_error: &Arc<FirstError>,
    ) -> Result<Option<PinnedCounter>> {
        self.device.call("launch")?;
        let nodes = 0..self.commands.len() as u32;
        let mut missing: Vec<_> =
            nodes.clone().map(|node| self.edges.before.of(node).len()).collect();
        let mut ready: Vec<_> = nodes.filter(|&node| missing[node as usize] == 0).collect();
        while !ready.is_empty() {
            let node = ready.swap_remove(self.random.usize(..ready.len()));
            let (command, op) = self.commands[node as usize].clone();
            if !command.is_empty() {
                self.device.push(stream, Item::Run(command, op, first_error.clone()))?;
            }
            for &next in self.edges.after.of(node) {
                missing[next as usize] -= 1;
                ready.extend((missing[next as usize] == 0).then_some(next));
            }
        }
        Ok(None)
    }
}
