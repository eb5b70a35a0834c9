//! Where NVIDIA's libraries are looked for, and which of them are there.

use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

/// A library that is installed.
pub(crate) struct Found {
    pub path: Option<PathBuf>,
    pub version: Option<String>,
}

/// CUDA 13 has it under a new name.
pub(crate) fn nvtx() -> Option<Found> {
    find("nvtx3interop", &[1]).or_else(|| find("nvToolsExt", &[1]))
}

/// Looks for a library such as `cublas`, in the first of these major versions that is installed.
/// Loading one can take seconds, so only those that the system's loader finds are loaded.
pub(crate) fn find(stem: &str, majors: &[u32]) -> Option<Found> {
    let folders = folders();
    majors.iter().find_map(|major| {
        let name = match cfg!(windows) {
            true => format!("{stem}64_{major}.dll"),
            false => format!("lib{stem}.so.{major}"),
        };
        let path = folders.iter().find_map(|folder| match folder.as_os_str().is_empty() {
            // SAFETY: NVIDIA's libraries run only their own initialisers, and it is never unloaded.
            true => unsafe { Library::new(&name) }.ok().map(|library| {
                std::mem::forget(library);
                loaded_from(&name)
            }),
            false => folder.join(&name).canonicalize().ok().map(Some),
        })?;
        // A toolkit's links lead to a file with the whole version in its name.
        let file = path.as_deref().and_then(|path| path.file_name()?.to_str());
        let version = file.and_then(|file| Some(file.split_once(".so.")?.1.to_owned()));
        Some(Found { version: version.or(Some(major.to_string())), path })
    })
}

/// The file of a loaded library whose name starts with `prefix`, where the system tells.
pub(crate) fn loaded_from(prefix: &str) -> Option<PathBuf> {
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
    for python in python_prefixes().flat_map(|prefix| entries(&prefix.join("lib"), "python3")) {
        for packages in ["site-packages/nvidia", "dist-packages/nvidia"] {
            folders.extend(
                entries(&python.join(packages), "").into_iter().map(|wheel| wheel.join("lib")),
            );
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
    let on_path = on_path.filter(|bin| bin.join("python3").exists());
    // What pyenv puts on the path is a script, far from the versions that it picks among.
    let pyenv = variable("PYENV_ROOT").or_else(|| home(".pyenv"));
    let pyenv = pyenv.into_iter().flat_map(|root| entries(&root.join("versions"), ""));
    let mut seen = HashSet::new();
    let prefixes: Vec<_> = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable))
        .chain(home(".local"))
        .chain(on_path.filter_map(|bin| Some(bin.parent()?.to_owned())))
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
