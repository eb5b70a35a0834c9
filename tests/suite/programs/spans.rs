//! Draws buffers, and views of them that an op will accept.

use fastrand::Rng;

use super::calls::Store;
use super::case::{Case, Declaration, Kind, LENGTHS, Shape, Span};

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

    /// A shape of up to `len` elements that follows a length, if the length's bound allows one.
    fn following(&mut self, len: usize) -> Shape {
        let length = self.random.usize(..LENGTHS);
        match len / self.case.bounds[length] {
            0 => Shape::Line(len),
            factor => Shape::Follows { length, factor },
        }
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
        let slot = self.declare(kind, Shape::Line(len), placement);
        self.live.push(slot.buffer);
    }

    /// Declares a live buffer that the frame fills.
    fn declare_in_frame(&mut self, side: Side, shape: Shape) -> usize {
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
        Span { buffer, start: 0, shape: self.case.buffers[buffer].shape }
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
            2 if allows_rows => {
                let pitch = self.random.usize(1..=len.isqrt() * 2).min(len);
                Shape::Rows { rows: len / pitch, columns: self.random.usize(1..=pitch), pitch }
            }
            _ => Shape::Line(len),
        };
        let start = self.random.usize(..=room - shape.reach(self.case.bounds));
        Span { buffer, start, shape }
    }

    /// A view with as many elements as `other`, and apart from it.
    pub fn matching(&mut self, side: Side, other: Span) -> Span {
        let shape = match other.shape {
            Shape::Rows { rows, columns, .. } if self.random.bool() => Shape::Line(rows * columns),
            Shape::Rows { rows, columns, .. } => {
                Shape::Rows { rows, columns, pitch: columns + self.random.usize(..4) }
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
            let start = match self.case.buffers[buffer].shape {
                Shape::Line(room) if room >= reach => self.random.usize(..=room - reach),
                whole if whole == shape => 0,
                _ => continue,
            };
            let overlaps = |other: &Span| {
                let hull = other.hull(bounds);
                other.buffer == buffer && hull.start < start + reach && start < hull.end
            };
            if !others.iter().any(overlaps) {
                return Span { buffer, start, shape };
            }
        }
        let follows = matches!(shape, Shape::Follows { .. }) && self.random.bool();
        let whole = if follows { shape } else { Shape::Line(reach) };
        Span { buffer: self.declare_in_frame(side, whole), start: 0, shape }
    }
}
