//! The kernels of `support.ptx`, `decide.ptx` and `update.ptx`, and the launch that stands for a command.

use std::borrow::Cow;
use std::ffi::CStr;

use crate::base::lock::{Mutex, rank};
use cudarc::driver::sys;

use super::context::Context;
use super::functions::Loaded;
use super::packing::{pack, tensor_map};
use super::part::{load_function, load_module};
use super::{Gpu, pdl};
use crate::backend::command::MAX_COPIES;
use crate::backend::{Command, Field, Part, PinnedCounter, Turns};
use crate::base::byte_rect::ByteRect;
use crate::base::device::DeviceInfo;
use crate::base::element::ElementType;
use crate::base::error::Result;
use crate::graph::Geometry;
use crate::kernel::Value;
use crate::nvidia::call::Handle;

const SUPPORT_PTX: &str = concat!(include_str!("support.ptx"), "\0");
const DECIDE_PTX: &str = concat!(include_str!("decide.ptx"), "\0");
const UPDATE_PTX: &str = concat!(include_str!("update.ptx"), "\0");
const COPY_THREADS: u32 = 128;
/// Enough to fill a large chip. More would only slow a copy that turns out to be short.
const MAX_COPY_BLOCKS: u64 = 2048;
/// Blocks of 512 are 3% slower on an H200.
const SPREAD_COPY_THREADS: u32 = 256;
/// How often a decider reads the requests to stop. A read of pinned memory takes a microsecond or more.
const NANOSECONDS_BETWEEN_ASKING: u64 = 200_000;

type Function = Handle<sys::CUfunction>;

pub(super) struct Support {
    finish: Function,
    copy: Function,
    gather: Function,
    fill: Function,
    stamp: Function,
    report: Function,
    find_clear: Function,
    decide: Linked,
    update: Linked,
}

/// A kernel that calls the device runtime. It is loaded when first needed, as linking may fail.
#[derive(Default)]
struct Linked(Mutex<Option<Function>, { rank::BACKEND }>);

impl Linked {
    /// May block.
    fn get(&self, context: &Context, ptx: &str, name: &CStr) -> Result<Function> {
        let mut loaded = self.0.lock();
        if let Some(function) = *loaded {
            return Ok(function);
        }
        let module = load_module(context, ptx.as_bytes()).map_err(|failure| failure.0)?;
        // SAFETY: the module has just been loaded.
        Ok(*loaded.insert(unsafe { load_function(module, name) }?))
    }
}

/// Where a field of a copy, a fill or a loop is among the parameters of the kernel that stands for it.
pub(super) fn parameter_offset(command: &Command, Field { argument, part }: Field) -> usize {
    8 * match (command, part) {
        (Command::Copies(_), Part::Start) => argument / 2 * 3 + argument % 2,
        (Command::Copies(_), _) => argument / 2 * 3 + 2,
        (Command::Fill { .. }, Part::Start) => 0,
        (Command::Fill { .. }, _) | (_, Part::Flag) => 1,
        (_, Part::Start) => argument,
        (_, Part::Pitch) => 2 + argument,
        (_, Part::MaxTurns) => 3,
        (_, Part::Bytes) => 4,
        (_, Part::Rows) => 5,
        (_, Part::Number(_) | Part::Blocks(_)) => unreachable!("only a launch has these"),
    }
}

/// A launch of a user's kernel or of a support kernel.
pub(super) struct Call<'a> {
    pub function: sys::CUfunction,
    pub geometry: Geometry,
    pub values: Cow<'a, [Value]>,
    /// Whether it has a `griddepcontrol.wait` in time, and so can take a programmatic edge.
    pub supports_pdl: bool,
}

impl Call<'_> {
    fn new(function: Function, blocks: [u32; 2], threads: u32, values: Vec<Value>) -> Self {
        let geometry = Geometry::plain([blocks[0], blocks[1], 1], threads);
        Self { function: function.0, geometry, values: values.into(), supports_pdl: false }
    }

    /// Gives a large copy whose size is fixed a thread for each piece. That is a tenth faster than striding.
    pub fn spread(mut self, to: ByteRect) -> Self {
        let pieces = to.bytes.div_ceil(16) * to.rows;
        if pieces > MAX_COPY_BLOCKS * u64::from(COPY_THREADS) {
            let blocks = pieces.div_ceil(SPREAD_COPY_THREADS.into()).min(i32::MAX as u64);
            self.geometry = Geometry::plain([blocks as u32, 1, 1], SPREAD_COPY_THREADS);
        }
        self
    }

    fn single(function: Function, values: &[u64]) -> Self {
        Self::new(function, [1, 1], 1, values.iter().copied().map(Value::Count).collect())
    }
}

impl Support {
    /// The context is current.
    pub fn load(context: &Context, device: &DeviceInfo) -> Result<Self> {
        let ptx = pdl::for_device(SUPPORT_PTX, device);
        let module = load_module(context, ptx.as_bytes()).map_err(|failure| failure.0)?;
        // SAFETY: the module has just been loaded.
        let beside = |name: &CStr| unsafe { load_function(module, name) };
        let (copy, gather, stamp) = (beside(c"copy")?, beside(c"gather")?, beside(c"stamp")?);
        Ok(Self {
            finish: beside(c"finish")?,
            copy,
            gather,
            stamp,
            report: beside(c"report")?,
            fill: beside(c"fill")?,
            find_clear: beside(c"find_clear")?,
            decide: Linked::default(),
            update: Linked::default(),
        })
    }
}

impl Gpu {
    /// The kernel launch that carries out a command, if one does. A single copy or a fill becomes a
    /// kernel only if it is given its [`pieces`](crate::backend::Node::pieces).
    pub fn call<'a>(&self, command: &'a Command, pieces: Option<u64>) -> Result<Option<Call<'a>>> {
        let blocks =
            |pieces: u64| pieces.div_ceil(COPY_THREADS.into()).clamp(1, MAX_COPY_BLOCKS) as u32;
        let striding = |function, values: &[u64]| {
            let values = values.iter().copied().map(Value::Count).collect();
            Call::new(function, [blocks(pieces.unwrap_or(0)), 1], COPY_THREADS, values)
        };
        Ok(Some(match command {
            Command::Launch { kernel, function, geometry, values, packing } => {
                let loaded = Loaded::of(function)?;
                let waits = kernel.has_own_wait() && pdl::is_supported(&self.info);
                Call {
                    function: loaded.raw.0,
                    geometry: *geometry,
                    values: pack(packing.as_deref(), values, tensor_map)?,
                    supports_pdl: loaded.supports_pdl || waits,
                }
            }
            Command::Copy { from, to } if pieces.is_some() => striding(
                self.support.copy,
                &[from.start, to.start, from.pitch, to.pitch, to.bytes, to.rows],
            ),
            &Command::Fill { to, pattern, .. } if pieces.is_some() => {
                striding(self.support.fill, &[to.start, to.bytes, pattern.into()])
            }
            Command::Copies(copies) => {
                let mut table = [[0; 3]; MAX_COPIES];
                table
                    .iter_mut()
                    .zip(copies)
                    .for_each(|(row, it)| *row = [it.from, it.to, it.bytes]);
                let table =
                    Value::Bytes(bytemuck::cast_slice(&table).into(), ElementType::of::<u8>());
                let longest =
                    copies.iter().map(|it| it.bytes.div_ceil(16)).chain(pieces).max().unwrap_or(0);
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
        Call::single(self.support.copy, &[0; 6])
    }

    pub fn finish(&self, counter: PinnedCounter, value: u64) -> Call<'static> {
        Call::single(self.support.finish, &[counter.address(), value])
    }

    pub fn find_clear(&self, list: u64, count: u64, clears: bool) -> Call<'static> {
        let values = [list, count, clears.into()].map(Value::Count);
        Call::new(self.support.find_clear, [1, 1], COPY_THREADS, values.into())
    }

    /// The kernel of `update.ptx`. May block. Like a decider, it gets no programmatic edge.
    pub fn update(&self, threads: u32, values: &[u64]) -> Result<Call<'static>> {
        let function = self.support.update.get(&self.context, UPDATE_PTX, c"update")?;
        Ok(Call::new(function, [1, 1], threads, values.iter().copied().map(Value::Count).collect()))
    }

    /// The kernel of `decide.ptx`, before a loop's first turn or after any. May block.
    ///
    /// It gets no programmatic edge: one into a kernel that sets a condition faults the device.
    pub fn decide(&self, condition: u64, turns: Turns, is_first: bool) -> Result<Call<'static>> {
        let function = self.support.decide.get(&self.context, DECIDE_PTX, c"decide")?;
        let Turns { flag, state, max, status, stops_on, can_fail, count } = turns;
        let quiet = if can_fail { 0 } else { NANOSECONDS_BETWEEN_ASKING };
        let [flag, count] = [flag, count].map(Option::unwrap_or_default);
        let values = [condition, flag, state, max, is_first.into(), status, stops_on, quiet, count];
        Ok(Call::single(function, &values))
    }
}
