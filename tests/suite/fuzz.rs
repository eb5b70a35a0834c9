//! Seeded nonsense for the graph builder and for graph files. Whatever is taken must plan soundly,
//! and give the same bytes however it is planned.

use std::time::Duration;

use fastrand::Rng;
use overlane::petgraph::graph::NodeIndex;
use overlane::testing::Simulator;
use overlane::{
    Buffer, Bytes, DeviceGroup, ErrorKind, Graph, GraphFile, Length, Links, Op, Plan, PlanOptions,
    Resident, View, ops,
};
use serde_json::{Value, json};

use crate::harness::{Outcome, Suite, rounds};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: the_builder_refuses_or_gives_one_result, a_rearranged_file_is_refused_or_plans_soundly);
}

const LEN: usize = 24;

struct Monkey {
    random: Rng,
    /// Some are of other graphs, or of bodies that have ended.
    views: Vec<View<u32>>,
    length: Length,
}

impl Monkey {
    fn number(&mut self) -> usize {
        match self.random.u8(..24) {
            0 => usize::MAX - self.random.usize(..2),
            1 => 1 << self.random.u32(..usize::BITS),
            _ => self.random.usize(..=LEN),
        }
    }

    /// Views that mostly have one shape.
    fn views<const N: usize>(&mut self) -> [View<u32>; N] {
        let (form, a, b) = (self.random.u8(..8), self.number(), self.number());
        [(); N].map(|()| {
            let (view, start) =
                (self.views[self.random.usize(..self.views.len())], self.random.usize(..4));
            match if self.random.u8(..16) == 0 { self.random.u8(..8) } else { form } {
                0 | 1 => view.range(start..start.saturating_add(a)),
                2 => view.region(6, start / 2..start / 2 + a % 4, start..start + b % 4),
                3 => view.region(a, b.., ..start),
                4 => view.first(self.length),
                _ => view,
            }
        })
    }

    fn call(&mut self, graph: &mut Graph, depth: u8) -> overlane::Result<()> {
        let ([a, b, c], value) = (self.views(), self.random.u32(..));
        let node = |random: &mut Rng| NodeIndex::new(random.usize(..graph.dag().node_count() + 2));
        let op = match self.random.u8(..32) {
            0..6 => ops::add(a, b, c),
            6..10 => Op::copy(a, b),
            10..13 => ops::fill(a, value),
            13..17 => ops::shift(a, value),
            17..19 => ops::sum(a, b.range(..1)),
            19 => Op::barrier(),
            20 => Op::checkpoint([a.read(), b.read()]),
            21 => Op::host([a.update()], |x: &mut [u32]| x.reverse()),
            22 => return graph.order(node(&mut self.random), node(&mut self.random)),
            23 if depth == 0 => return graph.place(a, self.random.usize(..3)),
            24 | 25 => {
                let len = if self.random.u8(..8) == 0 { self.number() % (1 << 10) } else { LEN };
                self.views.push(graph.buffer("more", len).into());
                ops::fill(self.views[self.views.len() - 1], value)
            }
            26 | 27 if depth < 2 => {
                let (turns, has_flag) = (self.random.u64(..3), self.random.bool());
                let body = |body: &mut Graph| {
                    (0..4).for_each(|_| drop(self.call(body, depth + 1)));
                    Ok(())
                };
                return if has_flag {
                    graph.repeat_while("loop", a.range(..1), turns, body)
                } else {
                    graph.repeat("loop", turns, body)
                }
                .map(drop);
            }
            28 => {
                let mut other = Graph::new();
                let (from, to) = (other.input::<u32>("from", LEN), other.output::<u32>("to", LEN));
                other.add(ops::scale(from, 3))?;
                other.add(ops::mul(from, from, to))?;
                return graph.inline(&other, Links::new().view(from, a).view(to, b)).map(drop);
            }
            _ => ops::axpy(value, a, b),
        };
        let op = if self.random.u8(..8) == 0 {
            op.cost(Duration::from_secs(self.number() as u64))
        } else {
            op
        };
        graph
            .add(if depth == 0 && self.random.u8(..6) == 0 {
                op.on(self.random.usize(..3))
            } else {
                op
            })
            .map(drop)
    }
}

fn any_options(random: &mut Rng, least_devices: usize) -> PlanOptions {
    let devices = random.usize(least_devices..=3);
    let resident = if devices == 1 && random.bool() { Resident::Always } else { Resident::Auto };
    let options = PlanOptions::new()
        .check(true)
        .lanes(random.usize(1..6))
        .devices(devices)
        .peer_to_peer(random.bool());
    let options = options.resident(resident).blocks(random.usize(1..9)).effort(Duration::ZERO);
    if random.u8(..3) == 0 { options.budget(Bytes::new(256 * random.u64(..12))) } else { options }
}

/// `None` if it is refused for something that the user did.
fn planned(plan: overlane::Result<Plan>) -> Result<Option<Plan>, String> {
    match plan {
        Err(error) if matches!(error.kind(), ErrorKind::Unsound { .. }) => Err(error.to_string()),
        plan => Ok(plan.ok()),
    }
}

fn the_builder_refuses_or_gives_one_result() -> Outcome {
    let (simulator, mut compared) = (Simulator::new(1), 0);
    let group = DeviceGroup::new([(); 3].map(|()| simulator.executor(1 << 30)))?;
    for seed in 0..rounds(300) {
        let mut graph = Graph::new();
        let (given, length) = (graph.input::<u32>("given", LEN), graph.length("length", LEN));
        let (host, state) = (graph.host::<u32>("host", LEN), graph.slot::<u32>("state", LEN));
        let results: [Buffer<u32>; 3] = [(); 3].map(|()| graph.output("result", LEN));
        results.iter().try_for_each(|&result| graph.copy(given, result).map(drop))?;
        let views = [*given, *host, *state, *Graph::new().buffer("foreign", LEN)]
            .into_iter()
            .chain(results.map(View::from).repeat(3));
        let mut monkey = Monkey { random: Rng::with_seed(seed), views: views.collect(), length };
        for _ in 0..monkey.random.usize(..40) {
            let before = graph.dag().node_count();
            if monkey.call(&mut graph, 0).is_err() {
                assert_eq!(graph.dag().node_count(), before, "seed {seed}");
            }
        }
        if let Ok(text) = graph.to_json() {
            GraphFile::parse(text.as_bytes()).map_err(|error| format!("seed {seed}: {error}"))?;
        }
        let (mut first, len) = (None, monkey.random.usize(..=LEN));
        for least_devices in [3, 1, 1, 1] {
            let plan = planned(graph.plan_with(any_options(&mut monkey.random, least_devices)));
            let Some(plan) = plan.map_err(|error| format!("seed {seed}: {error}"))? else {
                continue;
            };
            let program = group.load(plan).wait()?;
            let mut frame = program.frame().wait()?;
            let mut buffers = group
                .executors()
                .iter()
                .map(|it| it.upload("state", vec![5u32; LEN]).wait().unwrap());
            let buffer = buffers.find(|buffer| frame.bind(state, buffer).is_ok()).unwrap();
            frame[given].iter_mut().zip(1..).for_each(|(at, value)| *at = value);
            frame.set_len(length, len)?;
            let frame =
                program.run(frame).wait().map_err(|error| format!("seed {seed}: {error}"))?;
            let bytes = (
                results.map(|it| frame[it].to_vec()),
                frame[host].to_vec(),
                buffer.download().wait()?,
            );
            compared += u64::from(first.is_some());
            assert_eq!(*first.get_or_insert(bytes.clone()), bytes, "seed {seed}");
        }
    }
    assert!(compared > rounds(200), "{compared}");
    Ok(())
}

/// The place of every value.
fn pointers(value: &Value, at: String) -> Vec<String> {
    let inside: Vec<_> = match value {
        Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), value)).collect(),
        Value::Array(list) => {
            list.iter().enumerate().map(|(at, value)| (at.to_string(), value)).collect()
        }
        _ => Vec::new(),
    };
    let deeper = inside.into_iter().flat_map(|(key, value)| pointers(value, format!("{at}/{key}")));
    Vec::from_iter(deeper.chain([at.clone()]))
}

fn a_rearranged_file_is_refused_or_plans_soundly() -> Outcome {
    let sample: Value = serde_json::from_str(include_str!("../samples/graph-v1.json"))?;
    let odd = json!([
        0,
        1,
        2,
        63,
        255,
        1u64 << 46,
        u64::MAX,
        -1,
        1e300,
        0.5,
        "",
        "host",
        "copy",
        "sync",
        "input",
        "output",
        null,
        [],
        {}
    ]);
    let (mut random, mut file, mut taken) = (Rng::with_seed(2), sample.clone(), 0);
    for round in 0..rounds(3000) {
        let (all, mut changed) = (pointers(&file, String::new()), file.clone());
        let [from, to] = [(); 2].map(|()| random.choice(&all).unwrap());
        let value =
            if random.bool() { file.pointer(from) } else { random.choice(odd.as_array().unwrap()) }
                .unwrap()
                .clone();
        match changed.pointer_mut(to).unwrap() {
            Value::Array(list) if random.bool() => list.insert(random.usize(..=list.len()), value),
            Value::Array(list) => random.shuffle(list),
            Value::Object(map) => drop(
                map.insert(
                    random
                        .choice(["device", "offset", "rows", "pitch", "kind", "space"])
                        .unwrap()
                        .into(),
                    value,
                ),
            ),
            other => *other = value,
        }
        match GraphFile::parse(changed.to_string().as_bytes()) {
            Err(error) => assert!(matches!(error.kind(), ErrorKind::File { .. }), "{error}"),
            Ok(read) => {
                let plan = planned(read.plan(any_options(&mut random, 1)))
                    .map_err(|error| format!("round {round}: {error}\n{changed}"))?;
                plan.inspect(|plan| {
                    assert!(plan.profile().wall() <= plan.makespan() + Duration::from_millis(1))
                });
                // Changes that are taken pile up.
                (taken, file) =
                    (taken + 1, if taken % 30 == 29 { sample.clone() } else { changed });
            }
        }
    }
    assert!(taken > rounds(300), "{taken}");
    Ok(())
}
