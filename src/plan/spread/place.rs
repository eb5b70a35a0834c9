//! Assigns each op a device: the one that the op or its result is placed on, or else the one with
//! the earliest finish time.
//!
//! Only the first row of each access is used to track where data is. That is enough for a
//! heuristic, and `transfers` tracks every byte.

use rangemap::RangeMap;

use crate::base::device::Space;
use crate::graph::{Access, Body, GraphData, Op, Storage, Topology};
use crate::plan::PlanOptions;
use crate::plan::cost::{self, Class};

/// Which devices hold a range of bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    /// A bit for each device.
    Devices(u64),
    /// Written by this upload or fill, which will run on the first device that uses the bytes.
    Undecided(u32),
}

/// Whether the work already assigned to a device delays an op's estimated start there.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Load {
    Balanced,
    Ignored,
}

struct Placer<'a> {
    graph: &'a GraphData,
    options: &'a PlanOptions,
    devices: Vec<Option<u32>>,
    /// By buffer.
    holders: Vec<RangeMap<u64, Holder>>,
}

pub(super) fn place(
    graph: &GraphData,
    topology: &Topology,
    order: &[u32],
    options: &PlanOptions,
    load: Load,
) -> Vec<u32> {
    let initial_holders = |info: &crate::graph::BufferInfo| {
        let is_there = info.storage == Storage::Slot && info.bytes() > 0;
        RangeMap::from_iter(
            is_there.then(|| (0..info.bytes(), Holder::Devices(1 << info.device()))),
        )
    };
    let holders = graph.buffers.list.iter().map(initial_holders).collect();
    let mut placer = Placer { graph, options, devices: vec![None; order.len()], holders };
    // The work that each device has been given, and when each op is expected to end.
    let (mut loads, mut ends) = (vec![0.0; options.devices], vec![0.0; order.len()]);
    for &index in order {
        let op = graph.op(index);
        let (class, required) = (cost::class(graph, op), placer.required(op));
        let ready =
            topology.before.of(index).iter().map(|&it| ends[it as usize]).fold(0.0, f64::max);
        let start = |device: u32| {
            let free = if class == Class::Compute && load == Load::Balanced {
                loads[device as usize]
            } else {
                0.0
            };
            f64::max(ready, free) + placer.transfer_us(op, device)
        };
        let soonest = || (0..options.devices as u32).min_by(|&a, &b| start(a).total_cmp(&start(b)));
        let device = required.or_else(|| soonest().filter(|_| !placer.can_defer(op)));
        let cost_us = cost::cost_us(op, class, &options.card);
        ends[index as usize] = device.map_or(ready, start) + cost_us;
        device.filter(|_| class == Class::Compute).inspect(|&it| loads[it as usize] += cost_us);
        placer.record(index, device);
    }
    placer.devices.into_iter().map(Option::unwrap_or_default).collect()
}

fn first_row(access: &Access) -> Option<std::ops::Range<u64>> {
    access.rect.runs().next()
}

impl<'a> Placer<'a> {
    fn on_devices(&self, op: &'a Op) -> impl Iterator<Item = &'a Access> + use<'a> {
        let buffers = &self.graph.buffers.list;
        op.accesses.iter().filter(|access| buffers[access.buffer()].space() == Space::Device)
    }

    fn required(&self, op: &'a Op) -> Option<u32> {
        let mut written = self.on_devices(op).filter(|access| access.mode.writes());
        let of_result =
            || written.find_map(|access| self.graph.buffers.list[access.buffer()].device);
        let is_collective = matches!(op.body, Body::Collective(_));
        op.device.or_else(of_result).or(is_collective.then_some(0))
    }

    /// True for an upload or a fill of arena buffers, whose device can be left to the first user.
    fn can_defer(&self, op: &'a Op) -> bool {
        let is_fresh = |it: &Access| {
            !it.mode.reads() && self.graph.buffers.list[it.buffer()].storage == Storage::Arena
        };
        matches!(op.body, Body::Copy | Body::Fill(_)) && self.on_devices(op).all(is_fresh)
    }

    /// The time to copy the op's inputs to a device, and its results back to their slots.
    fn transfer_us(&self, op: &'a Op, device: u32) -> f64 {
        let moved = |access: &Access| {
            let (info, row) = (&self.graph.buffers.list[access.buffer()], first_row(access)?);
            let parts =
                self.holders[access.buffer()].overlapping(&row).filter(|_| access.mode.reads());
            let away = parts.filter(
                |(_, holder)| matches!(holder, Holder::Devices(set) if set >> device & 1 == 0),
            );
            let bytes: u64 =
                away.map(|(part, _)| part.end.min(row.end) - part.start.max(row.start)).sum();
            let goes_back = access.mode.writes()
                && info.storage == Storage::Slot
                && info.device() != device as usize;
            let bytes =
                bytes * access.rect.flat().rows + u64::from(goes_back) * access.rect.total();
            (bytes > 0)
                .then(|| cost::transfer_us(bytes, self.options.peer_to_peer, &self.options.card))
        };
        self.on_devices(op).filter_map(moved).sum()
    }

    /// Records the op's device, or `None` if that is deferred, and which devices then hold its
    /// bytes.
    fn record(&mut self, index: u32, device: Option<u32>) {
        self.devices[index as usize] = device;
        for access in self.on_devices(self.graph.op(index)) {
            let (Some(row), holders) = (first_row(access), &mut self.holders[access.buffer()])
            else {
                continue;
            };
            let Some(device) = device else {
                holders.insert(row, Holder::Undecided(index));
                continue;
            };
            let parts = Vec::from_iter(
                holders.overlapping(&row).map(|(part, holder)| (part.clone(), *holder)),
            );
            for (part, holder) in parts {
                let set = match holder {
                    Holder::Devices(set) => set,
                    Holder::Undecided(maker) => {
                        1 << *self.devices[maker as usize].get_or_insert(device)
                    }
                };
                holders.insert(part.clone(), Holder::Devices(set));
                holders.insert(
                    part.start.max(row.start)..part.end.min(row.end),
                    Holder::Devices(set | 1 << device),
                );
            }
            if access.mode.writes() {
                holders.insert(row, Holder::Devices(1 << device));
            }
        }
    }
}
