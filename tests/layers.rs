//! Imports go one way, down the layers of ARCHITECTURE.md.

use std::path::{Path, PathBuf};

/// A folder of `src` may name only itself and the folders on earlier lines.
const LAYERS: &[&[&str]] = &[
    &["base"],
    &["kernel", "nvidia"],
    &["graph"],
    &["backend", "ops", "schedule"],
    &["plan"],
    &["profile"],
    &["runtime"],
    &["buffer", "program"],
    &["job"],
    &["stream"],
    &["executor"],
    &["file", "interop"],
    &["testing"],
];

fn layer(folder: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&folder))
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let all = entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == "rs")).collect()
}

/// The word after each `crate::` outside comments and unit tests. It is empty for `crate::{`.
fn named(text: &str) -> impl Iterator<Item = &str> {
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let paths = lines.flat_map(|line| line.split("crate::").skip(1));
    paths.map(|path| path.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap())
}

#[test]
fn each_folder_names_only_lower_layers() {
    let (mut wrong, mut seen) = (Vec::new(), 0);
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let entry = entry.unwrap();
        let folder = entry.file_name().into_string().unwrap();
        // The tool is a crate of its own.
        if ["bin", "lib.rs"].contains(&folder.as_str()) {
            continue;
        }
        let own = layer(&folder).unwrap_or_else(|| panic!("`{folder}` is in no layer"));
        for path in sources(&entry.path()) {
            for other in named(&std::fs::read_to_string(&path).unwrap()) {
                seen += 1;
                // A name that is re-exported at the root is in no layer, as it would hide its folder.
                if other != folder && layer(other).is_none_or(|theirs| theirs >= own) {
                    wrong.push(format!("{path:?} names `crate::{other}`"));
                }
            }
        }
    }
    assert!(seen > 500 && wrong.is_empty(), "{wrong:#?}");
}
