//! Finds the files that a kernel's source may include, so that no cache serves code that was compiled
//! from an older header. NVRTC does not say which files it has read.
//!
//! Every `#include` counts, whatever its `#if`, and every folder that has the file. The toolkit's own
//! headers are not read: the disk cache goes by their folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use hmac_sha256::Hash as Sha256;

use super::tokens::{is_blank, tokens};
use crate::kernel::{Code, Source};

const INCLUDE_PATH: [&str; 2] = ["--include-path", "-I"];

/// What a module's code depends on, beyond the module itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Headers {
    /// No file can change it.
    InMemory,
    /// The hash of the paths and the contents of the files.
    OnDisk([u8; 32]),
    /// It includes a file that a macro names, so it must be compiled to know.
    #[default]
    Unknown,
}

impl Headers {
    /// Reads the files.
    pub fn of(module: &Source) -> Self {
        let Code::Cuda(source) = &*module.code else { return Self::InMemory };
        Self::find(module, source, &mut BTreeSet::new()).unwrap_or(Self::Unknown)
    }

    /// Tells whether an `#include` of a name may mean one of the user's files. Reads the files.
    pub fn on_disk(module: &Source) -> impl Fn(&str) -> bool {
        let mut found = BTreeSet::new();
        if let Code::Cuda(source) = &*module.code {
            Self::find(module, source, &mut found);
        }
        let folders = option_values(module, INCLUDE_PATH).unwrap_or_default();
        move |name| {
            found.contains(Path::new(name)) || folders.iter().any(|it| it.join(name).is_file())
        }
    }

    /// Whether code that was compiled with these serves for `now`.
    pub fn is_unchanged(self, now: Self) -> bool {
        self == now && now != Self::Unknown
    }

    /// Adds to `found` each name that leads to a file.
    fn find(module: &Source, source: &str, found: &mut BTreeSet<PathBuf>) -> Option<Self> {
        let folders = option_values(module, INCLUDE_PATH)?;
        let mut names = option_values(module, ["--pre-include", "-include"])?;
        for text in module.headers.iter().map(|header| &*header.1).chain([source]) {
            names.extend(included(text)?);
        }
        let is_outside = |name: &PathBuf| name.has_root() || name.starts_with(".");
        if folders.is_empty()
            && !names.iter().any(|name| is_outside(name) || name.starts_with(".."))
        {
            return Some(Self::InMemory);
        }
        let mut candidates = |name: &Path, beside: &Path| {
            let folders = folders.iter().map(PathBuf::as_path).chain([beside]);
            let paths =
                Vec::from_iter(folders.filter_map(|folder| folder.join(name).canonicalize().ok()));
            // The working folder is searched only for a name such as `./a.h`, which no stand-in has.
            if beside != Path::new("") && paths.iter().any(|path| path.is_file()) {
                found.insert(name.to_owned());
            }
            paths
        };
        let mut left =
            Vec::from_iter(names.iter().flat_map(|name| candidates(name, Path::new(""))));
        let (mut hash, mut seen) = (Sha256::new(), BTreeSet::new());
        while let Some(path) = left.pop() {
            if !path.is_file() || !seen.insert(path.clone()) {
                continue;
            }
            let bytes = std::fs::read(&path).ok()?;
            hash.update(Sha256::hash(path.as_os_str().as_encoded_bytes()));
            hash.update(Sha256::hash(&bytes));
            for name in included(&String::from_utf8_lossy(&bytes))? {
                left.extend(candidates(&name, path.parent()?));
            }
        }
        Some(Self::OnDisk(hash.finalize()))
    }
}

/// `None` if a value is not in the option's own string.
fn option_values(module: &Source, spellings: [&str; 2]) -> Option<Vec<PathBuf>> {
    let options = module.options.iter().map(|option| option.trim());
    let values =
        options.filter_map(|option| spellings.iter().find_map(|it| option.strip_prefix(it)));
    let values = values.map(|value| value.trim_start_matches([' ', '=']).trim_matches('"'));
    values.map(|value| (!value.is_empty()).then(|| value.into())).collect()
}

/// The names in its `#include`s and `__has_include`s, or `None` if one is a macro.
fn included(text: &str) -> Option<Vec<PathBuf>> {
    let mut tokens = tokens(text).filter(|token| !is_blank(token));
    let (mut names, mut previous) = (Vec::new(), "");
    while let Some(token) = tokens.next() {
        let is_include = match token {
            "include" | "include_next" => previous == "#",
            "__has_include" => tokens.next() == Some("("),
            _ => false,
        };
        if is_include {
            names.push(match tokens.next()? {
                "<" => String::from_iter(tokens.by_ref().take_while(|&it| it != ">")).into(),
                quoted => quoted.strip_prefix('"')?.strip_suffix('"')?.into(),
            });
        }
        previous = token;
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Kernel;

    #[test]
    fn every_way_to_name_a_file_is_followed() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().display();
        std::fs::create_dir(root.path().join("sub")).unwrap();
        std::fs::write(root.path().join("sub/outer.h"), "# /**/ include \"../inner.h\"").unwrap();
        let kernel = |source: String| Kernel::cuda("k", source);
        let kernels = [
            kernel(format!("#include \"{folder}/inner.h\"")),
            kernel(format!("\u{feff}#include \\\r\n <{folder}/sub/outer.h>\r\n")),
            kernel("#include <sub/outer.h>".into()).option(format!("-I{folder}")),
            kernel("#if __has_include(\"inner.h\")".into())
                .option(format!("--include-path={folder}")),
            kernel(String::new()).option(format!("--pre-include={folder}/inner.h")),
            kernel("#include \"own.h\"".into())
                .header("own.h", format!("#include <{folder}/inner.h>")),
        ];
        let mut before = kernels.each_ref().map(|it| Headers::of(it.source()));
        for text in ["#define A 1", "#define A 2"] {
            std::fs::write(root.path().join("inner.h"), text).unwrap();
            for (kernel, before) in kernels.iter().zip(&mut before) {
                let now = Headers::of(kernel.source());
                assert!(
                    !before.is_unchanged(now) && now.is_unchanged(Headers::of(kernel.source()))
                );
                *before = now;
            }
        }
    }

    #[test]
    fn a_macro_is_unknown_and_the_toolkit_counts_as_fixed() {
        let of = |source: &'static str| Headers::of(Kernel::cuda("k", source).source());
        assert_eq!(of("#include NAME"), Headers::Unknown);
        assert_eq!(of("#include <cuda_fp16.h>\n// #include NAME"), Headers::InMemory);
    }
}
