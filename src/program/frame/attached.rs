//! Ordinary memory that a frame's runs take an input from, or put an output into.

use std::any::{Any, type_name};
use std::sync::Arc;

use super::{Frame, MAX_BYTES_ZEROED_INLINE};
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Failed, Result};
use crate::base::host_data::{HostData, HostDataMut, describe};
use crate::graph::usage::Usage;
use crate::graph::{Buffer, Key};

type Data = dyn Any + Send + Sync;

/// Ordinary memory of any type.
pub(crate) type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

pub(super) struct Attached {
    /// The host side of the buffer.
    buffer: Key,
    data: Box<Data>,
    type_name: &'static str,
    bytes: Bytes,
}

/// Gets the bytes of the data, whose type it knows.
#[derive(Clone, Copy)]
enum Bytes {
    Source(fn(&Data) -> &[u8]),
    Target(fn(&mut Data) -> &mut [u8]),
}

impl Frame {
    /// Has this frame's runs take an input or a host buffer from ordinary memory, which is copied into the
    /// frame off the caller's thread. It takes the place of an earlier source, and of what is written to the
    /// buffer's slice.
    ///
    /// A run is refused unless `data` has as many elements as the buffer has with that run's lengths.
    /// [`take`](Self::take) gives it back.
    ///
    /// # Errors
    /// As for [`get`](Self::get), and if the buffer is an output or has a target. `data` comes back with the error.
    pub fn read_from<T: Element, D: HostData<T> + Sync>(
        &mut self,
        buffer: Buffer<T>,
        data: D,
    ) -> Result<(), Failed<D>> {
        self.attach(
            buffer,
            data,
            Bytes::Source(|data| data.downcast_ref().map_or(&[], D::raw_bytes)),
        )
    }

    /// Has this frame's runs copy an output or a host buffer to the start of ordinary memory, before they
    /// resolve. A failed run leaves that as it was. It takes the place of an earlier target.
    ///
    /// A run is refused if `data` could be too short. [`take`](Self::take) gives it back.
    ///
    /// # Errors
    /// As for [`get`](Self::get), and if the buffer is an input or has a source. `data` comes back with the error.
    pub fn write_to<T: Element, D: HostDataMut<T> + Sync>(
        &mut self,
        buffer: Buffer<T>,
        data: D,
    ) -> Result<(), Failed<D>> {
        let bytes = Bytes::Target(|data| data.downcast_mut().map_or(&mut [], D::raw_bytes_mut));
        self.attach(buffer, data, bytes)
    }

    /// Gives back the memory that [`read_from`](Self::read_from) or [`write_to`](Self::write_to) took.
    ///
    /// # Errors
    /// If the buffer has no such memory, or that is not a `D`. Nothing is lost then.
    pub fn take<D: 'static>(&mut self, buffer: Buffer<impl Element>) -> Result<D> {
        let key = buffer.host_side();
        let name = self.0.plan.graph.buffers.buffer(key)?.name.clone();
        let (name, wanted) = (&*name, type_name::<D>());
        let Some(at) = self.0.attached.iter().position(|it| it.buffer == key) else {
            return Err(Error::invalid(format!(
                "`{name}` has no memory from `read_from` or `write_to`"
            )));
        };
        let attached = self.0.attached.remove(at);
        attached.data.downcast().map(|data| *data).map_err(|data| {
            self.0.attached.insert(at, Attached { data, ..attached });
            Error::invalid(format!("`{name}` has a `{}`, and not a `{wanted}`", attached.type_name))
        })
    }

    /// Refuses memory that a run would ignore or wipe.
    /// Gives a buffer all its bytes: now if they are few, and otherwise when the run starts.
    pub(crate) fn fill_from(&mut self, buffer: Key, data: &SharedBytes) -> Result<()> {
        let (len, from) = (self.visible_bytes(buffer)?, (**data).as_ref());
        if len <= MAX_BYTES_ZEROED_INLINE && from.len() as u64 == len {
            // SAFETY: `&mut self` excludes every other use of the frame's bytes, and these are only written.
            unsafe {
                self.pointer(buffer.index(), 0..len)
                    .cast::<u8>()
                    .copy_from_nonoverlapping(from.as_ptr(), from.len())
            };
            self.note_defined(buffer.index(), len);
        } else {
            let bytes = Bytes::Source(|data| {
                data.downcast_ref::<SharedBytes>().map_or(&[], |it| (**it).as_ref())
            });
            self.0.attached.push(Attached {
                buffer,
                data: Box::new(data.clone()),
                type_name: "job",
                bytes,
            });
        }
        Ok(())
    }

    fn ensure_suits(&self, buffer: Key, bytes: Bytes) -> Result<()> {
        self.visible_bytes(buffer)?;
        let is_source = |bytes| matches!(bytes, Bytes::Source(_));
        let mut others = self.0.attached.iter().filter(|it| it.buffer == buffer);
        let problem = match (is_source(bytes), self.0.plan.usage[buffer.index()]) {
            (true, Usage { written: true, reads_old: false, .. }) => "is a result; use `write_to`",
            (false, Usage { written: false, .. }) => "is never written by a run; use `read_from`",
            (source, _) if others.any(|it| is_source(it.bytes) != source) => {
                "can have only one of `read_from` and `write_to` at a time; `take` the other first"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!(
            "`{}` {problem}",
            &*self.0.plan.graph.buffers.list[buffer.index()].name
        )))
    }

    fn attach<T, D: Send + Sync + 'static>(
        &mut self,
        buffer: Buffer<T>,
        data: D,
        bytes: Bytes,
    ) -> Result<(), Failed<D>> {
        let buffer = buffer.host_side();
        if let Err(error) = self.ensure_suits(buffer, bytes) {
            return Err(Failed::new(error, Some(data)));
        }
        self.0.attached.retain(|old| old.buffer != buffer);
        self.0.attached.push(Attached {
            buffer,
            data: Box::new(data),
            type_name: type_name::<D>(),
            bytes,
        });
        Ok(())
    }

    pub(in crate::program) fn has_sources(&self) -> bool {
        self.0.attached.iter().any(|it| matches!(it.bytes, Bytes::Source(_)))
    }

    pub(in crate::program) fn has_targets(&self) -> bool {
        self.0.attached.iter().any(|it| matches!(it.bytes, Bytes::Target(_)))
    }

    /// The most bytes that a buffer can have in a run that has yet to start.
    fn bytes_in_run(&self, buffer: Key) -> usize {
        let info = &self.0.plan.graph.buffers.list[buffer.index()];
        let len = info.len.at(&|it| if it.is_on_device { it.max } else { self.length(it) });
        (len * info.element.size) as usize
    }

    /// Refuses memory whose size does not suit the frame's lengths.
    pub(in crate::program) fn check_attached(&mut self) -> Result<()> {
        for at in 0..self.0.attached.len() {
            let (buffer, needed) =
                (self.0.attached[at].buffer, self.bytes_in_run(self.0.attached[at].buffer));
            let Attached { data, bytes, .. } = &mut self.0.attached[at];
            let (given, fits) = match *bytes {
                Bytes::Source(bytes) => (bytes(&**data).len(), bytes(&**data).len() == needed),
                Bytes::Target(bytes) => {
                    (bytes(&mut **data).len(), bytes(&mut **data).len() >= needed)
                }
            };
            if !fits {
                let info = &self.0.plan.graph.buffers.list[buffer.index()];
                let [given, needed] =
                    [given, needed].map(|it| describe(it, info.element.size as usize));
                let first = format!("{needed} of `{}` in this run", &*info.name);
                return Err(ErrorKind::ShapeMismatch {
                    first,
                    second: format!("memory with {given}"),
                }
                .into());
            }
        }
        Ok(())
    }

    /// Copies each source into the frame. Blocks.
    pub(in crate::program) fn copy_in(&mut self) {
        for at in 0..self.0.attached.len() {
            let Attached { buffer, ref data, bytes: Bytes::Source(bytes), .. } =
                self.0.attached[at]
            else {
                continue;
            };
            let len = self.bytes_in_run(buffer);
            // SAFETY: `&mut self` excludes every other use of the frame's bytes, and these are only written.
            let to = unsafe { &mut *self.pointer(buffer.index(), 0..len as u64) };
            self.0.devices[0].copiers.copy(&bytes(&**data)[..len], to);
            self.note_defined(buffer.index(), len as u64);
        }
    }

    /// Copies each buffer that has a target into that. Blocks.
    pub(in crate::program) fn copy_out(&mut self) -> Result<()> {
        let runtime = self.0.devices[0].clone();
        for at in 0..self.0.attached.len() {
            let Attached { buffer, bytes: Bytes::Target(bytes), .. } = self.0.attached[at] else {
                continue;
            };
            let from: *const [u8] = self.bytes_of(buffer)?;
            let to = &mut bytes(&mut *self.0.attached[at].data)[..from.len()];
            // SAFETY: the frame's bytes are no part of `attached`, which is all that has been borrowed since.
            runtime.copiers.copy(unsafe { &*from }, to);
        }
        Ok(())
    }
}
