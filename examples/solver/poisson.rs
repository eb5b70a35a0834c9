//! The graph that solves Poisson's equation on a square, and the CPU twins of its kernels.

use overlane::{Buffer, Frame, Graph, Grid, Kernel, Result, Scalar, ops};

pub const SOURCE: &str = include_str!("kernels.cu");
/// The blocks of each kernel, and the threads of each block.
pub const BLOCKS: usize = 256;

/// The handles that a run is filled and read through.
pub struct Poisson {
    pub load: Buffer<f64>,
    pub solution: Buffer<f64>,
    pub turns: Buffer<u32>,
    limit: Scalar<f64>,
}

impl Poisson {
    pub fn new(side: usize, most_turns: u64) -> Result<(Graph, Self)> {
        let (mut graph, n) = (Graph::named("solver"), side * side);
        let (r, x) = (graph.input::<f64>("load", n), graph.output::<f64>("solution", n));
        let (p, rr) = (graph.buffer::<f64>("p", n), graph.buffer::<f64>("r.r", 1));
        let (goes_on, turns) = (graph.buffer::<u32>("goes on", 1), graph.output::<u32>("turns", 1));
        let limit = graph.scalar::<f64>("limit", 0.0..);
        for op in
            [ops::fill(x, 0.0), ops::fill(goes_on, 1), ops::fill(turns, 0), ops::dot(r, r, rr)]
        {
            graph.add(op)?;
        }
        graph.copy(r, p)?;
        graph.repeat_while("conjugate gradient", goes_on, most_turns, |body| {
            let [q, pq, parts, old] =
                [("q", n), ("p.q", BLOCKS), ("parts", BLOCKS), ("old r.r", 1)]
                    .map(|(name, len)| body.buffer::<f64>(name, len));
            let (kernel, grid) = (|name| Kernel::cuda(name, SOURCE), Grid::new(BLOCKS, BLOCKS));
            // SAFETY: each kernel keeps to `n` elements of its vectors, one part for each block, and
            // one element of the rest.
            unsafe {
                body.launch(
                    &kernel("apply").twin(apply),
                    grid,
                    (p.read(), q.write(), pq.write(), side),
                )?;
                let args = (
                    x.update(),
                    r.update(),
                    p.read(),
                    q.read(),
                    pq.read(),
                    rr.read(),
                    old.write(),
                    parts.write(),
                    n,
                );
                body.launch(&kernel("advance").twin(advance), grid, args)?;
                let args = (
                    p.update(),
                    r.read(),
                    parts.read(),
                    old.read(),
                    rr.write(),
                    goes_on.write(),
                    turns.update(),
                    limit,
                    n,
                );
                body.launch(&kernel("turn").twin(turn), grid, args)
            }
        })?;
        Ok((graph, Self { load: r, solution: x, turns, limit }))
    }

    /// The run ends when the residual is `tolerance` times as long as `load`, which is not all zeros.
    pub fn fill(&self, frame: &mut Frame, load: &[f64], tolerance: f64) -> Result<()> {
        frame[self.load].copy_from_slice(load);
        frame.set(self.limit, limit(load, tolerance))
    }
}

/// A source and a sink, on an even ground.
pub fn made_load(side: usize) -> Vec<f64> {
    let bump = |i: usize, x: f64, y: f64| {
        let [dx, dy] =
            [(i % side, x), (i / side, y)].map(|(at, centre)| at as f64 / side as f64 - centre);
        (-200.0 * (dx * dx + dy * dy)).exp()
    };
    (0..side * side).map(|i| 0.01 + bump(i, 0.3, 0.4) - bump(i, 0.7, 0.8)).collect()
}

pub fn limit(load: &[f64], tolerance: f64) -> f64 {
    dot(load, load) * tolerance * tolerance
}

/// The length of the true residual over that of the load, worked out on the host.
pub fn residual(load: &[f64], solution: &[f64], side: usize) -> f64 {
    let mut error = vec![0.0; load.len()];
    apply(solution, &mut error, &mut [0.0], side);
    error.iter_mut().zip(load).for_each(|(error, load)| *error -= load);
    (dot(&error, &error) / dot(load, load)).sqrt()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

// A twin leaves a whole dot product in the first part.

fn apply(p: &[f64], q: &mut [f64], pq: &mut [f64], side: usize) {
    for (i, q) in q.iter_mut().enumerate() {
        let (x, y) = (i % side, i / side);
        let around = [
            (x > 0).then(|| i - 1),
            (x + 1 < side).then_some(i + 1),
            (y > 0).then(|| i - side),
            (y + 1 < side).then_some(i + side),
        ];
        *q = 4.0 * p[i] - around.into_iter().flatten().map(|at| p[at]).sum::<f64>();
    }
    pq.fill(0.0);
    pq[0] = dot(p, q);
}

#[expect(clippy::too_many_arguments, reason = "they are the kernel's")]
fn advance(
    x: &mut [f64],
    r: &mut [f64],
    p: &[f64],
    q: &[f64],
    pq: &[f64],
    rr: &[f64],
    old: &mut [f64],
    parts: &mut [f64],
    n: usize,
) {
    let alpha = rr[0] / pq[0];
    for i in 0..n {
        x[i] += alpha * p[i];
        r[i] -= alpha * q[i];
    }
    parts.fill(0.0);
    (old[0], parts[0]) = (rr[0], dot(r, r));
}

#[expect(clippy::too_many_arguments, reason = "they are the kernel's")]
fn turn(
    p: &mut [f64],
    r: &[f64],
    parts: &[f64],
    old: &[f64],
    rr: &mut [f64],
    goes_on: &mut [u32],
    turns: &mut [u32],
    limit: f64,
    _n: usize,
) {
    p.iter_mut().zip(r).for_each(|(p, r)| *p = r + parts[0] / old[0] * *p);
    (rr[0], goes_on[0]) = (parts[0], (parts[0] > limit).into());
    turns[0] += 1;
}
