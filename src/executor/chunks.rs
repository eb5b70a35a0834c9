//! Runs a graph over ordinary memory in chunks, staged through pinned frames by several threads.
//!
//! One thread copies about 5 GB/s and PCIe takes ten times that, so each thread fills and drains
//! frames of its own. It has two, and works on one while the other is on the device.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use crate::base::lock::{Mutex, rank};
use tokio::runtime::Handle;

use crate::base::device::Space;
use crate::base::element::Element;
use crate::base::error::{Error, Failed, FirstError, Result};
use crate::base::pending::Pending;
use crate::executor::Executor;
use crate::graph::{Buffer, Graph, Length, Scalar, Slot};
use crate::plan::PlanOptions;
use crate::program::bindings::{Bindings, Bound};
use crate::program::frame::Frame;
use crate::program::{Program, Run, turn};
use crate::runtime::host_copy::copy_past_caches;
use crate::runtime::lasting::LastingBuffer;
use crate::runtime::reactor::cores;

const FRAMES_PER_THREAD: usize = 2;
const MAX_THREADS: usize = 16;
/// Each run in flight would build a CUDA Graph of its own, which pays only for more ops than this.
const MAX_OPS_ON_STREAMS: usize = 8;
/// The bytes of a chunk's input and output together. Smaller copies do not saturate PCIe, and larger
/// frames fall out of the CPU's caches.
const CHUNK_BYTES: std::ops::RangeInclusive<usize> = 512 << 10..=4 << 20;

/// One chunk of [`Executor::map_chunks`], whose ops are to be added to `graph`.
#[non_exhaustive]
pub struct Chunk<In, Out> {
    /// The chunk's graph. It already has the upload of `input` and the download of `output`.
    pub graph: Graph,
    /// The chunk's items, on the device.
    pub input: Buffer<In>,
    /// The results for them, which the ops must write.
    pub output: Buffer<Out>,
    /// How many items the chunk has.
    pub items: Length,
    /// The position of its first item among all.
    pub first_item: Scalar<u64>,
    shared: Vec<Bound>,
}

impl<In, Out> Chunk<In, Out> {
    /// A slot with a lasting buffer bound to it, such as weights that every chunk reads.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange) for a range that reaches past its buffer's end,
    /// and [`NotOnDevice`](crate::ErrorKind::NotOnDevice) for a tensor with no device side.
    pub fn share<T: Element>(&mut self, buffer: &impl LastingBuffer<T>) -> Result<Slot<T>> {
        let (slot, bound) = Bound::declare(&mut self.graph, buffer.buffer_range()?);
        self.shared.push(bound);
        Ok(slot)
    }
}

impl Executor {
    /// Computes `output` from `input` in chunks, with uploads, ops and downloads overlapped. It picks
    /// the chunks, and gives both `Vec`s back, on error too.
    ///
    /// Each `Vec` holds `items` items of equally many elements, and no item is cut. `build` adds
    /// the ops for one chunk, and is called again for a smaller chunk if a budget needs that. The
    /// chunks run in any order. On the buffers that they [share](Chunk::share), they are ordered
    /// together as one piece of work, at this call. `shutdown` fails the call.
    ///
    /// ```
    /// use overlane::ops;
    ///
    /// # let gpu = overlane::Executor::new()?;
    /// let (x, y) = (vec![3.0f32; 1 << 20], vec![0.0; 1 << 20]);
    /// let squares = gpu.map_chunks(x, y, 1 << 20, |chunk| {
    ///     chunk.graph.add(ops::mul(chunk.input, chunk.input, chunk.output))
    /// });
    /// let (_x, y) = squares.wait()?;
    /// assert!(y.iter().all(|&y| y == 9.0));
    /// # Ok::<(), overlane::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if either length is not `items` times a number above
    /// 0. Otherwise the first error of `build`, or of planning, loading or running a chunk.
    #[expect(clippy::type_complexity, reason = "both come back, either way")]
    pub fn map_chunks<In: Element, Out: Element, T>(
        &self,
        input: Vec<In>,
        output: Vec<Out>,
        items: usize,
        build: impl FnMut(&mut Chunk<In, Out>) -> Result<T>,
    ) -> Pending<(Vec<In>, Vec<Out>), Failed<(Vec<In>, Vec<Out>)>> {
        let job = Job::fitting(self, [input.len(), output.len()], items, build);
        let (gpu, tokio) = (self.clone(), Handle::try_current().ok());
        let vectors = Arc::new(Mutex::<_, { rank::CHUNKS }>::new((input, output)));
        let submission = job.and_then(|mut job| {
            let vectors = vectors.clone();
            let shared = std::mem::take(&mut job.chunk.shared);
            let (graph, items) = (job.chunk.graph.data.clone(), job.chunk.items);
            // With no chunk, nothing is used.
            let shared = if job.items == 0 { Vec::new() } else { shared };
            turn::take(
                &self.0,
                ("map_chunks", None),
                graph,
                Some(items),
                shared,
                move |aliases, has_started| {
                    let (input, output) = &mut *vectors.lock();
                    job.run(
                        &gpu,
                        tokio,
                        (Bindings::of(aliases.into_iter()), has_started),
                        input,
                        output,
                    )
                },
            )
        });
        Pending::new(async move {
            let result = async { submission?.ended().await }.await;
            Failed::take_back(result, &vectors, std::mem::take)
        })
    }
}

/// One call of `map_chunks`: the graph of a chunk, and how the items are cut into chunks.
struct Job<In, Out> {
    chunk: Chunk<In, Out>,
    items: usize,
    items_per_chunk: usize,
    /// The elements of an item, in the input and in the output.
    widths: [usize; 2],
}

impl<In: Element, Out: Element> Job<In, Out> {
    /// Halves the chunks until the budgets have room for a few, or they are one item each.
    fn fitting<T>(
        gpu: &Executor,
        lens: [usize; 2],
        items: usize,
        mut build: impl FnMut(&mut Chunk<In, Out>) -> Result<T>,
    ) -> Result<Self> {
        let mut max_items = items;
        loop {
            let mut job = Self::new(lens, items, max_items)?;
            build(&mut job.chunk)?;
            if job.items_per_chunk == 1
                || job.room(gpu)?.is_none_or(|runs| runs >= FRAMES_PER_THREAD)
            {
                return Ok(job);
            }
            max_items = job.items_per_chunk / 2;
        }
    }

    fn new(lens: [usize; 2], items: usize, max_items: usize) -> Result<Self> {
        let widths = lens.map(|len| len.checked_div(items).unwrap_or(1));
        if widths.map(|width| width * items) != lens || widths.contains(&0) {
            let [input, output] = lens;
            return Err(Error::invalid(format!(
                "an input of {input} elements and an output of {output} do not both make {items} items"
            )));
        }
        let item_bytes = (widths[0] * size_of::<In>() + widths[1] * size_of::<Out>()).max(1);
        let wanted = (item_bytes * items / 64).clamp(*CHUNK_BYTES.start(), *CHUNK_BYTES.end());
        let items_per_chunk = (wanted / item_bytes).min(max_items).max(1);

        let mut graph = Graph::named("chunks");
        let (length, first_item) =
            (graph.length("items", items_per_chunk), graph.scalar("first_item", ..));
        let (input, output) =
            (graph.input("input", length * widths[0]), graph.output("output", length * widths[1]));
        let chunk = Chunk { graph, input, output, items: length, first_item, shared: Vec::new() };
        Ok(Self { chunk, items, items_per_chunk, widths })
    }

    /// How many runs fit in half of what the budgets have left, or `None` if there is no budget.
    fn room(&self, gpu: &Executor) -> Result<Option<usize>> {
        let (stats, mut room) = (gpu.stats(), None::<u64>);
        for (space, used) in [(Space::Device, stats.device), (Space::Pinned, stats.pinned)] {
            let Some(budget) = gpu.budget(space) else { continue };
            let plan = self.chunk.graph.plan()?;
            let each =
                if space == Space::Device { plan.memory().arena } else { plan.memory().frame };
            let runs = budget.get().saturating_sub(used.get()) / 2 / each.get().max(1);
            room = Some(room.map_or(runs, |room| room.min(runs)));
        }
        Ok(room.map(|runs| runs as usize))
    }

    fn run(
        self,
        gpu: &Executor,
        tokio: Option<Handle>,
        (bindings, has_started): (Bindings, &mut bool),
        input: &[In],
        output: &mut [Out],
    ) -> Result<()> {
        let wanted = self
            .items
            .div_ceil(self.items_per_chunk)
            .min(cores().min(MAX_THREADS) * FRAMES_PER_THREAD);
        let in_flight = wanted.min(self.room(gpu)?.unwrap_or(wanted)).max(1);
        let plan = self.chunk.graph.plan_with(
            PlanOptions { may_share_arena: false, ..PlanOptions::new() }
                .in_flight(in_flight)
                .replay(self.chunk.graph.dag().node_count() > MAX_OPS_ON_STREAMS),
        )?;
        let program = gpu.load_with(plan, bindings).wait()?;
        *has_started = true;
        let [inputs, outputs] = self.widths.map(|width| width * self.items_per_chunk);
        let remaining =
            Mutex::<_>::new(input.chunks(inputs).zip(output.chunks_mut(outputs)).enumerate());
        let (first_error, threads) =
            (FirstError::default(), (in_flight / FRAMES_PER_THREAD).max(1));
        let serve = || {
            let next = || (!first_error.has_failed()).then(|| remaining.lock().next()).flatten();
            let (_runtime, mut runs) = (tokio.as_ref().map(Handle::enter), VecDeque::new());
            first_error.note(self.serve(&program, in_flight / threads, &mut runs, next));
            runs.into_iter().for_each(|(run, _)| drop(run.cancel().wait()));
        };
        std::thread::scope(|scope| {
            for _ in 1..threads {
                let thread = std::thread::Builder::new().name("overlane-staging".into());
                first_error
                    .note(thread.spawn_scoped(scope, serve).map(drop).map_err(Error::no_thread));
            }
            serve();
        });
        first_error.result()
    }

    /// One thread's loop: fills a frame from the `next` chunk and runs it, with at most `frames`
    /// runs in flight. After an error, the unfinished runs are left in `runs`.
    fn serve<'a>(
        &self,
        program: &Program,
        frames: usize,
        runs: &mut VecDeque<(Run, &'a mut [Out])>,
        next: impl Fn() -> Option<(usize, (&'a [In], &'a mut [Out]))>,
    ) -> Result<()> {
        let chunk = &self.chunk;
        let drain = |(run, output): (Run, &mut [Out])| -> Result<Frame> {
            let frame = run.wait()?;
            copy_past_caches(
                bytemuck::cast_slice(frame.get(chunk.output)?),
                bytemuck::cast_slice_mut(output),
            );
            Ok(frame)
        };
        while let Some((index, (input, output))) = next() {
            let oldest = (runs.len() == frames).then(|| runs.pop_front()).flatten();
            let mut frame = oldest.map_or_else(|| program.frame().wait(), drain)?;
            frame.set_len(chunk.items, input.len() / self.widths[0])?;
            frame.set(chunk.first_item, (index * self.items_per_chunk) as u64)?;
            frame.get_mut(chunk.input)?.copy_from_slice(input);
            runs.push_back((program.run(frame), output));
        }
        std::iter::from_fn(|| runs.pop_front()).try_for_each(|run| drain(run).map(drop))
    }
}

impl<In, Out> fmt::Debug for Chunk<In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chunk").field("graph", &self.graph).finish_non_exhaustive()
    }
}
