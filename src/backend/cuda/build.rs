//! Decides which compilations of a module give the kernels that are asked for. It needs no device.
//!
//! One compilation has all of a source's kernels but for instances of templates, which must be named.
//! Each instance that comes up later is compiled as a further *part*, with a cache entry of its own.
//! Parts do not share variables, so a module whose variables change must have just one.

use super::headers::Headers;
use super::includes::without_mark;
use super::names::{in_source, no_such_kernel};
use super::nvrtc::{Compiled, Job, c_string, failure};
use super::outline::Outline;
use super::{cache, image};
use crate::base::error::{Error, ErrorKind, Result};
use crate::kernel::{Code, Kernel, Source};

pub(crate) struct Build<'a> {
    pub source: &'a Source,
    pub headers: Headers,
    pub capability: (u32, u32),
    /// Whether kernels get `griddepcontrol.wait`.
    pub wants_pdl: bool,
}

impl Build<'_> {
    /// The module with these instances. Errors give `name`. Blocks.
    pub fn part(&self, name: &str, instances: &[&str]) -> Result<Compiled> {
        let source = self.source;
        let problem = match &*source.code {
            Code::Cuda(text) => {
                let job = Job { name, source, text, instances };
                return cache::compile(job, &self.headers, self.capability, self.wants_pdl);
            }
            _ if source.options.len() + source.headers.len() + source.instances.len() > 0 => {
                "options, headers and instances apply only to CUDA source"
            }
            Code::Ptx(ptx) => {
                let ptx = without_mark(ptx).trim_end_matches('\0');
                let image = c_string(name, ptx)?.into_bytes_with_nul();
                return Ok(Compiled { image, outline: Outline::of(ptx) });
            }
            Code::Cubin(bytes) if image::is_whole(bytes) => {
                return Ok(Compiled { image: bytes.to_vec(), outline: Outline::default() });
            }
            Code::Cubin(_) => "the bytes are not a whole cubin or fatbin",
        };
        Err(failure(name, problem.into()))
    }

    /// The symbol of a kernel, if this part is the place to look for it.
    pub fn symbol<'a>(&self, part: &'a Outline, kernel: &'a Kernel) -> Option<&'a str> {
        match *self.source.code {
            Code::Cuda(_) => part.symbol(kernel.entry()),
            _ => Some(kernel.entry()),
        }
    }

    /// The parts that `kernels` need besides those that are `loaded`. `taken` is a variable that the
    /// host has asked for, if there is one. Blocks.
    pub fn missing_parts(
        &self,
        kernels: &[&Kernel],
        loaded: &[&Outline],
        taken: Option<&str>,
    ) -> Result<Vec<Compiled>> {
        let (mut new, mut instances) = (Vec::<Compiled>::new(), Vec::new());
        for kernel in kernels {
            let is_instance =
                kernel.entry().contains('<') && matches!(*self.source.code, Code::Cuda(_));
            let has_own = !self.source.instances.is_empty();
            if loaded.is_empty() && new.is_empty() && (has_own || !is_instance) {
                new.push(self.part(kernel.name(), &[])?);
            }
            let mut parts = loaded.iter().copied().chain(new.iter().map(|it| &it.outline));
            let first = parts.clone().next();
            if parts.any(|part| self.symbol(part, kernel).is_some()) {
                continue;
            }
            let part =
                self.part(kernel.name(), &[kernel.entry()]).map_err(|error| match first {
                    Some(first) if !is_instance && is_unknown_name(&error) => no_such_kernel(
                        kernel,
                        first.kernels.keys().map(|it| in_source(it)).collect(),
                    ),
                    _ => error,
                })?;
            new.push(part);
            instances.push(kernel.entry());
        }
        let mut parts = loaded.iter().copied().chain(new.iter().map(|it| &it.outline));
        let shared = taken.or_else(|| parts.find_map(Outline::written_variable)).map(in_source);
        match (shared, instances.first()) {
            (Some(variable), Some(instance)) if !loaded.is_empty() => Err(failure(
                instance,
                format!(
                    "its source is loaded without it, and a second copy would not share `{variable}`; \
                     name it from the start, with `Module::instance`"
                ),
            )),
            (Some(_), Some(instance)) if new.len() > 1 => {
                Ok(vec![self.part(instance, &instances)?])
            }
            _ => Ok(new),
        }
    }
}

/// NVRTC reports on a name that it was asked for as if that were a line of this file.
fn is_unknown_name(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Compile { log, .. }
        if log.contains("__nv_name_map") && log.contains("is undefined"))
}
