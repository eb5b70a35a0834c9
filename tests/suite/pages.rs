//! Runs that name the pages of a slot that they touch.
#![expect(clippy::single_range_in_vec_init, reason = "pages and poison come as lists of ranges")]

use std::ops::Range;

use overlane::testing::Simulator;
use overlane::{
    Buffer, DeviceBuffer, ErrorKind, Executor, Graph, Grid, Links, Op, Pages, Program, Result, Run,
    Slot, ops,
};

use crate::harness::{Outcome, Suite, load};
use crate::overlap::Turnstile;
use crate::programs::code::{STIR_PAGES, SUM_PAGES};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere: a_cancelled_batch_harms_only_its_own_pages, wrong_pages_are_refused);
    tests!(suite.on_simulator: batches_on_other_pages_go_side_by_side_in_the_simulator);
    tests!(suite.on_cuda: batches_on_other_pages_go_side_by_side);
}

/// A step that sets its own pages from 0 to 1, in a loop, and then adds up those that it reads.
struct Step {
    program: Program,
    slot: Slot<u32>,
    own: Pages<u32>,
    read: Pages<u32>,
    sum: Buffer<u32>,
}

impl Step {
    async fn load(gpu: &Executor, [before, after]: [Option<&Turnstile>; 2]) -> Result<Self> {
        let mut graph = Graph::new();
        let (slot, sum) = (graph.slot::<u32>("cache", 16), graph.output::<u32>("sum", 1));
        let (own, read) = (graph.pages("own", slot, 4)?, graph.pages("read", slot, 4)?);
        let grid = Grid::new(1, 1);
        before.map(|it| graph.add(it.op(()))).transpose()?;
        graph.add(Op::barrier())?;
        // SAFETY: both kernels keep to their lists.
        unsafe {
            graph.repeat("append", 1, |body| {
                body.launch(&STIR_PAGES, grid, (slot.update(), own.list(), own.count(), 1u32))
            })?;
            graph.launch(
                &SUM_PAGES,
                grid,
                (slot.read(), read.list(), read.count(), sum.write()),
            )?;
        }
        graph.add(Op::barrier())?;
        after.map(|it| graph.add(it.op(()))).transpose()?;
        Ok(Self { program: load(gpu, &graph, 2).await?, slot, own, read, sum })
    }

    async fn start(
        &self,
        cache: &DeviceBuffer<u32>,
        [own, read]: [&[Range<usize>]; 2],
    ) -> Result<Run> {
        let mut frame = self.program.frame().await?;
        frame.bind(self.slot, cache)?;
        frame.set_pages(self.own, own.iter().cloned())?;
        frame.set_pages(self.read, read.iter().cloned())?;
        Ok(self.program.run(frame))
    }
}

async fn batches_on_other_pages_go_side_by_side(gpu: Executor) -> Outcome {
    let (cache, turnstile) = (gpu.zeros::<u32>("cache", 16).await?, Turnstile::new());
    cache.range(..2).upload(vec![100, 100]).await?;
    let slow = Step::load(&gpu, [Some(&turnstile), None]).await?;
    let quick = Step::load(&gpu, [None, None]).await?;
    // All read the first page, as requests do that share a prompt.
    let held = slow.start(&cache, [&[12..14, 2..4], &[0..4]]).await?;
    for (page, sum) in [(4..6, 202), (14..16, 202), (6..9, 203)] {
        let run = quick.start(&cache, [std::slice::from_ref(&page), &[0..2, page.clone()]]).await?;
        assert_eq!(run.await?[quick.sum], [sum]);
    }
    assert_eq!(cache.range(4..12).download().await?, [1, 1, 1, 1, 1, 0, 0, 0]);
    let reader = quick.start(&cache, [&[], &[11..13]]).await?;
    turnstile.admit(1);
    assert_eq!((reader.await?[quick.sum][0], held.await?[slow.sum][0]), (1, 202));
    Ok(())
}

async fn batches_on_other_pages_go_side_by_side_in_the_simulator(
    gpu: Executor,
    _: Simulator,
) -> Outcome {
    batches_on_other_pages_go_side_by_side(gpu).await
}

async fn a_cancelled_batch_harms_only_its_own_pages(gpu: Executor) -> Outcome {
    let (cache, turnstile) = (gpu.zeros::<u32>("cache", 16).await?, Turnstile::new());
    let slow = Step::load(&gpu, [None, Some(&turnstile)]).await?;
    let quick = Step::load(&gpu, [None, None]).await?;
    let doomed = slow.start(&cache, [&[12..14, 2..4], &[0..4]]).await?;
    turnstile.reached_by(1).await;
    let beside = quick.start(&cache, [&[4..12], &[0..2, 4..12]]).await?;
    assert_error!(doomed.cancel().await, ErrorKind::Cancelled { .. });
    assert_eq!(beside.await?[quick.sum], [8]);
    assert_eq!(cache.poisoned().await?, [2..4, 12..14]);
    assert_error!(quick.start(&cache, [&[], &[3..5]]).await?.await, ErrorKind::Poisoned { .. });
    assert_eq!(quick.start(&cache, [&[14..15], &[14..16]]).await?.await?[quick.sum], [1]);
    cache.range(2..4).upload(vec![0, 0]).await?;
    assert_eq!(quick.start(&cache, [&[2..4], &[0..5]]).await?.await?[quick.sum], [3]);
    Ok(())
}

async fn wrong_pages_are_refused(gpu: Executor) -> Outcome {
    let (mut graph, mut other) = (Graph::new(), Graph::new());
    let (len, on_host) = (graph.length("len", 16), graph.host_slot::<u32>("on host", 4));
    let (slot, alien) = (graph.slot::<u32>("cache", len), other.slot::<u32>("alien", 16));
    assert_error!(graph.pages("pages", on_host, 2), ErrorKind::Invalid { .. }, "`on host`");
    assert_error!(graph.pages("pages", alien, 2), ErrorKind::Foreign { .. });
    let pages = graph.pages("pages", slot, 2)?;
    let mut launch = |access| {
        // SAFETY: the kernel keeps to its list.
        unsafe {
            graph.launch(&STIR_PAGES, Grid::new(1, 1), (access, pages.list(), pages.count(), 1u32))
        }
    };
    assert_error!(launch(slot.write()), ErrorKind::Invalid { .. }, "`cache`", "`update`");
    launch(slot.update())?;
    let links = Links::new().view(slot, alien).length(len, other.length("len", 16));
    assert_error!(other.inline(&graph, links), ErrorKind::Invalid { .. }, "`pages`");
    graph.add(ops::shift(slot, 1))?;

    let (program, cache) = (load(&gpu, &graph, 1).await?, gpu.zeros::<u32>("short", 8).await?);
    let mut frame = program.frame().await?;
    frame.set_pages(pages, [1..2, 7..9])?;
    assert_error!(
        frame.set_pages(pages, (0..).map(|_| 0..1)),
        ErrorKind::Invalid { .. },
        "2 ranges"
    );
    assert_error!(frame.set_pages(pages, [15..17]), ErrorKind::OutOfRange { .. }, "`cache`");
    assert_error!(frame.set_pages(pages, [Range { start: 3, end: 2 }]), ErrorKind::Invalid { .. });
    assert_error!(frame.set_pages(other.pages("p", alien, 2)?, []), ErrorKind::Foreign { .. });
    frame.bind(slot, &cache)?;
    frame.set_len(len, 8)?;
    let failed = program.run(frame).await.unwrap_err();
    assert!(failed.to_string().contains("7..9, but `short` has 8"), "{failed}");
    let mut frame = failed.into_inner().unwrap();
    frame.set_pages(pages, [1..2])?;
    program.run(frame).await?;
    assert_eq!(cache.download().await?, [1, 2, 1, 1, 1, 1, 1, 1]);
    Ok(())
}
