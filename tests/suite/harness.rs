//! Registers each test for the back ends that it suits, and gives each a time limit.

use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::RwLock;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Trial};
use overlane::testing::Simulator;
use overlane::{
    Bytes, Device, ErrorKind, Executor, Graph, Kernel, Plan, PlanOptions, Program, Result, Space,
    devices,
};

pub type Outcome = Result<(), overlane::BoxError>;

const TIME_LIMIT: Duration = Duration::from_secs(150);
const CHILD: &str = "OVERLANE_TEST_CHILD";

/// Registers tests under their own names: `tests!(suite.everywhere: a, b)`.
macro_rules! tests {
    ($suite:ident.$how:ident: $($test:ident),+ $(,)?) => {
        $($suite.$how(&concat!(module_path!(), "::", stringify!($test))["suite::".len()..], $test);)+
    };
}

/// Asserts the kind of an `Error`, and that its message has some words in it.
macro_rules! assert_error {
    ($result:expr, $kind:pat $(, $words:expr)* $(,)?) => {{
        let error = overlane::Error::from($result.map(drop).expect_err("it should have failed"));
        assert!(matches!(error.kind(), $kind), "the wrong kind: {error}");
        $(assert!(error.to_string().contains($words), "`{}` is not in: {error}", $words);)*
    }};
}

pub struct Suite {
    trials: Vec<Trial>,
    pub has_gpu: bool,
    /// Whether there is a C compiler to build stand-ins for shared libraries.
    pub can_fake_libraries: bool,
    has_nvrtc: bool,
    time_limit: Duration,
    is_exclusive: bool,
}

pub fn run(modules: &[fn(&mut Suite)]) -> ExitCode {
    overlane::testing::wait_for_recordings();
    let probe = || overlane::testing::compile(&Kernel::cuda("k", "__global__ void k() {}"));
    let has_nvrtc = !cfg!(miri)
        && !probe().is_err_and(|error| matches!(error.kind(), ErrorKind::Unavailable { .. }));
    let mut suite = Suite {
        trials: Vec::new(),
        has_gpu: devices::count().is_ok_and(|count| count > 0),
        can_fake_libraries: cfg!(all(target_os = "linux", not(miri)))
            && Command::new("cc").arg("--version").output().is_ok(),
        has_nvrtc,
        time_limit: TIME_LIMIT * rounds(1) as u32,
        is_exclusive: false,
    };
    modules.iter().for_each(|register| register(&mut suite));
    libtest_mimic::run(&Arguments::from_args(), suite.trials).exit_code()
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// Plans with the checker on, as release builds leave it off.
pub async fn load(gpu: &Executor, graph: &Graph, in_flight: usize) -> Result<Program> {
    load_plan(gpu, graph.plan_with(PlanOptions::new().in_flight(in_flight).check(true))?).await
}

/// Asserts that the load, and a frame, make the tracker hold just what the plan says, unless the program
/// can share an arena that is there already.
pub async fn load_plan(gpu: &Executor, plan: Plan) -> Result<Program> {
    let (planned, tracker) = (plan.memory().clone(), gpu.tracker());
    let newest = tracker.leaks().last().map_or(0, |allocation| allocation.handle);
    let added = |space, owner: &str| {
        let new = tracker.leaks().into_iter().filter(|allocation| allocation.handle > newest);
        let ours = new.filter(|it| it.space == space && it.owner.starts_with(owner));
        Bytes::new(ours.map(|allocation| allocation.bytes.get()).sum())
    };
    let arenas = tracker.leaks().into_iter().filter(|it| it.owner.starts_with("arena of"));
    let largest = arenas.map(|it| it.bytes).max().unwrap_or_default();
    let program = gpu.load(plan).await?;
    let may_share = planned.device <= largest && planned.device.get() >= 1 << 20;
    assert!(added(Space::Device, "") == planned.device || may_share, "{tracker}");
    assert_eq!(added(Space::Pinned, "spill of"), planned.spill, "{tracker}");
    // Some tests plan frames that no machine can hold.
    if planned.frame.get() < 1 << 28 {
        let _frame = program.frame().await?;
        assert_eq!(added(Space::Pinned, "frames of"), planned.frame, "{tracker}");
    }
    Ok(program)
}

/// Asserts that `runs` take no device memory, and no pinned memory beyond `frames` of the program's.
pub async fn within_plan(
    gpu: &Executor,
    program: &Program,
    frames: u64,
    runs: impl Future<Output = Outcome>,
) -> Outcome {
    let tracker = gpu.tracker();
    tracker.reset_peaks();
    let peaks = || [Space::Device, Space::Pinned].map(|it| tracker.total(it).peak_bytes.get());
    let [device, pinned] = peaks();
    runs.await?;
    let most_pinned = pinned + frames * program.plan().memory().frame.get();
    assert!(peaks()[0] == device && peaks()[1] <= most_pinned, "{tracker}");
    Ok(())
}

/// Waits until the executor holds no memory. A lane's thread lets go a moment after the last wake.
pub async fn all_returned(gpu: &Executor) {
    let start = Instant::now();
    while !gpu.tracker().leaks().is_empty() {
        assert!(
            start.elapsed() < Duration::from_secs(10),
            "memory is still held:\n{}",
            gpu.tracker()
        );
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Waits until something has come about.
pub async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Runs one test in a process of its own, and asserts that it passes and that the process ends.
/// Returns its output.
pub fn rerun(name: &str, prepare: impl FnOnce(&mut Command) -> &mut Command) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = prepare(command.args(["--exact", name, "--include-ignored"]).env(CHILD, "1"))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{}:\n{text}", output.status);
    text.lines()
        .filter_map(|line| line.split_once("figures: "))
        .for_each(|line| println!("{name}: {}", line.1));
    text
}

/// `OVERLANE_TEST_ROUNDS` multiplies what a fuzzer tries, and its time limit.
pub fn rounds(usual: u64) -> u64 {
    usual * std::env::var("OVERLANE_TEST_ROUNDS").map_or(1, |times| times.parse().unwrap())
}

pub fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

impl Suite {
    pub fn add(
        &mut self,
        name: &str,
        can_run: bool,
        test: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        let (time_limit, is_exclusive) = (self.time_limit, self.is_exclusive);
        let limited = move || {
            static CARD: RwLock<()> = RwLock::new(());
            let _shared = (!is_exclusive).then(|| CARD.read());
            let _exclusive = is_exclusive.then(|| CARD.write());
            let (sender, receiver) = channel();
            let thread =
                std::thread::spawn(move || sender.send(test().map_err(|error| error.to_string())));
            match receiver.recv_timeout(time_limit) {
                Ok(result) => Ok(result?),
                Err(RecvTimeoutError::Timeout) => Err("it hung".into()),
                Err(RecvTimeoutError::Disconnected) => {
                    std::panic::resume_unwind(thread.join().unwrap_err())
                }
            }
        };
        self.trials.push(Trial::test(name, limited).with_ignored_flag(!can_run));
    }

    /// Adds to the time limit of the tests that `register` adds.
    pub fn with_extra_time(&mut self, extra: Duration, register: impl FnOnce(&mut Self)) {
        self.time_limit += extra;
        register(self);
        self.time_limit -= extra;
    }

    /// For a test that needs more than the GPU machines have. It stays ignored under `--include-ignored`.
    pub fn only_if(
        &mut self,
        name: &str,
        can_run: bool,
        test: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        if can_run {
            return self.add(name, true, test);
        }
        self.trials
            .push(Trial::ignorable_test(name, || Ok(Completion::ignored_with("needs two GPUs"))));
    }

    pub fn plain(&mut self, name: &str, test: fn() -> Outcome) {
        self.add(name, true, test);
    }

    /// Whether NVRTC finds the toolkit's headers.
    pub fn has_toolkit(&self) -> bool {
        let kernel = Kernel::cuda("k", "#include <nv/target>\n__global__ void k() {}");
        self.has_nvrtc && !is_child() && overlane::testing::compile(&kernel).is_ok()
    }

    pub fn with_nvrtc(&mut self, name: &str, test: fn() -> Outcome) {
        self.add(name, self.has_nvrtc, test);
    }

    pub fn on(
        &mut self,
        name: &str,
        device: Device,
        test: impl AsyncFn(Executor) -> Outcome + Send + 'static,
    ) {
        let (name, can_run) = (format!("{name}::{device}"), device == Device::Cpu || self.has_gpu);
        self.add(&name, can_run, move || runtime().block_on(test(Executor::open(device)?)));
    }

    pub fn on_cuda(
        &mut self,
        name: &str,
        test: impl AsyncFn(Executor) -> Outcome + Send + 'static,
    ) {
        self.on(name, Device::AnyCuda, test);
    }

    pub fn on_simulator(
        &mut self,
        name: &str,
        test: impl AsyncFn(Executor, Simulator) -> Outcome + Send + 'static,
    ) {
        let simulator = Simulator::new(name.len() as u64);
        self.add(&format!("{name}::sim"), true, move || {
            runtime().block_on(test(simulator.executor(1 << 30), simulator))
        });
    }

    pub fn without_gpu(
        &mut self,
        name: &str,
        test: impl AsyncFn(Executor) -> Outcome + Copy + Send + 'static,
    ) {
        self.on(name, Device::Cpu, test);
        self.on_simulator(name, async move |gpu, _| test(gpu).await);
    }

    pub fn everywhere(
        &mut self,
        name: &str,
        test: impl AsyncFn(Executor) -> Outcome + Copy + Send + 'static,
    ) {
        self.without_gpu(name, test);
        self.on_cuda(name, test);
    }

    /// For a test that ruins its process, or measures the whole of it.
    pub fn alone_on(
        &mut self,
        name: &str,
        device: Device,
        test: impl AsyncFn(Executor) -> Outcome + Send + 'static,
    ) {
        if is_child() {
            return self.on(name, device, test);
        }
        let name = format!("{name}::{device}");
        self.add(&name.clone(), device == Device::Cpu || self.has_gpu, move || {
            rerun(&name, |child| child);
            Ok(())
        });
    }

    pub fn alone_on_cuda(
        &mut self,
        name: &str,
        test: impl AsyncFn(Executor) -> Outcome + Send + 'static,
    ) {
        self.alone_on(name, Device::AnyCuda, test);
    }

    /// For a test that needs the whole card. No other test runs meanwhile.
    pub fn exclusively_on_cuda(
        &mut self,
        name: &str,
        test: impl AsyncFn(Executor) -> Outcome + Send + 'static,
    ) {
        self.is_exclusive = self.has_gpu;
        self.alone_on_cuda(name, test);
        self.is_exclusive = false;
    }

    pub fn alone(
        &mut self,
        name: &str,
        test: impl AsyncFn(Executor) -> Outcome + Copy + Send + 'static,
    ) {
        self.alone_on(name, Device::Cpu, test);
        self.alone_on_cuda(name, test);
    }
}

/// Builds a stand-in for a shared library from C source.
pub fn fake_library(folder: &Path, name: &str, source: &str) -> Outcome {
    std::fs::write(folder.join("fake.c"), source)?;
    let mut cc = Command::new("cc");
    assert!(
        cc.args(["-shared", "-fPIC", "-o", name, "fake.c"]).current_dir(folder).status()?.success()
    );
    Ok(())
}
