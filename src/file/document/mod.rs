//! The keys and values of a graph file, as typed data that borrows from its text.

#[macro_use]
mod object;
mod value;

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::error::Category;
pub(super) use value::{Cost, Count, List, MAX_COST_US, Size, Text, Word};

use super::names::Quoted;
use super::text::WHOLE_FILE;
use super::{VERSION, file_error};
use crate::base::error::{Error, Result};

words!(BufferKind { Temp "temp", Input "input", Output "output" });
words!(BufferSpace { Device "device", Host "host" });
words!(OpKind { Compute "compute", Copy "copy", Sync "sync" });

object!(Document<'a>, "a graph", needs {}, may have {
    version: Version,
    name: Option<Text<'a>>,
    buffers: List<BufferEntry<'a>, 0>,
    ops: List<OpEntry<'a>, 0>,
});

object!(BufferEntry<'a>, "a buffer", needs { name: Text<'a>, bytes: Size }, may have {
    kind: BufferKind,
    space: BufferSpace,
    device: Option<Count>,
});

object!(OpEntry<'a>, "an op", needs { name: Text<'a> }, may have {
    kind: OpKind,
    cost_us: Cost,
    device: Option<Count>,
    reads: List<AccessEntry<'a>, 2>,
    writes: List<AccessEntry<'a>, 1>,
    after: List<Text<'a>, 1>,
});

object!(RangeEntry<'a>, "an access", needs { buffer: Text<'a> }, may have {
    offset: Size,
    bytes: Option<Size>,
    rows: Option<Count>,
    pitch: Option<Size>,
});

pub(super) enum AccessEntry<'a> {
    Whole(Text<'a>),
    Range(Box<RangeEntry<'a>>),
}

impl<'a> Deserialize<'a> for AccessEntry<'a> {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'a> Visitor<'a> for Either {
            type Value = AccessEntry<'a>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a buffer's name, or {"buffer", "offset", "bytes"}"#)
            }

            fn visit_borrowed_str<E>(self, name: &'a str) -> Result<Self::Value, E> {
                Ok(AccessEntry::Whole(Text(name.into())))
            }

            fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
                Ok(AccessEntry::Whole(Text(name.to_owned().into())))
            }

            fn visit_map<M: MapAccess<'a>>(self, map: M) -> Result<Self::Value, M::Error> {
                Box::deserialize(MapAccessDeserializer::new(map)).map(AccessEntry::Range)
            }
        }
        from.deserialize_any(Either)
    }
}

/// Proof that the file's version is one that this release reads.
#[derive(Default)]
pub(super) struct Version;

impl<'a> Deserialize<'a> for Version {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        match Count::deserialize(from)?.0 {
            0 => Err(de::Error::custom("there is no version 0; the first is 1")),
            1..=VERSION => Ok(Self),
            newer => Err(de::Error::custom(format_args!(
                "version {newer} is newer than version {VERSION}, which this release of Overlane \
                 reads; upgrade Overlane"
            ))),
        }
    }
}

pub(super) fn parse(text: &str) -> Result<Document<'_>> {
    if text.trim_start().is_empty() {
        return Err(file_error(
            WHOLE_FILE,
            r#"it is empty; a graph is {"buffers": [], "ops": []}"#,
        ));
    }
    // Tracking the path to each entry is slow, so only a file that has failed is parsed again with
    // it.
    serde_json::from_str(text).map_err(|error| match wrong_version(text) {
        Some(error) => explain(text, "version", &error),
        None => {
            let mut again = serde_json::Deserializer::from_str(text);
            let traced = serde_path_to_error::deserialize::<_, Document>(&mut again).err();
            let path = traced.map(|traced| traced.path().to_string()).unwrap_or_default();
            explain(text, path.trim_end_matches(['.', '?']), &error)
        }
    })
}

/// Looks for an unsupported version. A newer file may fail on an unknown key before the parser
/// reaches its version, and the version is the better error.
fn wrong_version(text: &str) -> Option<serde_json::Error> {
    struct Search<'a>(&'a mut bool);
    impl<'a> Visitor<'a> for Search<'_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
            while let Some(key) = map.next_key::<Text>()? {
                if &*key == "version" {
                    return map.next_value::<Version>().map(drop).inspect_err(|_| *self.0 = true);
                }
                map.next_value::<IgnoredAny>()?;
            }
            Ok(())
        }
    }
    let mut is_wrong = false;
    let result = serde_json::Deserializer::from_str(text).deserialize_map(Search(&mut is_wrong));
    result.err().filter(|_| is_wrong)
}

fn explain(text: &str, path: &str, error: &serde_json::Error) -> Error {
    const MAX_CHARS: usize = 300;
    let (line, column, message) = (error.line(), error.column(), error.to_string());
    let cause = message.trim_end_matches(&format!(" at line {line} column {column}"));
    let cause = cause.replace("type: sequence", "type: list").replace("type: map", "type: object");
    let problem = match error.classify() {
        Category::Eof => "the file ends in the middle of the graph; was it cut off?".to_owned(),
        Category::Syntax => {
            let line = text.split('\n').nth(line.saturating_sub(1)).unwrap_or_default();
            let rest = line.char_indices().skip_while(|&(at, _)| at + 1 < column);
            let near: String = rest.map(|(_, character)| character).take(16).collect();
            format!("this is not valid JSON: {cause}, at {}", Quoted(near.trim_end()))
        }
        _ => cause.chars().take(MAX_CHARS).collect(),
    };
    let path: String = path.escape_debug().take(MAX_CHARS).collect();
    let within = if path.is_empty() { path } else { format!(", in {path}") };
    file_error(format_args!("line {line}, column {}{within}", column.max(1)), problem)
}
