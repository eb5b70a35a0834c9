//! The twin of a transform. It computes in `f64`, and rounds once.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use rustfft::{Fft, FftDirection, FftPlanner};

use crate::base::transform::{Transform, Way};
use crate::ops::Real;
use crate::ops::expr::Complex;
use crate::ops::float::{from_f64, to_f64};

pub(super) struct Plan {
    each: Transform,
    along_rows: Arc<dyn Fft<f64>>,
    along_columns: Arc<dyn Fft<f64>>,
}

impl Plan {
    pub fn new(each: Transform) -> Self {
        let is_forward = matches!(each.way, Way::Forward | Way::FromReal);
        let (mut planner, direction) = (
            FftPlanner::new(),
            if is_forward { FftDirection::Forward } else { FftDirection::Inverse },
        );
        let [along_rows, along_columns] =
            [each.columns, each.rows].map(|len| planner.plan_fft(len as usize, direction));
        Self { each, along_rows, along_columns }
    }

    /// # Safety
    /// Both addresses are of host memory that is lent for `count` transforms of `T`. It may be the same.
    pub unsafe fn run<T: Real>(&self, addresses: [u64; 2], count: u64) {
        let Transform { way, .. } = self.each;
        let [rows, columns, bins] =
            [self.each.rows, self.each.columns, self.each.bins()].map(|it| it as usize);
        let [from, to] =
            addresses.map(|address| with_exposed_provenance_mut::<T>(address as usize));
        let zeros = |len| vec![Complex::default(); len];
        let (mut all, mut column) = (zeros(rows * columns), zeros(rows));
        let mut scratch = zeros(
            self.along_rows
                .get_inplace_scratch_len()
                .max(self.along_columns.get_inplace_scratch_len()),
        );
        let mut along_columns = |all: &mut [Complex<f64>], scratch: &mut [Complex<f64>]| {
            for first in (0..bins).take_while(|_| rows > 1) {
                column
                    .iter_mut()
                    .zip(all[first..].iter().step_by(columns))
                    .for_each(|(to, from)| *to = *from);
                self.along_columns.process_with_scratch(&mut column, scratch);
                column
                    .iter()
                    .zip(all[first..].iter_mut().step_by(columns))
                    .for_each(|(from, to)| *to = *from);
            }
        };
        // The elements of a row, and the numbers in each.
        let [(in_len, in_parts), (out_len, out_parts)] = [Way::FromReal, Way::ToReal]
            .map(|real| if way == real { (columns, 1) } else { (bins, 2) });
        for first_row in (0..count as usize).map(|nth| nth * rows) {
            for (row, values) in (first_row..).zip(all.chunks_mut(columns)) {
                for (at, value) in (row * in_len..).zip(&mut values[..in_len]) {
                    let part = |part| {
                        if part < in_parts {
                            // SAFETY: the input has that number.
                            to_f64(unsafe { from.add(at * in_parts + part).read() })
                        } else {
                            0.0
                        }
                    };
                    *value = Complex::new(part(0), part(1));
                }
            }
            if way == Way::ToReal {
                along_columns(&mut all, &mut scratch);
                for row in all.chunks_mut(columns) {
                    (bins..columns).for_each(|at| row[at] = row[columns - at].conj());
                }
            }
            self.along_rows.process_with_scratch(&mut all, &mut scratch);
            if way != Way::ToReal {
                along_columns(&mut all, &mut scratch);
            }
            for (row, values) in (first_row..).zip(all.chunks(columns)) {
                for (at, value) in (row * out_len..).zip(&values[..out_len]) {
                    for (part, number) in
                        [value.re, value.im].into_iter().enumerate().take(out_parts)
                    {
                        // SAFETY: the output has that number, and this transform's input has been read.
                        unsafe { to.add(at * out_parts + part).write(from_f64(number)) };
                    }
                }
            }
        }
    }
}
