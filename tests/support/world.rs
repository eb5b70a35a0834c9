//! Runs one test on every rank of a communicator: as tasks on the CPU and the simulator, and as two
//! processes on NCCL.

use std::path::{Path, PathBuf};
use std::time::Duration;

use overlane::testing::Simulator;
use overlane::{Communicator, CommunicatorId, Device, Executor, Pending, devices};

use crate::harness::{Outcome, Suite, is_child, rerun, runtime};

const RANK: &str = "OVERLANE_TEST_RANK";
const FOLDER: &str = "OVERLANE_TEST_FOLDER";

/// One rank, before it has joined.
#[derive(Clone)]
pub struct Member {
    pub gpu: Executor,
    pub id: CommunicatorId,
    pub rank: usize,
    pub world: usize,
}

impl Member {
    pub fn join(&self, seconds: u64) -> Pending<Communicator> {
        Communicator::join(&self.gpu, &self.id, self.rank, self.world, Duration::from_secs(seconds))
    }
}

pub fn on_ranks(
    suite: &mut Suite,
    name: &str,
    test: impl AsyncFn(Member) -> Outcome + Copy + Send + 'static,
) {
    let here = move |executors: Vec<Executor>| -> Outcome {
        let (id, world) = (CommunicatorId::new(&executors[0])?, executors.len());
        let ranks = executors
            .into_iter()
            .enumerate()
            .map(|(rank, gpu)| test(Member { gpu, id: id.clone(), rank, world }));
        runtime().block_on(futures::future::try_join_all(ranks)).map(drop)
    };
    suite.add(&format!("{name}::cpu"), true, move || {
        here((0..4).map(|_| Executor::open(Device::Cpu).unwrap()).collect())
    });
    suite.add(&format!("{name}::sim"), true, move || {
        here((0..3).map(|seed| Simulator::new(seed).executor(1 << 30)).collect())
    });

    let gpus = devices::count().unwrap_or(0);
    let apart = move |name: String, cards: usize| {
        move || match is_child() {
            true => runtime().block_on(async { test(child(cards).await?).await }),
            false => parent(&name, cards),
        }
    };
    let [shared, own] = ["cuda", "two_gpus"].map(|kind| format!("{name}::{kind}"));
    suite.add(&shared.clone(), gpus > 0, apart(shared, 1));
    suite.only_if(&own.clone(), gpus > 1, apart(own, 2));
}

/// NCCL lets two ranks share a card if each claims to be on a host of its own.
fn parent(name: &str, cards: usize) -> Outcome {
    let folder = tempfile::tempdir()?;
    std::thread::scope(|scope| {
        for rank in ["0", "1"] {
            let sharing = [("NCCL_HOSTID", rank), ("NCCL_NET", "Socket")]
                .into_iter()
                .filter(move |_| cards == 1);
            let folder = folder.path();
            scope.spawn(move || {
                rerun(name, |child| {
                    child
                        .env(RANK, rank)
                        .env(FOLDER, folder)
                        .env("NCCL_SOCKET_IFNAME", "lo")
                        .envs(sharing)
                })
            });
        }
    });
    Ok(())
}

async fn child(cards: usize) -> Result<Member, overlane::BoxError> {
    let (rank, folder) =
        (std::env::var(RANK)?.parse::<usize>()?, PathBuf::from(std::env::var(FOLDER)?));
    let gpu = Executor::open(Device::Cuda(rank % cards))?;
    // Each waits for the other's file, so that both go on at the same time.
    let own = CommunicatorId::new(&gpu)?;
    std::fs::write(folder.join(rank.to_string()), own.as_bytes())?;
    let theirs = read_id(&folder.join((1 - rank).to_string())).await;
    Ok(Member { gpu, id: if rank == 0 { own } else { theirs }, rank, world: 2 })
}

async fn read_id(path: &Path) -> CommunicatorId {
    loop {
        match CommunicatorId::from_bytes(&std::fs::read(path).unwrap_or_default()) {
            Ok(id) => return id,
            Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
}
