//! The shape of a batch of Fourier transforms, which an op tells a back end.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "fft"), expect(dead_code, reason = "only `ops::fft` makes one"))]
pub(crate) enum Way {
    Forward,
    Inverse,
    FromReal,
    ToReal,
}

/// One transform of `rows` by `columns` samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Transform {
    pub way: Way,
    pub rows: u64,
    pub columns: u64,
    /// The size of a real number: 4 or 8.
    pub real_bytes: u64,
}

/// Transforms that lie one after another, in the input and in the output.
pub(crate) struct Batch {
    pub each: Transform,
    /// The most that any run has.
    pub max_count: u64,
    pub count_varies: bool,
    pub workspace: u64,
}

impl Transform {
    /// The columns of its spectrum. That of real samples leaves out the half which mirrors the other.
    pub fn bins(self) -> u64 {
        match self.way {
            Way::Forward | Way::Inverse => self.columns,
            Way::FromReal | Way::ToReal => self.columns / 2 + 1,
        }
    }

    /// Of its input, and of its output.
    pub fn bytes(self) -> [u64; 2] {
        let [real, complex] =
            [self.columns, 2 * self.bins()].map(|it| it * self.rows * self.real_bytes);
        match self.way {
            Way::Forward | Way::Inverse => [complex, complex],
            Way::FromReal => [real, complex],
            Way::ToReal => [complex, real],
        }
    }
}
