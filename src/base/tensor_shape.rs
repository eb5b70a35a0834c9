//! A tensor's dimensions, and their order in memory.

use std::fmt;

/// The order of a tensor's axes in memory, from the slowest to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Samples, features.
    Batch,
    /// Samples, channels, rows, columns.
    Nchw,
    /// Samples, rows, columns, channels.
    Nhwc,
}

/// The dimensions and the layout of a [`Tensor`](crate::Tensor). Two shapes are equal if both of
/// those are; compare [`dims`](Self::dims) to leave the layout aside.
///
/// ```
/// use overlane::TensorShape;
///
/// let shape = TensorShape::nhwc(8, 32, 32, 3);
/// assert_eq!(shape.dims(), TensorShape::nchw(8, 3, 32, 32).dims());
/// assert_eq!(shape.strides(), [3072, 1, 96, 3]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorShape {
    layout: Layout,
    dims: [usize; 4],
}

impl Layout {
    /// Each axis in memory, as an index into `[n, c, h, w]`.
    fn axes(self) -> &'static [usize] {
        match self {
            Self::Batch => &[0, 1],
            Self::Nchw => &[0, 1, 2, 3],
            Self::Nhwc => &[0, 2, 3, 1],
        }
    }
}

impl TensorShape {
    /// `n` samples of `features` elements, which count as channels of one pixel.
    pub fn batch(n: usize, features: usize) -> Self {
        Self { layout: Layout::Batch, dims: [n, features, 1, 1] }
    }

    /// `n` images, each as `c` planes of `h` rows and `w` columns.
    pub fn nchw(n: usize, c: usize, h: usize, w: usize) -> Self {
        Self { layout: Layout::Nchw, dims: [n, c, h, w] }
    }

    /// `n` images of `h` rows and `w` columns, with the `c` channels of a pixel side by side.
    pub fn nhwc(n: usize, h: usize, w: usize, c: usize) -> Self {
        Self { layout: Layout::Nhwc, dims: [n, c, h, w] }
    }

    /// The order of the axes in memory.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// `[n, c, h, w]`, whatever the layout.
    pub fn dims(&self) -> [usize; 4] {
        self.dims
    }

    /// The stride, in elements, of each of [`dims`](Self::dims).
    pub fn strides(&self) -> [usize; 4] {
        let (mut strides, mut stride) = ([1; 4], 1usize);
        for &axis in self.layout.axes().iter().rev() {
            strides[axis] = stride;
            stride = stride.saturating_mul(self.dims[axis]);
        }
        strides
    }

    /// The number of elements, or `usize::MAX` if there are more.
    pub fn len(&self) -> usize {
        self.dims.into_iter().fold(1, usize::saturating_mul)
    }

    /// Whether the shape has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The dimensions in memory order, slowest first.
    pub(crate) fn in_memory(&self) -> Vec<usize> {
        self.layout.axes().iter().map(|&axis| self.dims[axis]).collect()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Batch => "batch",
            Self::Nchw => "NCHW",
            Self::Nhwc => "NHWC",
        })
    }
}

impl fmt::Display for TensorShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.layout, self.in_memory())
    }
}
