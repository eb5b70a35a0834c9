//! Reads JSON objects strictly. Unlike serde's derive, it guesses at a misspelt key, and takes no
//! list in place of an object.

use serde::de::{Error, MapAccess};

use super::value::{Text, not_among};
use crate::file::names::Quoted;

/// Reads the keys of one object, and refuses unknown and repeated keys.
pub(super) struct Keys {
    known: &'static [&'static str],
    seen: u32,
}

impl Keys {
    pub fn new(known: &'static [&'static str]) -> Self {
        Self { known, seen: 0 }
    }

    pub fn next<'a, M: MapAccess<'a>>(
        &mut self,
        map: &mut M,
    ) -> Result<Option<&'static str>, M::Error> {
        let Some(key) = map.next_key::<Text>()? else { return Ok(None) };
        let Some(index) = self.known.iter().position(|known| **known == *key) else {
            return Err(Error::custom(not_among("key", &key, self.known)));
        };
        if self.seen >> index & 1 == 1 {
            return Err(Error::custom(format_args!("the key {} is repeated", Quoted(&key))));
        }
        self.seen |= 1 << index;
        Ok(Some(self.known[index]))
    }
}

/// Declares a struct that is read from an object. The keys under `may have` take defaults.
macro_rules! object {
    ($name:ident<$a:lifetime>, $what:literal, needs { $($needed:ident: $Needed:ty),* },
     may have { $($optional:ident: $Optional:ty,)* }) => {
        pub(super) struct $name<$a> {
            $(pub $needed: $Needed,)*
            $(pub $optional: $Optional,)*
        }

        impl<$a> Deserialize<$a> for $name<$a> {
            fn deserialize<D: Deserializer<$a>>(from: D) -> Result<Self, D::Error> {
                struct Fields;
                impl<$a> Visitor<$a> for Fields {
                    type Value = $name<$a>;

                    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                        f.write_str(concat!($what, ", as an object in braces"))
                    }

                    fn visit_map<M: MapAccess<$a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
                        $(let mut $needed = None;)*
                        $(let mut $optional = Default::default();)*
                        let known = &[$(stringify!($needed),)* $(stringify!($optional),)*];
                        let mut keys = object::Keys::new(known);
                        while let Some(key) = keys.next(&mut map)? {
                            match key {
                                $(stringify!($needed) => $needed = Some(map.next_value()?),)*
                                $(stringify!($optional) => $optional = map.next_value()?,)*
                                _ => unreachable!("the key is a known one"),
                            }
                        }
                        $(let $needed = $needed.ok_or_else(|| {
                            de::Error::custom(concat!($what, " needs the key \"", stringify!($needed), "\""))
                        })?;)*
                        Ok($name { $($needed,)* $($optional,)* })
                    }
                }
                from.deserialize_any(Fields)
            }
        }
    };
}

/// An enum that is read from one of these words, in any case. The first is the default.
macro_rules! words {
    ($name:ident { $first:ident $first_word:literal, $($variant:ident $word:literal),* }) => {
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        pub(super) enum $name {
            #[default]
            $first,
            $($variant,)*
        }

        impl Word for $name {
            const WORDS: &[&str] = &[$first_word, $($word),*];

            fn word(self) -> &'static str {
                Self::WORDS[self as usize]
            }
        }

        impl<'a> Deserialize<'a> for $name {
            fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
                Ok([Self::$first, $(Self::$variant),*][Self::position(from)?])
            }
        }
    };
}
