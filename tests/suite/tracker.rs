//! The tracker: in a dry run, on an executor, and against the driver's own count.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use overlane::half::{bf16, f16};
use overlane::memory::Tally;
use overlane::{Bytes, Device, ErrorKind, Executor, Graph, Op, Space, Tracker, ops};
use tracing::{Event, Metadata, Subscriber, field::Field, span};

use crate::harness::{Outcome, Suite, all_returned, load, within_plan};
use crate::runs::doubler;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        a_dry_run_counts_by_device_space_and_owner,
        a_wrong_booking_is_refused_and_changes_nothing,
        owners_that_are_long_gone_are_forgotten,
    );
    tests!(suite.alone: the_trace_is_switched_at_run_time);
    tests!(suite.everywhere:
        every_kind_of_allocation_is_tracked_under_its_owner,
        a_forgotten_buffer_is_listed_as_a_leak_and_cannot_be_freed,
        the_tracked_peak_is_the_planned_peak,
    );
    tests!(suite.without_gpu: the_footprint_sets_the_pool_apart);
    tests!(suite.alone_on_cuda: the_drivers_free_memory_agrees);
}

const GPU: Device = Device::Cuda(0);

/// Bytes, items and count: live, then at their peaks.
fn numbers(tally: Tally) -> [[u64; 3]; 2] {
    [
        [tally.bytes.get(), tally.items, tally.count],
        [tally.peak_bytes.get(), tally.peak_items, tally.peak_count],
    ]
}

fn of_owner(tracker: &Tracker, owner: &str, space: Space) -> [[u64; 3]; 2] {
    let found = tracker.accounts().into_iter().find(|it| &*it.owner == owner && it.space == space);
    numbers(found.unwrap_or_else(|| panic!("no `{owner}` in\n{tracker}")).tally)
}

fn a_dry_run_counts_by_device_space_and_owner() -> Outcome {
    let (tracker, other) = (Tracker::new(), Device::Cuda(1));
    assert_eq!(tracker.book::<f16>("conv", GPU, Space::Device, 1, 1024)?.get(), 2048);
    tracker.book::<f64>("conv", GPU, Space::Device, 2, 100)?;
    tracker.book::<f32>("input", GPU, Space::Pinned, 3, 10)?;
    assert_eq!(tracker.free(GPU, 2)?.get(), 800);
    tracker.book::<bf16>("dense", other, Space::Device, 1, 8)?;

    assert_eq!(numbers(tracker.tally(GPU, Space::Device)), [[2048, 1024, 1], [2848, 1124, 2]]);
    assert_eq!(numbers(tracker.tally(other, Space::Device)), [[16, 8, 1]; 2]);
    assert_eq!(numbers(tracker.total(Space::Device)), [[2064, 1032, 2], [2848, 1124, 2]]);
    assert_eq!(tracker.total(Space::Host), Tally::default());
    assert_eq!(of_owner(&tracker, "input", Space::Pinned), [[40, 10, 1]; 2]);
    let leaks: Vec<_> = tracker.leaks().iter().map(|it| (it.device, it.handle)).collect();
    assert_eq!(leaks, [(GPU, 1), (GPU, 3), (other, 1)]);

    let text = tracker.to_string();
    let rows: Vec<_> = text.lines().map(|row| row.split_whitespace().collect::<Vec<_>>()).collect();
    assert_eq!(rows[1].join(" "), "cuda:0, device memory 2.00 KiB 2.78 KiB 1024 1124 1 2");
    assert_eq!(rows[6].join(" "), "dense 16 B 16 B 8 8 1 1");

    tracker.reset_peaks();
    assert_eq!(numbers(tracker.total(Space::Device)), [[2064, 1032, 2]; 2]);
    assert_eq!(of_owner(&tracker, "conv", Space::Device), [[2048, 1024, 1]; 2]);
    Ok(())
}

fn a_wrong_booking_is_refused_and_changes_nothing() -> Outcome {
    let tracker = Tracker::new();
    let book = |handle, items| tracker.book::<f32>("layer", GPU, Space::Device, handle, items);
    book(7, 4)?;
    book(8, 1 << 61)?;
    let before = tracker.to_string();
    assert_error!(book(7, 1), ErrorKind::HandleInUse { handle: 7, .. }, "`layer`");
    assert_error!(book(9, usize::MAX), ErrorKind::Limit { .. }, "`layer`");
    assert_error!(book(9, 1 << 61), ErrorKind::Limit { .. }, "`layer`");
    assert_error!(tracker.free(GPU, 9), ErrorKind::UnknownHandle { handle: 9, .. });
    assert_error!(tracker.free(Device::Cpu, 7), ErrorKind::UnknownHandle { .. }, "cpu");
    assert_error!(
        tracker.book::<u8>("x", Device::Auto, Space::Host, 1, 1),
        ErrorKind::Invalid { .. }
    );
    assert_error!(tracker.book::<()>("x", GPU, Space::Host, 1, 1), ErrorKind::Invalid { .. });
    assert_eq!(tracker.to_string(), before);
    tracker.free(GPU, 7)?;
    assert_error!(tracker.free(GPU, 7), ErrorKind::DoubleFree { handle: 7, .. });
    book(7, 0)?;
    tracker.free(GPU, 7)?;
    Ok(())
}

fn owners_that_are_long_gone_are_forgotten() -> Outcome {
    let tracker = Tracker::new();
    tracker.book::<u8>("small but live", GPU, Space::Device, 0, 1)?;
    for request in 1..20_000 {
        let items = if request == 1 { 1000 } else { 10 };
        tracker.book::<u8>(&format!("request {request}"), GPU, Space::Device, request, items)?;
        tracker.free(GPU, request)?;
    }
    assert!((1025..=2049).contains(&tracker.accounts().len()));
    assert_eq!(of_owner(&tracker, "request 1", Space::Device), [[0; 3], [1000, 1000, 1]]);
    assert_eq!(of_owner(&tracker, "small but live", Space::Device), [[1; 3]; 2]);
    Ok(())
}

struct Lines(Arc<Mutex<Vec<String>>>);

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "overlane::memory"
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |name: &Field, value: &dyn Debug| _ = write!(line, "{name}={value:?} "));
        self.0.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

async fn the_trace_is_switched_at_run_time(gpu: Executor) -> Outcome {
    let lines = Arc::<Mutex<Vec<String>>>::default();
    tracing::subscriber::set_global_default(Lines(lines.clone()))?;
    for (name, is_on) in [("before", false), ("traced", true), ("after", false)] {
        gpu.tracker().set_trace(is_on);
        drop(gpu.zeros::<f32>(name, 5).await?);
    }
    let line = |action, live| {
        let place = format!("device={} space=device", gpu.device().id);
        format!("message={action} owner=traced {place} handle=2 items=5 bytes=20 live={live} ")
    };
    assert_eq!(*lines.lock().unwrap(), [line("allocate", 20), line("free", 0)]);
    Ok(())
}

async fn every_kind_of_allocation_is_tracked_under_its_owner(gpu: Executor) -> Outcome {
    let tracker = gpu.tracker();
    let weights = gpu.upload("weights", vec![f16::ONE; 100]).await?;
    let samples = gpu.host_buffer::<f64>("samples", 3).await?;
    assert_eq!(of_owner(&tracker, "weights", Space::Device), [[200, 100, 1]; 2]);
    assert_eq!(of_owner(&tracker, "samples", Space::Pinned), [[24, 3, 1]; 2]);
    assert_eq!(of_owner(&tracker, "staging", Space::Pinned), [[0; 3], [512, 512, 1]]);

    let download = weights.download();
    gpu.idle().await?;
    assert_eq!(of_owner(&tracker, "downloads", Space::Host), [[200, 100, 1]; 2]);
    let _ours_now = download.await?;
    assert_eq!(tracker.total(Space::Host).count, 0);

    let (mut graph, _, y) = doubler(8)?;
    let checkpoint = graph.add(Op::checkpoint([y.read()]))?;
    let program = load(&gpu, &graph, 1).await?;
    let snapshot = program.run(program.frame().await?).checkpoint(checkpoint).await?;
    assert_eq!(of_owner(&tracker, "checkpoints of doubler", Space::Host), [[32, 32, 1]; 2]);
    assert_eq!(tracker.tally(gpu.device().id, Space::Device), tracker.total(Space::Device));
    drop((weights, samples, program, snapshot));
    all_returned(&gpu).await;
    Ok(())
}

async fn a_forgotten_buffer_is_listed_as_a_leak_and_cannot_be_freed(gpu: Executor) -> Outcome {
    let (tracker, device) = (gpu.tracker(), gpu.device().id);
    drop(gpu.zeros::<u8>("dropped", 1).await?);
    std::mem::forget(gpu.zeros::<u32>("forgotten", 2).await?);
    drop(gpu);
    let [leak] = &tracker.leaks()[..] else { panic!("{tracker}") };
    assert_eq!((&*leak.owner, leak.device, leak.bytes.get()), ("forgotten", device, 8));
    assert_error!(tracker.free(device, leak.handle), ErrorKind::NotDryRun);
    assert_error!(tracker.book::<u8>("x", device, Space::Device, 99, 1), ErrorKind::NotDryRun);
    assert_eq!(tracker.leaks().len(), 1);
    Ok(())
}

async fn the_tracked_peak_is_the_planned_peak(gpu: Executor) -> Outcome {
    let program = load(&gpu, &doubler(1000)?.0, 3).await?;
    let runs = async {
        let mut frames = Vec::new();
        for _ in 0..5 {
            frames.push(program.frame().await?);
        }
        for _ in 0..4 {
            let runs = frames.into_iter().map(|frame| program.run(frame));
            frames = futures::future::try_join_all(runs).await?;
        }
        Ok(())
    };
    within_plan(&gpu, &program, 5, runs).await?;
    let (planned, tracker) = (program.plan().memory(), gpu.tracker());
    assert_eq!(tracker.total(Space::Device).peak_bytes, planned.device);
    assert_eq!(tracker.total(Space::Pinned).peak_bytes.get(), 5 * planned.frame.get());
    Ok(())
}

async fn the_footprint_sets_the_pool_apart(gpu: Executor) -> Outcome {
    drop(gpu.zeros::<u8>("spare", 4096).await?);
    let _live = gpu.zeros::<u8>("live", 250).await?;
    let held = gpu.footprint()?;
    assert_eq!([held.tracked, held.pooled, held.driver].map(|it| it.get()), [250, 4096 + 6, 0]);
    Ok(())
}

/// Other processes may use the card, so one undisturbed try is enough.
async fn the_drivers_free_memory_agrees(gpu: Executor) -> Outcome {
    const PAGE: u64 = 2 << 20;
    let mut graph = Graph::named("large");
    let (x, total) = (graph.buffer::<u32>("x", 75_000_001), graph.output::<u32>("total", 1));
    graph.add(ops::fill(x, 1))?;
    graph.add(ops::sum(x, total))?;
    let mut tries = Vec::new();
    for _ in 0..60 {
        let gpu = Executor::open(gpu.device().id)?;
        // The first round leaves the modules and the streams loaded, and the second is measured.
        let mut footprints = Vec::new();
        for _ in 0..2 {
            gpu.trim().await?;
            let (empty, program) = (gpu.footprint()?, load(&gpu, &graph, 1).await?);
            let loaded = gpu.footprint()?;
            for _ in 0..4 {
                assert_eq!(program.run(program.frame().await?).await?[total], [75_000_001]);
            }
            let planned = program.plan().memory().device;
            assert_eq!(gpu.tracker().total(Space::Device).peak_bytes, planned);
            assert_eq!((loaded.tracked, loaded.pooled.get()), (planned, 0));
            footprints = vec![empty, loaded, gpu.footprint()?];
        }
        let [empty, loaded, run] = footprints[..] else { unreachable!() };
        gpu.shutdown().await?;
        let (freed, planned) = (gpu.footprint()?, loaded.tracked.get());
        let load_agrees = empty.free.get().abs_diff(loaded.free.get() + planned) <= PAGE;
        // What runs take is the driver's: it is small, and no part of the arena is counted in it.
        let is_set_apart = run.driver <= Bytes::new(32 * PAGE)
            && freed.driver.get().abs_diff(run.driver.get()) <= PAGE;
        if load_agrees && freed.tracked.get() == 0 && is_set_apart {
            println!("{run:?}");
            return Ok(());
        }
        tries.push([empty, loaded, run, freed]);
        drop(gpu);
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
    Err(format!("the free memory never agreed: {tries:?}").into())
}
