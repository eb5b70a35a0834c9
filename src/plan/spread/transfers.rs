//! Keeps replicas coherent: tracks which devices have each byte up to date, and adds the copies.

use foldhash::HashMap;
use petgraph::graph::NodeIndex;
use rangemap::RangeMap;

use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::element::ElementType;
use crate::base::error::Name;
use crate::graph::{Access, Body, BufferInfo, GraphData, Key, Op, Stage, Storage};
use crate::kernel::Mode;
use crate::plan::PlanOptions;

/// Each device sends through this many pinned buffers in turn, so that one fills as another drains.
const STAGING_BUFFERS: usize = 2;

/// Where a range of bytes is up to date.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Fresh {
    /// A bit for each device that has the bytes.
    devices: u64,
    /// The pitch of the rect that the bytes were written as, or 0 if that was contiguous. It lets
    /// the rows go in one strided copy.
    pitch: u64,
}

struct Replicator {
    graph: GraphData,
    order: Vec<u32>,
    is_direct: bool,
    /// For each of the graph's own buffers.
    fresh: Vec<RangeMap<u64, Fresh>>,
    /// By buffer and device.
    replicas: HashMap<(usize, u32), Key>,
    /// For each device, its staging buffers, the next to use first.
    staging: Vec<Vec<Key>>,
}

pub(super) fn add(
    graph: &GraphData,
    order: &[u32],
    devices: &[u32],
    options: &PlanOptions,
) -> GraphData {
    let mut replicator = Replicator {
        graph: GraphData { more_devices: options.devices - 1, ..graph.clone() },
        order: Vec::with_capacity(order.len()),
        is_direct: options.peer_to_peer,
        fresh: vec![RangeMap::new(); graph.buffers.list.len()],
        replicas: HashMap::default(),
        staging: vec![Vec::new(); options.devices],
    };
    let slots =
        || graph.buffers.list.iter().enumerate().filter(|(_, info)| info.storage == Storage::Slot);
    for (buffer, info) in slots() {
        replicator.graph.buffers.list[buffer].device = Some(info.device() as u32);
        replicator.wrote(buffer, ByteRect::line(0, info.bytes()), info.device() as u32);
    }
    order.iter().for_each(|&op| replicator.run(graph.op(op), op, devices[op as usize]));
    for (buffer, info) in slots() {
        replicator.fetch(
            buffer,
            ByteRect::line(0, info.bytes()),
            info.device() as u32,
            Stage::Main,
        );
    }
    replicator.graph.order_added(order.len(), &replicator.order);
    replicator.graph
}

/// Picks a sender from a bit set of devices. Each receiver prefers a different one, which spreads
/// the traffic.
fn pick_source(devices: u64, receiver: u32) -> u32 {
    (devices.rotate_right(receiver).trailing_zeros() + receiver) % u64::BITS
}

impl Replicator {
    fn run(&mut self, op: &Op, index: u32, device: u32) {
        let is_on_a_device = |replicator: &Self, it: &Access| {
            replicator.graph.buffers.list[it.buffer()].space() == Space::Device
        };
        let may_read_peer = self.is_direct
            && matches!(op.body, Body::Copy)
            && is_on_a_device(self, &op.accesses[1]);
        for (at, access) in op.accesses.iter().enumerate() {
            if !is_on_a_device(self, access) {
                continue;
            }
            let (buffer, mut from) = (access.buffer(), device);
            // A write that follows a length may leave some of the old bytes in place.
            if access.mode.reads() || !access.is_exact() {
                match self.holders_of_all(buffer, access.rect) {
                    holders @ 1.. if may_read_peer && at == 0 => {
                        from = pick_source(holders, device)
                    }
                    _ => self.fetch(buffer, access.rect, device, op.stage),
                }
            }
            self.graph.dag[NodeIndex::from(index)].accesses[at].key = self.replica(buffer, from);
        }
        for access in op.accesses.iter().filter(|access| access.mode.writes()) {
            if is_on_a_device(self, access) {
                self.wrote(access.buffer(), access.rect, device);
            }
        }
        self.graph.dag[NodeIndex::from(index)].device = Some(device);
        self.order.push(index);
    }

    /// The bit set of the devices on which every written byte of `rect` is up to date.
    fn holders_of_all(&self, buffer: usize, rect: ByteRect) -> u64 {
        let parts = rect.runs().flat_map(|run| self.fresh[buffer].overlapping(run));
        parts.map(|(_, fresh)| fresh.devices).reduce(|a, b| a & b).unwrap_or(0)
    }

    fn wrote(&mut self, buffer: usize, rect: ByteRect, device: u32) {
        let fresh = Fresh {
            devices: 1 << device,
            pitch: if rect.is_contiguous() { 0 } else { rect.pitch },
        };
        rect.runs().for_each(|run| self.fresh[buffer].insert(run, fresh));
    }

    /// A buffer's replica on a device. The original serves the device that it is placed on, or else
    /// the first device to use it.
    fn replica(&mut self, buffer: usize, device: u32) -> Key {
        let buffers = &mut self.graph.buffers.list;
        if *buffers[buffer].device.get_or_insert(device) == device {
            return buffers[buffer].key;
        }
        *self.replicas.entry((buffer, device)).or_insert_with(|| {
            let info = buffers[buffer].clone();
            let key = info.key.moved_to(buffers.len());
            buffers.push(BufferInfo { key, storage: Storage::Arena, device: Some(device), ..info });
            key
        })
    }

    /// Brings a rect up to date on a device. Bytes that nothing has written are not copied.
    fn fetch(&mut self, buffer: usize, rect: ByteRect, device: u32, stage: Stage) {
        // Rows merge into strided copies. `open` finds a copy by its source and its next row.
        let (mut copies, mut open) =
            (Vec::<(u32, ByteRect)>::new(), HashMap::<_, usize>::default());
        let (fresh, mut brought) = (&mut self.fresh[buffer], Vec::new());
        for run in rect.runs() {
            for (part, known) in
                fresh.overlapping(&run).filter(|(_, it)| it.devices >> device & 1 == 0)
            {
                let (start, end) = (part.start.max(run.start), part.end.min(run.end));
                let (source, bytes) = (pick_source(known.devices, device), end - start);
                let pitch = bytes.max(if rect.is_contiguous() { known.pitch } else { rect.pitch });
                let at = match open.remove(&(source, start, bytes, pitch)) {
                    Some(at) => at,
                    None => {
                        copies.push((source, ByteRect { start, bytes, rows: 0, pitch }));
                        copies.len() - 1
                    }
                };
                copies[at].1.rows += 1;
                open.insert((source, start + pitch, bytes, pitch), at);
                brought
                    .push((start..end, Fresh { devices: known.devices | 1 << device, ..*known }));
            }
        }
        fresh.extend(brought);
        copies
            .into_iter()
            .for_each(|(source, rect)| self.transfer(buffer, rect.flat(), [source, device], stage));
    }

    fn transfer(
        &mut self,
        buffer: usize,
        rect: ByteRect,
        [source, target]: [u32; 2],
        stage: Stage,
    ) {
        let access = |key, rect, mode| Access::fixed(key, rect, mode, ElementType::of::<u8>());
        let from = access(self.replica(buffer, source), rect, Mode::Read);
        let to = access(self.replica(buffer, target), rect, Mode::Write);
        let name = self.graph.buffers.list[buffer].name.to_string();
        if self.is_direct {
            return self.copy(
                format!("move {name} {source} to {target}"),
                [from, to],
                target,
                stage,
            );
        }
        let (staging, all) = (self.staging(source, rect.total()), ByteRect::line(0, rect.total()));
        self.copy(
            format!("stage {name} from {source}"),
            [from, access(staging, all, Mode::Write)],
            source,
            stage,
        );
        self.copy(
            format!("move {name} {source} to {target}"),
            [access(staging, all, Mode::Read), to],
            target,
            stage,
        );
    }

    fn staging(&mut self, device: u32, bytes: u64) -> Key {
        let (buffers, own) = (&mut self.graph.buffers, &mut self.staging[device as usize]);
        let key = match own.len() {
            STAGING_BUFFERS => own.remove(0),
            _ => buffers.push(
                Name::Fixed("staging"),
                Storage::Frame,
                ElementType::of::<u8>(),
                0.into(),
            ),
        };
        own.push(key);
        let len = &mut buffers.list[key.index()].len;
        *len = len.constant().max(bytes).into();
        key
    }

    fn copy(&mut self, name: String, accesses: [Access; 2], device: u32, stage: Stage) {
        let name = format!("{name} #{}", self.graph.dag.node_count());
        let copy = Op { device: Some(device), ..Op::added_copy(name, accesses, stage) };
        self.order.push(self.graph.dag.add_node(copy).index() as u32);
    }
}
