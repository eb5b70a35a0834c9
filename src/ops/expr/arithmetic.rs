//! The operations of expressions on the CPU, a batch of values at a time. `operations.cu` is their twin.
//!
//! Each is done in 64 bits, and its result is then converted to its type. For a float that rounds twice, which
//! changes nothing in a sum, a product, a quotient or a square root.

use super::item::Type;
use super::node::{FUNCTIONS, Operation};
use crate::base::element::{Arithmetic, Wide, add_to_odd};

fn bits(value: Wide) -> u64 {
    u64::narrow(value)
}

fn float(value: Wide) -> f64 {
    f64::narrow(value)
}

/// `None` if either is NaN. Both are of one type.
pub(super) fn compare(a: Wide, b: Wide) -> Option<std::cmp::Ordering> {
    match a {
        Wide::Signed(a) => a.partial_cmp(&i64::narrow(b)),
        Wide::Unsigned(a) => a.partial_cmp(&bits(b)),
        Wide::Float(a) => a.partial_cmp(&float(b)),
    }
}

pub(super) fn add(a: Wide, b: Wide) -> Wide {
    match a {
        Wide::Signed(a) => Wide::Signed(a.wrapping_add(i64::narrow(b))),
        Wide::Unsigned(a) => Wide::Unsigned(a.wrapping_add(bits(b))),
        Wide::Float(a) => Wide::Float(a + float(b)),
    }
}

/// `inputs` has the first again in the place of those that the operation does not take.
pub(super) fn apply(operation: Operation, of: Type, [a, b, c]: [&[Wide]; 3], out: &mut [Wide]) {
    use std::cmp::Ordering::{Equal, Greater, Less};
    // Each arm gets a loop of its own.
    macro_rules! each {
        (|$($name:ident),*| $from:expr => $result:expr) => {
            for (at, out) in out.iter_mut().enumerate() {
                let [$($name),*, ..] = [$from(a[at]), $from(b[at]), $from(c[at])];
                *out = $result;
            }
        };
    }
    macro_rules! floats {
        (|$($name:ident),*| $result:expr) => { each!(|$($name),*| float => Wide::Float($result)) };
    }
    macro_rules! integers {
        (|$($name:ident),*| $result:expr) => { each!(|$($name),*| bits => Wide::Unsigned($result)) };
    }
    macro_rules! signed {
        (|$($name:ident),*| $result:expr) => { each!(|$($name),*| i64::narrow => Wide::Signed($result)) };
    }
    macro_rules! any {
        (|$($name:ident),*| $result:expr) => { each!(|$($name),*| std::convert::identity => $result) };
    }
    let (test, size) = (|holds: bool| Wide::Unsigned(holds.into()), of.info().size);
    let (is_nan, shift) = (|it: Wide| compare(it, it).is_none(), 8 * size as u64 - 1);
    match (operation, of.info().zero) {
        (Operation::Cast, _) => out.copy_from_slice(a),
        (Operation::Choose, _) => any!(|holds, a, b| if bits(holds) == 1 { a } else { b }),
        (Operation::Less, _) => any!(|a, b| test(compare(a, b) == Some(Less))),
        (Operation::LessOrEqual, _) => {
            any!(|a, b| test(matches!(compare(a, b), Some(Less | Equal))))
        }
        (Operation::Equal, _) => any!(|a, b| test(compare(a, b) == Some(Equal))),
        (Operation::Minimum, _) => {
            any!(|a, b| if compare(b, a) == Some(Less) || is_nan(b) { b } else { a })
        }
        (Operation::Maximum, _) => {
            any!(|a, b| if compare(b, a) == Some(Greater) || is_nan(b) { b } else { a })
        }
        (Operation::Function(name), _) => {
            let function =
                FUNCTIONS.iter().find(|it| it.0 == name).expect("every function is listed").1;
            floats!(|a, b| function(a, b))
        }
        (Operation::Add, _) => any!(|a, b| add(a, b)),
        (Operation::Neg, Wide::Float(_)) => floats!(|a| -a),
        (Operation::Abs, Wide::Float(_)) => floats!(|a| a.abs()),
        (Operation::Sub, Wide::Float(_)) => floats!(|a, b| a - b),
        (Operation::Mul, Wide::Float(_)) => floats!(|a, b| a * b),
        (Operation::Div, Wide::Float(_)) => floats!(|a, b| a / b),
        (Operation::Rem, Wide::Float(_)) => floats!(|a, b| a % b),
        (Operation::MulAdd, Wide::Float(_)) if size == 8 => floats!(|a, b, c| a.mul_add(b, c)),
        // The product of two narrower floats is exact.
        (Operation::MulAdd, Wide::Float(_)) => floats!(|a, b, c| add_to_odd(a * b, c)),
        (Operation::Abs, Wide::Signed(_)) => signed!(|a| a.wrapping_abs()),
        (Operation::Div, Wide::Signed(_)) => {
            signed!(|a, b| if b == 0 { 0 } else { a.wrapping_div(b) })
        }
        (Operation::Rem, Wide::Signed(_)) => signed!(|a, b| a.checked_rem(b).unwrap_or(0)),
        (Operation::Shr, Wide::Signed(_)) => signed!(|a, b| a >> (b as u64 & shift)),
        (Operation::Abs, _) => out.copy_from_slice(a),
        (Operation::Neg, _) => integers!(|a| a.wrapping_neg()),
        (Operation::Not, _) => integers!(|a| !a),
        (Operation::Sub, _) => integers!(|a, b| a.wrapping_sub(b)),
        (Operation::Mul, _) => integers!(|a, b| a.wrapping_mul(b)),
        (Operation::Div, _) => integers!(|a, b| a.checked_div(b).unwrap_or(0)),
        (Operation::Rem, _) => integers!(|a, b| a.checked_rem(b).unwrap_or(0)),
        (Operation::MulAdd, _) => integers!(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
        (Operation::And, _) => integers!(|a, b| a & b),
        (Operation::Or, _) => integers!(|a, b| a | b),
        (Operation::Xor, _) => integers!(|a, b| a ^ b),
        (Operation::Shl, _) => integers!(|a, b| a << (b & shift)),
        (Operation::Shr, _) => integers!(|a, b| a >> (b & shift)),
    }
    (of.info().convert)(out);
}
