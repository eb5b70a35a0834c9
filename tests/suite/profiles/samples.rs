//! Profiles of typical shapes, for these tests and for the page's test in a browser.

use overlane::{Buffer, Graph, GraphFile, PlanOptions, Profile, Result, ops};
use serde_json::json;

use super::us;

pub const CHUNK_BYTES: u64 = 4 << 20;

/// Two programs, with runs that overlap, a host task and every field of the format.
pub const VERSION_1: &str = include_str!("../../samples/profile-v1.profile");

pub const NAMES: [&str; 9] = [
    "</script><script>window.broken = true</script>",
    "<!-- <script>",
    "<img src=x onerror=\"window.broken = true\"> ]]> &amp;",
    "\"quoted\" 'twice' \\ {data}",
    "שלום مرحبا",
    "畳み込み 卷积 🦀",
    "line\u{2028}and\u{2029}paragraph",
    "\u{1b}[2J\r\n\u{0}\u{9b}\u{ffff}",
    "\u{202e}reversed",
];

/// Eight chunks, each uploaded, worked on for longer than that takes, and downloaded.
pub fn chunks() -> Result<Graph> {
    let mut graph = Graph::named("pipeline");
    for chunk in 0..8 {
        let x = graph.input::<u8>(&format!("x{chunk}"), CHUNK_BYTES as usize);
        let y = graph.output(&format!("y{chunk}"), CHUNK_BYTES as usize);
        graph.add(ops::add(x, x, y).named(format!("filter {chunk}")).cost(us(150)))?;
    }
    Ok(graph)
}

pub fn pipeline(lanes: usize) -> Result<Profile> {
    Ok(chunks()?.plan_with(PlanOptions::new().lanes(lanes))?.profile())
}

/// A chain of three ops with these costs, whose last two share a buffer far larger than the others.
pub fn swelling(costs_us: [f64; 3]) -> Result<Profile> {
    let file = json!({
        "buffers": [{"name": "x", "bytes": "1KiB", "kind": "input"},
                    {"name": "small", "bytes": "2KiB"},
                    {"name": "large", "bytes": "1MiB"},
                    {"name": "y", "bytes": "1KiB", "kind": "output"}],
        "ops": [{"name": "prepare", "cost_us": costs_us[0], "reads": ["x"], "writes": ["small"]},
                {"name": "expand", "cost_us": costs_us[1], "reads": ["small"], "writes": ["large"]},
                {"name": "reduce", "cost_us": costs_us[2], "reads": ["large"], "writes": ["y"]}]});
    Ok(GraphFile::parse(file.to_string().as_bytes())?.plan(PlanOptions::new())?.profile())
}

/// Blocks of `width` branches that fork from one buffer and join in the next.
pub fn branching(name: &str, blocks: usize, width: usize) -> Result<Profile> {
    let (mut graph, mut random) = (Graph::named(name), fastrand::Rng::with_seed(7));
    let part = 1 << 14;
    let mut trunk: Buffer<f32> = graph.input("image", width * part);
    for block in 0..blocks {
        let name = format!("block{block}");
        let joined = match block + 1 == blocks {
            true => graph.output(&name, width * part),
            false => graph.buffer(&name, width * part),
        };
        for branch in 0..width {
            let name = format!("{name}/{}", ["1x1", "3x3", "5x5", "pool"][branch % 4]);
            let (from, reduced) = (trunk.range(..), graph.buffer(&name, width * part));
            let mut cost = || us(random.u64(4..20 + 25 * (branch as u64 % 3)));
            graph
                .add(ops::add(from, from, reduced).named(format!("{name} reduce")).cost(cost()))?;
            let (from, to) =
                (reduced.range(..part), joined.range(branch * part..(branch + 1) * part));
            graph.add(ops::add(from, from, to).named(&name).cost(cost()))?;
        }
        trunk = joined;
    }
    let options = PlanOptions::new().lanes((width + 2).min(64)).effort(us(0)).check(false);
    Ok(graph.plan_with(options)?.profile())
}

/// The graph, the ops and the buffers have [`NAMES`].
pub fn awkward_names() -> Result<Profile> {
    let mut graph = Graph::named(NAMES[0]);
    for (at, name) in NAMES.into_iter().enumerate() {
        let buffer = graph.buffer::<u16>(name, 1024);
        graph.add(ops::fill(buffer, 1).named(name).cost(us(100 + at as u64)))?;
    }
    Ok(graph.plan_with(PlanOptions::new().lanes(3))?.profile())
}
