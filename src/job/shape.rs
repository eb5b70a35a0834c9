//! A graph's shape as bytes: all that its plan, its recordings and its errors depend on.
//!
//! Handles count by their indices, and kernels by their identity. A hash only says whether a shape may
//! have been seen. Plans are found by all of its bytes.

use std::hash::{BuildHasher, Hash, Hasher};

use crate::graph::formula::Factor;
use crate::graph::{
    Access, Body, BufferInfo, Formula, Geometry, GraphData, Launch, Op, Operand, Role, Variable,
};
use crate::kernel::Value;

/// A larger graph is planned each time, so that the cache stays small.
const MAX_OPS: usize = 1 << 14;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Shape(Vec<u8>);

/// Keeps what it is fed.
impl Hasher for Shape {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("a shape is compared whole")
    }
}

impl Shape {
    /// `None` for a graph with closures, loops, channels or page lists, which cannot be compared.
    pub fn of(graph: &GraphData) -> Option<Self> {
        Writer(Self(Vec::with_capacity(256 * graph.dag.node_count().min(MAX_OPS)))).graph(graph)
    }

    /// It is quicker to find than the shape, and `None` where that is.
    pub fn hash_of(graph: &GraphData) -> Option<u64> {
        let hasher = foldhash::quality::FixedState::default().build_hasher();
        Writer(hasher).graph(graph).map(|hasher| hasher.finish())
    }
}

struct Writer<H>(H);

impl<H: Hasher> Writer<H> {
    fn graph(mut self, graph: &GraphData) -> Option<H> {
        let (buffers, ops) =
            (&graph.buffers, Some(graph.dag.node_count()).filter(|&it| it <= MAX_OPS)?);
        self.put((
            graph.name(),
            graph.more_devices,
            buffers.list.len(),
            buffers.parameters.len(),
            ops,
        ));
        for BufferInfo { key: _, name, storage, role, element, len, device, is_selection: _ } in
            &buffers.list
        {
            matches!(role, Role::Data | Role::Workspace).then_some(())?;
            self.put((&**name, *storage as u8, *role == Role::Data, element.id(), device));
            self.formula(len);
        }
        for parameter in &buffers.parameters {
            self.put((&parameter.name, parameter.default, parameter.length.map(variable)));
        }
        graph.dag.node_weights().try_for_each(|op| self.op(op))?;
        graph.dag.raw_edges().iter().for_each(|edge| self.put((edge.source(), edge.target())));
        Some(self.0)
    }

    fn put(&mut self, value: impl Hash) {
        value.hash(&mut self.0);
    }

    fn formula(&mut self, formula: &Formula) {
        self.put((formula.constant(), formula.terms().len()));
        for term in formula.terms() {
            self.put((term.coefficient, term.factors.len()));
            for factor in &term.factors {
                self.put(std::mem::discriminant(factor));
                match factor {
                    &Factor::Length(length) => self.put(variable(length)),
                    Factor::DivCeil(inner, divisor) => {
                        self.formula(inner);
                        self.put(divisor);
                    }
                    Factor::Min(a, b) => [a, b].into_iter().for_each(|it| self.formula(it)),
                }
            }
        }
    }

    fn op(&mut self, op: &Op) -> Option<()> {
        let Op { label, cost_us, accesses, body, stage, device, may_skip_writes, defect: _ } = op;
        self.put((&*label.name, label.location.map(std::ptr::from_ref), cost_us.map(f64::to_bits)));
        self.put((
            *stage as u8,
            device,
            may_skip_writes,
            accesses.len(),
            std::mem::discriminant(body),
        ));
        for Access { key, rect, varying, mode, element, is_region: _, error: _ } in accesses {
            self.put((
                key.index(),
                [rect.start, rect.bytes, rect.rows, rect.pitch],
                *mode as u8,
                element.id(),
                varying.is_some(),
            ));
            varying.iter().flat_map(|it| it.formulas()).for_each(|it| self.formula(it));
        }
        match body {
            Body::Copy | Body::Barrier => {}
            Body::Fill(pattern) => self.put(pattern),
            &Body::SetLength(length) => self.put(variable(length)),
            Body::Launch { launches, scratch } => {
                self.put((launches.len(), scratch));
                launches.iter().try_for_each(|launch| self.launch(launch))?;
            }
            Body::Raw(code, operands) => {
                self.put(code.identity.as_ref()?);
                self.operands(operands)?;
            }
            _ => return None,
        }
        Some(())
    }

    fn launch(
        &mut self,
        Launch { kernel, geometry, blocks, operands, packing, .. }: &Launch,
    ) -> Option<()> {
        let Geometry { blocks: most, threads, cluster, shared_bytes, is_cooperative } = geometry;
        self.put((
            kernel.id(),
            most,
            threads,
            cluster,
            shared_bytes,
            is_cooperative,
            blocks.is_some(),
        ));
        self.put(packing.as_ref().map(|packing| format!("{packing:?}")));
        blocks.iter().flat_map(|it| it.iter()).for_each(|it| self.formula(it));
        self.operands(operands)
    }

    fn operands(&mut self, operands: &[Operand]) -> Option<()> {
        self.put(operands.len());
        for operand in operands {
            match operand {
                Operand::Access(at) => self.put((0u8, at)),
                Operand::Value(Value::Bytes(bytes, of)) => self.put((1u8, &bytes[..], of.id())),
                Operand::Value(Value::Count(count)) => self.put((2u8, count)),
                Operand::Value(Value::Memory(..)) => return None,
                Operand::Scalar(key, of) => self.put((3u8, key.index(), of.id())),
                Operand::Count(count) => {
                    self.put(4u8);
                    self.formula(count);
                }
            }
        }
        Some(())
    }
}

fn variable(Variable { key, max, is_on_device }: Variable) -> impl Hash {
    (key.index(), max, is_on_device)
}
