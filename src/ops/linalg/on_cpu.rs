//! The CPU twins of the linear algebra ops. Each splits its matrix recursively, so that nearly all
//! the work is in products, which `matrixmultiply` does.

use std::ops::Range;

use super::Triangle;
use super::matrix::RawMatrix;
use crate::base::error::{ErrorKind, Result};
use crate::ops::float::{from_f64, is_double, is_half, is_zero_factor, to_f64};
use crate::ops::{Float, Real};

/// A triangle of up to this many rows is solved element by element.
const SMALL: usize = 8;
/// So many columns of a half-precision factor are widened at a time, which keeps them in the cache.
const PANEL: usize = 128;

pub(super) fn pointer<T>(address: u64) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

/// A matrix in host memory, through a raw pointer that `new` requires to stay valid.
#[derive(Clone, Copy)]
pub(crate) struct Strided<T> {
    first: *mut T,
    pub rows: usize,
    columns: usize,
    /// The row stride and the column stride, in elements.
    steps: [isize; 2],
}

impl<T: Float> Strided<T> {
    /// # Safety
    /// While the matrix or any block of it is in use, its elements must be valid for reads, and for
    /// writes too if a method that changes them is called.
    pub unsafe fn new(first: *mut T, [rows, columns]: [usize; 2], steps: [usize; 2]) -> Self {
        Self { first, rows, columns, steps: steps.map(|step| step as isize) }
    }

    /// # Safety
    /// As for `new`.
    pub(super) unsafe fn of(it: RawMatrix) -> Self {
        let steps = it.steps();
        // SAFETY: these are the address, the shape and the steps of the matrix that the caller
        // lends.
        unsafe { Self::new(pointer(it.address), [it.rows as usize, it.columns as usize], steps) }
    }

    fn at(self, row: usize, column: usize) -> *mut T {
        self.first.wrapping_offset(row as isize * self.steps[0] + column as isize * self.steps[1])
    }

    fn get(self, row: usize, column: usize) -> f64 {
        assert!(row < self.rows && column < self.columns);
        // SAFETY: the indices are in range, and `new` was promised that elements may be read.
        to_f64(unsafe { self.at(row, column).read() })
    }

    fn set(self, row: usize, column: usize, value: f64) {
        assert!(row < self.rows && column < self.columns);
        // SAFETY: the indices are in range, and `new` was promised that those set may be written.
        unsafe { self.at(row, column).write(from_f64(value)) }
    }

    pub(super) fn t(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            steps: [self.steps[1], self.steps[0]],
            ..self
        }
    }

    fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        Self {
            first: self.at(rows.start, columns.start),
            rows: rows.len(),
            columns: columns.len(),
            ..self
        }
    }

    /// The upper half of the rows, and the rest.
    fn halves(self) -> [Self; 2] {
        [0..self.rows / 2, self.rows / 2..self.rows].map(|rows| self.block(rows, 0..self.columns))
    }

    /// Splits a square matrix 2 × 2, and returns the top left, bottom left and bottom right blocks.
    fn lower_blocks(self) -> [Self; 3] {
        let ([upper, _], [below, lower]) =
            (self.halves()[0].t().halves(), self.halves()[1].t().halves());
        [upper.t(), below.t(), lower.t()]
    }

    fn upside_down(self) -> Self {
        Self {
            first: self.at(self.rows.saturating_sub(1), 0),
            steps: [-self.steps[0], self.steps[1]],
            ..self
        }
    }

    fn each(self, mut visit: impl FnMut(usize, usize)) {
        (0..self.rows).for_each(|row| (0..self.columns).for_each(|column| visit(row, column)));
    }

    /// A factor of 0 clears NaNs too.
    pub(super) fn scale(self, by: f64) {
        if is_zero_factor::<T>(by) {
            self.each(|i, j| self.set(i, j, 0.0));
        } else if by != 1.0 {
            self.each(|i, j| self.set(i, j, by * self.get(i, j)));
        }
    }

    fn swap_rows(self, first: usize, second: usize) {
        for column in 0..self.columns {
            let kept = self.get(first, column);
            self.set(first, column, self.get(second, column));
            self.set(second, column, kept);
        }
    }

    /// `self = alpha a b + beta self`, where `self` overlaps neither.
    pub fn gemm(self, [alpha, beta]: [f64; 2], a: Self, b: Self) {
        assert!((a.rows, a.columns, b.columns) == (self.rows, b.rows, self.columns));
        if is_zero_factor::<T>(alpha) || a.columns == 0 {
            return self.scale(beta);
        }
        macro_rules! multiply {
            ($function:ident, $type:ty) => {
                // SAFETY: `T` is `$type`, the shapes were asserted, and `new` requires valid
                // memory.
                unsafe {
                    matrixmultiply::$function(
                        a.rows,
                        a.columns,
                        b.columns,
                        alpha as $type,
                        a.first.cast(),
                        a.steps[0],
                        a.steps[1],
                        b.first.cast(),
                        b.steps[0],
                        b.steps[1],
                        beta as $type,
                        self.first.cast(),
                        self.steps[0],
                        self.steps[1],
                    )
                }
            };
        }
        if is_double::<T>() {
            multiply!(dgemm, f64)
        } else if !is_half::<T>() {
            multiply!(sgemm, f32)
        } else {
            self.gemm_in_f32([alpha, beta], a, b);
        }
    }

    /// As [`gemm`](Self::gemm), on copies of all three in `f32`.
    fn gemm_in_f32<S: Float>(self, factors: [f64; 2], a: Strided<S>, b: Strided<S>) {
        let [mut of_a, mut of_b, mut of_c] = [const { Vec::new() }; 3];
        // SAFETY: `of_a` is left alone from here on.
        let a = unsafe { a.widened(&mut of_a) };
        for first in (0..self.columns).step_by(PANEL) {
            let columns = first..self.columns.min(first + PANEL);
            let (b, own) = (b.block(0..b.rows, columns.clone()), self.block(0..self.rows, columns));
            // SAFETY: both are left alone until the next panel.
            let (b, c) = unsafe { (b.widened(&mut of_b), own.widened(&mut of_c)) };
            c.gemm(factors, a, b);
            c.each(|i, j| own.set(i, j, c.get(i, j)));
        }
    }

    /// A copy in `f32`, read in the order of memory.
    ///
    /// # Safety
    /// `memory` must outlive the copy, and not change meanwhile.
    unsafe fn widened(self, memory: &mut Vec<f32>) -> Strided<f32> {
        if self.steps[0].unsigned_abs() < self.steps[1].unsigned_abs() {
            // SAFETY: the caller's promise holds for the transpose.
            return unsafe { self.t().widened(memory) }.t();
        }
        memory.clear();
        for row in 0..self.rows {
            // SAFETY: the indices are in range, and `new` was promised that elements may be read.
            let read = |column| unsafe { self.at(row, column).read() }.single();
            memory.extend((0..self.columns).map(read));
        }
        // SAFETY: `memory` has the elements, row by row, and the caller keeps it.
        unsafe { Strided::new(memory.as_mut_ptr(), [self.rows, self.columns], [self.columns, 1]) }
    }
}

/// With a `bias`, each row of a result starts as that.
///
/// # Safety
/// As for [`Strided::new`], for the bias and for each matrix of each batch.
pub(super) unsafe fn batched_gemm<T: Float, C: Float>(
    factors: [f64; 2],
    [a, b, c]: [RawMatrix; 3],
    bias: Option<RawMatrix>,
) {
    /// # Safety
    /// `nth` is within the batch, or the stride is 0, and the caller lends that matrix.
    unsafe fn member<T: Float>(it: RawMatrix, nth: u64) -> Strided<T> {
        let offset = (nth * size_of::<T>() as u64).wrapping_mul(it.stride as u64);
        // SAFETY: the caller vouches for it.
        unsafe { Strided::of(RawMatrix { address: it.address.wrapping_add(offset), ..it }) }
    }
    for nth in 0..if c.is_empty() { 0 } else { c.batch as u64 } {
        // SAFETY: `nth` is within the batch, which only matrices with a stride of 0 lack. `C` is `T` if
        // it has its size.
        unsafe {
            let c = member::<C>(c, nth);
            bias.map(|it| Strided::<C>::of(it))
                .inspect(|bias| c.each(|i, j| c.set(i, j, bias.get(j, 0))));
            match size_of::<T>() == size_of::<C>() {
                true => c.gemm(factors, member(a, nth), member(b, nth)),
                false => c.gemm_in_f32::<T>(factors, member(a, nth), member(b, nth)),
            }
        }
    }
}

pub(super) fn syrk<T: Real>(factors: [f64; 2], a: Strided<T>, c: Strided<T>) {
    if c.rows <= 1 {
        return c.gemm(factors, a, a.t());
    }
    let ([first, second], [upper, below, lower]) = (a.halves(), c.lower_blocks());
    syrk(factors, first, upper);
    below.gemm(factors, second, first.t());
    syrk(factors, second, lower);
}

pub(super) fn trsm<T: Real>(triangle: Triangle, a: Strided<T>, b: Strided<T>) {
    if !triangle.is_lower() {
        let lower = if triangle.is_unit() { Triangle::UnitLower } else { Triangle::Lower };
        trsm(lower, a.upside_down().t().upside_down().t(), b.upside_down());
    } else if a.rows <= SMALL {
        b.each(|i, j| {
            let rest = b.get(i, j) - (0..i).map(|k| a.get(i, k) * b.get(k, j)).sum::<f64>();
            b.set(i, j, if triangle.is_unit() { rest } else { rest / a.get(i, i) });
        });
    } else {
        let ([upper, below, lower], [first, second]) = (a.lower_blocks(), b.halves());
        trsm(triangle, upper, first);
        second.gemm([-1.0, 1.0], below, first);
        trsm(triangle, lower, second);
    }
}

/// `pivot` is the index of the first row of `a` in the whole matrix.
pub(super) fn potrf<T: Real>(a: Strided<T>, pivot: usize) -> Result<()> {
    match a.rows {
        0 => {}
        1 if a.get(0, 0) > 0.0 => a.set(0, 0, a.get(0, 0).sqrt()),
        1 => return Err(ErrorKind::NotPositiveDefinite { pivot }.into()),
        _ => {
            let [upper, below, lower] = a.lower_blocks();
            potrf(upper, pivot)?;
            trsm(Triangle::Lower, upper, below.t());
            syrk([-1.0, 1.0], below, lower);
            potrf(lower, pivot + upper.rows)?;
        }
    }
    Ok(())
}

/// Factors `columns`, to which the earlier columns have already been applied. Pivots count from 1,
/// as LAPACK's do.
pub(super) fn getrf<T: Real>(
    a: Strided<T>,
    pivots: &mut [i64],
    columns: Range<usize>,
) -> Result<()> {
    let (Range { start, end }, n) = (columns.clone(), a.rows);
    if columns.len() == 1 {
        let size = |row: usize| a.get(row, start).abs();
        let largest =
            (start..n).fold(start, |best, row| if size(row) > size(best) { row } else { best });
        if size(largest) == 0.0 {
            return Err(ErrorKind::Singular { pivot: start }.into());
        }
        pivots[start] = largest as i64 + 1;
        a.swap_rows(start, largest);
        (end..n).for_each(|row| a.set(row, start, a.get(row, start) / a.get(start, start)));
    } else if !columns.is_empty() {
        let middle = start + columns.len() / 2;
        getrf(a, pivots, start..middle)?;
        let right = a.block(start..middle, middle..end);
        trsm(Triangle::UnitLower, a.block(start..middle, start..middle), right);
        a.block(middle..n, middle..end).gemm([-1.0, 1.0], a.block(middle..n, start..middle), right);
        getrf(a, pivots, middle..end)?;
    }
    Ok(())
}

/// With `is_transposed`, `lu` is the transpose of the factors.
pub(super) fn getrs<T: Real>(lu: Strided<T>, is_transposed: bool, pivots: &[i64], b: Strided<T>) {
    let swap = |(row, &pivot): (usize, &i64)| b.swap_rows(row, pivot as usize - 1);
    if is_transposed {
        trsm(Triangle::Lower, lu, b);
        trsm(Triangle::UnitUpper, lu, b);
        pivots.iter().enumerate().rev().for_each(swap);
    } else {
        pivots.iter().enumerate().for_each(swap);
        trsm(Triangle::UnitLower, lu, b);
        trsm(Triangle::Upper, lu, b);
    }
}
