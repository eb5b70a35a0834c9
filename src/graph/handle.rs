//! The identity that every handle carries.

use std::sync::atomic::{AtomicU32, Ordering};

/// Alignment of every buffer in an arena or a frame.
pub(crate) const ALIGN: u64 = 256;

/// The largest buffer, 64 TiB. It keeps sums of sizes far from overflow.
pub(crate) const MAX_BYTES: u64 = 1 << 46;

/// An index into a graph's table, and a serial number that no other entry of any graph has. The
/// serial detects a handle from another graph, even from a clone that has diverged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Key {
    index: u32,
    serial: u32,
}

impl Key {
    /// These stand for a length in a formula that could not be made, and say why.
    pub const TOO_LARGE: Self = Self::in_no_graph(u32::MAX);
    pub const DIVIDED_BY_ZERO: Self = Self::in_no_graph(u32::MAX - 1);

    pub const fn in_no_graph(serial: u32) -> Self {
        Self { index: u32::MAX, serial }
    }

    pub fn new(index: usize) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let serial = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { index: index as u32, serial }
    }

    /// The key of a stand-in for this entry at another index, such as a spilled copy, a replica on
    /// another device or a slot of a loop's body. It keeps the serial.
    pub fn moved_to(self, index: usize) -> Self {
        Self { index: index as u32, ..self }
    }

    /// True if both keys name the same buffer, directly or through a stand-in.
    pub fn stands_for(self, other: Self) -> bool {
        self.serial == other.serial
    }

    /// The number that an entry shares with its stand-ins.
    pub fn serial(self) -> u32 {
        self.serial
    }

    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// `Clone`, `Copy` and `Debug` for a typed handle, whatever its element type.
macro_rules! typed_handle {
    ($name:ident, $field:ident) => {
        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        impl<T> std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.$field).finish()
            }
        }
    };
}

pub(crate) use typed_handle;
