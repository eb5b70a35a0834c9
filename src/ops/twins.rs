//! The built-in ops on the CPU. They take the arguments of their kernels in `builtin.cu`.
//!
//! An output may be one of the inputs, so the twins use raw pointers and never make a slice. Each
//! twin is `unsafe` with the same contract: the values are laid out as `build.rs` does, and their
//! views are host memory that the twin may use as their modes say.

use std::num::NonZeroUsize;
use std::ptr::with_exposed_provenance_mut;

use crate::base::element::{Arithmetic, Binary, Number, Wide};
use crate::kernel::Value;

/// Threads per block, which fixes the order of a reduction. Must equal `THREADS` in `builtin.cu`.
pub(super) const THREADS: usize = 256;

/// An operation on two numbers, named as in `builtin.cu`.
pub(super) trait Function: 'static {
    const NAME: &'static str;
    fn of<T: Arithmetic>(a: T, b: T) -> T;
}

/// An operation that a reduction folds with.
pub(super) trait Fold: Function {
    fn identity<T: Number>() -> T;
}

macro_rules! functions {
    ($($name:ident $(from $identity:expr)?;)*) => {$(
        pub(super) struct $name;

        impl Function for $name {
            const NAME: &'static str = stringify!($name);
            fn of<T: Arithmetic>(a: T, b: T) -> T { T::binary(Binary::$name, a, b) }
        }

        $(impl Fold for $name {
            fn identity<T: Number>() -> T { $identity }
        })?
    )*};
}

functions! {
    Add from T::zeroed();
    Sub;
    Mul;
    Div;
    Min from T::HIGHEST;
    Max from T::LOWEST;
}

/// `F` of two numbers of the same kind.
fn of_wide<F: Function>(a: Wide, b: Wide) -> Wide {
    match a {
        Wide::Signed(a) => Wide::Signed(F::of(a, i64::narrow(b))),
        Wide::Unsigned(a) => Wide::Unsigned(F::of(a, u64::narrow(b))),
        Wide::Float(a) => Wide::Float(F::of(a, f64::narrow(b))),
    }
}

/// Reads a kernel's arguments in order.
struct Reader<'a> {
    values: std::slice::Iter<'a, Value>,
    len: usize,
    /// The length of a row, if any view is a 2-D region.
    columns: Option<NonZeroUsize>,
}

#[derive(Clone, Copy)]
struct Strided<T> {
    first: *mut T,
    pitch: usize,
}

impl<T: Copy> Strided<T> {
    fn at(self, (row, column): (usize, usize)) -> *mut T {
        self.first.wrapping_add(row * self.pitch + column)
    }
}

impl<'a> Reader<'a> {
    fn new(values: &'a [Value]) -> Self {
        Self { values: values.iter(), len: 0, columns: None }
    }

    /// Reads the element count and the row length.
    fn shaped(mut self) -> Self {
        self.len = self.count();
        self.columns = NonZeroUsize::new(self.count());
        self
    }

    fn count(&mut self) -> usize {
        let Some(&Value::Count(count)) = self.values.next() else { unreachable!("a count") };
        count as usize
    }

    fn number<T: Number>(&mut self) -> T {
        let Some(Value::Bytes(bytes, _)) = self.values.next() else { unreachable!("a number") };
        bytemuck::pod_read_unaligned(bytes)
    }

    fn pointer<T>(&mut self) -> *mut T {
        let Some(Value::Memory(rect, ..)) = self.values.next() else { unreachable!("a view") };
        with_exposed_provenance_mut(rect.start as usize)
    }

    fn totals(&mut self) -> Totals {
        let Some(Value::Memory(rect, ..)) = self.values.next() else { unreachable!("a view") };
        let blocks = (rect.bytes as usize).div_ceil(size_of::<u64>());
        Totals { first: with_exposed_provenance_mut(rect.start as usize), blocks }
    }

    fn view<T>(&mut self) -> Strided<T> {
        Strided { first: self.pointer(), pitch: self.count() }
    }

    fn positions(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (rows, columns) =
            self.columns.map_or((1, self.len), |columns| (self.len / columns, columns.get()));
        (0..rows).flat_map(move |row| (0..columns).map(move |column| (row, column)))
    }
}

pub(super) unsafe fn fill<T: Number>(values: &[Value]) {
    let mut args = Reader::new(values).shaped();
    let (out, value) = (args.view::<T>(), args.number::<T>());
    // SAFETY: the position is in the view, which the caller lends.
    args.positions().for_each(|i| unsafe { *out.at(i) = value });
}

pub(super) unsafe fn cast<From: Number, To: Number>(values: &[Value]) {
    let mut args = Reader::new(values).shaped();
    let (out, a) = (args.view::<To>(), args.view::<From>());
    // SAFETY: the position is in each view, which the caller lends.
    args.positions().for_each(|i| unsafe { *out.at(i) = To::narrow((*a.at(i)).widen()) });
}

pub(super) unsafe fn binary<T: Number, F: Function>(values: &[Value]) {
    let mut args = Reader::new(values).shaped();
    let [out, a, b] = [(); 3].map(|()| args.view::<T>());
    // SAFETY: the position is in each view, which the caller lends.
    args.positions().for_each(|i| unsafe { *out.at(i) = F::of(*a.at(i), *b.at(i)) });
}

pub(super) unsafe fn with_scalar<T: Number, F: Function>(values: &[Value]) {
    let mut args = Reader::new(values).shaped();
    let ([out, a], k) = ([(); 2].map(|()| args.view::<T>()), args.number());
    // SAFETY: the position is in each view, which the caller lends.
    args.positions().for_each(|i| unsafe { *out.at(i) = F::of(*a.at(i), k) });
}

pub(super) unsafe fn axpy<T: Number>(values: &[Value]) {
    let mut args = Reader::new(values).shaped();
    let ([out, x, y], k) = ([(); 3].map(|()| args.view::<T>()), args.number::<T>());
    // SAFETY: the position is in each view, which the caller lends.
    args.positions().for_each(|i| unsafe { *out.at(i) = T::axpy(k, *x.at(i), *y.at(i)) });
}

/// Where a reduction's blocks write: the result if there is one block, and else a partial result
/// for each.
struct Totals {
    first: *mut u8,
    blocks: usize,
}

/// Folds as `fold` in `builtin.cu` does, thread by thread and warp by warp, so that sums of floats
/// round as they do on a GPU.
///
/// # Safety
/// The caller may write the memory of `out`.
unsafe fn deliver<T: Number, F: Fold>(out: Totals, terms: impl Iterator<Item = Wide>) {
    const WARP: usize = 32;
    // The blocks go by a length's bound, so most may get no term. Those are left out of `threads`.
    let (identity, mut threads) = (F::identity::<T>().widen(), Vec::new());
    for (thread, term) in (0..out.blocks * THREADS).cycle().zip(terms) {
        if thread == threads.len() {
            threads.resize(thread + THREADS, identity);
        }
        threads[thread] = of_wide::<F>(threads[thread], term);
    }
    let fold_warp = |warp: &mut [Wide]| {
        for step in [16, 8, 4, 2, 1] {
            (0..step).for_each(|lane| warp[lane] = of_wide::<F>(warp[lane], warp[lane + step]));
        }
        warp[0]
    };
    let mut blocks = threads.chunks_mut(THREADS);
    for block in 0..out.blocks {
        let warps = blocks.next().unwrap_or_default().chunks_mut(WARP);
        let total = warps.map(fold_warp).reduce(of_wide::<F>).unwrap_or(identity);
        if out.blocks == 1 {
            // SAFETY: with one block, `out` is the op's result, which is one `T`.
            unsafe { out.first.cast::<T>().write(T::narrow(total)) }
            continue;
        }
        let bits = match total {
            Wide::Signed(total) => total as u64,
            Wide::Unsigned(total) => total,
            Wide::Float(total) => total.to_bits(),
        };
        // SAFETY: with several blocks, `out` is the op's workspace, which has a `u64` for each
        // block.
        unsafe { out.first.cast::<u64>().add(block).write(bits) }
    }
}

pub(super) unsafe fn reduce<T: Number, F: Fold>(values: &[Value]) {
    let mut args = Reader::new(values);
    let (out, mut args) = (args.totals(), args.shaped());
    let a = args.view::<T>();
    // SAFETY: the position is in the view, which the caller lends along with `out`.
    unsafe { deliver::<T, F>(out, args.positions().map(|i| (*a.at(i)).widen())) }
}

pub(super) unsafe fn dot<T: Number>(values: &[Value]) {
    let mut args = Reader::new(values);
    let (out, mut args) = (args.totals(), args.shaped());
    let [a, b] = [(); 2].map(|()| args.view::<T>());
    // SAFETY: the position is in each view, which the caller lends along with `out`.
    unsafe {
        let terms =
            args.positions().map(|i| of_wide::<Mul>((*a.at(i)).widen(), (*b.at(i)).widen()));
        deliver::<T, Add>(out, terms);
    }
}

pub(super) unsafe fn combine<T: Number, F: Fold>(values: &[Value]) {
    let mut args = Reader::new(values);
    let (out, blocks, partial) = (args.totals(), args.count(), args.pointer::<u64>());
    let from_bits = |bits: u64| match T::zeroed().widen() {
        Wide::Signed(_) => Wide::Signed(bits as i64),
        Wide::Unsigned(_) => Wide::Unsigned(bits),
        Wide::Float(_) => Wide::Float(f64::from_bits(bits)),
    };
    // SAFETY: the caller lends `out` and `partial`, where the first launch left a `u64` per block.
    unsafe { deliver::<T, F>(out, (0..blocks).map(|block| from_bits(*partial.add(block)))) }
}
