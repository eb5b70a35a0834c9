//! Draws buffers, and views of them that an op will accept.

use fastrand::Rng;

use super::calls::Store;
use super::case::{Case, Count, Declaration, Kind, Move, Shape, Span, Varies};

/// Above this many elements a built-in op is no block task, and a reduction has two stages.
pub const MAX_SMALL: usize = 4096;
/// Above this many elements, 64 KiB, a copy replays as a memcpy node rather than a kernel.
pub const MAX_MEDIUM: usize = 16_384;

/// A case in the making.
pub struct Draft {
    pub case: Case,
    pub random: Rng,
    /// The buffers that the next step may use. Every element of each has been written.
    pub live: Vec<usize>,
    /// The lengths that the next step may follow, and the device lengths that no step sets yet.
    pub usable: Vec<usize>,
    pub unset: Vec<usize>,
    /// Most cases have only small buffers, which keeps them quick.
    pub has_large_buffers: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Device,
    Host,
}

impl Draft {
    pub fn one_in(&mut self, chances: usize) -> bool {
        self.random.usize(..chances) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    /// Half of the time, one of several devices.
    pub fn placement(&mut self) -> Option<usize> {
        let devices = self.case.options.devices;
        (devices > 1 && self.random.bool()).then(|| self.random.usize(..devices))
    }

    pub fn new_len(&mut self) -> usize {
        match self.random.u8(..6) {
            0 | 1 if self.has_large_buffers => MAX_MEDIUM + self.random.usize(100..2000),
            2 if self.has_large_buffers => MAX_SMALL + self.random.usize(100..1000),
            3 => self.random.usize(1..20),
            _ => self.random.usize(20..300),
        }
    }

    /// The shape of a new buffer.
    pub fn new_shape(&mut self) -> Shape {
        let len = self.new_len();
        if self.one_in(5) { self.following(len) } else { Shape::Line(len) }
    }

    pub fn length(&mut self) -> usize {
        self.usable[self.random.usize(..self.usable.len())]
    }

    /// A shape of up to `len` elements that follows lengths, if their bounds allow one.
    fn following(&mut self, len: usize) -> Shape {
        let (length, other) = (self.length(), self.length());
        let count = match self.random.u8(..10) {
            0 => Count::Sum(length, other),
            1 => Count::Product(length, other),
            2 => Count::Min(length, other),
            3 => Count::InSteps {
                length,
                step: self.random.usize(1..6),
                bound: self.case.bounds[length],
            },
            _ => Count::Of(length),
        };
        match len / count.at(self.case.bounds) {
            0 => Shape::Line(len),
            factor => Shape::Follows { count, factor },
        }
    }

    /// Rows within `len` elements. One side follows a length now and then, if its bound allows.
    fn rows(&mut self, len: usize) -> Shape {
        let pitch = self.random.usize(1..=len.isqrt() * 2).min(len);
        let (rows, columns, length) = (len / pitch, self.random.usize(1..=pitch), self.length());
        match (self.random.u8(..3), self.case.bounds[length]) {
            (0, bound) if bound <= rows => {
                Shape::Rows { rows: bound, columns, pitch, varies: Varies::Rows(length) }
            }
            (1, bound) if bound <= pitch => {
                Shape::Rows { rows, columns: bound, pitch, varies: Varies::Columns(length) }
            }
            _ => Shape::Rows { rows, columns, pitch, varies: Varies::Neither },
        }
    }

    /// A view of this shape among the first `room` elements of a buffer. Some of them move.
    fn somewhere(&mut self, buffer: usize, room: usize, shape: Shape) -> Span {
        let (slack, length) = (room - shape.reach(self.case.bounds), self.length());
        let bound = self.case.bounds[length];
        let step = match shape {
            _ if !self.one_in(3) => 0,
            Shape::Rows { columns, pitch, .. }
                if columns + bound <= pitch && self.random.bool() =>
            {
                1
            }
            Shape::Rows { pitch, .. } => pitch,
            _ => self.random.usize(..=slack / bound),
        };
        let moves = (step > 0 && step * bound <= slack).then_some(Move { length, step });
        let start = self.random.usize(..=slack - moves.map_or(0, |_| step * bound));
        Span { buffer, start, shape, moves }
    }

    /// Declares a buffer, which is not yet live, and returns all of it.
    pub fn declare(&mut self, kind: Kind, shape: Shape, device: Option<usize>) -> Span {
        self.case.buffers.push(Declaration { kind, shape, device });
        self.whole(self.case.buffers.len() - 1)
    }

    /// Declares a live slot, with a store of its own.
    pub fn declare_slot(&mut self, side: Side) {
        let len = self.new_len();
        let store = self.case.stores.len();
        let (kind, placement) = match side {
            Side::Device => (Kind::Slot { store }, self.placement()),
            Side::Host => (Kind::HostSlot { store }, None),
        };
        let device = (side == Side::Device).then(|| placement.unwrap_or(0));
        self.case.stores.push(Store { len, device });
        // A slot whose length varies cannot have replicas.
        let factor = len / self.case.bounds[0];
        let shape = match factor > 0 && self.case.options.devices == 1 && self.one_in(6) {
            true => Shape::Follows { count: Count::Of(0), factor },
            false => Shape::Line(len),
        };
        self.case.stores[store].len = shape.count(self.case.bounds);
        let slot = self.declare(kind, shape, placement);
        self.live.push(slot.buffer);
    }

    /// Declares a live buffer that the frame fills.
    fn declare_in_frame(&mut self, side: Side, shape: Shape) -> usize {
        // The host fills it before any device length has a value.
        let shape = match shape {
            Shape::Follows { count, .. } if count.follows_device() => {
                Shape::Line(shape.count(self.case.bounds))
            }
            _ => shape,
        };
        let span = match side {
            Side::Device => {
                let device = self.placement();
                self.declare(Kind::Input, shape, device)
            }
            Side::Host => self.declare(Kind::Host, shape, None),
        };
        self.live.push(span.buffer);
        span.buffer
    }

    pub fn whole(&self, buffer: usize) -> Span {
        Span { buffer, start: 0, shape: self.case.buffers[buffer].shape, moves: None }
    }

    fn live_on(&self, side: Side) -> Vec<usize> {
        let is_on_host = |buffer: usize| self.case.buffers[buffer].kind.is_on_host();
        self.live.iter().copied().filter(|&it| is_on_host(it) == (side == Side::Host)).collect()
    }

    /// Any view of a live buffer.
    pub fn span(&mut self, side: Side) -> Span {
        self.span_outside(side, true, None)
    }

    /// A contiguous view of a live buffer.
    pub fn line(&mut self, side: Side) -> Span {
        self.span_outside(side, false, None)
    }

    /// A view of a live buffer other than `excluded`.
    pub fn span_outside(&mut self, side: Side, allows_rows: bool, excluded: Option<usize>) -> Span {
        let mut buffers = self.live_on(side);
        buffers.retain(|&buffer| Some(buffer) != excluded);
        let buffer = self.random.choice(buffers).unwrap_or_else(|| {
            let shape = self.new_shape();
            self.declare_in_frame(side, shape)
        });
        let Shape::Line(room) = self.case.buffers[buffer].shape else { return self.whole(buffer) };
        let len = if self.random.bool() { room } else { self.random.usize(1..=room) };
        let shape = match self.random.u8(..6) {
            0 | 1 => self.following(len),
            2 if allows_rows => self.rows(len),
            _ => Shape::Line(len),
        };
        self.somewhere(buffer, room, shape)
    }

    /// A view with as many elements as `other`, and apart from it.
    pub fn matching(&mut self, side: Side, other: Span) -> Span {
        let shape = match other.shape {
            Shape::Rows { .. } if self.random.bool() => other.shape.flat(),
            Shape::Rows { rows, columns, varies, .. } => {
                Shape::Rows { rows, columns, pitch: columns + self.random.usize(..4), varies }
            }
            shape => shape,
        };
        self.fit(side, shape, &[other])
    }

    /// A view of this shape that overlaps none of `others`, in a new buffer if no live one has room.
    pub fn fit(&mut self, side: Side, shape: Shape, others: &[Span]) -> Span {
        let bounds = self.case.bounds;
        let reach = shape.reach(bounds);
        let mut buffers = self.live_on(side);
        self.random.shuffle(&mut buffers);
        for buffer in buffers {
            let span = match self.case.buffers[buffer].shape {
                Shape::Line(room) if room >= reach => self.somewhere(buffer, room, shape),
                whole if whole == shape => self.whole(buffer),
                _ => continue,
            };
            let overlaps = |other: &Span| {
                let (ours, theirs) = (span.hull(bounds), other.hull(bounds));
                other.buffer == buffer && theirs.start < ours.end && ours.start < theirs.end
            };
            if !others.iter().any(overlaps) {
                return span;
            }
        }
        let follows = matches!(shape, Shape::Follows { .. }) && self.random.bool();
        let whole = if follows { shape } else { Shape::Line(reach) };
        Span { buffer: self.declare_in_frame(side, whole), start: 0, shape, moves: None }
    }
}
