//! Makes a graph of a file's entries, and says where in the file anything is wrong.

use std::sync::Arc;

use petgraph::graph::NodeIndex;
use smallvec::SmallVec;

use super::document::{
    AccessEntry, BufferEntry, BufferKind, BufferSpace, Count, Document, OpEntry, OpKind,
    RangeEntry, Version,
};
use super::names::{Distinct, Index, Quoted};
use super::{GraphFile, file_error};
use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::error::{Error, ErrorKind, Name, Result};
use crate::graph::{Access, Body, Buffer, Extent, Graph, Op, RawCall, Stage, Topology, usage};
use crate::kernel::{HostCode, Mode};

/// Regions of different pitches, and those that move between devices, take time for each row.
const MAX_ROWS: u64 = 50_000_000;

struct Builder<'a> {
    graph: Graph,
    buffers: Index<'a>,
    ops: Index<'a>,
    /// A handle for each buffer of the file. They come first in the graph, in the same order.
    handles: Vec<Buffer<u8>>,
    /// The host buffers of the file, and the host sides of its inputs and outputs.
    on_host: Vec<Buffer<u8>>,
    copy_names: Distinct,
    /// The rows of all 2-D regions so far, to check against `MAX_ROWS`.
    rows: u64,
    /// Placeholder bodies, shared by all device ops and by all host ops.
    no_code: Body,
    no_host_code: Body,
}

pub(super) fn build(document: Document<'_>) -> Result<GraphFile> {
    let Document { version: Version, name, buffers, ops } = &document;
    let (buffers, ops) = (&buffers.0, &ops.0);
    let mut builder = Builder {
        graph: name.as_deref().map_or_else(Graph::new, Graph::named),
        buffers: Index::new("buffers", buffers.iter().map(|buffer| &*buffer.name))?,
        ops: Index::new("ops", ops.iter().map(|op| &*op.name))?,
        handles: Vec::with_capacity(buffers.len()),
        on_host: Vec::new(),
        copy_names: Distinct::default(),
        rows: 0,
        no_code: Body::Raw(Arc::new(no_code().0), Vec::new()),
        no_host_code: Body::Host(HostCode::new(|| ()), Vec::new()),
    };
    let staged = |buffer: &&BufferEntry| buffer.kind != BufferKind::Temp;
    let nodes = ops.len() + buffers.iter().filter(staged).count();
    Arc::make_mut(&mut builder.graph.data).dag.reserve_exact_nodes(nodes);

    for (at, buffer) in buffers.iter().enumerate() {
        builder.declare(buffer).map_err(|why| file_error(builder.buffers.place(at), why))?;
    }
    builder.stage(buffers, BufferKind::Input)?;
    let nodes = ops.iter().enumerate().map(|(at, op)| builder.add(at, op));
    let nodes = nodes.collect::<Result<Vec<_>>>()?;
    builder.stage(buffers, BufferKind::Output)?;
    for (at, op) in ops.iter().enumerate() {
        for (nth, name) in op.after.0.iter().enumerate() {
            let earlier = builder.ops.find(name).map_err(builder.blame(at, "after", nth))?;
            builder.graph.order(nodes[earlier], nodes[at])?;
        }
    }
    builder.finish()
}

fn device(given: &Option<Count>) -> Result<Option<u32>, String> {
    match given {
        Some(Count(device @ 64..)) => Err(format!("its device is {device}; use 0 to 63")),
        _ => Ok(given.as_ref().map(|device| device.0 as u32)),
    }
}

fn no_code() -> RawCall {
    RawCall::new(|_| Err(Error::invalid("an op of a graph file has no code; rehearse the file")))
}

impl Builder<'_> {
    fn blame(&self, op: usize, list: &'static str, nth: usize) -> impl Fn(String) -> Error {
        move |problem| file_error(format_args!("{}.{list}[{nth}]", self.ops.place(op)), problem)
    }

    fn declare(&mut self, buffer: &BufferEntry) -> Result<(), String> {
        let bytes = Extent::fixed(buffer.bytes.0);
        let handle = match buffer.space {
            BufferSpace::Device => self.graph.buffer(&buffer.name, bytes),
            BufferSpace::Host => self.graph.host(&buffer.name, bytes),
        };
        self.handles.push(handle);
        self.on_host.extend((buffer.space == BufferSpace::Host).then_some(handle));
        let placed =
            device(&buffer.device)?.map(|device| self.graph.place(handle, device as usize));
        placed.transpose().map(drop).map_err(|error| error.to_string())
    }

    /// Adds the uploads of inputs, or the downloads of outputs.
    fn stage(&mut self, buffers: &[BufferEntry], kind: BufferKind) -> Result<()> {
        for (buffer, &device) in buffers.iter().zip(&self.handles) {
            if (buffer.kind, buffer.space) != (kind, BufferSpace::Device) {
                continue;
            }
            let host = self.graph.host(&buffer.name, device.len());
            let (copy, stage, verb) = match kind {
                BufferKind::Input => (Op::copy(host, device), Stage::Before, "upload"),
                _ => (Op::copy(device, host), Stage::After, "download"),
            };
            let is_an_op = |name: &str| self.ops.position(name).is_some();
            let name = self.copy_names.take(&format!("{verb} {}", &*buffer.name), is_an_op);
            self.graph.add(Op { stage, ..from_file(copy.named(name)) })?;
            self.on_host.push(host);
        }
        Ok(())
    }

    fn add(&mut self, at: usize, entry: &OpEntry) -> Result<NodeIndex> {
        let mut accesses = SmallVec::with_capacity(entry.reads.0.len() + entry.writes.0.len());
        for (key, list, mode) in [
            ("reads", &entry.reads.0[..], Mode::Read),
            ("writes", &entry.writes.0[..], Mode::Write),
        ] {
            for (nth, access) in list.iter().enumerate() {
                accesses.push(self.access(access, mode).map_err(self.blame(at, key, nth))?);
            }
        }
        let body =
            self.body(entry, &accesses).map_err(|why| file_error(self.ops.place(at), why))?;
        if entry.kind != OpKind::Copy {
            merge_repeats(&mut accesses);
        }
        let op = from_file(Op::new(Name::Shared((*entry.name).into()), accesses, body));
        let device = device(&entry.device).map_err(|why| file_error(self.ops.place(at), why))?;
        let node = self.graph.add(Op { cost_us: Some(entry.cost_us.0), device, ..op });
        let node =
            node.map_err(|error| file_error(self.ops.place(at), in_terms_of_files(&error)))?;
        // The placeholder body let the op pass validation with its buffers, and add no edges beyond
        // its accesses. Now swap in the final body: a host task takes a lane like any other op of
        // the file, and a sync op is a barrier.
        let body = match (entry.kind, &self.graph.dag()[node].body) {
            (OpKind::Sync, _) => Body::Barrier,
            (_, Body::Host(..)) => self.no_code.clone(),
            _ => return Ok(node),
        };
        Arc::make_mut(&mut self.graph.data).dag[node].body = body;
        Ok(node)
    }

    fn body(&self, entry: &OpEntry, accesses: &[Access]) -> Result<Body, String> {
        let info = |access: &Access| &self.graph.data.buffers.list[access.buffer()];
        let mut on_host = accesses.iter().map(info).filter(|info| info.space() != Space::Device);
        let (reads, writes) = (entry.reads.0.len(), entry.writes.0.len());
        match (entry.kind, on_host.next(), on_host.count() + 1 == accesses.len()) {
            (OpKind::Copy, ..) if (reads, writes) != (1, 1) => {
                Err(format!("a copy has one read and one write, not {reads} and {writes}"))
            }
            (OpKind::Copy, _, true) => {
                Err("both sides of the copy are on the host; make it a compute op".to_owned())
            }
            (OpKind::Copy, ..) => Ok(Body::Copy),
            (_, None, _) => Ok(self.no_code.clone()),
            (_, _, true) => Ok(self.no_host_code.clone()),
            (_, Some(host), false) => Err(format!(
                "it uses the host buffer {} beside device buffers, which only a copy can do",
                Quoted(&host.name)
            )),
        }
    }

    fn access(&mut self, entry: &AccessEntry, mode: Mode) -> Result<Access, String> {
        let (name, part) = match entry {
            AccessEntry::Whole(name) => (name, None),
            AccessEntry::Range(part) => (&part.buffer, Some(part)),
        };
        let whole = self.handles[self.buffers.find(name)?].read();
        let rect = part.map_or(Ok(whole.rect), |part| region(part, whole.rect.bytes))?;
        self.rows += if rect.is_contiguous() { 0 } else { rect.rows };
        if self.rows > MAX_ROWS {
            return Err(format!("the file's regions are above the limit of {MAX_ROWS} rows"));
        }
        Ok(Access { rect, mode, ..whole })
    }

    /// Runs the planner's checks for cycles and unwritten reads now, while errors can name a place.
    fn finish(self) -> Result<GraphFile> {
        let graph = self.graph.data.clone();
        let order = Topology::new(&graph.dag).map_err(|error| self.locate(error))?.order;
        let usage = usage::analyse(&graph, &order).map_err(|error| self.locate(error))?;
        let results = self.on_host.into_iter().filter(|host| usage[host.key.index()].written);
        Ok(GraphFile { graph, results: results.collect() })
    }

    /// Rewrites a graph's error as an error at a place in the file, where possible.
    fn locate(&self, error: Error) -> Error {
        let place = |index: &Index, name: &str| Some(index.place(index.position(name)?));
        let located = match (error.kind(), error.op().and_then(|op| place(&self.ops, op))) {
            (ErrorKind::Cycle { ops, len }, _) => {
                let names: Vec<_> = ops.iter().map(|op| Quoted(op).to_string()).collect();
                let end = if *len > ops.len() { "..." } else { &names[0] };
                let problem = format!(
                    "it waits for itself, in a cycle of length {len}: {} -> {end}",
                    names.join(" -> ")
                );
                place(&self.ops, &ops[0]).map(|place| file_error(place, problem))
            }
            (ErrorKind::Unwritten { buffer, offset }, Some(op)) => {
                let problem = format!(
                    "it reads {} at byte {offset}, which no earlier op writes; list the writer \
                     first, or make the buffer an input",
                    Quoted(buffer)
                );
                Some(file_error(op, problem))
            }
            (ErrorKind::Unwritten { buffer, offset }, None) => {
                place(&self.buffers, buffer).map(|place| {
                    file_error(place, format!("no op writes byte {offset} of this output"))
                })
            }
            _ => None,
        };
        located.unwrap_or(error)
    }
}

/// Clears the op's source location, which would point into this file.
fn from_file(mut op: Op) -> Op {
    op.label.location = None;
    op
}

fn in_terms_of_files(error: &Error) -> String {
    match error.kind() {
        ErrorKind::SelfOverlap { buffer } => format!(
            "its write to {} overlaps another of its accesses; an update in place names the same \
             bytes in the reads and the writes of a compute op",
            Quoted(buffer)
        ),
        ErrorKind::ShapeMismatch { first, second } => {
            format!("the copy reads {first} but writes {second}").replace("elements", "bytes")
        }
        other => other.to_string(),
    }
}

fn region(part: &RangeEntry, size: u64) -> Result<ByteRect, String> {
    let start = part.offset.0;
    let bytes = part.bytes.map_or(size.saturating_sub(start), |bytes| bytes.0);
    let (rows, pitch) = match (part.bytes, part.rows, part.pitch) {
        (_, None, None) => (1, bytes),
        (Some(_), Some(rows), Some(pitch)) => (rows.0, pitch.0),
        _ => return Err(r#"a region needs all of "bytes", "rows" and "pitch""#.to_owned()),
    };
    if rows > 1 && pitch < bytes {
        return Err(format!("rows of {bytes} bytes overlap at a pitch of {pitch}"));
    }
    let end = match rows.min(bytes) {
        0 => start.into(),
        _ => u128::from(rows - 1) * u128::from(pitch) + u128::from(start + bytes),
    };
    if end > size.into() {
        let name = Quoted(&part.buffer);
        return Err(format!("bytes {start}..{end} reach past the end of {name}, which has {size}"));
    }
    Ok(ByteRect { start, bytes, rows, pitch }.flat())
}

/// Leaves one access for each set of bytes: an update, if they are both read and written.
fn merge_repeats(accesses: &mut SmallVec<[Access; 2]>) {
    let mut order: SmallVec<[usize; 8]> = (0..accesses.len()).collect();
    order.sort_unstable_by_key(|&at| (accesses[at].buffer(), accesses[at].rect, at));
    let mut is_repeat = SmallVec::<[bool; 8]>::from_elem(false, accesses.len());
    order.dedup_by(|&mut later, &mut first| {
        is_repeat[later] = accesses[later].names_same_bytes(&accesses[first]);
        if is_repeat[later] && accesses[later].mode != accesses[first].mode {
            accesses[first].mode = Mode::Update;
        }
        is_repeat[later]
    });
    let mut repeats = is_repeat.into_iter();
    accesses.retain(|_| repeats.next() == Some(false));
}
