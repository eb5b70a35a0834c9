//! Model-checks the reactor's hand-offs with shuttle. The reactor's own files are compiled a second
//! time here, against this module's `threads`.
//!
//! A lost wake-up of a future shows as a deadlock, and a thread that never ends as too many steps. Two
//! things are not tested: a wake-up that only cuts a timed wait short, and orderings weaker than
//! sequential consistency, which shuttle takes every atomic for.

mod device;
#[allow(unused, clippy::duplicate_mod, reason = "the tests use a part of it")]
#[path = "../../runtime/reactor/mod.rs"]
mod reactor;
mod threads;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use device::Device;
use reactor::{Ending, Latch, Pace, Reactor, Start, Submission, Work};
use shuttle::future::block_on;
use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::RandomScheduler;
use shuttle::thread::spawn;

use crate::backend::Command;
use crate::backend::cpu::Cpu;
use crate::base::error::{ErrorKind, Label, Name, Result};

/// When the device wrote to a submission's memory, and when the submission gave that up. 0 is not yet.
#[derive(Default)]
struct Record {
    written: AtomicU64,
    /// The value of `written` when the submission finished, plus 1.
    retired: AtomicU64,
}

impl Record {
    /// Whether the device wrote. It must not have done so after the submission let go.
    fn has_run(&self) -> bool {
        assert_eq!(
            self.retired.load(SeqCst),
            self.written.load(SeqCst) + 1,
            "retired early, or never"
        );
        self.written.load(SeqCst) > 0
    }
}

struct Stamp {
    record: Arc<Record>,
    is_quick: bool,
    is_lazy: bool,
}

impl Work for Stamp {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.is_quick)
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        let (stream, at) =
            (start.main_stream(None)?, self.record.written.as_ptr().expose_provenance() as u64);
        if self.is_lazy {
            start.signal_lazily();
        }
        // SAFETY: the stamp writes only `record.written`, and `explore` keeps every record until
        // all threads have ended.
        unsafe {
            start.enqueue(
                stream,
                Command::Stamp { at, hold: None },
                &Label::here(Name::Fixed("stamp")),
            )
        }
    }

    fn finish(self: Box<Self>, _: Ending<'_>) {
        let before = self.record.retired.swap(self.record.written.load(SeqCst) + 1, SeqCst);
        assert_eq!(before, 0, "finished twice");
    }
}

#[derive(Clone)]
struct World {
    reactor: Arc<Reactor>,
    device: Device,
    records: Arc<parking_lot::Mutex<Vec<Arc<Record>>>>,
}

impl World {
    /// A submission that is still held. Chance decides whether a worker must start it, and whether
    /// it leaves its signal to the watcher.
    fn submission(&self) -> (Arc<Submission>, Arc<Record>) {
        let (record, mut random) = (Arc::<Record>::default(), thread_rng());
        self.records.lock().push(record.clone());
        let work = Stamp {
            record: record.clone(),
            is_quick: random.gen_bool(0.6),
            is_lazy: random.gen_bool(0.3),
        };
        (Submission::new(&self.reactor, Arc::default(), true, work), record)
    }

    fn idle(&self) {
        _ = block_on(self.reactor.idle());
    }
}

/// `OVERLANE_TEST_ROUNDS` multiplies the schedules that are tried.
fn explore(scenario: fn(World)) {
    let times = std::env::var("OVERLANE_TEST_ROUNDS").map_or(1, |times| times.parse().unwrap());
    let records = Arc::<parking_lot::Mutex<Vec<_>>>::default();
    let (kept, mut config) = (records.clone(), shuttle::Config::new());
    (config.stack_size, config.silence_warnings) = (1 << 20, true);
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, 1000 * times), config).run(move || {
        let device = Device::default();
        let reactor = Reactor::new(Arc::new(Cpu::new(device.clone(), "model", 0)));
        scenario(World { reactor, device, records: kept.clone() });
    });
    // Every thread has ended, so a late write would show now.
    assert!(records.lock().iter().filter(|record| record.has_run()).count() > 100);
}

#[test]
fn every_future_is_woken_after_its_work_and_work_keeps_its_order() {
    explore(|world| {
        let [(first, early), (second, late)] = [world.submission(), world.submission()];
        let waiter = spawn({
            let (first, early) = (first.clone(), early.clone());
            move || {
                first.go();
                block_on(first.ended()).unwrap();
                assert!(early.has_run());
            }
        });
        second.follow(&first);
        second.go();
        block_on(second.ended()).unwrap();
        assert!(
            early.has_run()
                && late.has_run()
                && early.written.load(SeqCst) <= late.written.load(SeqCst)
        );
        waiter.join().unwrap();
    });
}

#[test]
fn work_that_comes_as_the_watcher_ends_is_still_seen() {
    explore(|world| {
        for _ in 0..3 {
            let (submission, record) = world.submission();
            submission.go();
            // Nobody polls it, so only the watcher can end it.
            world.idle();
            assert!(record.has_run());
        }
    });
}

#[test]
fn work_goes_on_when_its_future_and_the_reactor_are_dropped() {
    explore(|world| {
        let [(first, _), (second, _)] = [world.submission(), world.submission()];
        second.follow_finish(&first);
        second.go();
        spawn(move || drop(futures::FutureExt::now_or_never(second.ended())));
        first.go();
    });
}

#[test]
fn a_shutdown_that_races_with_a_gate_ends_its_submission_one_way_or_the_other() {
    explore(|world| {
        let ((submission, record), closing) = (world.submission(), world.clone());
        let closer = spawn(move || closing.reactor.close());
        let gate = Latch::new(&submission);
        submission.go();
        if thread_rng().gen_bool(0.7) {
            gate.open();
        }
        match block_on(submission.ended()) {
            Ok(()) => assert!(record.has_run()),
            Err(error) => assert!(matches!(error.kind(), ErrorKind::ShutDown) && !record.has_run()),
        }
        closer.join().unwrap();
        world.idle();
        assert!(world.reactor.ensure_open().is_err());
    });
}

#[test]
fn a_fault_at_any_moment_ends_every_submission_and_none_looks_like_success() {
    explore(|world| {
        let (submissions, device) =
            ([world.submission(), world.submission(), world.submission()], world.device.clone());
        submissions[1].0.follow(&submissions[0].0);
        spawn(move || {
            (0..thread_rng().gen_range(0..60)).for_each(|_| shuttle::thread::yield_now());
            device.trap();
        });
        submissions.iter().for_each(|(submission, _)| submission.go());
        for (submission, record) in submissions {
            match block_on(submission.ended()) {
                Ok(()) => assert!(record.has_run()),
                Err(error) => assert!(error.is_device_fault()),
            }
        }
        world.idle();
    });
}
