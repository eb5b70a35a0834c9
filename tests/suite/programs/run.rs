//! Plays a case's script on executors and on the model side by side, and compares every byte.
//!
//! The model does each call at once. The library promises the order of the calls, so what the model
//! holds at a call is what that call must give, however much later it is awaited.

use std::time::Duration;

use futures::StreamExt;
use futures::channel::oneshot;
use futures::future::LocalBoxFuture;
use overlane::testing::lazy_frame;
use overlane::{
    Bindings, DeviceBuffer, DeviceGroup, ErrorKind, Frame, Gate, Grid, HostBuffer, Plan, Program,
    Run, RunOptions, Stream,
};

use super::build::Handles;
use super::calls::{Call, End, Mode, Part, RunCall};
use super::case::{Action, Case, Declaration, HOST_LENGTHS, Kind, LENGTHS, actions, writes};
use super::code;
use super::failure::{Checked, Failure, compare};
use super::model::{Memory, Model, Observed, data};

/// What an output's ordinary memory holds before its run.
const UNTOUCHED: u32 = 0xdead_beef;

/// What playing a script came to.
#[derive(Default)]
pub struct Played {
    pub runs: u64,
    /// Those that a cancel did stop.
    pub cancelled: u64,
}

enum Lasting {
    Device(DeviceBuffer<u32>),
    Host(HostBuffer<u32>),
}

/// A run in flight, and what its frame must come to hold.
struct StartedRun {
    call: usize,
    run: Run,
    mode: Mode,
    expected: Memory,
    turns: Vec<u32>,
    lengths: [usize; LENGTHS],
}

struct Player<'a> {
    case: &'a Case,
    group: &'a DeviceGroup,
    handles: &'a Handles,
    /// The last run went to the first.
    programs: Vec<Program>,
    model: Model<'a>,
    stores: Vec<Lasting>,
    /// By buffer: whether a slot is still meant to use what was bound at load.
    is_bound_at_load: Vec<bool>,
    /// By device, leased on first use.
    streams: Vec<Option<Stream>>,
    idle_frames: Vec<(Frame, Memory)>,
    started: Vec<StartedRun>,
    /// In the order of their runs and their steps. Opened before every wait, or it might never end.
    shut_gates: Vec<Gate>,
    /// Copies and checkpoints that have been started and not yet awaited.
    pending: Vec<LocalBoxFuture<'static, Checked>>,
    played: Played,
}

pub async fn play(
    group: &DeviceGroup,
    case: &Case,
    plan: Plan,
    handles: &Handles,
) -> Checked<Played> {
    let model = Model::new(case);
    let mut stores = Vec::new();
    for store in 0..case.stores.len() {
        stores.push(allocate(group, case, store, model.read(case.whole_store(store))).await?);
    }
    let mut bindings = Bindings::new();
    for &(buffer, slot) in handles.slots.iter().filter(|_| case.options.binds_at_load) {
        bindings = match &stores[model.bindings[buffer].unwrap().store] {
            Lasting::Device(store) => bindings.bind(slot, store),
            Lasting::Host(store) => bindings.bind(slot, store),
        };
    }
    let mut programs = Vec::new();
    for _ in 0..case.options.programs {
        programs.push(group.load_with(plan.clone(), bindings.clone()).await?);
    }
    let mut player = Player {
        case,
        group,
        handles,
        programs,
        model,
        stores,
        is_bound_at_load: vec![case.options.binds_at_load; case.buffers.len()],
        streams: group.executors().iter().map(|_| None).collect(),
        idle_frames: Vec::new(),
        started: Vec::new(),
        shut_gates: Vec::new(),
        pending: Vec::new(),
        played: Played::default(),
    };
    for (at, &call) in case.script.iter().enumerate() {
        player.call(at, call).await?;
    }
    for store in 0..case.stores.len() {
        player.download(case.script.len(), case.whole_store(store)).await?;
    }
    player.settle().await?;
    Ok(player.played)
}

/// The index of the executor that owns a store.
fn owner(case: &Case, store: usize) -> usize {
    case.stores[store].device.unwrap_or(0) % case.options.devices
}

async fn allocate(
    group: &DeviceGroup,
    case: &Case,
    store: usize,
    data: Vec<u32>,
) -> Checked<Lasting> {
    let gpu = &group.executors()[owner(case, store)];
    let name = format!("store {store}");
    if case.stores[store].device.is_some() && case.options.has_variables {
        let variable = gpu.variable(&code::with_variable(data.len()), "store", data.len()).await?;
        variable.upload(data).await?;
        return Ok(Lasting::Device(variable));
    } else if case.stores[store].device.is_some() {
        return Ok(Lasting::Device(gpu.upload(&name, data).await?));
    }
    let buffer = gpu.host_buffer(&name, data.len()).await?;
    buffer.set(&data).await?;
    Ok(Lasting::Host(buffer))
}

impl Player<'_> {
    async fn call(&mut self, at: usize, call: Call) -> Checked {
        match call {
            Call::Run(run) => self.run(at, run).await?,
            Call::Settle => self.settle().await?,
            Call::Bind { slot, to } => {
                self.model.bindings[slot] = Some(to);
                self.is_bound_at_load[slot] = false;
            }
            Call::Reallocate { store, seed } => {
                let whole = self.case.whole_store(store);
                self.download(at, whole).await?;
                self.open_gates();
                let data = data(seed, whole.len);
                self.model.write(whole, &data);
                self.stores[store] = allocate(self.group, self.case, store, data).await?;
                self.is_bound_at_load.fill(false);
            }
            Call::Upload { to, seed } => self.upload(to, seed).await?,
            Call::Download(part) => self.download(at, part).await?,
            Call::Copy { from, to } => {
                self.model.write(to, &self.model.read(from));
                let copy = match [from, to].map(|part| self.range(part)) {
                    [Lasting::Host(host), Lasting::Device(to)] => host.copy_first_to(&to, to.len()),
                    [Lasting::Device(from), Lasting::Host(host)] => {
                        host.copy_first_from(&from, from.len())
                    }
                    [Lasting::Device(source), Lasting::Device(target)] => {
                        return Ok(self.stream(to)?.copy(&source, &target)?);
                    }
                    _ => unreachable!("no script copies from the host to the host"),
                };
                self.pending.push(Box::pin(async { Ok(copy.await?) }));
            }
            Call::Launch { from, to, salt } => {
                self.model.launch(from, to, salt);
                let [Lasting::Device(source), Lasting::Device(target)] =
                    [from, to].map(|part| self.range(part))
                else {
                    unreachable!("no script launches on a host buffer")
                };
                let n = to.len;
                let args = (target.update(), n, n, n, 1u32, source.read(), from.len, salt, 10u32);
                let stream = self.stream(to)?;
                // SAFETY: the kernel is given the lengths of both buffers.
                unsafe { stream.launch(&code::PLAIN_KERNEL, Grid::cover(n, 64), args) }?;
            }
            Call::Submit { from, to, factor, is_on_stream } => {
                self.model.submit(from, to, factor);
                let mut job = overlane::Job::new();
                let [source, target] = [from, to].map(|part| match self.range(part) {
                    Lasting::Device(buffer) => job.share(&buffer),
                    Lasting::Host(_) => unreachable!("no script submits a job on a host buffer"),
                });
                let factor = job.value("factor", factor);
                job.assign(target, (target * factor) ^ source)?;
                let submitted = match is_on_stream {
                    true => self.stream(to)?.submit(job),
                    false => self.group.executors()[owner(self.case, to.store)].submit(job),
                };
                self.pending.push(Box::pin(async { Ok(submitted.await.map(drop)?) }));
            }
            Call::Trim => {
                self.settle().await?;
                self.idle_frames.clear();
                self.group.executors()[0].trim().await?;
            }
        }
        Ok(())
    }

    async fn run(&mut self, at: usize, call: RunCall) -> Checked {
        let (frame, mut expected) = self.frame(call).await?;
        let may_stop = matches!(call.end, End::Cancel { .. });
        let stores = (0..self.stores.len()).filter(|_| may_stop);
        let before =
            Vec::from_iter(stores.map(|store| self.model.read(self.case.whole_store(store))));
        let Observed { snapshots, turns, sent, lengths } =
            self.model.run(&mut expected, call.values);
        let options = RunOptions::new()
            .profile(call.mode == Mode::Profile)
            .progress(call.mode == Mode::Progress)
            .debug(call.mode == Mode::Debug);
        self.programs.rotate_left(1);
        let mut run = self.programs[0].run_with(frame, options);
        self.played.runs += 1;
        let _progress = (call.mode == Mode::Progress).then(|| run.progress()).transpose()?;
        for &gate in &self.handles.gates {
            self.shut_gates.push(run.gate(gate)?);
        }
        let checkpoints = self.checkpoints(at, &mut run, snapshots);
        let received = self.received(at, &mut run, sent)?;
        if !call.holds_gates {
            self.open_gates();
        }
        let mut started_run =
            StartedRun { call: at, run, mode: call.mode, expected, turns, lengths };
        match call.end {
            End::Await => {
                self.check_run(started_run).await?;
                if at.is_multiple_of(2) {
                    self.programs[0].recorded().await?;
                }
            }
            End::AwaitLater => self.started.push(started_run),
            End::Drop => drop(started_run),
            End::Cancel { after_micros } => {
                std::thread::sleep(Duration::from_micros(after_micros));
                started_run.run = started_run.run.cancel();
                match self.check_run(started_run).await {
                    Err(Failure::Error(error))
                        if matches!(error.kind(), ErrorKind::Cancelled { .. }) =>
                    {
                        self.played.cancelled += 1;
                        return self.recover_from_cancel(at, before).await;
                    }
                    // It had nothing left to skip, so it counts in full.
                    landed => landed?,
                }
            }
        }
        self.pending.extend([checkpoints].into_iter().chain(received));
        Ok(())
    }

    /// After a run that a cancel has stopped, each element of a store is as it was `before`, or else
    /// poisoned, and that only where the run writes. Overwriting just those cures them.
    async fn recover_from_cancel(&mut self, at: usize, before: Memory) -> Checked {
        let written = self.handles.slots.iter().filter(|slot| writes(&self.case.steps, slot.0));
        let written = Vec::from_iter(written.filter_map(|slot| self.model.bindings[slot.0]));
        for (store, before) in before.into_iter().enumerate() {
            let whole = self.case.whole_store(store);
            self.model.write(whole, &before);
            let poisoned = match &self.stores[store] {
                Lasting::Device(buffer) => buffer.poisoned().await?,
                Lasting::Host(buffer) => buffer.poisoned().await?,
            };
            let is_written =
                |at| written.iter().any(|it| it.store == store && it.range().contains(&at));
            let stray = poisoned.iter().cloned().flatten().filter(|&at| !is_written(at)).count();
            compare(
                format_args!("call {at}, stray poison in store {store}"),
                &[stray as u32],
                &[0],
            )?;
            match &self.stores[store] {
                Lasting::Device(buffer) => {
                    for run in poisoned {
                        drop(buffer.range(run.clone()).upload(before[run].to_vec()));
                    }
                }
                Lasting::Host(buffer) => {
                    buffer.idle().await?;
                    let mut cured = buffer.as_poisoned_slice()?.to_vec();
                    poisoned
                        .into_iter()
                        .for_each(|run| cured[run.clone()].copy_from_slice(&before[run]));
                    buffer.set(&cured).await?;
                }
            }
            self.download(at, whole).await?;
        }
        Ok(())
    }

    /// A frame that is ready for `call`, and the model's copy of it.
    async fn frame(&mut self, call: RunCall) -> Checked<(Frame, Memory)> {
        let used = if call.takes_new_frame { None } else { self.idle_frames.pop() };
        let (mut frame, mut memory) = match used {
            Some(used) => used,
            None if call.is_lazy => (lazy_frame(&self.programs[0]).await?, self.model.new_frame()),
            None => (self.programs[0].frame().await?, self.model.new_frame()),
        };
        if let Some(seed) = call.refill.filter(|_| !call.stages) {
            self.show_all(&mut frame)?;
            for &(buffer, handle) in &self.handles.in_frame {
                memory[buffer] = data(seed << 16 | buffer as u64, self.case.len(buffer));
                frame[handle].copy_from_slice(&memory[buffer]);
            }
        }
        for (scalar, value) in self.handles.scalars.into_iter().zip(call.values.scalars) {
            frame.set(scalar, value)?;
        }
        for (length, value) in self.handles.lengths.into_iter().zip(call.values.lengths) {
            frame.set_len(length, value)?;
        }
        if call.stages {
            self.attach(&mut frame, &mut memory, call)?;
        }
        for (&buffer, &pages) in &self.handles.pages {
            frame.set_pages(pages, call.values.pages(self.case.len(buffer)))?;
        }
        for &(buffer, slot) in self.handles.slots.iter().filter(|it| !self.is_bound_at_load[it.0]) {
            match self.range(self.model.bindings[buffer].unwrap()) {
                Lasting::Device(store) => frame.bind(slot, &store)?,
                Lasting::Host(store) => frame.bind(slot, &store)?,
            }
        }
        Ok((frame, memory))
    }

    /// Gives each output ordinary memory to go to, and with a refill each other buffer some to come from.
    fn attach(&self, frame: &mut Frame, memory: &mut Memory, call: RunCall) -> Checked {
        let mut lengths = self.case.bounds;
        lengths[..HOST_LENGTHS].copy_from_slice(&call.values.lengths[..HOST_LENGTHS]);
        for &(buffer, handle) in &self.handles.in_frame {
            let Declaration { kind, shape, .. } = self.case.buffers[buffer];
            if kind == Kind::Output {
                frame.write_to(handle, vec![UNTOUCHED; self.case.len(buffer)])?;
            } else if let Some(seed) = call.refill {
                let source = data(seed << 16 | buffer as u64, shape.count(lengths));
                // A host buffer that a run only writes takes no source.
                match frame.read_from(handle, Box::<[u32]>::from(&source[..])) {
                    Ok(()) => memory[buffer][..source.len()].copy_from_slice(&source),
                    Err(_) if kind == Kind::Host => {}
                    refused => refused?,
                }
            }
        }
        Ok(())
    }

    /// Sets each length to its bound, so that the frame's slices are whole.
    fn show_all(&self, frame: &mut Frame) -> Checked {
        let mut lengths = self.handles.lengths.into_iter().zip(self.case.bounds);
        Ok(lengths.try_for_each(|(length, bound)| frame.set_len(length, bound))?)
    }

    /// Has a thread take what a run sends, as its loops pause otherwise, and returns the check of that.
    fn received(
        &self,
        at: usize,
        run: &mut Run,
        expected: Vec<u32>,
    ) -> Checked<Option<LocalBoxFuture<'static, Checked>>> {
        if !actions(&self.case.steps).iter().any(|action| matches!(action, Action::Send(_))) {
            return Ok(None);
        }
        let (receiver, (sender, found)) = (run.receiver(self.handles.channel)?, oneshot::channel());
        std::thread::spawn(|| {
            sender.send(futures::executor::block_on(receiver.collect::<Vec<_>>()))
        });
        Ok(Some(Box::pin(async move {
            compare(format_args!("call {at}, sent"), &found.await.unwrap(), &expected)
        })))
    }

    /// Takes a run's checkpoints, and returns the check of them.
    fn checkpoints(
        &self,
        at: usize,
        run: &mut Run,
        expected: Vec<Vec<u32>>,
    ) -> LocalBoxFuture<'static, Checked> {
        let checkpoints = self.handles.checkpoints.iter().cloned();
        let taken = Vec::from_iter(checkpoints.map(|(op, views)| (run.checkpoint(op), views)));
        Box::pin(async move {
            let mut expected = expected.iter();
            for (nth, (snapshot, views)) in taken.into_iter().enumerate() {
                let snapshot = snapshot.await?;
                for (view, expected) in views.into_iter().zip(&mut expected) {
                    let found = snapshot.get(view)?;
                    compare(format_args!("call {at}, checkpoint {nth}"), &found, expected)?;
                }
            }
            Ok(())
        })
    }

    /// Awaits a run, and checks its frame.
    async fn check_run(
        &mut self,
        StartedRun { call, run, mode, expected, turns, lengths }: StartedRun,
    ) -> Checked {
        self.open_gates();
        let mut frame = run.await?;
        if mode == Mode::Profile {
            frame.profile().await?;
        }
        let found = self.handles.loops.iter().map(|&node| Ok(frame.turns(node)? as u32));
        compare(format_args!("call {call}, turns"), &found.collect::<Checked<Vec<_>>>()?, &turns)?;
        let found = self.handles.lengths.iter().map(|&length| Ok(frame.len(length)? as u32));
        let found = found.collect::<Checked<Vec<_>>>()?;
        compare(format_args!("call {call}, lengths"), &found, &lengths.map(|it| it as u32))?;
        for &(buffer, handle) in &self.handles.in_frame {
            drop(frame.take::<Box<[u32]>>(handle));
            if let Ok(target) = frame.take::<Vec<u32>>(handle) {
                let mut wanted = frame[handle].to_vec();
                wanted.resize(target.len(), UNTOUCHED);
                compare(format_args!("call {call}, the target of b{buffer}"), &target, &wanted)?;
            }
        }
        // What lies past a run's lengths must be as it was, so that is compared too.
        self.show_all(&mut frame)?;
        for &(buffer, handle) in &self.handles.in_frame {
            compare(format_args!("call {call}, b{buffer}"), &frame[handle], &expected[buffer])?;
        }
        self.idle_frames.push((frame, expected));
        Ok(())
    }

    async fn settle(&mut self) -> Checked {
        self.open_gates();
        for started_run in std::mem::take(&mut self.started) {
            self.check_run(started_run).await?;
        }
        for stream in self.streams.iter().flatten() {
            stream.idle().await?;
        }
        for pending in self.pending.drain(..) {
            pending.await?;
        }
        Ok(())
    }

    async fn upload(&mut self, to: Part, seed: u64) -> Checked {
        let data = data(seed, to.len);
        self.model.write(to, &data);
        match self.range(to) {
            Lasting::Device(buffer) => {
                let upload = buffer.upload(data);
                self.pending.push(Box::pin(async { Ok(upload.await.map(drop)?) }));
            }
            Lasting::Host(buffer) => {
                self.open_gates();
                buffer.idle().await?;
                buffer.set(&data).await?;
            }
        }
        Ok(())
    }

    async fn download(&mut self, at: usize, part: Part) -> Checked {
        let expected = self.model.read(part);
        let check =
            move |found: &[u32]| compare(format_args!("call {at}, {part:?}"), found, &expected);
        match self.range(part) {
            Lasting::Device(buffer) => {
                let download = buffer.download();
                self.pending.push(Box::pin(async move { check(&download.await?) }));
                Ok(())
            }
            Lasting::Host(buffer) => {
                self.open_gates();
                buffer.idle().await?;
                check(&buffer.as_slice()?)
            }
        }
    }

    /// A host buffer has no ranges, so it comes whole.
    fn range(&self, part: Part) -> Lasting {
        match &self.stores[part.store] {
            Lasting::Device(buffer) => Lasting::Device(buffer.range(part.range())),
            Lasting::Host(buffer) => Lasting::Host(buffer.clone()),
        }
    }

    /// A stream of the executor that owns `part`.
    fn stream(&mut self, part: Part) -> Checked<&Stream> {
        let device = owner(self.case, part.store);
        let stream = self.streams[device].take();
        let stream = stream.map_or_else(|| self.group.executors()[device].stream(), Ok)?;
        Ok(self.streams[device].insert(stream))
    }

    fn open_gates(&mut self) {
        self.shut_gates.drain(..).for_each(Gate::open);
    }
}
