//! The calls that declare a graph's buffers, slots, scalars and lengths.

use std::ops::RangeBounds;

use petgraph::graph::NodeIndex;

use super::{Buffer, Extent, Graph, Length, Op, Scalar, Slot, View};
use crate::base::element::{Element, Number};
use crate::base::error::Result;

/// Declaring never fails. A size that is too large is refused by the first op that uses the
/// buffer, or by planning.
impl Graph {
    /// An input of each run, with an op that uploads it. Ops use the device side, and a frame holds
    /// the host side. Changes to the device side are never copied back.
    #[track_caller]
    pub fn input<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Buffer<T> {
        let len = len.into();
        let (host, device) = (self.host::<T>(name, len), self.buffer(name, len));
        if self.is_valid_declaration(device) {
            let upload = self.insert(Op::copy(host, device).named(format!("upload {name}")));
            self.follow_setters(upload);
        }
        self.link_sides(host, device)
    }

    /// A result of one run, downloaded after the last op that writes it. Ops use the device side;
    /// a frame holds the host side.
    #[track_caller]
    pub fn output<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Buffer<T> {
        let len = len.into();
        let (host, device) = (self.host::<T>(name, len), self.buffer(name, len));
        if self.is_valid_declaration(device) {
            let download = self.push(Op::copy(device, host).named(format!("download {name}")));
            self.downloads.insert(device.key.index(), download);
            self.follow_setters(download);
        }
        self.link_sides(host, device)
    }

    /// A device buffer in the planned arena. It lives from its first op to its last.
    pub fn buffer<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Buffer<T> {
        self.edit().buffers.device(name, len)
    }

    /// A pinned host buffer in each frame, for copies and host tasks that you add yourself.
    pub fn host<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Buffer<T> {
        self.edit().buffers.host(name, len)
    }

    /// A slot for a [`DeviceBuffer`](crate::DeviceBuffer) or a [`Tensor`](crate::Tensor) of `len`
    /// elements, bound at load or for one frame.
    ///
    /// If `len` follows a length, the buffer must have at least as many elements as each run's value
    /// says, and no more than the bound.
    pub fn slot<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Slot<T> {
        self.edit().buffers.slot(name, len)
    }

    /// A slot for a [`HostBuffer`](crate::HostBuffer) of `len` elements, bound at load or for one
    /// frame. Copies and host tasks use that buffer's own memory.
    pub fn host_slot<T: Element>(&mut self, name: &str, len: impl Into<Extent>) -> Slot<T> {
        self.edit().buffers.host_slot(name, len)
    }

    /// A number that each run sets, within `range`.
    pub fn scalar<T: Number>(&mut self, name: &str, range: impl RangeBounds<T>) -> Scalar<T> {
        self.edit().buffers.scalar(name, range)
    }

    /// A count from 0 to `max` that each run may set. It starts at `max`.
    pub fn length(&mut self, name: &str, max: usize) -> Length {
        self.edit().buffers.length(name, max)
    }

    /// As [`length`](Self::length), for where a view starts: see [`View::at`]. It starts at 0.
    pub fn offset(&mut self, name: &str, max: usize) -> Length {
        self.edit().buffers.offset(name, max)
    }

    /// A count or an offset, from 0 to `max`, that one op of the graph sets: see
    /// [`set_len`](Self::set_len). Only later ops may follow it. An output of this length is
    /// downloaded only that far, and [`Frame::len`](crate::Frame::len) gives the value.
    pub fn device_length(&mut self, name: &str, max: usize) -> Length {
        self.edit().buffers.device_length(name, max)
    }

    /// Places a whole buffer or slot on one of the plan's [devices](crate::PlanOptions::devices),
    /// counted from 0. Ops that write it then run there, unless they are placed themselves.
    ///
    /// A slot must be bound to a lasting buffer on the slot's device, which is device 0 by default.
    ///
    /// # Errors
    /// [`ErrorKind::Foreign`](crate::ErrorKind::Foreign) for a buffer of another graph, and
    /// [`ErrorKind::Invalid`](crate::ErrorKind::Invalid) for a host buffer.
    pub fn place<T: Element>(&mut self, buffer: impl Into<View<T>>, device: usize) -> Result<()> {
        self.edit().buffers.place(buffer, device)
    }

    /// Makes an upload or a download follow the ops that set its lengths, now or when they are added.
    fn follow_setters(&mut self, copy: NodeIndex) {
        for length in self.dag()[copy].device_lengths() {
            match self.setters.of(length) {
                Some(setter) => _ = self.edit().dag.update_edge(setter.into(), copy, ()),
                None => self.awaiting_setter.entry(length).or_default().push(copy),
            }
        }
    }

    /// Records the two sides of an input or an output, and returns one handle to both.
    fn link_sides<T>(&mut self, host: Buffer<T>, device: Buffer<T>) -> Buffer<T> {
        self.host_sides.insert(device.key.index(), host.key.index());
        Buffer { in_frame: host.in_frame, ..device }
    }

    fn is_valid_declaration<T>(&self, buffer: Buffer<T>) -> bool {
        let buffers = &self.data.buffers;
        buffers.check_declaration(&buffers.list[buffer.key.index()]).is_ok()
    }
}
