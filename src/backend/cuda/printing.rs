//! Shows what kernels have printed.
//!
//! The driver copies their text out only when it is asked to wait for something, and completion is
//! seen here without that. A wait for an idle stream is enough, and takes about 20 µs with text to show.

use std::sync::OnceLock;

use cudarc::driver::sys;

use super::context::Context;
use crate::base::error::Result;
use crate::nvidia::call::{Handle, cu};

/// A stream that never has work. It is made when a module that may print is loaded.
#[derive(Default)]
pub(super) struct Printing(OnceLock<Handle<sys::CUstream>>);

impl Printing {
    /// Takes note of a module's image. The context is current.
    pub fn note(&self, context: &Context, image: &[u8]) -> Result<()> {
        // A fatbin may be compressed.
        let may_print =
            super::image::is_fatbin(image) || memchr::memmem::find(image, b"vprintf").is_some();
        if may_print && !self.is_possible() {
            _ = self.0.set(Handle(context.new_stream()?));
        }
        Ok(())
    }

    pub fn is_possible(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn flush(&self, context: &Context) -> Result<()> {
        let Some(stream) = self.0.get() else { return Ok(()) };
        let _current = context.enter()?;
        // SAFETY: the stream is the context's.
        unsafe { cu!(cuStreamSynchronize(stream.0)) }
    }
}
