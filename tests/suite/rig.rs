//! Runs ops on floats of any width, and compares their results with expected ones in `f64`.

use std::any::type_name;

use fastrand::Rng;
use overlane::ops::{self, Float};
use overlane::{Buffer, Executor, Frame, Graph, Op};

use crate::harness::{Outcome, load};

/// Multiples of 1/32, which every type holds exactly.
pub fn number(random: &mut Rng) -> f64 {
    f64::from(random.i8(-32..=32)) / 32.0
}

/// Runs a graph over `f64` on the host and `T` on the device.
pub struct Rig {
    pub graph: Graph,
    pub random: Rng,
    data: Vec<(Buffer<f64>, Vec<f64>)>,
    expected: Vec<(String, Buffer<f64>, Vec<f64>)>,
}

impl Rig {
    pub fn new(seed: u64) -> Self {
        Self {
            graph: Graph::new(),
            random: Rng::with_seed(seed),
            data: Vec::new(),
            expected: Vec::new(),
        }
    }

    pub fn give<T: Float>(&mut self, contents: &[f64]) -> Buffer<T> {
        let (input, narrow) = (
            self.graph.input("given", contents.len()),
            self.graph.buffer("narrow", contents.len()),
        );
        self.graph.add(ops::cast(input, narrow)).unwrap();
        self.data.push((input, contents.to_vec()));
        narrow
    }

    /// Adds the op, after which the buffer must hold this.
    pub fn expect<T: Float>(&mut self, op: Op, buffer: Buffer<T>, contents: Vec<f64>) -> Outcome {
        let output = self.graph.output(op.name(), contents.len());
        self.expected.push((format!("{op} in {}", type_name::<T>()), output, contents));
        self.graph.add(op)?;
        self.graph.add(ops::cast(buffer, output))?;
        Ok(())
    }

    /// On streams and in replay, with the same results. The tolerance goes by the largest finite
    /// element, and NaNs and infinities must be just where they are expected.
    pub async fn run(&self, gpu: &Executor, tolerance: f64) -> Outcome {
        let (program, mut first) = (load(gpu, &self.graph, 1).await?, None::<Frame>);
        let mut faults = Vec::new();
        for _ in 0..2 {
            let mut frame = program.frame().await?;
            self.data.iter().for_each(|(input, data)| frame[*input].copy_from_slice(data));
            let frame = program.run(frame).await?;
            for (nth, (name, output, expected)) in self.expected.iter().enumerate() {
                let finite = expected.iter().filter(|it| it.is_finite());
                let limit = tolerance * finite.fold(1.0, |max, it| it.abs().max(max));
                let fault = match &first {
                    None => mismatch(&frame[*output], expected, limit),
                    Some(first) => {
                        mismatch(&frame[*output], &first[*output], 0.0).map(|it| it + " in replay")
                    }
                };
                faults.extend(fault.map(|fault| format!("result {nth}, {name}: {fault}")));
            }
            first = Some(frame);
        }
        report(faults)
    }
}

pub fn mismatch(got: &[f64], expected: &[f64], limit: f64) -> Option<String> {
    let agree = |a: f64, b: f64| a == b || (a - b).abs() <= limit || (a.is_nan() && b.is_nan());
    let mut wrong = (0..got.len()).filter(|&at| !agree(got[at], expected[at]));
    let at = wrong.next()?;
    Some(format!("[{at}] is {}, not {}, and {} more", got[at], expected[at], wrong.count()))
}

/// Fails with all the faults, if there are any.
pub fn report(faults: impl IntoIterator<Item = String>) -> Outcome {
    let faults = Vec::from_iter(faults);
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n").into()) }
}

/// Runs every rig, whether or not an earlier one fails.
pub async fn run_all(gpu: &Executor, rigs: impl IntoIterator<Item = (Rig, f64)>) -> Outcome {
    let mut faults = Vec::new();
    for (rig, tolerance) in rigs {
        faults.extend(rig.run(gpu, tolerance).await.err().map(|error| error.to_string()));
    }
    report(faults)
}
