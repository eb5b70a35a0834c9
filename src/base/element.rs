//! The types that buffers hold.

use std::any::{TypeId, type_name};
use std::cmp::Ordering;
use std::fmt;

use half::{bf16, f16};

/// What a buffer can hold: any number, and any plain struct that is [`bytemuck::Pod`].
pub trait Element: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync> Element for T {}

/// The elements that built-in ops compute with: `u8` to `u64`, `i8` to `i64`, [`f16`](struct@f16),
/// [`bf16`], `f32` and `f64`. Sealed.
#[diagnostic::on_unimplemented(
    note = "a buffer is passed to a kernel as `.read()`, `.write()` or `.update()`"
)]
pub trait Number: Element + PartialOrd + fmt::Debug + Arithmetic {}

/// An element type at run time: its layout, `TypeId` and name.
pub struct ElementType {
    pub(crate) size: u64,
    pub(crate) align: u64,
    id: fn() -> TypeId,
    name: fn() -> &'static str,
}

impl ElementType {
    pub(crate) fn id(&self) -> TypeId {
        (self.id)()
    }

    pub(crate) const fn of<T: 'static>() -> &'static Self {
        const {
            &Self {
                size: size_of::<T>() as u64,
                align: align_of::<T>() as u64,
                id: TypeId::of::<T>,
                name: type_name::<T>,
            }
        }
    }

    pub(crate) fn is<T: 'static>(&self) -> bool {
        (self.id)() == TypeId::of::<T>()
    }
}

impl PartialEq for ElementType {
    fn eq(&self, other: &Self) -> bool {
        (self.id)() == (other.id)()
    }
}

impl fmt::Debug for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = (self.name)();
        let is_plain_path = !name.contains(['<', '[']);
        let short = name.rsplit("::").next().filter(|_| is_plain_path);
        f.write_str(short.unwrap_or(name))
    }
}

/// Holds any [`Number`] without loss. Casts go through this type, and reductions accumulate in it.
#[derive(Clone, Copy)]
pub enum Wide {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

/// An operation that a collective reduces with.
#[derive(Clone, Copy)]
pub enum Binary {
    Add,
    Mul,
    Min,
    Max,
}

/// Conversions and arithmetic on the CPU. `ops/number.cu` does the same on the device.
///
/// A user's `T: Number` brings these items into scope, so none is named `add` or `max`: that would
/// make the standard traits' methods ambiguous.
#[doc(hidden)]
pub trait Arithmetic: Copy {
    /// The type's name in `ops/number.cu`.
    const DEVICE_NAME: &'static str;
    const LOWEST: Self;
    const HIGHEST: Self;
    fn widen(self) -> Wide;
    fn narrow(wide: Wide) -> Self;
    fn binary(operation: Binary, a: Self, b: Self) -> Self;
}

impl Wide {
    /// Rounds to odd: of the two `f32` around an inexact value, takes the one whose last bit is
    /// set. The result is never a tie between two `f16` or `bf16` values, so a second rounding to
    /// those types is still correct. The `half` crate's `from_f64` rounds twice or drops low bits,
    /// depending on the processor.
    fn round_to_odd(self) -> f32 {
        let nearest = f32::narrow(self);
        let side = match self {
            Self::Signed(value) => i128::from(value).partial_cmp(&(nearest as i128)),
            Self::Unsigned(value) => i128::from(value).partial_cmp(&(nearest as i128)),
            Self::Float(value) => value.partial_cmp(&nearest.into()),
        };
        match side {
            Some(Ordering::Less) if nearest.to_bits() & 1 == 0 => nearest.next_down(),
            Some(Ordering::Greater) if nearest.to_bits() & 1 == 0 => nearest.next_up(),
            _ => nearest,
        }
    }
}

/// `a + b`, rounded to odd: see [`Wide::round_to_odd`].
pub(crate) fn add_to_odd(a: f64, b: f64) -> f64 {
    // Knuth's two-sum, which gives the rounding error exactly. It is NaN if the sum is not finite.
    let sum = a + b;
    let from_b = sum - a;
    let error = (a - (sum - from_b)) + (b - from_b);
    match error.partial_cmp(&0.0) {
        Some(Ordering::Less) if sum.to_bits() & 1 == 0 => sum.next_down(),
        Some(Ordering::Greater) if sum.to_bits() & 1 == 0 => sum.next_up(),
        _ => sum,
    }
}

macro_rules! narrow {
    ($wide:expr, $to:ty) => {
        match $wide {
            Wide::Signed(value) => value as $to,
            Wide::Unsigned(value) => value as $to,
            Wide::Float(value) => value as $to,
        }
    };
}

macro_rules! integers {
    ($($type:ident $wide:ident),*) => {$(
        impl Number for $type {}
        impl Arithmetic for $type {
            const DEVICE_NAME: &'static str = stringify!($type);
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;
            fn widen(self) -> Wide { Wide::$wide(self.into()) }
            fn narrow(wide: Wide) -> Self { narrow!(wide, Self) }
            #[inline]
            fn binary(operation: Binary, a: Self, b: Self) -> Self {
                match operation {
                    Binary::Add => a.wrapping_add(b),
                    Binary::Mul => a.wrapping_mul(b),
                    Binary::Min => a.min(b),
                    Binary::Max => a.max(b),
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ident),* => $own:tt) => {$(floats!($type $own);)*};
    ($type:ident { $($own:tt)* }) => {
        impl Number for $type {}
        impl Arithmetic for $type {
            const DEVICE_NAME: &'static str = stringify!($type);
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;
            fn widen(self) -> Wide { Wide::Float(self.into()) }
            #[inline]
            fn binary(operation: Binary, a: Self, b: Self) -> Self {
                match operation {
                    Binary::Add => a + b,
                    Binary::Mul => a * b,
                    Binary::Min => if b < a || b.is_nan() { b } else { a },
                    Binary::Max => if b > a || b.is_nan() { b } else { a },
                }
            }
            $($own)*
        }
    };
}

integers!(u8 Unsigned, u16 Unsigned, u32 Unsigned, u64 Unsigned);
integers!(i8 Signed, i16 Signed, i32 Signed, i64 Signed);
floats!(f32, f64 => {
    fn narrow(wide: Wide) -> Self { narrow!(wide, Self) }
});
floats!(f16, bf16 => {
    fn narrow(wide: Wide) -> Self { Self::from_f32(wide.round_to_odd()) }
});
