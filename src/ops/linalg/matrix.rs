//! A view as a matrix, or as a batch of them.

use std::fmt;
use std::ops::RangeBounds;

use crate::base::byte_rect::ByteRect;
use crate::base::element::Element;
use crate::base::error::{Error, Result};
use crate::graph::{Access, Extent, MAX_BYTES, Varying, View, bounds};
use crate::kernel::{Mode, Value};
use crate::ops::library::{Call, address, count, dimension};

/// A contiguous view, taken as a matrix. Like a view it is only a name. A matrix that does not fit
/// its view is refused when its op is added.
///
/// A dimension or a batch may follow a [`Length`](crate::Length). If the matrix has no gaps in any
/// run, an op accesses only the elements of that run. Otherwise it is planned as accessing the matrix
/// at the length's bound.
///
/// If the length of a line varies, the default [`pitch`](Self::pitch) goes by the view. In a view whose
/// size follows the same length, such as `x.first(m * n)`, lines are packed. In any other they are as
/// far apart as the longest can be, so they keep their places from run to run.
pub struct Matrix<T> {
    view: View<T>,
    start: u64,
    /// The number of lines: rows if row-major, and columns if column-major.
    lines: Extent,
    /// The number of elements in each line.
    line: Extent,
    pitch: Extent,
    is_column_major: bool,
    batch: Extent,
    stride: Extent,
    error: Option<&'static str>,
}

impl<T> Clone for Matrix<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Matrix<T> {}

impl<T: Element> Matrix<T> {
    /// Row after row, from the start of the view.
    pub fn row_major(
        view: impl Into<View<T>>,
        rows: impl Into<Extent>,
        columns: impl Into<Extent>,
    ) -> Self {
        let (lines, line, batch) = (rows.into(), columns.into(), Extent::fixed(1));
        let view = view.into();
        let follows_line = || {
            let of_view = view.read().count().lengths();
            line.formula().lengths().iter().any(|length| of_view.contains(length))
        };
        Self {
            view,
            start: 0,
            lines,
            line,
            pitch: if line.varies() && follows_line() { line } else { Extent::fixed(line.max) },
            is_column_major: false,
            batch,
            stride: Extent::fixed(0),
            error: None,
        }
    }

    /// Column after column, as in BLAS and LAPACK.
    pub fn column_major(
        view: impl Into<View<T>>,
        rows: impl Into<Extent>,
        columns: impl Into<Extent>,
    ) -> Self {
        Self::row_major(view, columns, rows).t()
    }

    /// Sets the leading dimension: the stride in elements between rows if row-major, or between
    /// columns if column-major. Set it before taking a block. One that varies must be the length of a line.
    pub fn pitch(self, elements: impl Into<Extent>) -> Self {
        let error = self
            .error
            .or((self.start > 0).then_some("was given its pitch after a block was taken"));
        Self { pitch: elements.into(), error, ..self }
    }

    /// Makes this the first of `count` matrices, `stride` elements apart. Only
    /// [`gemm`](super::gemm) takes a batch. A stride that varies must leave no gaps.
    pub fn batch(self, count: impl Into<Extent>, stride: impl Into<Extent>) -> Self {
        Self { batch: count.into(), stride: stride.into(), ..self }
    }

    /// The transpose, in the same memory.
    pub fn t(self) -> Self {
        Self { is_column_major: !self.is_column_major, ..self }
    }

    /// A submatrix. Ops on blocks that share no element do not conflict.
    pub fn block(self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Self {
        let mut ranges = [bounds(rows, self.rows().max), bounds(columns, self.columns().max)];
        ranges.rotate_left(self.is_column_major.into());
        let [Ok((first_line, lines)), Ok((first, line))] = ranges else {
            return Self { error: Some("has a block that reaches outside it"), ..self };
        };
        if self.pitch.varies() {
            return Self { error: Some("has a pitch that varies, and so no blocks"), ..self };
        }
        let start = first_line
            .saturating_mul(self.pitch.max)
            .saturating_add(first)
            .saturating_add(self.start);
        let part = |whole: Extent, len| if len == whole.max { whole } else { Extent::fixed(len) };
        Self { start, lines: part(self.lines, lines), line: part(self.line, line), ..self }
    }

    pub(super) fn rows(&self) -> Extent {
        if self.is_column_major { self.line } else { self.lines }
    }

    pub(super) fn columns(&self) -> Extent {
        self.t().rows()
    }

    pub(super) fn count(&self) -> Extent {
        self.batch
    }

    pub(super) fn varies(&self) -> bool {
        [self.lines, self.line, self.batch].into_iter().any(Extent::varies)
    }

    /// Whether its elements have no gaps in any run.
    fn is_packed(&self) -> bool {
        (self.lines.max <= 1 || self.pitch == self.line)
            && (self.batch.max <= 1 || self.stride == self.lines * self.line)
    }

    pub(super) fn is_column_major(&self) -> bool {
        self.is_column_major
    }

    /// A vector as one column.
    pub(super) fn column(view: View<T>) -> Self {
        let access = view.read();
        Self::column_major(view, access.count(), 1)
    }

    /// An access that covers the matrix. A write whose elements cannot be declared exactly becomes
    /// an update.
    fn access(&self, mode: Mode) -> Result<Access> {
        let (whole, size) = (self.view.read(), size_of::<T>() as u64);
        let [lines, line, batch] =
            [self.lines, self.line, self.batch].map(|it| u128::from(it.max.min(1 << 40)));
        let [pitch, stride] = [self.pitch.max, self.stride.max].map(u128::from);
        let refuse = |error: &str| Err(Error::invalid(format!("{self:?} {error}")));
        if whole.error.is_some() {
            return Ok(whole);
        } else if let Some(error) = self.error {
            return refuse(error);
        } else if pitch < line || pitch > i32::MAX as u128 || !whole.is_contiguous() {
            return refuse("needs a contiguous view, and a pitch from its line's length to 2³¹");
        } else if (self.pitch.varies() && self.pitch != self.line)
            || (self.stride.varies() && !self.is_packed())
        {
            return refuse("has a pitch or a stride that varies, and that can leave gaps");
        } else if lines * line * batch == 0 {
            return Ok(Access {
                rect: ByteRect::line(whole.rect.start, 0),
                varying: None,
                mode,
                ..whole
            });
        }
        let (one, side_by_side) = ((lines - 1) * pitch + line, (batch - 1) * stride + line);
        let all = (batch - 1) * stride + one;
        if u128::from(self.start) + all > u128::from(MAX_BYTES).min(self.view.len() as u128) {
            return refuse(&format!("reaches past the {} elements of its view", self.view.len()));
        } else if mode.writes()
            && batch > 1
            && stride < one
            && (stride < line || side_by_side > pitch)
        {
            return refuse("is written, and its matrices overlap");
        }
        let (rows, width, mut is_exact) = match batch {
            _ if batch == 1 || stride == lines * pitch => (lines * batch, line, true),
            _ if stride == line && side_by_side <= pitch => (lines, side_by_side, true),
            _ => (1, all, false),
        };
        let start = whole.rect.start + self.start * size;
        let rect = ByteRect {
            start,
            bytes: width as u64 * size,
            rows: rows as u64,
            pitch: self.pitch.max * size,
        }
        .flat();
        let is_dense = is_exact && rect.rows == 1;
        let has_no_gaps = is_dense && self.is_packed();
        is_exact &= has_no_gaps || !self.varies();
        let count = (self.varies() && has_no_gaps).then(|| self.batch * self.lines * self.line);
        let bytes = count.map(|count| count.formula().times(size));
        let access = if whole.moves() {
            // Rows that move by any amount have no rectangle around them, so the gaps count too.
            is_exact &= is_dense;
            let bytes = bytes.unwrap_or((all as u64 * size).into());
            let reach = whole.offset().add(&bytes).max().min(whole.rect.end() - start);
            let varying = Varying::line(whole.offset(), bytes);
            Access { rect: ByteRect::line(start, reach), varying, ..whole }
        } else {
            Access { rect, varying: bytes.and_then(|it| Varying::line(0.into(), it)), ..whole }
        };
        Ok(Access {
            mode: if mode == Mode::Write && !is_exact { Mode::Update } else { mode },
            ..access
        })
    }

    /// Appends the matrix to a call's arguments: its view, rows, columns, batch size, pitch and stride.
    pub(super) fn pass(&self, call: &mut Call, mode: Mode) -> MatrixArg {
        let access = self.access(mode);
        call.note(access.clone().map(drop));
        let at = call.access(access.unwrap_or_else(|_| self.view.range(..0).read()));
        [self.rows(), self.columns(), self.batch].into_iter().for_each(|count| call.count(count));
        call.count(self.pitch);
        call.number(
            if self.batch == Extent::fixed(1) { Extent::fixed(0) } else { self.stride }.into(),
        );
        MatrixArg { at, is_column_major: self.is_column_major }
    }
}

/// A matrix among a call's arguments.
#[derive(Clone, Copy, Debug)]
pub(super) struct MatrixArg {
    /// The position of the view among the call's values. Its numbers come next.
    at: usize,
    is_column_major: bool,
}

/// A matrix with the address and the dimensions that it has in one run.
#[derive(Clone, Copy)]
pub(super) struct RawMatrix {
    pub address: u64,
    pub rows: i32,
    pub columns: i32,
    pub batch: i32,
    pub pitch: i32,
    pub stride: i64,
    pub is_column_major: bool,
}

impl MatrixArg {
    pub fn resolve(self, values: &[Value]) -> RawMatrix {
        let [rows, columns, batch, pitch] =
            [1, 2, 3, 4].map(|nth| dimension(values, self.at + nth));
        let (pitch, stride, is_column_major) =
            (pitch.max(1), count(values, self.at + 5) as i64, self.is_column_major);
        RawMatrix {
            address: address(values, self.at),
            rows,
            columns,
            batch,
            pitch,
            stride,
            is_column_major,
        }
    }
}

impl RawMatrix {
    pub fn t(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            is_column_major: !self.is_column_major,
            ..self
        }
    }

    pub fn first<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The row stride and the column stride, in elements.
    pub fn steps(self) -> [usize; 2] {
        if self.is_column_major { [1, self.pitch as usize] } else { [self.pitch as usize, 1] }
    }

    pub fn is_empty(self) -> bool {
        [self.rows, self.columns, self.batch].contains(&0)
    }
}

impl<T: Element> fmt::Debug for Matrix<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |it: Extent| format!("{}{}", if it.varies() { "up to " } else { "" }, it.max);
        match self.batch == Extent::fixed(1) {
            true => write!(f, "a matrix of {} × {}", show(self.rows()), show(self.columns())),
            false => write!(
                f,
                "{} matrices of {} × {}",
                show(self.batch),
                show(self.rows()),
                show(self.columns())
            ),
        }
    }
}
