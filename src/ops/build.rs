//! Makes an op out of a kernel of `builtin.cu`, its twin and its views.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use crate::base::lock::Mutex;
use smallvec::SmallVec;

use super::twins::{self, Fold, THREADS};
use crate::base::element::Number;
use crate::base::error::{ErrorKind, Name};
use crate::graph::{
    Access, Arg, Body, Extent, Formula, Given, Grid, Launch, MAX_TASK_ELEMENTS, Op, Operand, View,
    check_same_shape,
};
use crate::kernel::{HostCode, Kernel, Mode, TaskCode, Value};

/// Must equal `PER_THREAD` in `builtin.cu`.
const PER_THREAD: usize = 4;
/// A reduction of at most this many elements takes one block and one launch.
const PER_REDUCING_BLOCK: u64 = MAX_TASK_ELEMENTS;
const MAX_REDUCING_BLOCKS: u64 = 1024;

const SOURCE: &str = concat!(include_str!("number.cu"), include_str!("builtin.cu"));
/// The same code as block tasks. Each kernel strides over its grid, so one block can do all its
/// work.
static AS_TASKS: LazyLock<String> = LazyLock::new(|| SOURCE.replace("__global__", "__device__"));

pub(super) type Twin = unsafe fn(&[Value]);

/// The name of an instance of a kernel template, such as `binary<f32, Add>`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KernelName {
    template: &'static str,
    arguments: &'static [&'static str],
}

impl KernelName {
    pub fn new(template: &'static str, arguments: &'static [&'static str]) -> Self {
        Self { template, arguments }
    }
}

/// Kernels are cached, so that a graph of many ops hashes each source once.
fn kernel(kernel_name: KernelName, twin: Twin) -> Kernel {
    static KERNELS: Mutex<BTreeMap<KernelName, Kernel>> = Mutex::new(BTreeMap::new());
    let make = || {
        let name = format!("{}<{}>", kernel_name.template, kernel_name.arguments.join(", "));
        let task = TaskCode::built_in(&name, AS_TASKS.as_str());
        Kernel::cuda(&name, SOURCE)
            .with_task(Arc::new(task))
            .with_host_code(HostCode::unchecked(twin))
    };
    KERNELS.lock().entry(kernel_name).or_insert_with(make).clone()
}

/// Appends a kernel's arguments: the element count, the row length (0 if every view is contiguous),
/// and a pointer and a pitch for each view. A view that is both read and written becomes one
/// `update`. Returns the element count.
fn lay_out(op: &mut Op, views: &[Access], operands: &mut Vec<Operand>) -> Formula {
    let pitched = views.iter().find(|view| !view.is_contiguous());
    let (len, columns) = (views[0].count(), pitched.map_or(0.into(), Access::columns));
    operands.extend([len.clone(), columns.clone()].map(Operand::Count));
    for view in views {
        op.defect = op.defect.take().or(check_same_shape(pitched.unwrap_or(&views[0]), view).err());
        let same = op
            .accesses
            .iter()
            .position(|other| other.names_same_bytes(view) && view.error.is_none());
        match same {
            Some(at) if op.accesses[at].mode != view.mode => op.accesses[at].mode = Mode::Update,
            Some(_) => {}
            None => op.accesses.push(view.clone()),
        }
        let pitch = match view.is_contiguous() {
            true => columns.clone(),
            false => (view.rect.pitch / view.element.size).into(),
        };
        let access = same.unwrap_or(op.accesses.len() - 1);
        operands.extend([Operand::Access(access), Operand::Count(pitch)]);
    }
    len
}

/// An element-wise op. `views` starts with the output.
#[track_caller]
pub(super) fn element_wise(
    name: &'static str,
    (kernel_name, twin): (KernelName, Twin),
    views: &[Access],
    scalar: Option<Arg>,
) -> Op {
    let mut op = Op::new(Name::Fixed(name), SmallVec::new(), Body::Barrier);
    let mut operands = Vec::with_capacity(9);
    let len = lay_out(&mut op, views, &mut operands);
    if let Some(Arg(Given::Other(scalar))) = scalar {
        operands.push(scalar);
    }
    let grid = Grid::new(Extent::from(len), THREADS).items_per_block((THREADS * PER_THREAD) as u32);
    let launches = Box::new([Launch::new(kernel(kernel_name, twin), grid, operands)]);
    op.body = Body::Launch { launches, scratch: 0 };
    op
}

/// A reduction: one launch if one block is enough, or else partial results and then `combine`.
#[track_caller]
pub(super) fn reduction<T: Number, F: Fold>(
    name: &'static str,
    (kernel_name, twin): (KernelName, Twin),
    views: &[Access],
    out: View<T>,
) -> Op {
    let mut op = Op::new(Name::Fixed(name), SmallVec::new(), Body::Barrier);
    let mut operands = vec![Operand::Access(0)];
    let len = lay_out(&mut op, views, &mut operands);
    if out.write().count() != 1.into() {
        let (first, second) =
            (format!("a result of {} elements", out.len()), "exactly 1".to_owned());
        op.defect = Some(ErrorKind::ShapeMismatch { first, second }.into());
    }
    let result = op.accesses.len();
    op.accesses.push(out.write());

    let blocks = len.max().div_ceil(PER_REDUCING_BLOCK).clamp(1, MAX_REDUCING_BLOCKS);
    let launch = |kernel, blocks, operands| {
        Launch::new(kernel, Grid::new(blocks as usize, THREADS), operands)
    };
    op.body = if blocks == 1 {
        operands[0] = Operand::Access(result);
        Body::Launch {
            launches: Box::new([launch(kernel(kernel_name, twin), 1, operands)]),
            scratch: 0,
        }
    } else {
        let partial = Operand::Access(result + 1);
        operands[0] = partial.clone();
        let combine =
            kernel(KernelName::new("combine", &[T::DEVICE_NAME, F::NAME]), twins::combine::<T, F>);
        let launches = Box::new([
            launch(kernel(kernel_name, twin), blocks, operands),
            launch(
                combine,
                1,
                vec![Operand::Access(result), Operand::Count(blocks.into()), partial],
            ),
        ]);
        Body::Launch { launches, scratch: blocks * size_of::<u64>() as u64 }
    };
    op
}
