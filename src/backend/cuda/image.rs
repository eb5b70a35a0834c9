//! Reads the outline of a cubin or a fatbin.

const FATBIN_MAGIC: u64 = 0xBA55_ED50;
const NO_BITS: u64 = 8;

/// A little-endian number of `len` bytes.
fn field(image: &[u8], at: u64, len: usize) -> Option<u64> {
    let bytes = image.get(usize::try_from(at).ok()?..)?.get(..len)?;
    Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// The driver takes an image without its length, and would read past the end of one that was cut off.
pub(super) fn is_whole(image: &[u8]) -> bool {
    end(image).is_some_and(|end| end <= image.len() as u64)
}

pub(super) fn is_fatbin(image: &[u8]) -> bool {
    field(image, 0, 4) == Some(FATBIN_MAGIC)
}

/// Where the image says that it ends.
fn end(image: &[u8]) -> Option<u64> {
    if is_fatbin(image) {
        return field(image, 6, 2)?.checked_add(field(image, 8, 8)?);
    }
    if !image.starts_with(b"\x7fELF\x02") {
        return None;
    }
    let table = |offset, size, count| {
        Some((field(image, offset, 8)?, field(image, size, 2)?, field(image, count, 2)?))
    };
    let (programs, sections) = (table(0x20, 0x36, 0x38)?, table(0x28, 0x3A, 0x3C)?);
    let table_end = |(start, size, count): (u64, u64, u64)| start.checked_add(size * count);
    let mut end = table_end(programs)?.max(table_end(sections)?);
    for section in (0..sections.2).map(|index| sections.0 + index * sections.1) {
        let kind = field(image, section.checked_add(4)?, 4)?;
        // NVIDIA's own kinds include shared memory, which has a size and no bytes.
        if kind != NO_BITS && kind < 0x7000_0000 {
            end = end.max(field(image, section + 0x18, 8)?.checked_add(field(
                image,
                section + 0x20,
                8,
            )?)?);
        }
    }
    Some(end)
}

/// The symbols of a cubin's kernels. Each has a section for its parameters, which a device function lacks.
pub(crate) fn kernels(image: &[u8]) -> Option<Vec<String>> {
    let start =
        field(image, 0x28, 8).filter(|_| image.starts_with(b"\x7fELF\x02") && is_whole(image))?;
    let section = |index: u64| Some(start + index * field(image, 0x3A, 2)?);
    let names = field(image, section(field(image, 0x3E, 2)?)? + 0x18, 8)?;
    let kernels = (0..field(image, 0x3C, 2)?).filter_map(|index| {
        let at = names.checked_add(field(image, section(index)?, 4)?)?;
        let name =
            std::ffi::CStr::from_bytes_until_nul(image.get(usize::try_from(at).ok()?..)?).ok()?;
        Some(name.to_str().ok()?.strip_prefix(".nv.constant0.")?.to_owned())
    });
    Some(kernels.collect())
}
