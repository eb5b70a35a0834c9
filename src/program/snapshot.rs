//! What a checkpoint yields, and the work that copies it out of the frame.

use std::sync::Arc;

use futures::channel::oneshot;

use super::run_state::RunState;
use crate::base::element::Element;
use crate::base::error::{Error, Result};
use crate::graph::{Access, View};
use crate::runtime::HostVec;
use crate::runtime::reactor::{Ending, Pace, Start, Work};

/// Copies of the views that a checkpoint names, as they were at that point of a run.
#[derive(Clone, Debug)]
pub struct Snapshot(Arc<[(Access, HostVec<u8>)]>);

impl Snapshot {
    /// The elements of one of the checkpoint's views. A 2-D region comes row after row.
    ///
    /// # Errors
    /// If the checkpoint does not name this view.
    pub fn get<T: Element>(&self, view: impl Into<View<T>>) -> Result<Vec<T>> {
        let wanted = view.into().read();
        let found = self
            .0
            .iter()
            .find(|(access, _)| access.names_same_bytes(&wanted) && wanted.error.is_none());
        let (_, bytes) =
            found.ok_or_else(|| Error::invalid("the checkpoint does not name this view"))?;
        Ok(bytemuck::pod_collect_to_vec(&bytes.elements))
    }
}

/// Follows a checkpoint's downloads, and sends copies of their bytes to whoever awaits the checkpoint.
pub(super) struct TakeSnapshot {
    pub run_state: Arc<RunState>,
    pub segment: usize,
    pub sender: Option<oneshot::Sender<Result<Snapshot>>>,
}

impl Work for TakeSnapshot {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.sender.as_ref().is_none_or(oneshot::Sender::is_canceled))
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        if !self.run_state.may_show(start, self.segment)? {
            return Ok(());
        }
        self.run_state.mark_reading(self.segment)?;
        let Some(sender) = self.sender.take_if(|sender| !sender.is_canceled()) else {
            return Ok(());
        };
        let accesses = &self.run_state.program.first_op(self.segment).accesses;
        let (views, copies) = accesses.split_at(accesses.len() / 2);
        let program = &self.run_state.program;
        let owner = format!("checkpoints of {}", program.plan.0.graph.name()).into();
        let take = |(view, copy): (&Access, &Access)| {
            let rect = self.run_state.resolver().rect(copy);
            let start = std::ptr::with_exposed_provenance::<u8>(rect.start as usize);
            // SAFETY: the checkpoint's downloads have ended, no other op names this hidden buffer,
            // and the run holds the frame.
            let bytes = unsafe { std::slice::from_raw_parts(start, rect.bytes as usize) };
            let mut taken = program.runtime.host_vec(&owner, bytes.len())?;
            taken.elements.copy_from_slice(bytes);
            Ok((view.clone(), taken))
        };
        _ = sender.send(views.iter().zip(copies).map(take).collect::<Result<_>>().map(Snapshot));
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        if let (Some(sender), Err(error)) = (self.sender, ending.first_error.result()) {
            _ = sender.send(Err(error));
        }
        self.run_state.submission_ended(Some(self.segment), &mut ending);
    }
}
