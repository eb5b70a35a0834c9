//! Loads NVIDIA's libraries on first use, and finds their functions.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::driver;
use super::libraries::{self, Found};
use crate::base::error::{Error, ErrorKind, Result};

/// A major version of a library, and the oldest major version of CUDA whose driver can run it.
pub(crate) struct Major {
    pub version: u32,
    pub cuda: u32,
}

/// A library that is loaded at run time, and never unloaded.
pub(crate) struct SharedLibrary {
    /// NVIDIA's name for it.
    pub name: &'static str,
    /// As in `lib{stem}.so`.
    stem: &'static str,
    /// The newest first.
    majors: &'static [Major],
    /// How to get it.
    pub remedy: &'static str,
    loaded: OnceLock<Result<(libloading::Library, PathBuf)>>,
}

impl SharedLibrary {
    pub const fn new(
        name: &'static str,
        stem: &'static str,
        majors: &'static [Major],
        remedy: &'static str,
    ) -> Self {
        Self { name, stem, majors, remedy, loaded: OnceLock::new() }
    }

    /// The newest that is installed and that the driver can run. With no driver, any will do.
    pub fn find(&self) -> Option<Found> {
        let driver = driver::version();
        let usable = self.majors.iter().filter(|it| driver.is_none_or(|(cuda, _)| cuda >= it.cuda));
        libraries::find(self.stem, &Vec::from_iter(usable.map(|it| it.version)))
    }

    /// The library and its file. Blocks the first time.
    pub fn load(&self) -> Result<(&libloading::Library, &Path)> {
        let loaded =
            self.loaded.get_or_init(|| {
                let name = self.name;
                let path = self.find().and_then(|found| found.path);
                let path = path.ok_or_else(|| self.unavailable(format!("{name} was not found")))?;
                // SAFETY: NVIDIA's libraries run only their own initialisers, and it is never unloaded.
                match unsafe { libloading::Library::new(&path) } {
                    Ok(library) => Ok((library, path)),
                    Err(error) => Err(self
                        .unavailable(format!("{name} could not be loaded from {path:?}: {error}"))),
                }
            });
        loaded.as_ref().map(|(library, path)| (library, path.as_path())).map_err(Error::clone)
    }

    /// # Safety
    /// `F` is the function's type.
    pub unsafe fn function<F: Copy>(&'static self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and a static library outlives the pointer.
        let found = unsafe { self.load()?.0.get::<F>(name) };
        found
            .map(|symbol| *symbol)
            .map_err(|_| self.unavailable(format!("this {} has no {name}", self.name)))
    }

    pub fn unavailable(&self, what: String) -> Error {
        ErrorKind::Unavailable { what, remedy: self.remedy }.into()
    }
}
