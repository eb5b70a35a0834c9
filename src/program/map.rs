//! Runs a program once for each item of a stream, with the runs' copies overlapped.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::channel::mpsc;
use futures::future::{Shared, try_join_all};
use futures::stream::{self, Stream, StreamExt};

use super::bindings::Bindings;
use super::frame::Frame;
use super::{Program, Run};
use crate::base::device::Space;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::pending::Pending;
use crate::graph::{Body, Op};

/// One run's upload, another's kernels and a third's download can go on at once.
const OVERLAPPED_RUNS: usize = 3;
/// The copies of a smaller item take less time than its launch.
const MIN_OVERLAPPED_BYTES: u64 = 1 << 20;
/// Overlapping is for an arena of no more than this share of the device's memory.
const MAX_ARENA_SHARE: u64 = 16;

/// More loads of a plan that has one run in flight. They share its arena, so they need no memory until
/// they run beside it, and without room they simply take turns.
#[derive(Default)]
pub(super) struct Siblings(OnceLock<Shared<Pending<Vec<Program>>>>);

impl Siblings {
    pub fn are_wanted(&self) -> bool {
        self.0.get().is_some()
    }
}

/// The results of a `map` that have not been collected. Their frames can make room for the next item's.
struct Uncollected {
    count: usize,
    collected: mpsc::UnboundedReceiver<()>,
}

impl Uncollected {
    /// A frame for one more result. It fails for want of room only once all others have been collected.
    async fn frame(&mut self, program: &Program) -> Result<Frame> {
        loop {
            while let Some(Some(())) = self.collected.next().now_or_never() {
                self.count -= 1;
            }
            let frame = program.lazy_frame().await;
            let lacks_room = frame.as_ref().is_err_and(|it| {
                matches!(it.kind(), ErrorKind::OverBudget { .. } | ErrorKind::OutOfMemory { .. })
            });
            if !lacks_room || self.count == 0 {
                self.count += 1;
                return frame;
            }
            self.collected.next().await;
            self.count -= 1;
        }
    }
}

impl Program {
    /// Runs once for each of `inputs`, and yields the results in their order.
    ///
    /// `fill` puts an input into a frame of zeros, and what it returns comes out beside that frame. An error
    /// fails that one input. An item costs by its own size, whatever the bounds of its lengths. Give large
    /// items to [`Frame::read_from`], which copies them on other threads.
    ///
    /// No more than `in_flight + 1` inputs are taken ahead of the results that have been collected. If the
    /// plan sets neither `in_flight` nor a budget, up to three runs with items of 1 MiB or more overlap, each
    /// with an arena while there is room, and up to four inputs are taken ahead. An input that finds no room
    /// for its frame waits until the results before it have been collected.
    pub fn map<S, F, Tag, E>(
        &self,
        inputs: S,
        fill: F,
    ) -> impl Stream<Item = Result<(Tag, Frame), E>> + Send + Unpin + use<S, F, Tag, E>
    where
        S: Stream<Item: Send> + Send,
        F: FnMut(S::Item, &mut Frame) -> Result<Tag, E> + Send,
        Tag: Send,
        E: From<Error> + Send,
    {
        let may_overlap = self.may_overlap();
        let (on_collected, collected) = mpsc::unbounded();
        let started = stream::unfold(
            (Box::pin(inputs.enumerate()), fill, self.clone(), Uncollected { count: 0, collected }),
            move |(mut inputs, mut fill, program, mut uncollected)| async move {
                let (nth, input) = inputs.next().await?;
                let (owner, frame) = (&program.0, uncollected.frame(&program).await);
                let started = frame.map_err(E::from).and_then(|mut frame| {
                    let tag = fill(input, &mut frame)?;
                    let overlaps =
                        may_overlap && frame.bytes_used(&owner.frame_uses) >= MIN_OVERLAPPED_BYTES;
                    let sibling =
                        overlaps.then(|| program.sibling(nth % OVERLAPPED_RUNS)).flatten();
                    Ok((tag, sibling.as_ref().unwrap_or(&program).run(frame)))
                });
                Some((started, (inputs, fill, program, uncollected)))
            },
        );
        let results = started.map(async |started: Result<(Tag, Run), E>| {
            let (tag, run) = started?;
            Ok((tag, run.await.map_err(Error::from)?))
        });
        let in_flight = if may_overlap { OVERLAPPED_RUNS } else { self.0.plan.0.options.in_flight };
        Box::pin(
            results.buffered(in_flight + 1).inspect(move |_| _ = on_collected.unbounded_send(())),
        )
    }

    /// A frame that is zeroed only as far as it is used.
    pub(crate) fn lazy_frame(&self) -> Pending<Frame> {
        Frame::acquire(&self.0.devices, &self.0.plan.0, &self.0.frame_owner, true)
    }

    /// Whether `map` chooses how many runs are in flight. A user's closure may own memory that only one run
    /// may use at a time.
    fn may_overlap(&self) -> bool {
        fn has_closure(op: &Op) -> bool {
            match &op.body {
                Body::Raw(code, _) => !code.is_library,
                Body::Loop(looped) => looped.body.dag.node_weights().any(has_closure),
                _ => false,
            }
        }
        let (plan, memory) = (&self.0.plan.0, self.0.runtime.backend().info().total_memory.get());
        !plan.options.has_in_flight
            && plan.options.budget.is_none()
            && self.0.runtime.memory.budget(Space::Pinned).is_none()
            && plan.schedule.frame_bytes >= MIN_OVERLAPPED_BYTES
            && self.0.own_arena.as_ref().is_some_and(|it| it.bytes <= memory / MAX_ARENA_SHARE)
            && !plan.graph.dag.node_weights().any(has_closure)
    }

    /// The sibling for this turn, if it is not the program's own turn and they have been loaded. The first
    /// such call starts to load them.
    fn sibling(&self, turn: usize) -> Option<Program> {
        let (owner, nth) = (&self.0, turn.checked_sub(1)?);
        let siblings = owner.siblings.0.get_or_init(|| {
            let bindings = Bindings::of(owner.bound_at_load.iter().flatten().cloned());
            let load = |_| Self::load(owner.devices.to_vec(), owner.plan.clone(), bindings.clone());
            let loads = try_join_all((1..OVERLAPPED_RUNS).map(load));
            let uploads = owner.uploads.get_or_init(Arc::default).clone();
            let numbered = loads.map(move |loaded| {
                for (sibling, nth) in loaded.iter().flatten().zip(1..) {
                    sibling.0.first_arena.store(nth, Relaxed);
                    sibling.0.uploads.get_or_init(|| uploads.clone());
                }
                loaded.inspect_err(|error| tracing::warn!(%error, "`map` cannot overlap its runs"))
            });
            Pending::new(numbered).shared()
        });
        siblings.clone().now_or_never()?.ok()?.get(nth).cloned()
    }
}
