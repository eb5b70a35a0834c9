//! One rank among several processes or machines, and the id that they meet by.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::link::{ID_BYTES, Membership};
use crate::base::error::{Error, Result};
use crate::base::pending::Pending;
use crate::executor::Executor;
use crate::program::bindings::Bindings;
use crate::program::ranks::Ranks;

/// NCCL's unique id, by which the ranks of one [`Communicator`] find each other. One rank makes it,
/// and you hand its bytes to the others. An id serves for one communicator only.
#[derive(Clone, PartialEq, Eq)]
pub struct CommunicatorId([u8; ID_BYTES]);

impl CommunicatorId {
    /// A new id for executors of this kind. On a GPU it loads NCCL, which blocks, and this process
    /// listens for the others until they have joined.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if NCCL is missing, and
    /// [`Driver`](crate::ErrorKind::Driver) if NCCL refuses.
    pub fn new(executor: &Executor) -> Result<Self> {
        executor.0.backend().new_id().map(Self)
    }

    /// Its 128 bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The id with these bytes, which may also come from `ncclGetUniqueId`.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) unless there are 128 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wrong = |_| {
            Error::invalid(format!("a communicator's id has {ID_BYTES} bytes, not {}", bytes.len()))
        };
        bytes.try_into().map(Self).map_err(wrong)
    }
}

/// One rank's place among several, for [collective ops](crate::ops::collective). Clones share it.
///
/// GPUs talk through NCCL. Executors of the CPU can be ranks within one process.
///
/// Give it to a program with [`Bindings::communicator`](crate::Bindings::communicator). All ranks
/// must load their programs, and start their runs, in the same order and with the same options. The
/// communicator is aborted for good if one of its runs is refused, fails, is cancelled, or does not
/// end within the time limit.
///
/// ```
/// use overlane::{Bindings, Communicator, CommunicatorId, Device, Executor, Graph, ops};
/// use overlane::ops::collective::{Reduction, all_reduce};
///
/// let mut graph = Graph::new();
/// let x = graph.output::<u32>("x", 1);
/// graph.add(ops::fill(x, 21))?;
/// graph.add(all_reduce(x, Reduction::Sum))?;
///
/// let id = CommunicatorId::new(&Executor::open(Device::Cpu)?)?;
/// let rank = async |rank| {
///     let cpu = Executor::open(Device::Cpu)?;
///     let ranks = Communicator::join(&cpu, &id, rank, 2, std::time::Duration::from_secs(60)).await?;
///     let program = cpu.load_with(graph.plan()?, Bindings::new().communicator(&ranks)).await?;
///     Ok::<_, overlane::Error>(program.run(program.frame().await?).await?[x][0])
/// };
/// assert_eq!(futures::executor::block_on(async { futures::try_join!(rank(0), rank(1)) })?, (42, 42));
/// # Ok::<(), overlane::Error>(())
/// ```
#[derive(Clone)]
pub struct Communicator(pub(crate) Arc<Ranks>);

impl Communicator {
    /// Joins as `rank`, counted from 0, of `world` ranks, and resolves when all have.
    ///
    /// `time_limit`, from 1 ms to a day, bounds every wait for the others: this one, a load, and each
    /// run once it has been submitted and the one before it has ended. So it must be above the time that
    /// a run takes, and above the time by which one rank may be behind another.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if `rank`, `world` or `time_limit` is out of range,
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if NCCL is missing, and
    /// [`Aborted`](crate::ErrorKind::Aborted) if the other ranks do not join in time.
    pub fn join(
        executor: &Executor,
        id: &CommunicatorId,
        rank: usize,
        world: usize,
        time_limit: Duration,
    ) -> Pending<Self> {
        let member = Membership { id: id.0, rank, world, limit: time_limit };
        Pending::new(executor.0.blocking(move |runtime| {
            if rank >= world || world > 1 << 20 {
                return Err(Error::invalid(format!(
                    "there is no rank {rank} of {world}; ranks count from 0, up to a million"
                )));
            }
            if !(Duration::from_millis(1)..=Duration::from_secs(86_400)).contains(&time_limit) {
                return Err(Error::invalid(format!(
                    "`time_limit` is {time_limit:?}; use 1 ms to a day"
                )));
            }
            runtime.reactor.ensure_open()?;
            Ranks::join(runtime, member).map(Self)
        }))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.member.rank
    }

    /// How many ranks there are.
    pub fn world(&self) -> usize {
        self.0.member.world
    }

    /// Checks that the communicator is still usable, without waiting.
    ///
    /// # Errors
    /// The reason why it was aborted, if it was.
    pub fn check(&self) -> Result<()> {
        self.0.link.failure().result()
    }
}

impl Bindings {
    /// Names the ranks that the program's [collectives](crate::ops::collective) are done with. The load
    /// then waits for a load on each of the others, and fails on all if their graphs do not fit.
    pub fn communicator(mut self, communicator: &Communicator) -> Self {
        self.ranks = Some(communicator.0.clone());
        self
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.world())
    }
}

impl fmt::Debug for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommunicatorId").finish_non_exhaustive()
    }
}
