//! The tables from which the kernel of `update.ptx` patches a recording's nodes.
//!
//! A recording has one block on the device, and one like it in pinned memory: its values, and then
//! the instructions and the patches of each updater. All of it is copied when it is made.
//! After that the host writes only the values, and the first updater reads them from there.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraphNode};
use foldhash::HashMap;

use super::Gpu;
use super::functions::Loaded;
use super::slab::Piece;
use super::support::{self, Call};
use super::upload::SideStream;
use crate::backend::{Command, Field, Node, Part, Patch, Update};
use crate::base::device::Space;
use crate::base::error::Result;
use crate::kernel::{Form, Passed};
use crate::nvidia::call::cu;
use crate::nvidia::newer;

const INSTRUCTION_BYTES: u64 = 16;
const PATCH_BYTES: u64 = 32;

pub(super) struct Tables {
    pinned: Piece,
    on_device: Piece,
    bytes: u64,
    value_bytes: u64,
    /// By the updater's node.
    updaters: HashMap<u32, Layout>,
    /// Of the nodes that they patch.
    handles: Vec<u64>,
}

/// Where an updater's part of the tables is, in bytes from their start.
struct Layout {
    instructions: u64,
    patches: u64,
    /// Where the next patch goes, and so in the end where they stop.
    filled: u64,
    end: u64,
}

/// A patch as the kernel takes it, but for its node.
struct Record {
    plus: u64,
    /// A size and two offsets, or 0 and three offsets.
    numbers: [u32; 4],
}

/// What a field is among the parameters of its command's kernel: their offset and size in bytes.
/// `None` if the kernel is not given it, as with the size of a view.
fn parameter(command: &Command, field: Field) -> Result<Option<(usize, usize)>> {
    let Command::Launch { function, packing, .. } = command else {
        return Ok(Some((support::parameter_offset(command, field), 8)));
    };
    let within = match field.part {
        Part::Start => 0,
        Part::Number(offset) => offset,
        _ => return Ok(None),
    };
    let parameters = &Loaded::of(function)?.parameters;
    let (start, size) = match packing.as_ref().map(|it| &it.values[field.argument]) {
        None => (parameters[field.argument].start, parameters[field.argument].len()),
        Some(Passed { parameter, offset, form }) => match *form {
            Form::Whole => (parameters[*parameter].start, parameters[*parameter].len()),
            Form::Field(size) => (parameters[*parameter].start + offset, size),
            Form::TensorMap(_) | Form::Unpassed => return Ok(None),
        },
    };
    Ok(Some((start + within, (size - within).min(8))))
}

/// The patches of a kernel node, in the kernel's form.
fn records(node: &Node) -> Result<Vec<Record>> {
    let (mut all, mut grid) = (Vec::new(), None);
    for &Patch { field, value, plus } in &node.patches {
        if let Part::Blocks(axis) = field.part {
            grid.get_or_insert([0; 4])[1 + axis] = 8 * value;
        } else if let Some((offset, size)) = parameter(&node.command, field)? {
            all.push(Record { plus, numbers: [size as u32, 8 * value, offset as u32, 0] });
        }
    }
    all.extend(grid.map(|numbers| Record { plus: 0, numbers }));
    Ok(all)
}

impl Tables {
    /// With all but the patches written. `None` if the recording has no updater. May block.
    pub fn new(gpu: &Arc<Gpu>, nodes: &[Node], values: &[u64]) -> Result<Option<Self>> {
        let mut counts = HashMap::<u32, u64>::default();
        for (node, updater) in nodes.iter().filter_map(|node| Some((node, node.updater?))) {
            // A loop has two kernels that decide.
            let kernels = if let Command::Loop(_) = node.command { 2 } else { 1 };
            *counts.entry(updater).or_default() += kernels * records(node)?.len() as u64;
        }
        let value_bytes = size_of_val(values) as u64;
        let (mut bytes, mut updaters) = (value_bytes.next_multiple_of(16), HashMap::default());
        let updates = || {
            (0u32..).zip(nodes).filter_map(|(index, node)| match &node.command {
                Command::Update(update) => Some((index, update)),
                _ => None,
            })
        };
        for (index, update) in updates() {
            let patches = bytes + INSTRUCTION_BYTES * update.instructions.len() as u64;
            let end = patches + PATCH_BYTES * counts.get(&index).unwrap_or(&0);
            updaters.insert(index, Layout { instructions: bytes, patches, filled: patches, end });
            bytes = end;
        }
        if updaters.is_empty() {
            return Ok(None);
        }
        let pinned = Piece::take(gpu, Space::Pinned, bytes)?;
        let on_device = Piece::take(gpu, Space::Device, bytes)?;
        let mut tables =
            Self { pinned, on_device, bytes, value_bytes, updaters, handles: Vec::new() };
        tables.set_values(values);
        for (index, update) in updates() {
            let words = update
                .instructions
                .iter()
                .map(|it| [it.operation as u32, 8 * it.to, 8 * it.a, 8 * it.b]);
            tables.write(tables.updaters[&index].instructions, &Vec::from_iter(words));
        }
        Ok(Some(tables))
    }

    fn write<T: bytemuck::Pod>(&mut self, offset: u64, items: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(items);
        assert!(offset + bytes.len() as u64 <= self.bytes, "the tables were sized for this");
        let to = with_exposed_provenance_mut::<u8>((self.pinned.address + offset) as usize);
        // SAFETY: the range is within the pinned piece. The device reads that only during a launch,
        // and the next launch comes only after that has ended.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub fn set_values(&mut self, values: &[u64]) {
        self.write(0, values);
    }

    /// The launch of the updater that is this node.
    pub fn call(&self, gpu: &Gpu, node: u32, update: &Update) -> Result<Call<'static>> {
        let (start, Layout { instructions, patches, end, .. }) =
            (self.on_device.address, &self.updaters[&node]);
        let fresh = if update.is_first { self.pinned.address } else { 0 };
        let [instructions, patches, end] =
            [instructions, patches, end].map(|offset| start + offset);
        // Several small blocks take longer than one large block.
        let work = ((end - patches) / PATCH_BYTES).max(self.value_bytes / 8);
        let threads = work.next_multiple_of(32).clamp(32, 1024) as u32;
        gpu.update(threads, &[fresh, start, self.value_bytes, instructions, patches, patches, end])
    }

    /// Makes `kernel`, which carries out `node`, updatable from the device if it has patches.
    pub fn add_patches(&mut self, node: &Node, kernel: CUgraphNode) -> Result<()> {
        let records = records(node)?;
        let Some(updater) = node.updater.filter(|_| !records.is_empty()) else { return Ok(()) };
        let mut value = newer::DeviceUpdatable::wanted();
        // SAFETY: the node is a kernel node of a graph that has not been instantiated, and the value
        // has the layout that this attribute takes.
        unsafe {
            newer::cuGraphKernelNodeSetAttribute(
                kernel,
                newer::ATTRIBUTE_DEVICE_UPDATABLE,
                &raw mut value,
            )?;
            newer::cuGraphKernelNodeGetAttribute(
                kernel,
                newer::ATTRIBUTE_DEVICE_UPDATABLE,
                &raw mut value,
            )?;
        }
        self.handles.push(value.node);
        for Record { plus, numbers } in records {
            let layout =
                self.updaters.get_mut(&updater).expect("a node's updater is in its recording");
            let at = layout.filled;
            layout.filled += PATCH_BYTES;
            self.write(at, &[value.node, plus]);
            self.write(at + 16, &numbers);
        }
        Ok(())
    }

    /// Brings the tables to the device, and the instance if they patch it. Blocks.
    ///
    /// # Safety
    /// The context is current, and `instance` is this recording's, and new.
    pub unsafe fn upload(&self, gpu: &Arc<Gpu>, instance: sys::CUgraphExec) -> Result<()> {
        let (stream, from, to) =
            (SideStream::take(gpu)?, self.pinned.address, self.on_device.address);
        // SAFETY: both pieces have that many bytes, and last as long as the recording. The handles are
        // those of the instance's nodes.
        unsafe {
            cu!(cuMemcpyAsync(to, from, self.bytes as usize, stream.raw))?;
            match self.handles.is_empty() {
                true => gpu.context.synchronize(stream.raw),
                false => stream.upload(instance, &self.handles),
            }
        }
    }
}
