//! Where NVIDIA's libraries are looked for, and which of them are there.

use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

/// A library that is installed.
pub(crate) struct Found {
    /// What to open: a path, or a bare name that the system's loader knows.
    pub file: PathBuf,
    pub version: String,
}

impl Found {
    pub fn path(&self) -> Option<PathBuf> {
        self.file.is_absolute().then(|| self.file.clone())
    }
}

/// CUDA 13 has it under a new name.
pub(crate) fn nvtx() -> Option<Found> {
    installed("nvtx3interop", 1).next().or_else(|| installed("nvToolsExt", 1).next())
}

/// Every copy of one major version of a library such as `cublas`.
pub(crate) fn installed(stem: &str, major: u32) -> impl Iterator<Item = Found> + use<> {
    match cfg!(windows) {
        true => named(format!("{stem}64_{major}.dll"), major),
        false => named(format!("lib{stem}.so.{major}"), major),
    }
}

/// Every file of this name, in the order of [`folders`]. Loading one can take seconds, so only one
/// that the system's loader finds is loaded.
pub(crate) fn named(name: String, major: u32) -> impl Iterator<Item = Found> {
    let files =
        folders().into_iter().filter_map(move |folder| match folder.as_os_str().is_empty() {
            // SAFETY: NVIDIA's libraries run only their own initialisers, and it is never unloaded.
            true => unsafe { Library::new(&name) }.ok().map(|library| {
                std::mem::forget(library);
                loaded_from(&name).unwrap_or_else(|| PathBuf::from(&name))
            }),
            false => folder.join(&name).canonicalize().ok(),
        });
    let mut seen = HashSet::new();
    files.filter(move |file| seen.insert(file.clone())).map(move |file| {
        // A toolkit's links lead to a file with the whole version in its name.
        let version = file.file_name().and_then(|name| name.to_str()?.split_once(".so."));
        Found { version: version.map_or(major.to_string(), |it| it.1.to_owned()), file }
    })
}

/// The file of a loaded library whose name starts with `prefix`, where the system tells.
fn loaded_from(prefix: &str) -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_it = |path: &&Path| path.file_name().is_some_and(|name| starts_with(name, prefix));
    paths.find(is_it).map(Path::to_owned)
}

fn starts_with(name: &std::ffi::OsStr, prefix: &str) -> bool {
    name.as_encoded_bytes().starts_with(prefix.as_bytes())
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Folders to search, in order. An empty path stands for the system loader's own search.
/// `OVERLANE_LIBRARY_PATH` replaces the whole list.
pub(crate) fn folders() -> Vec<PathBuf> {
    if let Some(list) = env::var_os("OVERLANE_LIBRARY_PATH") {
        return env::split_paths(&list).collect();
    }
    let mut folders = vec![PathBuf::new()];
    let toolkits = [
        variable("CUDA_HOME"),
        variable("CUDA_PATH"),
        Some("/usr/local/cuda".into()),
        variable("CONDA_PREFIX"),
    ];
    for toolkit in toolkits.into_iter().flatten() {
        folders.extend(["lib64", "lib", "bin", "bin/x64"].map(|folder| toolkit.join(folder)));
    }
    for prefix in python_prefixes() {
        let pythons =
            entries(&prefix.join("lib"), "python3").into_iter().chain([prefix.join("Lib")]);
        let packages = pythons.flat_map(|it| [it.join("site-packages"), it.join("dist-packages")]);
        for wheel in packages.flat_map(|it| entries(&it.join("nvidia"), "")) {
            // The last two are those of Windows.
            let inside = ["lib", "bin", "bin/x86_64"].map(|folder| wheel.join(folder));
            folders.extend(inside.into_iter().filter(|folder| folder.is_dir()));
        }
    }
    folders
}

/// Where Python may have put NVIDIA's wheels, the environment in use first.
fn python_prefixes() -> impl Iterator<Item = PathBuf> {
    let home = |folder| variable("HOME").map(|home| home.join(folder));
    let path = env::var_os("PATH").unwrap_or_default();
    // A relative entry would load code from wherever the process happens to run.
    let on_path = env::split_paths(&path).filter(|bin| bin.is_absolute());
    // On Windows, Python is at the top of its installation, and in `Scripts` of an environment.
    let on_path =
        on_path.filter(|bin| bin.join("python3").exists() || bin.join("python.exe").exists());
    let on_path =
        on_path.flat_map(|bin| Vec::from_iter(bin.ancestors().take(2).map(Path::to_owned)));
    // What pyenv puts on the path is a script, far from the versions that it picks among.
    let pyenv = variable("PYENV_ROOT").or_else(|| home(".pyenv"));
    let pyenv = pyenv.into_iter().flat_map(|root| entries(&root.join("versions"), ""));
    let mut seen = HashSet::new();
    let prefixes: Vec<_> = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable))
        .chain(home(".local"))
        .chain(on_path)
        .chain(pyenv)
        .chain(["/usr/local", "/usr"].map(PathBuf::from))
        .collect();
    prefixes.into_iter().filter(move |prefix| seen.insert(prefix.clone()))
}

/// The entries of `folder` whose names start with `prefix`, sorted.
pub(crate) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let named = all.filter(|entry| starts_with(&entry.file_name(), prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
