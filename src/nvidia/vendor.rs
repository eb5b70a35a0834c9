//! Loads NVIDIA's libraries on first use, and finds their functions.

use std::sync::OnceLock;

use super::driver;
use super::libraries::{self, Found};
use crate::base::error::{Error, ErrorKind, Result};

/// A major version of a library, and the oldest major version of CUDA whose driver can run it.
pub(crate) struct Major {
    pub version: u32,
    pub cuda: u32,
}

/// Why a library that has loaded will not do, if it will not.
pub(crate) type Objection = fn(&libloading::Library) -> Option<&'static str>;

/// A library that is loaded at run time, and never unloaded.
pub(crate) struct SharedLibrary {
    /// NVIDIA's name for it.
    pub name: &'static str,
    /// As in `lib{stem}.so`.
    stem: &'static str,
    /// The newest first.
    majors: &'static [Major],
    /// How to get it for CUDA 12, and for CUDA 13.
    remedies: [&'static str; 2],
    objection: Option<Objection>,
    loaded: OnceLock<Result<libloading::Library>>,
}

impl SharedLibrary {
    pub const fn new(
        name: &'static str,
        stem: &'static str,
        majors: &'static [Major],
        remedies: [&'static str; 2],
        objection: Option<Objection>,
    ) -> Self {
        Self { name, stem, majors, remedies, objection, loaded: OnceLock::new() }
    }

    /// How to get one that suits the driver and the cards.
    pub fn remedy(&self) -> &'static str {
        driver::suitable_remedy(self.remedies)
    }

    /// The first copy of the newest version that can run here. With no driver, any version can.
    /// The error says what is wrong with the first that is installed, if any is.
    pub fn find(&self) -> Result<Found, Option<String>> {
        let (toolkit, mut first_problem) = (driver::newest_toolkit(), None);
        let mut majors = Vec::from_iter(self.majors);
        let is_too_new = |major: &Major| toolkit.is_some_and(|cuda| cuda < major.cuda);
        // Merely looking for a library may load it.
        majors.sort_by_key(|major| is_too_new(major));
        for major in majors {
            for found in libraries::installed(self.stem, major.version) {
                let problem = match self.objection {
                    _ if is_too_new(major) => Some(format!(
                        "is for CUDA {}, which this driver or card cannot run",
                        major.cuda
                    )),
                    Some(objection) => match open(&found) {
                        Ok(library) => objection(Box::leak(Box::new(library))).map(str::to_owned),
                        Err(problem) => Some(problem),
                    },
                    None => None,
                };
                let Some(problem) = problem else { return Ok(found) };
                first_problem.get_or_insert(self.describe(&found, &problem));
            }
        }
        Err(first_problem)
    }

    fn describe(&self, found: &Found, problem: &str) -> String {
        format!("{} at {:?} {problem}", self.name, found.file)
    }

    /// Blocks the first time.
    pub fn load(&self) -> Result<&libloading::Library> {
        let load = || {
            let found =
                self.find().map_err(|it| it.unwrap_or(format!("{} was not found", self.name)))?;
            open(&found).map_err(|problem| self.describe(&found, &problem))
        };
        let loaded = self.loaded.get_or_init(|| load().map_err(|what| self.unavailable(what)));
        loaded.as_ref().map_err(Error::clone)
    }

    /// # Safety
    /// `F` is the function's type.
    pub unsafe fn function<F: Copy>(&'static self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and a static library outlives the pointer.
        let found = unsafe { self.load()?.get::<F>(name) };
        found
            .map(|symbol| *symbol)
            .map_err(|_| self.unavailable(format!("this {} has no {name}", self.name)))
    }

    pub fn unavailable(&self, what: String) -> Error {
        ErrorKind::Unavailable { what, remedy: self.remedy() }.into()
    }
}

fn open(found: &Found) -> Result<libloading::Library, String> {
    // SAFETY: NVIDIA's libraries run only their own initialisers, and no caller unloads one.
    unsafe { libloading::Library::new(&found.file) }
        .map_err(|error| format!("could not be loaded: {error}"))
}
