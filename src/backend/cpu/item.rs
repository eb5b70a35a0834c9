//! The items in a stream of the CPU or the simulator, and how each is carried out.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::lock::{Condvar, Mutex};
use crossbeam_utils::sync::Unparker;

use crate::backend::{Command, StreamId, Timer, host_nanos};
use crate::base::error::{Error, ErrorKind, FirstError, Label, Result};
use crate::kernel::{HostCode, Kernel};

/// The CPU's event: one stream sets it, and others wait for it.
#[derive(Default)]
pub(crate) struct Flag(Mutex<bool>, Condvar);

impl Flag {
    fn wait(&self) {
        self.1.wait_while(&mut self.0.lock(), |is_set| !*is_set);
    }
}

/// The CPU's timer, which is enqueued only once.
#[derive(Default)]
pub(super) struct HostTimer(AtomicU64);

impl HostTimer {
    fn of(timer: &dyn Timer) -> &AtomicU64 {
        // SAFETY: this back end has no other timers, and `raw` is the address of the atomic.
        unsafe { &*std::ptr::with_exposed_provenance(timer.raw()) }
    }
}

impl Timer for HostTimer {
    fn raw(&self) -> usize {
        std::ptr::from_ref(&self.0).expose_provenance()
    }

    fn is_reached(&self) -> bool {
        self.0.load(Ordering::Acquire) > 0
    }

    fn micros_since(&self, other: &dyn Timer) -> Result<f64> {
        let [ours, theirs] = [&self.0, Self::of(other)].map(|it| it.load(Ordering::Acquire) as i64);
        Ok((ours - theirs) as f64 / 1e3)
    }
}

#[expect(clippy::large_enum_variant, reason = "most items are commands")]
pub(crate) enum Item {
    Run(Command, Label, Arc<FirstError>),
    /// A node of a recording, whose command is known only when its turn comes.
    #[cfg(feature = "testing")]
    RunLate(Box<dyn FnOnce() -> Command + Send>, Label, Arc<FirstError>),
    Set(Arc<Flag>),
    Wait(Arc<Flag>),
    Signal(Arc<AtomicU64>, u64, Option<Unparker>),
}

impl Item {
    #[cfg(feature = "testing")]
    pub fn would_block(&self) -> bool {
        matches!(self, Self::Wait(flag) if !*flag.0.lock())
    }

    /// Consumes the item, so that it holds nothing once a later signal is seen.
    pub fn perform(self) {
        match self {
            // If this rank only skipped it, the other ranks would pair it with this rank's next collective.
            Self::Run(Command::Collective(link, _), _, first_error) if first_error.has_failed() => {
                link.abort_after(first_error.result())
            }
            Self::Run(_, _, first_error) if first_error.has_failed() => {}
            Self::Run(command, op, first_error) => {
                // SAFETY: the caller of `enqueue` keeps the command's memory for the device until a later
                // signal, and the plan orders all other uses of it.
                first_error.note(unsafe { execute(&command) }.map_err(|error| error.in_op(&op)));
            }
            #[cfg(feature = "testing")]
            Self::RunLate(command, op, first_error) => {
                let command = Some(command()).filter(|command| !command.is_empty());
                command
                    .into_iter()
                    .for_each(|it| Self::Run(it, op.clone(), first_error.clone()).perform());
            }
            Self::Set(flag) => {
                *flag.0.lock() = true;
                flag.1.notify_all();
            }
            Self::Wait(flag) => flag.wait(),
            Self::Signal(counter, value, watcher) => {
                counter.store(value, Ordering::Release);
                watcher.inspect(|watcher| watcher.unpark());
            }
        }
    }
}

pub(super) fn twin<'a>(
    code: Option<&'a HostCode>,
    kernel: Option<&Kernel>,
) -> Result<&'a HostCode> {
    code.ok_or_else(|| {
        let owner = kernel
            .map_or("the raw call".to_owned(), |kernel| format!("kernel `{}`", kernel.name()));
        let what = format!("{owner} has no twin, and this executor runs on the CPU");
        ErrorKind::Unavailable { what, remedy: "give it one with `twin`, or run on a GPU" }.into()
    })
}

/// # Safety
/// The command's memory is valid and no other thread uses it in conflict, and what it writes overlaps nothing else that it names.
unsafe fn execute(command: &Command) -> Result<()> {
    let pointer = |address: u64| with_exposed_provenance_mut::<u8>(address as usize);
    match command {
        Command::Nothing | Command::Report { .. } => {}
        Command::Copy { from, to, .. } => {
            for row in 0..to.rows {
                let (source, target) = (from.start + row * from.pitch, to.start + row * to.pitch);
                // SAFETY: the caller vouches that both rows are valid, and do not overlap.
                unsafe {
                    pointer(target).copy_from_nonoverlapping(pointer(source), to.bytes as usize)
                };
            }
        }
        Command::Copies(copies) => {
            // Backwards, so that tests notice copies that were merged although their order matters.
            for copy in copies.iter().rev() {
                // SAFETY: the caller vouches that both sides are valid, and do not overlap.
                unsafe {
                    pointer(copy.to)
                        .copy_from_nonoverlapping(pointer(copy.from), copy.bytes as usize)
                };
            }
        }
        Command::Stamp { at, .. } => {
            // SAFETY: the caller vouches for the address, which is only ever used as an atomic.
            unsafe { AtomicU64::from_ptr(pointer(*at).cast()) }
                .store(host_nanos(), Ordering::Release);
        }
        Command::Time(timer) => HostTimer::of(&**timer).store(host_nanos(), Ordering::Release),
        // SAFETY: the caller vouches for both sides, and the ranks agreed on the order at load.
        Command::Collective(link, exchange) => unsafe { link.issue(StreamId(0), exchange) }?,
        Command::Loop(_) | Command::Update(_) => {
            return Err(Error::invalid("a stream cannot take this command"));
        }
        Command::Fill { to, pattern, .. } => {
            // SAFETY: the caller vouches that these bytes are valid, and that only this command uses them.
            let bytes =
                unsafe { std::slice::from_raw_parts_mut(pointer(to.start), to.bytes as usize) };
            let (words, rest) = bytes.as_chunks_mut::<4>();
            words.fill(pattern.to_ne_bytes());
            rest.copy_from_slice(&pattern.to_ne_bytes()[..rest.len()]);
        }
        // SAFETY: the caller vouches for the memory in `values`, from which the twin's slices are made.
        Command::Launch { kernel, values, .. } => unsafe {
            twin(kernel.host_code(), Some(kernel))?.call(values)?
        },
        // SAFETY: the caller vouches for the memory in `values`, from which the twin's slices are made.
        Command::Raw { code, values } => unsafe {
            twin(code.twin.as_ref(), None)?.call(code.split(values).0)?
        },
    }
    Ok(())
}
