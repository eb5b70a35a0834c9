//! Ops that one block can run: users' block tasks, and built-in ops, copies and fills that are
//! small.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use petgraph::graph::NodeIndex;

use super::{ArgList, Body, Graph, GraphData, Grid, Op, Operand};
use crate::base::device::Space;
use crate::base::error::Result;
use crate::kernel::{BlockTask, TaskCode, Value};

/// A built-in op on more elements than this gains from several blocks, so it is not run as a task.
pub(crate) const MAX_TASK_ELEMENTS: u64 = 4096;
const MAX_TASK_BYTES: u64 = 4 * MAX_TASK_ELEMENTS;

/// An op as a block task: the device function and its arguments.
pub(crate) struct TaskCall<'a> {
    pub code: &'a Arc<TaskCode>,
    pub operands: Cow<'a, [Operand]>,
}

impl Op {
    /// Runs a block task on device buffers. Each access becomes a pointer. Unlike a kernel, a task
    /// takes no `Struct`, no `TensorMap`, and no early or unpassed access.
    ///
    /// # Safety
    /// As for [`Op::launch`]. Also, every thread must return from the function, no thread may
    /// return while others will still reach a `__syncthreads`, and inline PTX must have no
    /// non-coherent load (`ld.global.nc`).
    #[track_caller]
    pub unsafe fn task(task: &BlockTask, args: impl ArgList) -> Self {
        let (threads, shared_bytes) = task.block();
        let grid = Grid::new(1, threads).shared_memory(shared_bytes);
        // SAFETY: the caller promises that the task touches only its views, as they are declared.
        let op = unsafe { Self::launch(task.kernel(), grid, args) };
        Self { defect: task.check().err().or(op.defect), ..op }
    }
}

impl Graph {
    /// Adds an [`Op::task`].
    ///
    /// # Safety
    /// As for [`Op::task`].
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    #[track_caller]
    pub unsafe fn task(&mut self, task: &BlockTask, args: impl ArgList) -> Result<NodeIndex> {
        // SAFETY: the caller promises that the task keeps to its views and to the rules for a
        // block.
        self.add(unsafe { Op::task(task, args) })
    }
}

impl Operand {
    /// How many 8-byte words the argument takes in a resident kernel's task list.
    pub fn words(&self) -> usize {
        match self {
            Self::Value(Value::Bytes(bytes, _)) => bytes.len().div_ceil(8),
            _ => 1,
        }
    }
}

impl GraphData {
    /// The op as a block task, or `None` if one block cannot or should not run it.
    pub fn task(&self, op: u32) -> Option<TaskCall<'_>> {
        static PLAIN: LazyLock<[Arc<TaskCode>; 3]> = LazyLock::new(|| {
            let source = include_str!("plain_tasks.cu");
            ["copy", "fill", "barrier"].map(|name| Arc::new(TaskCode::built_in(name, source)))
        });
        let op = self.op(op);
        let is_plain = || {
            op.accesses.iter().all(|access| {
                (access.is_contiguous() && access.largest().total() <= MAX_TASK_BYTES)
                    && self.buffers.list[access.buffer()].space() == Space::Device
            })
        };
        let (target, bytes) = (Operand::Access(0), || Operand::Count(op.accesses[0].bytes()));
        let (code, operands) = match &op.body {
            Body::Launch { launches, .. } => {
                let [launch] = &launches[..] else { return None };
                let code = launch.kernel.task()?;
                let mut sizes = op.accesses.iter().map(|it| it.count().max());
                let fits = !code.is_built_in() || sizes.all(|len| len <= MAX_TASK_ELEMENTS);
                return fits.then(|| TaskCall { code, operands: Cow::Borrowed(&launch.operands) });
            }
            Body::Copy if is_plain() => (&PLAIN[0], vec![target, Operand::Access(1), bytes()]),
            &Body::Fill(pattern) if is_plain() => {
                (&PLAIN[1], vec![target, Operand::Count(u64::from(pattern).into()), bytes()])
            }
            Body::Barrier => (&PLAIN[2], Vec::new()),
            _ => return None,
        };
        Some(TaskCall { code, operands: operands.into() })
    }
}
