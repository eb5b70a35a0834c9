//! A count of bytes that prints and parses the way people write sizes.

use std::fmt;

/// A count of bytes.
///
/// It parses from a number and a unit, in any case, with or without a space. As in GNU tools, `G`
/// and `GiB` are 1024³ and `GB` is 1000³, and likewise for K, M, T, P and E. A part of a byte is
/// dropped. A comma is refused, as it may group digits or start a fraction.
///
/// ```
/// use overlane::Bytes;
///
/// assert_eq!(Bytes::new(1536).to_string(), "1.50 KiB");
/// assert_eq!("1.5G".parse::<Bytes>()?.get(), 3 << 29);
/// assert_eq!("8 gb".parse::<Bytes>()?.get(), 8_000_000_000);
/// # Ok::<(), overlane::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub(crate) u64);

impl Bytes {
    /// A size of `bytes` bytes.
    pub const fn new(bytes: u64) -> Self {
        Self(bytes)
    }

    /// The number of bytes.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl From<u64> for Bytes {
    fn from(bytes: u64) -> Self {
        Self(bytes)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        if self.0 < 1024 {
            return f.pad(&format!("{} B", self.0));
        }
        let power = self.0.ilog2() / 10;
        let scaled = self.0 as f64 / (1u64 << (power * 10)) as f64;
        f.pad(&format!("{scaled:.2} {}", UNITS[power as usize - 1]))
    }
}
