//! Packs the files of tests.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

/// In several members with an empty one last, as bgzip writes, but each of only a few bytes.
pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    for member in bytes.chunks(7).chain([&[][..]]) {
        let mut encoder = GzEncoder::new(packed, Compression::fast());
        encoder.write_all(member).unwrap();
        packed = encoder.finish().unwrap();
    }
    packed
}
