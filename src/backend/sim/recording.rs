//! The simulator's replay: the nodes in a new random order each time, as far as their edges allow.

use std::sync::Arc;

use super::Simulator;
use crate::backend::cpu::{Engine, Item};
use crate::backend::{Command, GraphExec, Node, PinnedCounter, StreamId, Update};
use crate::base::byte_rect::ByteRect;
use crate::base::error::{FirstError, Result};
use crate::base::lock::Mutex;
use crate::graph::Topology;
use crate::kernel::Value;

pub(super) struct Shuffled {
    device: Simulator,
    random: fastrand::Rng,
    edges: Topology,
    state: Arc<Mutex<State>>,
}

/// What lasts from one launch to the next, as it does on a GPU.
struct State {
    nodes: Vec<Node>,
    values: Vec<u64>,
}

impl State {
    /// The node's command as it is now. An updater does its work here.
    fn take_turn(&mut self, node: u32, given: &[u64]) -> Command {
        let command = self.nodes[node as usize].command.clone();
        let Command::Update(Update { is_first, instructions }) = command else { return command };
        if is_first {
            self.values.copy_from_slice(given);
        }
        // SAFETY: whoever launched the recording keeps the memory of every node.
        instructions
            .iter()
            .for_each(|instruction| unsafe { instruction.execute(&mut self.values) });
        for target in self.nodes.iter_mut().filter(|it| it.updater == Some(node)) {
            for patch in &target.patches {
                target.command.set(patch.field, self.values[patch.value as usize] + patch.plus);
            }
        }
        Command::Nothing
    }
}

impl Shuffled {
    pub fn new(device: Simulator, random: fastrand::Rng, nodes: &[Node], values: &[u64]) -> Self {
        let edges =
            (0..).zip(nodes).flat_map(|(to, node)| node.after.iter().map(move |&from| (from, to)));
        let state = Arc::new(Mutex::new(State { nodes: nodes.to_vec(), values: values.to_vec() }));
        Self { device, random, edges: Topology::from_edges(nodes.len(), edges), state }
    }
}

impl GraphExec for Shuffled {
    fn update_copy(&mut self, node: usize, from: ByteRect, to: ByteRect) -> Result<bool> {
        self.device.call("update")?;
        let command = &mut self.state.lock().nodes[node].command;
        // It refuses the updates that a CUDA Graph refuses.
        let is_possible = !command.is_empty() && !to.is_empty() && to.rows == 1;
        if is_possible {
            *command = Command::Copy { from, to };
        }
        Ok(is_possible)
    }

    unsafe fn launch(
        &mut self,
        stream: StreamId,
        values: &[u64],
        first_error: &Arc<FirstError>,
    ) -> Result<Option<PinnedCounter>> {
        self.device.call("launch")?;
        let (nodes, given) = (0..self.state.lock().nodes.len() as u32, Arc::<[u64]>::from(values));
        let mut missing: Vec<_> =
            nodes.clone().map(|node| self.edges.before.of(node).len()).collect();
        let mut ready: Vec<_> = nodes.filter(|&node| missing[node as usize] == 0).collect();
        while !ready.is_empty() {
            let node = ready.swap_remove(self.random.usize(..ready.len()));
            let op = self.state.lock().nodes[node as usize].op.clone();
            let (state, given) = (self.state.clone(), given.clone());
            let command = Box::new(move || state.lock().take_turn(node, &given));
            self.device.push(stream, Item::RunLate(command, op, first_error.clone()))?;
            for &next in self.edges.after.of(node) {
                missing[next as usize] -= 1;
                ready.extend((missing[next as usize] == 0).then_some(next));
            }
        }
        Ok(None)
    }
}

/// Panics at the shapes that can stop a GPU: see `program/replay/nodes.rs`.
pub(super) fn assert_safe_shape(nodes: &[Node]) {
    let roots = nodes.iter().filter(|node| node.parent.is_none() && node.after.is_empty());
    let has_updater = nodes.iter().any(|node| matches!(node.command, Command::Update(_)));
    assert!(!has_updater || roots.count() == 1, "a recording with an updater has several roots");
    // The last loop so far among each node's ancestors and itself, and in each body.
    let (mut follows, mut last_in) = (Vec::new(), foldhash::HashMap::default());
    for (index, node) in nodes.iter().enumerate() {
        let mut last = node.after.iter().filter_map(|&earlier| follows[earlier as usize]).max();
        if let (Command::Loop(_), Some(body)) = (&node.command, node.parent) {
            assert_eq!(last_in.insert(body, index), last, "a body has loops side by side");
            last = Some(index);
        }
        follows.push(last);
    }
}

/// Panics if a kernel's early read can meet a write that is still running. It goes by the addresses
/// of the run that is recorded, and shares no code with `program/replay/early.rs`.
pub(super) fn assert_safe_early_reads(nodes: &[Node]) {
    let views = |at: usize| {
        let Command::Launch { values, .. } = &nodes[at].command else {
            unreachable!("it overlaps")
        };
        values.iter().filter_map(|value| match value {
            Value::Memory(rect, mode, _) => Some((*rect, mode.writes())),
            _ => None,
        })
    };
    for (at, node) in nodes.iter().enumerate() {
        let Command::Launch { packing: Some(packing), .. } = &node.command else { continue };
        let mut running = Node::overlapped(nodes, at).filter(|_| !packing.early.is_empty());
        while let Some(other) = running {
            for (_, (read, _)) in views(at).enumerate().filter(|it| packing.early.contains(&it.0)) {
                let races = views(other).any(|(rect, writes)| writes && rect.overlaps(read));
                assert!(!races, "an early read races with a write");
            }
            let waits_first = nodes[other].always_launches
                && matches!(&nodes[other].command, Command::Launch { kernel, .. } if !kernel.has_own_wait());
            running = Node::overlapped(nodes, other).filter(|_| !waits_first);
        }
    }
}
