//! Where NVIDIA's libraries are looked for.

use std::env;
use std::path::{Path, PathBuf};

/// Folders to search, in order. An empty path stands for the system loader's own search.
/// `OVERLANE_LIBRARY_PATH` replaces the whole list.
pub(super) fn folders() -> Vec<PathBuf> {
    if let Some(list) = env::var_os("OVERLANE_LIBRARY_PATH") {
        return env::split_paths(&list).collect();
    }
    let variable = |name| env::var_os(name).map(PathBuf::from);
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
    let user = variable("HOME").map(|home| home.join(".local"));
    let pythons = [
        variable("VIRTUAL_ENV"),
        variable("CONDA_PREFIX"),
        user,
        Some("/usr/local".into()),
        Some("/usr".into()),
    ];
    for python in
        pythons.into_iter().flatten().flat_map(|prefix| entries(&prefix.join("lib"), "python3"))
    {
        for packages in ["site-packages/nvidia", "dist-packages/nvidia"] {
            folders.extend(
                entries(&python.join(packages), "").into_iter().map(|wheel| wheel.join("lib")),
            );
        }
    }
    folders
}

/// The entries of `folder` whose names start with `prefix`, sorted.
pub(super) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
