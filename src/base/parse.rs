//! Parses devices and sizes as people type them.

use std::str::FromStr;

use super::bytes::Bytes;
use super::device::Device;
use super::error::{Error, ErrorKind};

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::AnyCuda),
            other => {
                let index = other.strip_prefix("cuda:").and_then(|n| n.parse().ok());
                let problem = format!("`{text}` is not a device; use cpu, cuda, cuda:N or auto");
                index.map(Self::Cuda).ok_or_else(|| Error::invalid(problem))
            }
        }
    }
}

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |why: &str| Error::invalid(format!("{text:?} is not a size: {why}"));
        if text.contains(',') {
            return Err(refuse("a comma is ambiguous; write 1.5G, or 1500M"));
        }
        let plain = text.trim().to_ascii_lowercase().replace('_', "");
        let number = plain.trim_end_matches(char::is_alphabetic);
        let unit = unit(&plain[number.len()..]);
        let number = number.trim_end();
        let (Some((numerator, denominator)), Some(unit)) = (decimal(number), unit) else {
            return Err(refuse("write a number and a unit, such as 8GiB, 8 GB, 1.5G or 4096"));
        };
        // In much of the world, 1.000 is a thousand.
        let has_group = number.split_once('.').is_some_and(|(_, rest)| {
            rest.len() == 3 && rest.bytes().all(|digit| digit.is_ascii_digit())
        });
        if unit == 1 && (numerator % denominator != 0 || has_group) {
            return Err(refuse("a number of bytes has no fraction; is the unit missing?"));
        }
        let bytes = numerator.checked_mul(unit).map_or(u128::MAX, |scaled| scaled / denominator);
        ErrorKind::limit(format_args!("{text:?} in bytes"), bytes, u64::MAX).map(Self)
    }
}

/// The number of bytes in a unit, given in lower case.
fn unit(name: &str) -> Option<u128> {
    if matches!(name, "" | "b" | "byte" | "bytes") {
        return Some(1);
    }
    let (prefix, rest) = name.split_at_checked(1)?;
    let base: u128 = match rest {
        "" | "i" | "ib" => 1024,
        "b" => 1000,
        _ => return None,
    };
    Some(base.pow("kmgtpe".find(prefix)? as u32 + 1))
}

/// A number such as `1.5` or `4.096e3` as an exact ratio.
fn decimal(text: &str) -> Option<(u128, u128)> {
    let (digits, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    // More decimals than this could overflow a size that is in range.
    let digits = Some(format!("{whole}{fraction}")).filter(|_| fraction.len() <= 18)?;
    let digits = Some(digits).filter(|all| all.bytes().all(|digit| digit.is_ascii_digit()))?;
    let numerator = digits.parse::<u128>().ok()?;
    let scale = 10u128.checked_pow(exponent.parse().ok()?)?;
    Some((numerator.checked_mul(scale)?, 10u128.pow(fraction.len() as u32)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        let cases = [
            ("8GiB", 8 << 30),
            ("8 gb", 8_000_000_000),
            (" 1.5G ", 3 << 29),
            (".5Mi", 1 << 19),
            ("1.001 kB", 1001),
            ("0.1k", 102),
            ("1_024", 1024),
            ("4096.0", 4096),
            ("4.096e3 bytes", 4096),
            ("1e+9", 1_000_000_000),
            ("0", 0),
            ("18446744073709551615", u64::MAX),
        ];
        for (text, bytes) in cases {
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes), "{text}");
        }
    }

    #[test]
    fn ambiguous_and_overflowing_sizes_are_refused() {
        let wrong =
            ["", "G", ".", "-1", "+1", "1,5G", "1.5", "1.000", "1.2.3M", "8 gigs", "1 0", "nan"];
        for text in wrong.into_iter().chain(["8é", "1e99", "16EiB", "18446744073709551616"]) {
            let error = text.parse::<Bytes>().unwrap_err().to_string();
            assert!(error.contains(&format!("{text:?}")), "{error}");
        }
    }
}
