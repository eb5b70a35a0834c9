//! The kernels of `support.ptx` and `decide.ptx`, and the launch that stands for a command.

use std::borrow::Cow;
use std::ffi::CStr;

use crate::base::lock::{Mutex, rank};
use cudarc::driver::sys;

use super::context::Context;
use super::functions::Loaded;
use super::{Gpu, functions, pdl};
use crate::backend::command::MAX_COPIES;
use crate::backend::{Command, PinnedCounter, Turns};
use crate::base::device::DeviceInfo;
use crate::base::element::ElementType;
use crate::base::error::Result;
use crate::graph::Geometry;
use crate::kernel::Value;
use crate::nvidia::call::{Handle, cu_get};
use crate::nvidia::newer;

const SUPPORT_PTX: &str = concat!(include_str!("support.ptx"), "\0");
const DECIDE_PTX: &str = concat!(include_str!("decide.ptx"), "\0");
const COPY_THREADS: u32 = 128;
/// How often a decider reads the requests to stop. A read of pinned memory takes a microsecond or more.
const NANOSECONDS_BETWEEN_ASKING: u64 = 200_000;

type Function = Handle<sys::CUfunction>;

pub(super) struct Support {
    finish: Function,
    copy: Function,
    gather: Function,
    stamp: Function,
    report: Function,
    /// Loaded for the first loop, as it links against the driver.
    decide: Mutex<Option<Function>, { rank::BACKEND }>,
}

/// A launch of a user's kernel or of a support kernel.
pub(super) struct Call<'a> {
    pub function: sys::CUfunction,
    pub geometry: Geometry,
    pub values: Cow<'a, [Value]>,
    /// Whether it starts with `griddepcontrol.wait`, and so can take a programmatic edge.
    pub supports_pdl: bool,
}

impl Call<'_> {
    fn new(function: Function, blocks: [u32; 2], threads: u32, values: Vec<Value>) -> Self {
        let (blocks, threads) = ([blocks[0], blocks[1], 1], [threads, 1, 1]);
        let geometry = Geometry { blocks, threads, cluster: [1; 3], shared_bytes: 0 };
        Self { function: function.0, geometry, values: values.into(), supports_pdl: false }
    }

    fn single(function: Function, values: &[u64]) -> Self {
        Self::new(function, [1, 1], 1, values.iter().copied().map(Value::Count).collect())
    }
}

impl Support {
    /// The context is current.
    pub fn load(context: &Context, device: &DeviceInfo) -> Result<Self> {
        let finish = functions::load_entry(
            context,
            pdl::for_device(SUPPORT_PTX, device).as_bytes(),
            c"finish",
        );
        let (module, finish) = finish.map_err(|failure| failure.0)?;
        // SAFETY: the module has just been loaded.
        let beside = |name: &CStr| unsafe {
            let function = cu_get!(cuModuleGetFunction(module.0, name.as_ptr()))?;
            newer::cuFuncLoad(function).map(|()| Handle(function))
        };
        let (copy, gather, stamp) = (beside(c"copy")?, beside(c"gather")?, beside(c"stamp")?);
        Ok(Self {
            finish,
            copy,
            gather,
            stamp,
            report: beside(c"report")?,
            decide: Mutex::new(None),
        })
    }
}

impl Gpu {
    /// The kernel launch that carries out a command, if one does. A single small copy becomes a kernel
    /// only with `copies_too`.
    pub fn call<'a>(&self, command: &'a Command, copies_too: bool) -> Result<Option<Call<'a>>> {
        let blocks = |bytes: u64| (bytes as u32).div_ceil(16 * COPY_THREADS).max(1);
        Ok(Some(match command {
            Command::Launch { function, geometry, values, .. } => {
                let &Loaded { raw, supports_pdl, .. } = Loaded::of(function)?;
                Call {
                    function: raw.0,
                    geometry: *geometry,
                    values: Cow::Borrowed(values),
                    supports_pdl,
                }
            }
            Command::Copy { from, to, suits_kernel: true } if copies_too => {
                let values = [to.start, from.start, to.bytes].map(Value::Count);
                Call::new(self.support.copy, [blocks(to.bytes), 1], COPY_THREADS, values.into())
            }
            Command::Copies(copies) => {
                let mut table = [[0; 3]; MAX_COPIES];
                table
                    .iter_mut()
                    .zip(copies)
                    .for_each(|(row, it)| *row = [it.to, it.from, it.bytes]);
                let table =
                    Value::Bytes(bytemuck::cast_slice(&table).into(), ElementType::of::<u8>());
                let longest = copies.iter().map(|it| it.bytes).max().unwrap_or(0);
                Call::new(
                    self.support.gather,
                    [blocks(longest), copies.len() as u32],
                    COPY_THREADS,
                    vec![table],
                )
            }
            Command::Stamp { at, hold } => {
                Call::single(self.support.stamp, &[*at, hold.unwrap_or(0)])
            }
            &Command::Report { from, to, tag } => {
                Call::single(self.support.report, &[from, to, tag.into()])
            }
            _ => return Ok(None),
        }))
    }

    /// A kernel that does nothing.
    pub fn nothing(&self) -> Call<'static> {
        Call::single(self.support.copy, &[0; 3])
    }

    pub fn finish(&self, counter: PinnedCounter) -> Call<'static> {
        Call::single(self.support.finish, &[counter.address()])
    }

    /// The kernel of `decide.ptx`, before a loop's first turn or after any. May block.
    ///
    /// It gets no programmatic edge: one into a kernel that sets a condition faults the device.
    pub fn decide(&self, condition: u64, turns: Turns, is_first: bool) -> Result<Call<'static>> {
        let mut loaded = self.support.decide.lock();
        let function = match *loaded {
            Some(function) => function,
            None => {
                let entry = functions::load_entry(&self.context, DECIDE_PTX.as_bytes(), c"decide");
                *loaded.insert(entry.map_err(|failure| failure.0)?.1)
            }
        };
        let Turns { flag, state, max, status, stops_on, can_fail, count } = turns;
        let quiet = if can_fail { 0 } else { NANOSECONDS_BETWEEN_ASKING };
        let [flag, count] = [flag, count].map(Option::unwrap_or_default);
        let values = [condition, flag, state, max, is_first.into(), status, stops_on, quiet, count];
        Ok(Call::single(function, &values))
    }
}
