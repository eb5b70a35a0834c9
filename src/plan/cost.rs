//! The cost model: which kind of lane suits an op, and how long the op takes.

use crate::base::card::Card;
use crate::base::device::Space;
use crate::graph::{Body, Flops, GraphData, Loop, Op, Stage};

const LAUNCH_US: f64 = 2.0;
const KERNEL_US: f64 = 5.0;
/// The turns assumed for a loop that ends on a flag, if its limit allows that many.
const GUESSED_TURNS: u64 = 32;
/// A host task takes two hops between threads at least.
const HOST_US: f64 = 50.0;
/// The fixed cost of a copy between devices, which includes the waits between them.
const PEER_US: f64 = 8.0;
const COLLECTIVE_US: f64 = 20.0;
/// The fixed cost of a block task, and the bandwidth of the one block that runs it.
const TASK_US: f64 = 0.5;
const BLOCK_BYTES_PER_US: f64 = 30e3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Compute,
    Upload,
    Download,
    /// A copy straight from another device.
    Peer,
    Collective,
}

pub(crate) fn class(graph: &GraphData, op: &Op) -> Class {
    let device = |at: usize| graph.buffers.list[op.accesses[at].buffer()].device();
    let on_host = |at: usize| graph.buffers.list[op.accesses[at].buffer()].space() != Space::Device;
    match op.body {
        // Ops outside the main stage overlap no others, so they need no copy lanes.
        _ if op.stage != Stage::Main => Class::Compute,
        Body::Copy if on_host(0) => Class::Upload,
        Body::Copy if on_host(1) => Class::Download,
        Body::Copy if device(0) != device(1) => Class::Peer,
        Body::Checkpoint => Class::Download,
        Body::Collective(_) => Class::Collective,
        _ => Class::Compute,
    }
}

fn bytes(op: &Op) -> f64 {
    op.accesses.iter().map(|access| access.largest().total()).fold(0, u64::saturating_add) as f64
}

/// The time that `amount` takes at a rate for each second.
fn at_rate(amount: f64, rate: u64) -> f64 {
    amount / (rate as f64 / 1e6)
}

/// The time to copy between devices, directly or staged through the host.
pub(super) fn transfer_us(bytes: u64, is_direct: bool, card: &Card) -> f64 {
    let staged = || 2.0 * at_rate(bytes as f64, card.link_bandwidth);
    PEER_US + if is_direct { at_rate(bytes as f64, card.peer_bandwidth) } else { staged() }
}

/// The time of an op that runs on one block, without launch overhead.
pub(super) fn task_us(op: &Op) -> f64 {
    op.cost_us.unwrap_or_else(|| TASK_US + bytes(op) / BLOCK_BYTES_PER_US)
}

/// The cost that the op was given, or else an estimate from its bytes and its arithmetic.
pub(crate) fn cost_us(op: &Op, class: Class, card: &Card) -> f64 {
    let in_memory = || at_rate(bytes(op), card.memory_bandwidth);
    op.cost_us.unwrap_or_else(|| match &op.body {
        _ if op.stage != Stage::Main => 0.0,
        Body::Loop(looped) => loop_us(looped, card),
        Body::Barrier | Body::Gate => 0.0,
        Body::Host(..) | Body::AsyncHost(..) => HOST_US,
        Body::Collective(_) => COLLECTIVE_US + at_rate(bytes(op), card.link_bandwidth),
        _ if class == Class::Peer => transfer_us(op.accesses[0].largest().total(), true, card),
        // Both ends of the copy are among the accesses, and the link carries the bytes once.
        _ if class != Class::Compute => LAUNCH_US + at_rate(bytes(op) / 2.0, card.link_bandwidth),
        Body::Copy | Body::Fill(_) => LAUNCH_US + in_memory(),
        Body::Raw(code, _) if code.flops.is_some() => {
            let arithmetic = code.flops.map_or(0.0, |flops| match flops {
                Flops::Half(flops) => at_rate(flops, card.half_flops),
                Flops::Single(flops) => at_rate(flops, card.f32_flops),
                Flops::Double(flops) => at_rate(flops, card.f64_flops),
            });
            KERNEL_US + arithmetic.max(in_memory())
        }
        _ => KERNEL_US.max(LAUNCH_US + in_memory()),
    })
}

fn loop_us(Loop { body, flag, turns, .. }: &Loop, card: &Card) -> f64 {
    let turn = body.dag.node_weights().map(|op| cost_us(op, class(body, op), card)).sum::<f64>();
    let turns = if flag.is_some() { GUESSED_TURNS.min(turns.max()) } else { turns.max() };
    LAUNCH_US + (turn + KERNEL_US) * turns as f64
}
