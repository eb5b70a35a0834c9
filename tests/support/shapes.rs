//! Graphs of a given number of ops, in shapes that a careless planner takes quadratic time over.

use std::time::Duration;

use overlane::{Access, Graph, Grid, Kernel, Op, Result, ops};

/// The elements of a row of a cache, and of a slice of a buffer.
const ROW: usize = 64;

pub type Shape = fn(usize) -> Result<Graph>;

pub const ALL: [(&str, Shape); 13] = [
    ("prefix", prefix),
    ("cache", cache),
    ("slices-then-whole", |ops| slices_and_windows(ops, ops / 2)),
    ("windows", |ops| slices_and_windows(ops, ops / 8)),
    ("sliding", sliding),
    ("random-ranges", random_ranges),
    ("column-bands", column_bands),
    ("triangle", triangle),
    ("crout", crout),
    ("row-and-column", row_and_column),
    ("branches", branches),
    ("loops", loops),
    ("layers", |ops| layers(ops / 2, Some(Duration::from_micros(5)))),
];

/// An op that declares these accesses and does nothing.
pub fn touching<const N: usize>(accesses: [Access; N]) -> Op {
    thread_local! {
        static NOTHING: Kernel = Kernel::cuda("nothing", "");
    }
    // SAFETY: these graphs are only planned.
    NOTHING.with(|kernel| unsafe { Op::launch(kernel, Grid::new(1, 1), accesses) })
}

/// Op `i` reads rows 0 to `i` and writes the next, as a triangular solve does.
pub fn prefix(ops: usize) -> Result<Graph> {
    let mut graph = Graph::new();
    let x = graph.slot::<f32>("x", ops + 1);
    for i in 1..=ops {
        graph.add(ops::sum(x.range(..i), x.range(i..=i)))?;
    }
    Ok(graph)
}

/// Independent ops append to a cache, and after each another op reads all that is there.
fn cache(ops: usize) -> Result<Graph> {
    let mut graph = Graph::new();
    let cache = graph.buffer::<f32>("cache", ops / 2 * ROW);
    for end in (1..=ops / 2).map(|rows| rows * ROW) {
        graph.add(touching([cache.range(end - ROW..end).write()]))?;
        graph.add(touching([cache.range(..end).read()]))?;
    }
    Ok(graph)
}

/// Half of the ops write a slice each. The others then read `width` slices each.
pub fn slices_and_windows(ops: usize, width: usize) -> Result<Graph> {
    let (mut graph, slices) = (Graph::new(), ops / 2);
    let x = graph.buffer::<f32>("x", slices * ROW);
    for slice in 0..slices {
        graph.add(touching([x.range(slice * ROW..).first(ROW).write()]))?;
    }
    for first in (0..=slices - width).cycle().take(slices) {
        graph.add(touching([x.range(first * ROW..).first(width * ROW).read()]))?;
    }
    Ok(graph)
}

/// Two sweeps over a buffer, in which each op writes a row from a wide window before it.
fn sliding(ops: usize) -> Result<Graph> {
    let (mut graph, width) = (Graph::new(), ops / 8);
    let x = graph.slot::<f32>("x", width + ops / 2);
    for i in (width..width + ops / 2).cycle().take(ops) {
        graph.add(touching([x.range(i - width..i).read(), x.range(i..=i).write()]))?;
    }
    Ok(graph)
}

/// Each op either writes one element, or reads any range.
fn random_ranges(ops: usize) -> Result<Graph> {
    let (mut graph, mut random) = (Graph::new(), fastrand::Rng::with_seed(1));
    let x = graph.slot::<f32>("x", ops);
    for _ in 0..ops {
        let [a, b] = [(); 2].map(|()| random.usize(..ops));
        let access = match random.bool() {
            true => x.range(a..=a).write(),
            false => x.range(a.min(b)..=a.max(b)).read(),
        };
        graph.add(touching([access]))?;
    }
    Ok(graph)
}

/// Each band of columns of one matrix is written, and then updated from the band before it.
fn column_bands(ops: usize) -> Result<Graph> {
    let (mut graph, width) = (Graph::new(), ops / 2 * 4);
    let matrix = graph.buffer::<f32>("matrix", 1024 * width);
    let band = |at: usize| matrix.region(width, .., at * 4..at * 4 + 4);
    for at in 0..ops / 2 {
        graph.add(touching([band(at).write()]))?;
    }
    for at in 1..ops / 2 {
        graph.add(touching([band(at - 1).read(), band(at).update()]))?;
    }
    graph.add(touching([matrix.read()]))?;
    Ok(graph)
}

/// Each column of a lower triangle is made from the one before it.
fn triangle(ops: usize) -> Result<Graph> {
    let mut graph = Graph::new();
    let matrix = graph.buffer::<f32>("matrix", ops * ops);
    let column = |at: usize| matrix.region(ops, at.., at..=at);
    graph.add(touching([column(0).write()]))?;
    for at in 1..ops {
        graph.add(touching([column(at - 1).read(), column(at).write()]))?;
    }
    Ok(graph)
}

/// Crout's LU factorisation: by turns a column and a row, each from all that are before it.
fn crout(ops: usize) -> Result<Graph> {
    let (mut graph, n) = (Graph::new(), ops / 2 + 2);
    let a = graph.slot::<f32>("a", n * n);
    for k in 1..n - 1 {
        let (left, above) = (a.region(n, k.., ..k), a.region(n, ..k, k..=k));
        graph.add(touching([left.read(), above.read(), a.region(n, k.., k..=k).update()]))?;
        let (left, above) = (a.region(n, k..=k, ..k), a.region(n, ..k, k + 1..));
        graph.add(touching([left.read(), above.read(), a.region(n, k..=k, k + 1..).update()]))?;
    }
    Ok(graph)
}

/// Each tile of a square is made from all tiles to its left and all above it.
fn row_and_column(ops: usize) -> Result<Graph> {
    let (mut graph, side) = (Graph::new(), 4 * ops.isqrt());
    let a = graph.buffer::<f32>("a", side * side);
    for (i, j) in (0..side).step_by(4).flat_map(|i| (0..side).step_by(4).map(move |j| (i, j))) {
        let (left, above) = (a.region(side, i..i + 4, ..j), a.region(side, ..i, j..j + 4));
        graph.add(touching([
            left.read(),
            above.read(),
            a.region(side, i..i + 4, j..j + 4).write(),
        ]))?;
    }
    Ok(graph)
}

/// A buffer for each branch, which is filled before it.
pub fn branches(ops: usize) -> Result<Graph> {
    let mut graph = Graph::new();
    let flag = graph.slot::<u32>("flag", 1);
    for _ in 0..ops / 2 {
        let x = graph.buffer::<f32>("x", ROW);
        graph.add(ops::fill(x, 0.0))?;
        graph.when("if", flag, |body| body.add(ops::shift(x, 1.0)))?;
    }
    Ok(graph)
}

/// Nothing but loops, each making a buffer from the one before.
fn loops(ops: usize) -> Result<Graph> {
    let mut graph = Graph::new();
    let mut x = graph.input::<f32>("x", ROW);
    for _ in 1..ops {
        let y = graph.buffer::<f32>("y", ROW);
        graph.repeat("twice", 2, |body| body.add(ops::add(x, x, y)))?;
        x = y;
    }
    Ok(graph)
}

/// A chain of layers with activations of 64 MiB, each also read by an op with a tiny result.
pub fn layers(layers: usize, side_cost: Option<Duration>) -> Result<Graph> {
    let mut graph = Graph::new();
    let mut x = graph.buffer::<f32>("activation", 1 << 24);
    graph.add(touching([x.write()]))?;
    for _ in 0..layers {
        let (y, norm) =
            (graph.buffer::<f32>("activation", 1 << 24), graph.buffer::<f32>("norm", 1));
        graph.add(touching([x.read(), y.write()]))?;
        graph.add(side_cost.into_iter().fold(touching([x.read(), norm.write()]), Op::cost))?;
        x = y;
    }
    Ok(graph)
}

/// Three strided copies that interleave planes of red, green and blue, in a loop if asked.
pub fn interleave(pixels: usize, is_in_loop: bool) -> Result<Graph> {
    let mut graph = Graph::new();
    let (planes, rgb) =
        (graph.input::<u8>("planes", 3 * pixels), graph.output::<u8>("rgb", 3 * pixels));
    let copies = |graph: &mut Graph| {
        (0..3).try_for_each(|at| {
            let plane = planes.range(at * pixels..).first(pixels);
            graph.copy(plane, rgb.region(3, .., at..=at)).map(drop)
        })
    };
    match is_in_loop {
        true => drop(graph.repeat("once", 1, copies)?),
        false => copies(&mut graph)?,
    }
    Ok(graph)
}

/// Steps of a stencil on a square grid of `f32` in strips, added step by step. Each op reads its
/// own strip and one row of each neighbour.
pub fn stencil(side: usize, strips: usize, steps: usize) -> Result<Graph> {
    let (mut graph, len) = (Graph::new(), side * side / strips);
    let mut old = Vec::from_iter((0..strips).map(|_| graph.input::<f32>("first", len)));
    for step in 1..=steps {
        let declare = if step == steps { Graph::output::<f32> } else { Graph::buffer::<f32> };
        let new = Vec::from_iter((0..strips).map(|_| declare(&mut graph, "strip", len)));
        for at in 0..strips {
            let above = old[at.saturating_sub(1)].range(len - side..);
            let below = old[(at + 1).min(strips - 1)].first(side);
            graph.add(touching([above.read(), old[at].read(), below.read(), new[at].write()]))?;
        }
        old = new;
    }
    Ok(graph)
}
