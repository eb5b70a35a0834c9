//! Writes any graph as a graph file, an entry a line.

use std::collections::HashSet;

use serde_json::Value;

use super::VERSION;
use super::document::{BufferKind, BufferSpace, MAX_COST_US, OpKind, Word};
use super::names::Distinct;
use crate::base::byte_rect::ByteRect;
use crate::base::card::Card;
use crate::base::device::Space;
use crate::base::error::Result;
use crate::graph::usage::{self, Usage};
use crate::graph::{Access, Body, BufferInfo, Graph, GraphData, Op, Storage, Topology};
use crate::plan::cost;

impl Graph {
    /// The graph as a graph file, which [`GraphFile`](crate::GraphFile) and the `overlane` tool
    /// read.
    ///
    /// The file has the structure and no code. Copies and default costs are spelt out, lengths are
    /// at their bounds, and a name that is repeated gets a number.
    ///
    /// ```
    /// let mut graph = overlane::Graph::new();
    /// let (x, y) = (graph.input::<f32>("x", 1024), graph.output::<f32>("y", 1024));
    /// graph.add(overlane::ops::add(x, x, y))?;
    /// let file = overlane::GraphFile::parse(graph.to_json()?.as_bytes())?;
    /// # Ok::<(), overlane::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Cycle`](crate::ErrorKind::Cycle) if the graph has a cycle,
    /// [`ErrorKind::Unwritten`](crate::ErrorKind::Unwritten) if an op reads bytes that nothing
    /// wrote, and the error of any buffer whose declaration is invalid.
    pub fn to_json(&self) -> Result<String> {
        let graph = &*self.data;
        let topology = Topology::new(&graph.dag)?;
        let usage = usage::analyse(graph, &topology.order)?;
        let names = buffer_names(graph);
        let buffers = graph.buffers.list.iter().zip(usage).zip(&names);
        let buffers = buffers.map(|((info, usage), name)| buffer(info, usage, name)).collect();
        let ops = ops(graph, &topology, &names);

        let name = graph.name.as_deref().map(|name| format!("\n  \"name\": {},", quote(name)));
        let lines = |entries: Vec<String>| match entries.is_empty() {
            true => "[]".to_owned(),
            false => format!("[\n    {}\n  ]", entries.join(",\n    ")),
        };
        Ok(format!(
            "{{\n  \"version\": {VERSION},{}\n  \"buffers\": {},\n  \"ops\": {}\n}}\n",
            name.unwrap_or_default(),
            lines(buffers),
            lines(ops)
        ))
    }
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

/// Hands out distinct, quoted names. A generated name never takes another entry's own name.
struct Namer<'a> {
    wanted: HashSet<&'a str>,
    distinct: Distinct,
}

impl<'a> Namer<'a> {
    fn new(wanted: impl Iterator<Item = &'a str>) -> Self {
        Self { wanted: wanted.collect(), distinct: Distinct::default() }
    }

    fn name(&mut self, own: &str, wanted: &str) -> String {
        quote(&self.distinct.take(wanted, |name| name != own && self.wanted.contains(name)))
    }
}

/// The two sides of an input or an output share a name, which the device side keeps.
fn buffer_names(graph: &GraphData) -> Vec<String> {
    let list = &graph.buffers.list;
    let mut namer = Namer::new(list.iter().map(|info| &*info.name));
    let on_device = list.iter().filter(|info| info.space() == Space::Device);
    let on_device: HashSet<&str> = on_device.map(|info| &*info.name).collect();
    let name = |info: &BufferInfo| match info.space() != Space::Device
        && on_device.contains(&*info.name)
    {
        true => namer.name(&info.name, &format!("{}.host", &*info.name)),
        false => namer.name(&info.name, &info.name),
    };
    list.iter().map(name).collect()
}

fn buffer(info: &BufferInfo, usage: Usage, name: &str) -> String {
    let kind = match info.storage {
        Storage::Arena | Storage::Spill => BufferKind::Temp,
        _ if usage.covered && !usage.reads_old => BufferKind::Output,
        _ => BufferKind::Input,
    };
    let mut entry = format!(r#"{{"name": {name}, "bytes": {}"#, info.bytes());
    if kind != BufferKind::Temp {
        entry += &format!(r#", "kind": "{}""#, kind.word());
    }
    if info.space() != Space::Device {
        entry += &format!(r#", "space": "{}""#, BufferSpace::Host.word());
    }
    entry + &placement(info.device) + "}"
}

fn placement(device: Option<u32>) -> String {
    device.map(|device| format!(r#", "device": {device}"#)).unwrap_or_default()
}

/// The entries of all ops, in topological order. A reader infers edges in listed order, so each
/// edge that it infers is a path of the DAG.
fn ops(graph: &GraphData, topology: &Topology, buffers: &[String]) -> Vec<String> {
    let mut namer = Namer::new(graph.dag.node_weights().map(Op::name));
    // For each op, the name of its last entry.
    let mut names = vec![String::new(); topology.order.len()];
    let mut entries = Vec::with_capacity(names.len());
    for &index in &topology.order {
        let op = graph.op(index);
        let pieces = pieces(graph, op);
        let cost_us =
            cost::cost_us(op, cost::class(graph, op), &Card::default()) / pieces.len() as f64;
        let mut before = topology.before.of(index).to_vec();
        before.retain(|&earlier| !is_inferred(graph.op(earlier), op));
        before.sort_unstable();
        before.dedup();
        let mut after: Vec<_> = before.iter().map(|&op| names[op as usize].clone()).collect();
        for (kind, accesses) in pieces {
            let name = namer.name(op.name(), op.name());
            let mut entry = format!(
                r#"{{"name": {name}, "kind": "{}", "cost_us": {}"#,
                kind.word(),
                cost_us.min(MAX_COST_US)
            );
            let list = |wanted: fn(&Access) -> bool| -> Vec<_> {
                let accesses = accesses.iter().filter(|access| wanted(access));
                accesses.map(|used| access(graph, used, &buffers[used.buffer()])).collect()
            };
            let (reads, writes) = (list(|a| a.mode.reads()), list(|a| a.mode.writes()));
            for (key, items) in [("reads", &reads), ("writes", &writes), ("after", &after)] {
                if !items.is_empty() {
                    entry += &format!(r#", "{key}": [{}]"#, items.join(", "));
                }
            }
            entries.push(entry + &placement(op.device) + "}");
            after = vec![name];
        }
        names[index as usize] = after.remove(0);
    }
    entries
}

/// An op is one entry, except that a checkpoint is a chain with a copy for each of its views, and
/// that a copy whose target moves is preceded by a write of all that it can reach.
fn pieces(graph: &GraphData, op: &Op) -> Vec<(OpKind, Vec<Access>)> {
    let kind = match op.body {
        Body::Checkpoint if !op.accesses.is_empty() => {
            let (views, copies) = op.accesses.split_at(op.accesses.len() / 2);
            let copy = |(view, copy)| (OpKind::Copy, copy_ends(view, copy));
            return views.iter().zip(copies).map(copy).collect();
        }
        Body::Loop(..) => {
            // In a file only a copy may name both kinds of memory.
            let is_on_device =
                |it: &&Access| graph.buffers.list[it.buffer()].space() == Space::Device;
            return vec![(
                OpKind::Compute,
                op.accesses.iter().filter(is_on_device).cloned().collect(),
            )];
        }
        Body::Copy => {
            let (target, ends) = (&op.accesses[1], copy_ends(&op.accesses[0], &op.accesses[1]));
            // Later ops may read what it writes only in other runs.
            let rest = (ends[1].rect.total() < target.rect.total())
                .then(|| (OpKind::Compute, vec![target.clone()]));
            return Vec::from_iter(rest.into_iter().chain([(OpKind::Copy, ends)]));
        }
        Body::Barrier | Body::Gate | Body::Checkpoint => OpKind::Sync,
        _ => OpKind::Compute,
    };
    vec![(kind, op.accesses.to_vec())]
}

/// A file has no lengths, so a copy is written at its largest, and as if its views had not moved.
fn copy_ends(from: &Access, to: &Access) -> Vec<Access> {
    let [a, b] = [from.largest(), to.largest()];
    let [a, b] = [a.shaped_like(b), b.shaped_like(a)];
    let (bytes, rows) = (a.bytes.min(b.bytes), a.rows.min(b.rows));
    let fit = |end: &Access, rect: ByteRect| {
        let rect = if end.is_exact() { end.rect } else { ByteRect { bytes, rows, ..rect } };
        Access { rect, varying: None, ..end.clone() }
    };
    vec![fit(from, a), fit(to, b)]
}

/// True if a reader will infer this edge from the accesses. A false negative only adds to `after`.
fn is_inferred(first: &Op, second: &Op) -> bool {
    const MAX_COMPARED: usize = 32;
    let [first, second] = [first, second].map(|op| match op.body {
        Body::Checkpoint | Body::Loop(..) => &[],
        Body::Copy if op.accesses.iter().any(Access::moves) => &[],
        _ => &op.accesses[..op.accesses.len().min(MAX_COMPARED)],
    });
    first.iter().any(|a| second.iter().any(|b| a.conflicts_with(b)))
}

fn access(graph: &GraphData, access: &Access, name: &str) -> String {
    let rect = access.rect.flat();
    if rect.total() == graph.buffers.list[access.buffer()].bytes() {
        return name.to_owned();
    }
    let range = format!(r#""buffer": {name}, "offset": {}, "bytes": {}"#, rect.start, rect.bytes);
    match rect.rows {
        1 => format!("{{{range}}}"),
        rows => format!(r#"{{{range}, "rows": {rows}, "pitch": {}}}"#, rect.pitch),
    }
}
