//! Records a closure that allocates temporaries, with those moved into its workspace.
//!
//! Under capture `cuMemAllocAsync` makes a node, and gives an address that has no memory yet. A graph with
//! such nodes takes its memory from the driver, outside any plan, and cannot be part of a loop. So its other
//! nodes are copied to a new graph, with each address of a temporary replaced.

mod relocate;
mod steps;

use relocate::Relocation;
use steps::Step;

use super::Gpu;
use super::capture::{OwnedGraph, warn_not_captured};
use super::upload::SideStream;
use crate::base::bytes::Bytes;
use crate::base::error::{Error, FirstError, Result};
use crate::base::lock::{Mutex, MutexGuard, rank};
use crate::graph::RawCode;
use crate::kernel::Value;
use crate::nvidia::call::cu_get;

/// Such closures may share a stream of their own, which belongs to one capture from its start to its end.
static TURN: Mutex<(), { rank::CAPTURE }> = Mutex::new(());

/// Lets a closure be called, unless a capture has shown that it breaks its promises.
pub(super) fn take_turn(refusal: &FirstError) -> Result<MutexGuard<'static, ()>> {
    refusal.result().map(|()| TURN.lock())
}

/// The closure's work as a chain of nodes, or `None` if it must stay on streams. The context is current.
pub(super) fn capture(
    gpu: &std::sync::Arc<Gpu>,
    code: &RawCode,
    values: &[Value],
) -> Result<Option<cudarc::driver::sys::CUgraph>> {
    let (stream, refusal) =
        (SideStream::take(gpu)?, code.temporaries.as_ref().expect("it has some"));
    let Ok(turn) = take_turn(refusal) else { return Ok(None) };
    let once = || {
        gpu.context.capture_on(stream.raw, code.libraries(), |it| gpu.call_raw(it, code, values))
    };
    // Two graphs never have the same addresses, which tells an address from a number that looks like one.
    let both = match once()? {
        Ok(first) => once()?.map(|second| (first, second.0)),
        Err(error) => Err(error),
    };
    drop(turn);
    let Ok(((first, deliveries), second)) = both.inspect_err(warn_not_captured) else {
        return Ok(None);
    };
    let relocated = || {
        let (mut steps, others) = (Step::all_of(&first)?, Step::all_of(&second)?);
        let relocation = Relocation::new(&steps, &others, &deliveries)?;
        let (start, room) = code.split(values).1.unwrap_or_default();
        if relocation.bytes > room {
            let (needed, room) = (relocation.bytes, Bytes(room));
            return Err(Error::invalid(format!(
                "its temporaries take {} ({needed} bytes), and it has declared {room}",
                Bytes(needed)
            )));
        }
        relocation.apply(&mut steps, &others, start)?;
        // SAFETY: a context is current.
        let graph = OwnedGraph(unsafe { cu_get!(cuGraphCreate(0)) }?);
        // SAFETY: both graphs are ours, and each address is now the run's, or one that the closure owns.
        steps.iter_mut().try_fold(None, |last, step| unsafe { step.add_to(gpu, &graph, last) })?;
        Ok(graph.leak())
    };
    // On streams the closure would work, but slowly, and with memory that no plan has counted.
    Ok(relocated().map_err(|error| refusal.fail(error)).ok())
}
