//! Reads the plain values of a graph file: names, words, numbers, sizes and lists.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::de::{Deserialize, Deserializer, Error, IntoDeserializer, SeqAccess, Visitor};
use smallvec::SmallVec;

use crate::base::bytes::Bytes;
use crate::file::names::{Quoted, guess};
use crate::graph::MAX_BYTES;

/// About 11 days. Sums of millions of such costs still fit a `Duration`.
pub const MAX_COST_US: f64 = 1e12;
const MAX_LIST_LEN: usize = 4_000_000;

/// A string, borrowed unless it has escapes.
pub struct Text<'a>(pub Cow<'a, str>);

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl<'a> Deserialize<'a> for Text<'a> {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        struct Any;
        impl<'a> Visitor<'a> for Any {
            type Value = Text<'a>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string in quotes")
            }

            fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Text<'a>, E> {
                Ok(Text(text.into()))
            }

            fn visit_str<E>(self, text: &str) -> Result<Text<'a>, E> {
                Ok(Text(text.to_owned().into()))
            }
        }
        from.deserialize_str(Any)
    }
}

/// An enum that a file spells as one of a fixed set of words.
pub trait Word {
    const WORDS: &[&str];

    fn word(self) -> &'static str;

    fn position<'a, D: Deserializer<'a>>(from: D) -> Result<usize, D::Error> {
        let text = Text::deserialize(from)?;
        let found = Self::WORDS.iter().position(|word| word.eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| Error::custom(not_among("value", &text, Self::WORDS)))
    }
}

pub fn not_among(what: &str, wrong: &str, known: &[&str]) -> String {
    let advice = guess(wrong, known.iter().copied());
    let advice = advice.unwrap_or_else(|| format!("use one of {}", known.join(", ")));
    format!("unknown {what} {}; {advice}", Quoted(wrong))
}

/// Reads a number from 0 to `max`. Every `max` is small enough for whole numbers to be exact.
fn number<'a, D: Deserializer<'a>>(from: D, max: f64) -> Result<f64, D::Error> {
    struct Any;
    impl Visitor<'_> for Any {
        type Value = f64;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a number without quotes")
        }

        fn visit_u64<E>(self, number: u64) -> Result<f64, E> {
            Ok(number as f64)
        }

        fn visit_i64<E>(self, number: i64) -> Result<f64, E> {
            Ok(number as f64)
        }

        fn visit_f64<E>(self, number: f64) -> Result<f64, E> {
            Ok(number)
        }
    }
    let number = from.deserialize_f64(Any)?;
    if (0.0..=max).contains(&number) {
        // This turns -0 into 0.
        return Ok(number.abs());
    }
    let shown = if number.abs() < 1e15 { format!("{number}") } else { format!("{number:e}") };
    Err(Error::custom(match number < 0.0 {
        true => format!("{shown} is negative"),
        false => format!("{shown} is above the limit of {max}"),
    }))
}

/// A whole number, however it is written.
#[derive(Clone, Copy, Default)]
pub struct Count(pub u64);

impl<'a> Deserialize<'a> for Count {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        match number(from, MAX_BYTES as f64)? {
            whole if whole.fract() == 0.0 => Ok(Self(whole as u64)),
            other => Err(Error::custom(format_args!("{other:?} is not a whole number"))),
        }
    }
}

/// A number of bytes: a whole number, or a string such as `"4MiB"`.
#[derive(Clone, Copy, Default)]
pub struct Size(pub u64);

impl Size {
    fn from_number<'a, E: Error>(number: impl IntoDeserializer<'a, E>) -> Result<Self, E> {
        Count::deserialize(number.into_deserializer()).map(|count| Self(count.0))
    }
}

impl<'a> Deserialize<'a> for Size {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        struct Either;
        impl Visitor<'_> for Either {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a number of bytes, or a size such as "4MiB""#)
            }

            fn visit_u64<E: Error>(self, number: u64) -> Result<Size, E> {
                Size::from_number(number)
            }

            fn visit_i64<E: Error>(self, number: i64) -> Result<Size, E> {
                Size::from_number(number)
            }

            fn visit_f64<E: Error>(self, number: f64) -> Result<Size, E> {
                Size::from_number(number)
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Size, E> {
                match text.parse::<Bytes>().map_err(E::custom)?.get() {
                    bytes @ ..=MAX_BYTES => Ok(Size(bytes)),
                    _ => Err(E::custom(format_args!(
                        "{} is above the limit of {}",
                        Quoted(text),
                        Bytes(MAX_BYTES)
                    ))),
                }
            }
        }
        from.deserialize_any(Either)
    }
}

/// An op's cost in microseconds.
#[derive(Default)]
pub struct Cost(pub f64);

impl<'a> Deserialize<'a> for Cost {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        number(from, MAX_COST_US).map(Self)
    }
}

/// A list of bounded length, which needs no allocation up to `N` items. Some languages write an
/// empty list as `null`.
pub struct List<T, const N: usize>(pub SmallVec<[T; N]>);

impl<T, const N: usize> Default for List<T, N> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<'a, T: Deserialize<'a>, const N: usize> Deserialize<'a> for List<T, N> {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        struct Items<T, const N: usize>(PhantomData<T>);
        impl<'a, T: Deserialize<'a>, const N: usize> Visitor<'a> for Items<T, N> {
            type Value = List<T, N>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list in brackets")
            }

            fn visit_unit<E>(self) -> Result<Self::Value, E> {
                Ok(List::default())
            }

            fn visit_seq<S: SeqAccess<'a>>(self, mut list: S) -> Result<Self::Value, S::Error> {
                let mut items = SmallVec::new();
                while let Some(item) = list.next_element()? {
                    if items.len() == MAX_LIST_LEN {
                        let problem =
                            format!("the list is above the limit of {MAX_LIST_LEN} entries");
                        return Err(Error::custom(problem));
                    }
                    items.push(item);
                }
                Ok(List(items))
            }
        }
        from.deserialize_any(Items(PhantomData))
    }
}
