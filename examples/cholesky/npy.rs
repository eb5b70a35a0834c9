//! Reads a square matrix of floats or integers from NumPy's `.npy` format.

use std::io::{BufRead, ErrorKind};

use npyz::{Deserialize, NpyFile, NpyHeader, Order};
use overlane::BoxError;
use overlane::half::f16;

use crate::input::damaged;
use crate::square::Square;

/// How a `.npy` file starts, and no text does.
pub const FIRST_BYTE: u8 = 0x93;

pub fn read(mut bytes: impl BufRead) -> Result<Square, BoxError> {
    let header = NpyHeader::from_reader(&mut bytes).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => "it is cut short in its header".into(),
        _ => {
            // A syntax error goes on to quote the header's raw bytes.
            let error = error.to_string();
            let reason = error.lines().next().unwrap_or_default();
            format!("its .npy header is damaged, or its dtype is `object`: {reason}")
        }
    })?;
    let dtype = header.dtype().descr();
    let file = NpyFile::with_header(header, &mut bytes);
    let matrix = match dtype.trim_matches(['\'', '<', '>', '|']) {
        "f8" => elements(file, |it: f64| it),
        "f4" => elements(file, |it: f32| it.into()),
        "f2" => elements(file, |it: f16| it.into()),
        "i8" => elements(file, |it: i64| it as f64),
        "i4" => elements(file, |it: i32| it.into()),
        "i2" => elements(file, |it: i16| it.into()),
        "i1" => elements(file, |it: i8| it.into()),
        "u8" => elements(file, |it: u64| it as f64),
        "u4" => elements(file, |it: u32| it.into()),
        "u2" => elements(file, |it: u16| it.into()),
        "u1" => elements(file, |it: u8| it.into()),
        _ => {
            Err(format!("its dtype is {dtype}; it must be an integer or a float of up to 64 bits")
                .into())
        }
    }?;
    // Reaching the end also has gzip's checksum checked.
    if !bytes.fill_buf().map_err(damaged)?.is_empty() {
        return Err("it goes on after the matrix; save one array to a file".into());
    }
    Ok(matrix)
}

fn elements<T: Deserialize>(
    file: NpyFile<impl BufRead>,
    widen: fn(T) -> f64,
) -> Result<Square, BoxError> {
    let mut matrix = Square::zeros(file.shape())?;
    let (n, order) = (matrix.n, file.order());
    for (at, element) in file.data()?.enumerate() {
        let element = element.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                format!("it is cut short, after {at} of {n} × {n} elements")
            }
            _ => damaged(error),
        })?;
        let place = match order {
            Order::C => (at / n, at % n),
            Order::Fortran => (at % n, at / n),
        };
        matrix[place] = widen(element);
    }
    Ok(matrix)
}
