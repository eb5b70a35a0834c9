//! Seeded wide graphs of block tasks and built-in ops, each with its result in plain Rust.

use std::time::Duration;

use fastrand::Rng;
use overlane::{Buffer, Graph, Op, View, ops};

use super::kernels;

pub struct Layers {
    pub graph: Graph,
    pub input: Buffer<u32>,
    pub output: Buffer<u32>,
    pub given: Vec<u32>,
    pub expected: Vec<u32>,
}

/// A view, and what it holds.
type Known = (View<u32>, Vec<u32>);

impl Layers {
    /// Each op makes a buffer from two of the layer before, so the arena is reused throughout.
    pub fn new(seed: u64, widest: usize) -> Self {
        let (mut random, mut graph, mix) =
            (Rng::with_seed(seed), Graph::new(), kernels::mix_task());
        let (width, len) = (random.usize(1..=widest), [1, 33, 300][random.usize(..3)]);
        let given = Vec::from_iter((0..width * len).map(|_| random.u32(..)));
        let input = graph.input::<u32>("input", given.len());
        let part =
            |at: usize| (input.range(at * len..).first(len), given[at * len..][..len].to_vec());
        let mut layer: Vec<Known> = (0..width).map(part).collect();
        for _ in 0..random.usize(1..12) {
            let next = (0..random.usize(width.div_ceil(2)..=width)).map(|_| {
                let [a, b] = [(); 2].map(|()| &layer[random.usize(..layer.len())]);
                let (out, salt) = (*graph.buffer::<u32>("made", len), random.u32(..1000));
                let (op, values) = match random.u8(..8) {
                    0 => (Op::copy(a.0, out), a.1.clone()),
                    1 => (
                        ops::add(a.0, b.0, out),
                        a.1.iter().zip(&b.1).map(|(a, b)| a.wrapping_add(*b)).collect(),
                    ),
                    _ => {
                        let args = (
                            out.write(),
                            len,
                            len,
                            len,
                            0u32,
                            a.0.read(),
                            len,
                            b.0.read(),
                            len,
                            salt,
                        );
                        // SAFETY: `mix` touches `len` elements of each.
                        let op = unsafe { Op::task(&mix, args) };
                        (op, (0..len).map(|i| kernels::mixed(0, i, &a.1, &b.1, salt)).collect())
                    }
                };
                graph.add(op.cost(Duration::from_nanos(random.u64(..4000)))).unwrap();
                (out, values)
            });
            layer = next.collect();
        }
        let output = graph.output::<u32>("output", layer.len() * len);
        for (at, (view, _)) in layer.iter().enumerate() {
            graph.copy(*view, output.range(at * len..).first(len)).unwrap();
        }
        Self {
            graph,
            input,
            output,
            given,
            expected: layer.into_iter().flat_map(|it| it.1).collect(),
        }
    }
}
