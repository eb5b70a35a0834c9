//! The table of a graph's buffers, scalars and lengths.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::extent::Extent;
use super::formula::{Formula, MAX_FACTORS, Variable};
use super::handle::{ALIGN, Key, MAX_BYTES};
use super::pages::PageList;
use super::parameter::{Length, ParameterInfo, Scalar};
use super::view::{Buffer, Slot, View};
use super::window::Window;
use crate::base::device::Space;
use crate::base::element::{Element, ElementType, Number};
use crate::base::error::{Error, ErrorKind, Name, Result};

/// The buffers, slots, scalars and lengths of a DAG that you build yourself, for
/// [`Graph::from_dag`](crate::Graph::from_dag).
#[derive(Clone, Default)]
pub struct Buffers {
    pub(crate) list: Vec<BufferInfo>,
    pub(crate) parameters: Vec<ParameterInfo>,
    /// The entries that have changed since they were declared, for [`catch_up`](Self::catch_up).
    edits: Vec<Edit>,
}

#[derive(Clone, Copy)]
enum Edit {
    Buffer(usize),
    Parameter(usize),
}

/// Who provides a buffer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    /// The device arena of a run.
    Arena,
    /// The pinned memory of a frame.
    Frame,
    /// A device buffer that the user binds.
    Slot,
    /// A host buffer that the user binds.
    HostSlot,
    /// Pinned memory of a run in flight, for buffers that a budget keeps out of the arena.
    Spill,
    /// Pinned memory that a run takes from the pool for one large checkpoint, and hands to its reader.
    Snapshot,
}

/// What a buffer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Carries data between ops, or between the graph and its user.
    Data,
    /// Hidden scratch memory of one op.
    Workspace,
    /// Carries data within one turn of a loop whose body is finished, so no new op may use it.
    LoopLocal,
    /// Holds what a loop has sent, until the host takes it.
    Channel,
    /// Holds the ranges of a slot that a run touches.
    Pages(PageList),
}

/// A buffer's entry in the graph's table.
#[derive(Clone, Debug)]
pub(crate) struct BufferInfo {
    pub key: Key,
    pub name: Name,
    pub storage: Storage,
    pub role: Role,
    pub element: &'static ElementType,
    pub len: Formula,
    pub device: Option<u32>,
    /// Made by `select`, so it has values only up to its length.
    pub is_selection: bool,
}

impl BufferInfo {
    pub fn is_workspace(&self) -> bool {
        self.role == Role::Workspace
    }

    pub fn is_channel(&self) -> bool {
        self.role == Role::Channel
    }

    pub fn page_list(&self) -> Option<PageList> {
        if let Role::Pages(list) = self.role { Some(list) } else { None }
    }

    /// The size in bytes, with any `Length` at its maximum.
    pub fn bytes(&self) -> u64 {
        self.len.max().saturating_mul(self.element.size)
    }

    /// The bytes that the buffer takes in an arena or a frame, with padding.
    pub fn padded(&self) -> u64 {
        self.bytes().next_multiple_of(ALIGN)
    }

    pub fn device(&self) -> usize {
        self.device.unwrap_or(0) as usize
    }

    pub fn space(&self) -> Space {
        match self.storage {
            Storage::Arena | Storage::Slot => Space::Device,
            Storage::Frame | Storage::HostSlot | Storage::Spill | Storage::Snapshot => {
                Space::Pinned
            }
        }
    }
}

/// The bytes of `len` elements. Refuses an unsupported element type, and a size above `MAX_BYTES`.
pub(crate) fn checked_bytes(name: &str, element: &ElementType, len: u64) -> Result<u64> {
    if element.size == 0 || element.align > ALIGN {
        let rule = format!("elements need a size above 0 and an alignment of at most {ALIGN}");
        return Err(Error::invalid(format!("`{name}` cannot hold {element:?}: {rule}")));
    }
    let bytes = u128::from(len) * u128::from(element.size);
    ErrorKind::limit(format_args!("the size of `{name}` in bytes"), bytes, MAX_BYTES)
}

impl Buffers {
    /// The handle of a slot with a fixed length, if it is one of `T`.
    pub(crate) fn whole_slot<T: Element>(&self, key: Key) -> Option<Slot<T>> {
        let info = self.buffer(key).ok().filter(|info| info.element == ElementType::of::<T>())?;
        Some(Slot { view: View::new(key, Window::whole(Extent::fixed(info.len.max()))) })
    }

    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// A device buffer in the planned arena. It lives from its first op to its last.
    pub fn device<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Buffer<T> {
        Buffer { view: self.declare(name, Storage::Arena, len.into()), in_frame: None }
    }

    /// A pinned host buffer, allocated once for each [`Frame`](crate::Frame).
    pub fn host<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Buffer<T> {
        let view = self.declare(name, Storage::Frame, len.into());
        Buffer { view, in_frame: Some(view.key) }
    }

    /// A slot for a [`DeviceBuffer`](crate::DeviceBuffer) or a [`Tensor`](crate::Tensor) of `len`
    /// elements.
    pub fn slot<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Slot<T> {
        Slot { view: self.declare(name, Storage::Slot, len.into()) }
    }

    /// A slot for a [`HostBuffer`](crate::HostBuffer) of `len` elements, for copies and host tasks.
    pub fn host_slot<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Slot<T> {
        Slot { view: self.declare(name, Storage::HostSlot, len.into()) }
    }

    /// A number that each run sets, within `range`.
    pub fn scalar<T: Number>(&mut self, name: &str, range: impl RangeBounds<T>) -> Scalar<T> {
        let key = Key::new(self.parameters.len());
        self.parameters.push(ParameterInfo::new(key, name, range));
        Scalar { key, element_type: ElementType::of::<T>(), element: PhantomData }
    }

    /// A count from 0 to `max` that each run may set. It starts at `max`.
    pub fn length(&mut self, name: &str, max: usize) -> Length {
        self.declare_length(name, max, max, false)
    }

    /// As [`Graph::offset`](crate::Graph::offset).
    pub fn offset(&mut self, name: &str, max: usize) -> Length {
        self.declare_length(name, max, 0, false)
    }

    /// As [`Graph::device_length`](crate::Graph::device_length).
    pub fn device_length(&mut self, name: &str, max: usize) -> Length {
        self.declare_length(name, max, 0, true)
    }

    fn declare_length(
        &mut self,
        name: &str,
        max: usize,
        first: usize,
        is_on_device: bool,
    ) -> Length {
        let length =
            Variable { key: Key::new(self.parameters.len()), max: max as u64, is_on_device };
        self.parameters.push(ParameterInfo::of_length(length, name, first as u64));
        Length(length)
    }

    /// As [`Graph::place`](crate::Graph::place).
    ///
    /// # Errors
    /// [`ErrorKind::Foreign`] for a buffer of another table, and [`ErrorKind::Invalid`] for a host
    /// buffer.
    pub fn place<T: Element>(&mut self, buffer: impl Into<View<T>>, device: usize) -> Result<()> {
        let key = buffer.into().key;
        let info = self.buffer(key)?;
        if info.space() != Space::Device {
            return Err(Error::invalid(format!(
                "`{}` is on the host, which every device reaches",
                &*info.name
            )));
        }
        self.edit_buffer(key.index()).device = Some(device.try_into().unwrap_or(u32::MAX));
        Ok(())
    }

    pub(crate) fn edit_buffer(&mut self, index: usize) -> &mut BufferInfo {
        self.edits.push(Edit::Buffer(index));
        &mut self.list[index]
    }

    pub(super) fn edit_parameter(&mut self, index: usize) -> &mut ParameterInfo {
        self.edits.push(Edit::Parameter(index));
        &mut self.parameters[index]
    }

    /// Whether `later` has all of this table's entries.
    pub(super) fn is_start_of(&self, later: &Self) -> bool {
        self.list.last().is_none_or(|info| later.buffer(info.key).is_ok())
            && self.parameters.last().is_none_or(|info| later.parameter(info.key).is_ok())
            && self.edits.len() <= later.edits.len()
    }

    /// Makes this a copy of `later`, which it [is the start of](Self::is_start_of), in time that goes
    /// by their difference.
    pub(super) fn catch_up(&mut self, later: &Self) {
        self.list.extend_from_slice(&later.list[self.list.len()..]);
        self.parameters.extend_from_slice(&later.parameters[self.parameters.len()..]);
        for &edit in &later.edits[self.edits.len()..] {
            match edit {
                Edit::Buffer(at) => self.list[at] = later.list[at].clone(),
                Edit::Parameter(at) => self.parameters[at] = later.parameters[at].clone(),
            }
            self.edits.push(edit);
        }
    }

    fn declare<T: Element>(&mut self, name: &str, storage: Storage, len: Extent) -> View<T> {
        let key =
            self.push(Name::Shared(name.into()), storage, ElementType::of::<T>(), len.formula());
        View::new(key, Window::whole(len))
    }

    pub(crate) fn push(
        &mut self,
        name: Name,
        storage: Storage,
        element: &'static ElementType,
        len: Formula,
    ) -> Key {
        let key = Key::new(self.list.len());
        self.list.push(BufferInfo {
            key,
            name,
            storage,
            role: Role::Data,
            element,
            len,
            device: None,
            is_selection: false,
        });
        key
    }

    pub(crate) fn buffer(&self, key: Key) -> Result<&BufferInfo> {
        let found = self.list.get(key.index()).filter(|info| info.key == key);
        found.ok_or_else(|| ErrorKind::Foreign { what: "buffer", owner: "graph" }.into())
    }

    pub(crate) fn parameter(&self, key: Key) -> Result<&ParameterInfo> {
        let found = self.parameters.get(key.index()).filter(|info| info.key == key);
        found.ok_or_else(|| match key {
            Key::DIVIDED_BY_ZERO => Error::invalid("an extent is divided by 0"),
            Key::TOO_LARGE => Error::invalid(format!(
                "an extent can overflow 64 bits, or has over {MAX_FACTORS} factors when multiplied out"
            )),
            _ => ErrorKind::Foreign { what: "scalar or length", owner: "graph" }.into(),
        })
    }

    /// How many parameters there are up to the last length that the device sets.
    pub(crate) fn device_cells(&self) -> usize {
        let is_on_device = |info: &ParameterInfo| info.length.is_some_and(|it| it.is_on_device);
        self.parameters.iter().rposition(is_on_device).map_or(0, |last| last + 1)
    }

    pub(crate) fn check_declaration(&self, info: &BufferInfo) -> Result<()> {
        checked_bytes(&info.name, info.element, info.len.max())?;
        info.len.lengths().iter().try_for_each(|length| self.parameter(length.key).map(drop))?;
        if matches!(info.storage, Storage::Slot | Storage::HostSlot) && info.len.follows_device() {
            let name = &*info.name;
            return Err(Error::invalid(format!(
                "slot `{name}` is bound before a run, so its length cannot come from the device"
            )));
        }
        Ok(())
    }
}

impl fmt::Debug for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.list.iter().map(|info| &*info.name)).finish()
    }
}
