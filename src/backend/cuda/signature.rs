//! What a kernel's PTX says of its launches, beyond the sizes that the driver tells.

use crate::base::element::ElementType;
use crate::base::error::{ErrorKind, Result};
use crate::kernel::Value;

#[derive(Debug, PartialEq)]
pub(crate) struct Signature {
    /// For each parameter, where that is known.
    takes_float: Vec<Option<bool>>,
    threads: Option<[u32; 3]>,
}

impl Signature {
    /// An empty declaration allows every launch.
    pub fn new(declaration: &str) -> Self {
        let (parameters, directives) = declaration.split_once(')').unwrap_or(("", declaration));
        Self {
            takes_float: parameters.split(',').map(takes_float).collect(),
            threads: required_threads(directives),
        }
    }

    /// Refuses an integer for a float, a float for an integer or a pointer, and a block that is not the required one.
    pub fn check(&self, threads: [u32; 3], values: &[Value]) -> Result<()> {
        let wrong_kind = self.takes_float.iter().zip(values).enumerate().find_map(
            |(at, (&takes_float, value))| {
                let kind = if takes_float? { "a float" } else { "an integer or a pointer" };
                (is_float(value)? != takes_float?).then(|| {
                    format!(
                        "argument {} is {value:?}, but the kernel's parameter is {kind}",
                        at + 1
                    )
                })
            },
        );
        let wrong_block = self.threads.filter(|&it| it != threads).map(|required| {
            format!("the kernel requires blocks of {required:?} threads, and was given {threads:?}")
        });
        wrong_kind
            .or(wrong_block)
            .map_or(Ok(()), |problem| Err(ErrorKind::Arguments { problem }.into()))
    }
}

/// `None` for a struct or for plain bits, which is how PTX declares half-precision numbers too.
fn takes_float(parameter: &str) -> Option<bool> {
    parameter.split_whitespace().flat_map(|word| word.split('.').skip(1)).find_map(
        |word| match word {
            "f32" | "f64" => Some(true),
            "u8" | "u16" | "u32" | "u64" | "s8" | "s16" | "s32" | "s64" => Some(false),
            _ => None,
        },
    )
}

/// `None` for a struct, and for half-precision numbers, which some sources take as `unsigned short`.
fn is_float(value: &Value) -> Option<bool> {
    let Value::Bytes(_, element) = value else { return Some(false) };
    let integers = [
        ElementType::of::<u32>(),
        ElementType::of::<i32>(),
        ElementType::of::<u64>(),
        ElementType::of::<i64>(),
    ];
    let is_float = element.is::<f32>() || element.is::<f64>();
    (is_float || integers.contains(element)).then_some(is_float)
}

/// With `.blocksareclusters`, a launch does not name its block.
fn required_threads(directives: &str) -> Option<[u32; 3]> {
    let (_, rest) =
        directives.split_once(".reqntid").filter(|_| !directives.contains(".blocksareclusters"))?;
    let mut threads = [1; 3];
    for (side, text) in threads.iter_mut().zip(rest.split('.').next()?.split(',')) {
        *side = text.trim().parse().ok()?;
    }
    Some(threads)
}

#[cfg(test)]
mod tests {
    use super::super::outline::Outline;
    use super::*;

    const PTX: &str = "// .entry gone()\n.entry k2(.param .u32 a) {}\n.visible .entry k (\n\
        .param .f32 a, /* , */ .param.u64 .ptr .align 1 f32, .param .b32 c, // )\n\
        .param .align 4 .b8 d[4])\n.reqntid 64, 2\n.minnctapersm 2\n{ }\n.entry bare{}";

    #[test]
    fn ptx_written_by_hand_gives_kinds_blocks_and_names() {
        let kernels = Outline::of(PTX).kernels;
        assert_eq!(Vec::from_iter(kernels.keys()), ["bare", "k", "k2"]);
        let (float, integer) = (Value::of(1f32), Value::of(1i32));
        let check = |threads, first: &Value, second: Value| {
            let values = [first.clone(), second, integer.clone(), float.clone()];
            Signature::new(&kernels["k"].declaration)
                .check(threads, &values)
                .map_err(|error| error.to_string())
        };
        assert_eq!(check([64, 2, 1], &float, Value::Count(3)), Ok(()));
        assert_eq!(check([64, 2, 1], &Value::of([0u8; 4]), Value::of(1u64)), Ok(()));
        for (result, words) in [
            (check([128, 1, 1], &float, Value::Count(3)), "blocks of [64, 2, 1]"),
            (check([64, 2, 1], &integer, Value::Count(3)), "argument 1 is a value of type i32"),
            (check([64, 2, 1], &Value::Count(3), Value::Count(3)), "parameter is a float"),
            (check([64, 2, 1], &float, Value::of(1f64)), "argument 2 is a value of type f64"),
        ] {
            assert!(result.clone().unwrap_err().contains(words), "{result:?}");
        }
    }
}
