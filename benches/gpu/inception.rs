//! The shape of GoogLeNet at batch 1, with each op one block that spins for its cost.
//!
//! Such blocks never compete for the device, so this is an upper bound on what overlap gains. The
//! layer sizes are from Szegedy et al., "Going Deeper with Convolutions" (2015).

use std::time::Duration;

use overlane::{Graph, Grid, Op};
use serde_json::Value;

use crate::replay::{RUNS, against_hand_graph};
use crate::rig::{Outcome, Rig, kernel};

/// The channels of a module's convolutions: 1×1; 1×1 then 3×3; 1×1 then 5×5; 1×1 after a pool.
type Module = [usize; 6];
const STAGES: [&[Module]; 3] = [
    &[[64, 96, 128, 16, 32, 32], [128, 128, 192, 32, 96, 64]],
    &[
        [192, 96, 208, 16, 48, 64],
        [160, 112, 224, 24, 64, 64],
        [128, 128, 256, 24, 64, 64],
        [112, 144, 288, 32, 64, 64],
        [256, 160, 320, 32, 128, 128],
    ],
    &[[256, 160, 320, 32, 128, 128], [384, 192, 384, 48, 128, 128]],
];

#[derive(Clone, Copy)]
struct Activation {
    op: Option<usize>,
    side: usize,
    channels: usize,
}

impl Activation {
    fn len(self) -> usize {
        self.side * self.side * self.channels
    }
}

/// Each op's cost in nanoseconds, and the ops that it follows.
#[derive(Default)]
struct Network(Vec<(u32, Vec<usize>)>);

impl Network {
    /// The cost is a roofline at 50 TFLOP/s and 3 TB/s, plus 2 µs.
    fn op(
        &mut self,
        inputs: &[Activation],
        out: Activation,
        flops: usize,
        weights: usize,
    ) -> Activation {
        let floats = inputs.iter().map(|input| input.len()).sum::<usize>() + out.len() + weights;
        let nanos = 2000 + (flops / 50_000).max(floats * 4 / 3000);
        self.0.push((nanos as u32, inputs.iter().filter_map(|input| input.op).collect()));
        Activation { op: Some(self.0.len() - 1), ..out }
    }

    fn map(&mut self, x: Activation) -> Activation {
        self.op(&[x], x, x.len(), 0)
    }

    fn pool(&mut self, x: Activation, stride: usize) -> Activation {
        let out = Activation { side: x.side / stride, ..x };
        self.op(&[x], out, 9 * out.len(), 0)
    }

    /// A convolution, and the op that follows it.
    fn layer(
        &mut self,
        x: Activation,
        channels: usize,
        window: usize,
        stride: usize,
    ) -> Activation {
        let (out, taps) =
            (Activation { side: x.side / stride, channels, ..x }, window * window * x.channels);
        let out = self.op(&[x], out, 2 * taps * out.len(), taps * channels);
        self.map(out)
    }

    fn module(
        &mut self,
        x: Activation,
        [one, to_three, three, to_five, five, pooled]: Module,
    ) -> Activation {
        let mut branches = vec![self.layer(x, one, 1, 1)];
        for (narrow, channels, window) in [(to_three, three, 3), (to_five, five, 5)] {
            let narrowed = self.layer(x, narrow, 1, 1);
            branches.push(self.layer(narrowed, channels, window, 1));
        }
        let pool = self.pool(x, 1);
        branches.push(self.layer(pool, pooled, 1, 1));
        self.op(&branches, Activation { channels: one + three + five + pooled, ..x }, 0, 0)
    }

    fn googlenet() -> Self {
        let mut net = Self::default();
        let mut x = net.layer(Activation { op: None, side: 224, channels: 3 }, 64, 7, 2);
        x = net.pool(x, 2);
        x = net.map(x);
        x = net.layer(x, 64, 1, 1);
        x = net.layer(x, 192, 3, 1);
        x = net.map(x);
        for stage in STAGES {
            x = net.pool(x, 2);
            x = stage.iter().fold(x, |x, &module| net.module(x, module));
        }
        x = net.pool(x, 7);
        // Dropout and a reshape, then the classifier and its softmax.
        x = net.map(x);
        x = net.map(x);
        net.layer(x, 1000, 1, 1);
        net
    }
}

pub async fn inception(rig: Rig) -> Outcome<Value> {
    let (Network(ops), mut graph, spin) = (Network::googlenet(), Graph::new(), kernel("spin"));
    let slot = graph.slot::<u32>("counts", ops.len());
    for (at, (nanos, after)) in ops.iter().enumerate() {
        // SAFETY: the kernel touches one element.
        let op =
            unsafe { Op::launch(&spin, Grid::new(1, 1), (slot.range(at..=at).update(), *nanos)) };
        let node = graph.add(op.cost(Duration::from_nanos((*nanos).into())))?;
        after.iter().try_for_each(|&earlier| graph.order((earlier as u32).into(), node))?;
    }
    let critical_path = graph.plan()?.critical_path();
    let values = [0, RUNS].map(|count| vec![count; ops.len()]);
    let mut line = against_hand_graph(
        &rig,
        (graph, slot),
        values,
        "a one-stream CUDA Graph",
        |graph, counts| {
            ops.iter().enumerate().try_for_each(|(at, &(nanos, _))| {
                // SAFETY: the kernel touches this op's counter.
                unsafe {
                    graph.add(
                        "spin",
                        &[counts + at as u64 * 4, nanos.into()],
                        at.checked_sub(1).as_slice(),
                    )
                }
            })
        },
    )
    .await?;
    line["ops"] = ops.len().into();
    line["work_us"] = (ops.iter().map(|op| op.0).sum::<u32>() / 1000).into();
    line["critical_path_us"] = (critical_path.as_micros() as u64).into();
    Ok(line)
}
