//! Seeded random graphs, each with the result of doing its ops one at a time in plain Rust.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use overlane::{BlockTask, Buffer, Graph, Grid, Op, Program, RunOptions, View, ops};

use super::kernels;

const PITCH: usize = 16;

pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Buffer<u32>>,
    pub outputs: Vec<Buffer<u32>>,
    pub hosts: Vec<Buffer<u32>>,
    lens: Vec<usize>,
    /// The positions of the inputs and of the outputs among all buffers.
    ends: [Vec<usize>; 2],
    steps: Vec<Step>,
}

/// A buffer, and the positions of some of its elements.
#[derive(Clone)]
struct Place(usize, Vec<usize>);

enum Step {
    Mix { out: Place, keep: u32, a: Place, b: Place, salt: u32 },
    Copy(Place, Place),
    Fill(Place, u32),
    Invert(Place),
}

struct Maker {
    case: Case,
    random: Rng,
    views: Vec<View<u32>>,
    /// The device buffers that later ops may use.
    live: Vec<usize>,
    /// What most ops use in place of a kernel.
    task: Option<BlockTask>,
    /// If above 0, half of the ops and some buffers are placed on one of this many devices.
    devices: usize,
}

impl Maker {
    fn declare(
        &mut self,
        make: fn(&mut Graph, &str, usize) -> Buffer<u32>,
        len: usize,
    ) -> (usize, Buffer<u32>) {
        let buffer = make(&mut self.case.graph, &format!("b{}", self.views.len()), len);
        self.views.push(buffer.into());
        self.case.lens.push(len);
        (self.views.len() - 1, buffer)
    }

    fn len(&mut self) -> usize {
        PITCH * self.random.usize(1..40)
    }

    fn within(&mut self, len: usize) -> Range<usize> {
        let start = self.random.usize(..len);
        start..self.random.usize(start + 1..=len)
    }

    fn line(&self, buffer: usize, range: Range<usize>) -> (View<u32>, Place) {
        (self.views[buffer].range(range.clone()), Place(buffer, range.collect()))
    }

    fn whole(&self, buffer: usize) -> (View<u32>, Place) {
        self.line(buffer, 0..self.case.lens[buffer])
    }

    /// A range or a region, with the length of its rows.
    fn part(&mut self, buffer: usize, may_have_rows: bool) -> (View<u32>, Place, usize) {
        let len = self.case.lens[buffer];
        if may_have_rows && self.random.bool() {
            let (rows, columns) = (self.within(len / PITCH), self.within(PITCH));
            let positions = rows
                .clone()
                .flat_map(|row| columns.clone().map(move |column| row * PITCH + column));
            let place = Place(buffer, positions.collect());
            return (self.views[buffer].region(PITCH, rows, columns.clone()), place, columns.len());
        }
        let range = if self.random.bool() { 0..len } else { self.within(len) };
        let (view, place) = self.line(buffer, range.clone());
        (view, place, range.len())
    }

    fn other_than(&mut self, buffer: usize) -> usize {
        let others: Vec<_> = self.live.iter().copied().filter(|&other| other != buffer).collect();
        others[self.random.usize(..others.len())]
    }

    fn add(&mut self, mut op: Op, step: Option<Step>) {
        if self.devices > 0 && self.random.bool() {
            op = op.on(self.random.usize(..self.devices));
        }
        let cost = Duration::from_micros(self.random.u64(0..50));
        self.case.graph.add(if self.random.bool() { op.cost(cost) } else { op }).unwrap();
        self.case.steps.extend(step);
    }

    fn mix_into(&mut self, (view, out, columns): (View<u32>, Place, usize), keep: bool) {
        let [(a_view, a, _), (b_view, b, _)] = [(); 2].map(|()| {
            let source = self.other_than(out.0);
            self.part(source, false)
        });
        let (access, n) = (if keep { view.update() } else { view.write() }, view.len());
        let (keep, salt) = (u32::from(keep), self.random.u32(..1000));
        let args = (
            access,
            columns,
            PITCH,
            n,
            keep,
            a_view.read(),
            a.1.len(),
            b_view.read(),
            b.1.len(),
            salt,
        );
        // SAFETY: `mix` touches the `n` elements of the region, and stays within both inputs.
        let op = unsafe {
            match &self.task {
                Some(task) if salt % 8 > 0 => Op::task(task, args),
                _ => Op::launch(&kernels::mix(), Grid::cover(n, 64), args),
            }
        };
        self.add(op, Some(Step::Mix { out, keep, a, b, salt }));
    }

    fn fresh(&mut self, make: fn(&mut Graph, &str, usize) -> Buffer<u32>) -> (usize, Buffer<u32>) {
        let len = self.len();
        let (index, buffer) = self.declare(make, len);
        let (view, place) = self.whole(index);
        if self.devices > 0 && self.random.u8(..4) == 0 {
            self.case.graph.place(buffer, self.random.usize(..self.devices)).unwrap();
        }
        self.mix_into((view, place, len), false);
        self.live.push(index);
        (index, buffer)
    }

    fn copy(&mut self, from: (View<u32>, Place), to: (View<u32>, Place)) {
        self.add(Op::copy(from.0, to.0), Some(Step::Copy(from.1, to.1)));
    }

    fn one_op(&mut self, with_host: bool) {
        let target = self.other_than(usize::MAX);
        let (view, place, columns) = self.part(target, true);
        match self.random.u8(..20) {
            0..6 => drop(self.fresh(Graph::buffer)),
            6..12 => {
                let keep = self.random.bool();
                self.mix_into((view, place, columns), keep);
            }
            12..15 => {
                let source = self.other_than(target);
                if let Some(spare) = self.case.lens[source].checked_sub(view.len()) {
                    let start = self.random.usize(..=spare);
                    self.copy(self.line(source, start..start + view.len()), (view, place));
                }
            }
            15 => {
                let value = self.random.u32(..);
                self.add(ops::fill(view, value), Some(Step::Fill(place, value)));
            }
            16 if self.random.u8(..4) == 0 => self.add(Op::barrier(), None),
            17 if with_host => self.add(Op::checkpoint([view.read()]), None),
            18 | 19 => {
                let (host, buffer) = self.declare(Graph::host, view.len());
                self.case.hosts.push(buffer);
                self.copy((view, place.clone()), self.whole(host));
                if with_host {
                    let invert = Op::host([self.views[host].update()], |x: &mut [u32]| {
                        x.iter_mut().for_each(|x| *x = !*x)
                    });
                    self.add(invert, Some(Step::Invert(self.whole(host).1)));
                }
                self.copy(self.whole(host), (view, place));
            }
            _ => {}
        }
    }

    fn output(&mut self) {
        let (index, buffer) = self.fresh(Graph::output);
        self.case.ends[1].push(index);
        self.case.outputs.push(buffer);
    }
}

impl Case {
    /// Half of the cases have host tasks and checkpoints.
    pub fn new(seed: u64) -> Self {
        Self::with(seed, None, 0)
    }

    pub fn of_tasks(seed: u64) -> Self {
        Self::with(seed, Some(kernels::mix_task()), 0)
    }

    pub fn scattered(seed: u64, devices: usize) -> Self {
        Self::with(seed, None, devices)
    }

    fn with(seed: u64, task: Option<BlockTask>, devices: usize) -> Self {
        let case = Self {
            graph: Graph::new(),
            inputs: vec![],
            outputs: vec![],
            hosts: vec![],
            lens: vec![],
            ends: Default::default(),
            steps: vec![],
        };
        let mut maker = Maker {
            case,
            random: Rng::with_seed(seed),
            views: vec![],
            live: vec![],
            task,
            devices,
        };
        for _ in 0..3 {
            let len = maker.len();
            let (index, buffer) = maker.declare(Graph::input, len);
            maker.live.push(index);
            maker.case.ends[0].push(index);
            maker.case.inputs.push(buffer);
        }
        for _ in 0..maker.random.usize(5..70) {
            maker.one_op(seed % 2 == 1);
            if maker.random.u8(..12) == 0 {
                maker.output();
            }
            while maker.live.len() > 6 {
                maker.live.swap_remove(maker.random.usize(..7));
            }
        }
        // Whatever is left is copied out whole, so that no wrong byte there goes unseen.
        for source in maker.live.clone() {
            let (index, buffer) = maker.declare(Graph::output, maker.case.lens[source]);
            maker.copy(maker.whole(source), maker.whole(index));
            maker.case.ends[1].push(index);
            maker.case.outputs.push(buffer);
        }
        maker.case
    }

    /// Whether a run on the sample of that number gives its outputs.
    pub async fn is_right(
        &self,
        program: &Program,
        number: u64,
        options: RunOptions,
    ) -> overlane::Result<bool> {
        let ([inputs, outputs], mut frame) = (self.sample(number), program.frame().await?);
        self.inputs
            .iter()
            .zip(&inputs)
            .for_each(|(&input, data)| frame[input].copy_from_slice(data));
        let frame = program.run_with(frame, options).await?;
        Ok(self.outputs.iter().map(|&output| &frame[output]).eq(&outputs))
    }

    /// Inputs for one run, and the outputs that they must give.
    pub fn sample(&self, seed: u64) -> [Vec<Vec<u32>>; 2] {
        let mut random = Rng::with_seed(seed);
        let mut memory: Vec<Vec<u32>> =
            self.lens.iter().map(|&len| (0..len).map(|_| random.u32(..)).collect()).collect();
        let inputs = self.ends[0].iter().map(|&index| memory[index].clone()).collect();
        for step in &self.steps {
            let read =
                |place: &Place| place.1.iter().map(|&at| memory[place.0][at]).collect::<Vec<_>>();
            let (target, values) = match step {
                Step::Mix { out, keep, a, b, salt } => {
                    let (a, b) = (read(a), read(b));
                    (
                        out,
                        read(out)
                            .iter()
                            .enumerate()
                            .map(|(i, old)| kernels::mixed(old * keep, i, &a, &b, *salt))
                            .collect(),
                    )
                }
                Step::Copy(from, to) => (to, read(from)),
                Step::Fill(to, value) => (to, vec![*value; to.1.len()]),
                Step::Invert(place) => (place, read(place).iter().map(|x| !x).collect()),
            };
            target.1.iter().zip(values).for_each(|(&at, value)| memory[target.0][at] = value);
        }
        [inputs, self.ends[1].iter().map(|&index| memory[index].clone()).collect()]
    }
}
