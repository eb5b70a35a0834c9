//! Work that runs once: a graph with its data and its buffers, which needs no plan, program or frame.

mod cache;
mod shape;
mod submit;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Index};
use std::sync::Arc;

pub(crate) use cache::Cache;
pub use submit::Submitted;
pub(crate) use submit::submit;

use crate::base::element::{Element, Number};
use crate::base::error::{Error, Result};
use crate::base::host_data::HostData;
use crate::graph::{Buffer, Graph, GraphData, Key, ParameterInfo, Scalar, Slot, Storage};
use crate::plan::Planned;
use crate::program::bindings::Bound;
use crate::program::frame::{Frame, SharedBytes};
use crate::runtime::lasting::LastingBuffer;

/// A [`Graph`] with the data and the buffers of one run, for [`Executor::submit`](crate::Executor::submit).
/// It has all of a graph's methods. A clone shares the data.
///
/// ```
/// # fn main() -> overlane::Result<()> {
/// let gpu = overlane::Executor::new()?;
/// let squares = gpu.unwritten::<f32>("squares", 3).wait()?;
///
/// let mut job = overlane::Job::new();
/// let (x, kept) = (job.upload("x", vec![1f32, 2.0, 3.0]), job.share(&squares));
/// let total = job.output::<f32>("total", 1);
/// job.assign(kept, x * x)?;
/// job.assign(total, kept.sum())?;
/// assert_eq!(gpu.submit(job).wait()?[total], [14.0]);
/// assert_eq!(squares.download().wait()?, [1.0, 4.0, 9.0]);
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Job {
    graph: Graph,
    uploads: Vec<(Key, SharedBytes)>,
    values: Vec<(Key, u64)>,
    shared: Vec<Bound>,
    /// The first buffer that could not be shared. The job then fails.
    defect: Option<Error>,
}

struct Erased<T, D>(D, PhantomData<fn() -> T>);

impl<T, D: HostData<T>> AsRef<[u8]> for Erased<T, D> {
    fn as_ref(&self) -> &[u8] {
        self.0.raw_bytes()
    }
}

impl Job {
    /// A job with an empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// An [input](Graph::input) with this data, such as a `Vec<T>`, or an `Arc<[T]>` that you keep too.
    #[track_caller]
    pub fn upload<T: Element>(&mut self, name: &str, data: impl HostData<T> + Sync) -> Buffer<T> {
        let input = self.graph.input(name, data.raw_bytes().len() / size_of::<T>().max(1));
        self.uploads.push((input.host_side(), Arc::new(Erased(data, PhantomData))));
        input
    }

    /// A [slot](Graph::slot) that is bound to this buffer. The same range of a buffer gives the same slot.
    pub fn share<T: Element>(&mut self, buffer: &impl LastingBuffer<T>) -> Slot<T> {
        let range = match buffer.buffer_range() {
            Ok(range) => range,
            Err(error) => {
                self.defect.get_or_insert(error);
                return self.graph.slot("out of range", 0);
            }
        };
        let is_same = |it: &&Bound| {
            it.range.rect == range.rect && Arc::ptr_eq(&it.range.memory, &range.memory)
        };
        let known = self
            .shared
            .iter()
            .find(is_same)
            .and_then(|it| self.graph.data.buffers.whole_slot(it.slot));
        known.unwrap_or_else(|| {
            let (slot, bound) = Bound::declare(&mut self.graph, range);
            self.shared.push(bound);
            slot
        })
    }

    /// A [scalar](Graph::scalar) with this value. Unlike a constant, it is no part of the job's shape.
    pub fn value<T: Number>(&mut self, name: &str, value: T) -> Scalar<T> {
        let scalar = self.graph.scalar(name, ..);
        self.values.push((scalar.key, ParameterInfo::bits(value)));
        scalar
    }

    /// Refuses what has not been declared in this graph. After that, handles are matched by their indices.
    fn check(&self) -> Result<()> {
        let buffers = &self.graph.data.buffers;
        let mut keys =
            self.uploads.iter().map(|it| it.0).chain(self.shared.iter().map(|it| it.slot));
        self.defect.clone().map_or(Ok(()), Err)?;
        keys.try_for_each(|key| buffers.buffer(key).map(drop))?;
        self.values.iter().try_for_each(|it| buffers.parameter(it.0).map(drop))
    }

    /// Refuses an input that has no data, which a frame would give as zeros. `plan` is of this job's shape.
    fn check_inputs(&self, plan: &Planned) -> Result<()> {
        let mut has_data = vec![false; self.graph.data.buffers.list.len()];
        self.uploads.iter().for_each(|it| has_data[it.0.index()] = true);
        let all = self.graph.data.buffers.list.iter().zip(&plan.usage).zip(has_data);
        for ((info, usage), has_data) in all {
            if info.storage == Storage::Frame && usage.reads_old && !usage.written && !has_data {
                let name = &*info.name;
                return Err(Error::invalid(format!(
                    "`{name}` has no data; make it with `Job::upload`"
                )));
            }
        }
        Ok(())
    }

    /// Fills a frame of any plan of this job's shape.
    fn fill(&self, frame: &mut Frame, shared: Vec<Bound>) -> Result<()> {
        let plan = frame.0.plan.clone();
        let buffers = &plan.graph.buffers;
        for Bound { slot, range } in shared {
            let bound = Bound { slot: buffers.list[slot.index()].key, range }
                .checked(&plan, &frame.0.devices)?;
            frame.0.bound.push(bound);
        }
        self.values.iter().try_for_each(|&(key, bits)| {
            frame.set_bits(buffers.parameters[key.index()].key, bits)
        })?;
        self.uploads
            .iter()
            .try_for_each(|(key, data)| frame.fill_from(buffers.list[key.index()].key, data))
    }
}

impl From<Graph> for Job {
    fn from(graph: Graph) -> Self {
        Self { graph, ..Self::default() }
    }
}

impl Deref for Job {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl DerefMut for Job {
    fn deref_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Job").field(&self.graph).finish()
    }
}

/// The outputs of a [`Job`], in pinned memory. Index it with their handles.
pub struct Results {
    frame: Frame,
    /// The job's own. The frame may be of another with the same shape.
    graph: Arc<GraphData>,
}

impl Results {
    fn new(mut frame: Frame, graph: Arc<GraphData>) -> Self {
        frame.let_go();
        Self { frame, graph }
    }

    /// The elements of an output.
    ///
    /// # Errors
    /// If the buffer is not an output of the job.
    pub fn get<T: Element>(&self, buffer: Buffer<T>) -> Result<&[T]> {
        let key = buffer.host_side();
        let (name, plan) = (&*self.graph.buffers.buffer(key)?.name, &self.frame.0.plan);
        let info = &plan.graph.buffers.list[key.index()];
        if info.storage == Storage::Frame && !plan.usage[key.index()].written {
            return Err(Error::invalid(format!(
                "`{name}` is not an output, so it has not come back; copy it to one"
            )));
        }
        self.frame.bytes_of(info.key).map(bytemuck::cast_slice)
    }
}

impl<T: Element> Index<Buffer<T>> for Results {
    type Output = [T];

    /// # Panics
    /// Where [`get`](Self::get) fails.
    #[track_caller]
    fn index(&self, buffer: Buffer<T>) -> &[T] {
        self.get(buffer).expect("the buffer is not among these results")
    }
}

impl fmt::Debug for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Results").field(&self.graph.name()).finish()
    }
}
