//! Several executors that run one plan together.

use std::fmt;
use std::sync::Arc;

use crate::base::device::Device;
use crate::base::error::{Error, Result};
use crate::base::pending::Pending;
use crate::executor::Executor;
use crate::plan::{Plan, PlanOptions};
use crate::program::Program;
use crate::program::bindings::Bindings;

/// The devices of a plan that was made for [several](PlanOptions::devices), in order. Cheap to clone.
///
/// Each executor keeps its own streams, memory, tracker and budget. Frames, statistics and profilers
/// are the first one's. Two executors of one card count as two devices.
///
/// ```
/// use overlane::{Device, DeviceGroup, Executor, Graph, ops};
///
/// let group = DeviceGroup::new([Executor::open(Device::Cpu)?, Executor::open(Device::Cpu)?])?;
/// let mut graph = Graph::new();
/// let (x, sum) = (graph.input::<f32>("x", 100), graph.output::<f32>("sum", 1));
/// graph.add(ops::shift(x, 2.0).on(0))?;
/// graph.add(ops::sum(x, sum).on(1))?;
///
/// let program = group.load(graph.plan_with(group.plan_options())?).wait()?;
/// assert_eq!(program.run(program.frame().wait()?).wait()?[sum], [200.0]);
/// # Ok::<(), overlane::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceGroup {
    executors: Arc<[Executor]>,
    /// Whether every device reaches the memory of every other.
    are_peers: bool,
}

impl DeviceGroup {
    /// Takes 1 to 64 different executors, all of GPUs or all of the CPU. It turns on peer access
    /// between the cards that allow it, which may block.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if the executors break those rules, and
    /// [`Driver`](crate::ErrorKind::Driver) if turning on peer access fails.
    pub fn new(executors: impl IntoIterator<Item = Executor>) -> Result<Self> {
        let executors = Arc::<[_]>::from_iter(executors);
        if !(1..=64).contains(&executors.len()) {
            return Err(Error::invalid(format!(
                "a group has {} executors; give it 1 to 64",
                executors.len()
            )));
        }
        let mut are_peers = true;
        for (at, Executor(one, _)) in executors.iter().enumerate() {
            for Executor(other, _) in &executors[..at] {
                if Arc::ptr_eq(one, other) {
                    return Err(Error::invalid(
                        "a group has the same executor twice; open the device again",
                    ));
                }
                if one.backend().info().is_gpu() != other.backend().info().is_gpu() {
                    return Err(Error::invalid("a group has both a GPU and the CPU; use one kind"));
                }
                are_peers &= one.backend().enable_peer_access(other.backend())?
                    & other.backend().enable_peer_access(one.backend())?;
            }
        }
        Ok(Self { executors, are_peers })
    }

    /// Opens every GPU of this machine.
    ///
    /// # Errors
    /// As for [`Executor::open`] and [`new`](Self::new). A machine with no GPU is an error.
    pub fn all_gpus() -> Result<Self> {
        let all = (0..crate::executor::devices::count()?.max(1))
            .map(|index| Executor::open(Device::Cuda(index)));
        Self::new(all.collect::<Result<Vec<_>>>()?)
    }

    /// Its executors. A slot that is placed on a device takes a buffer of that device's executor.
    pub fn executors(&self) -> &[Executor] {
        &self.executors
    }

    /// The default options, with its number of devices, its first device's card, and direct copies
    /// if all of them allow that.
    pub fn plan_options(&self) -> PlanOptions {
        self.executors[0].plan_options().devices(self.executors.len()).peer_to_peer(self.are_peers)
    }

    /// As [`Executor::load`]. A plan for fewer devices takes the first ones.
    ///
    /// # Errors
    /// As for [`DeviceGroup::load_with`].
    pub fn load(&self, plan: Plan) -> Pending<Program> {
        self.load_with(plan, Bindings::new())
    }

    /// As [`Executor::load_with`].
    ///
    /// # Errors
    /// As for [`Executor::load_with`].
    /// Also [`Invalid`](crate::ErrorKind::Invalid) if the plan copies directly between devices that
    /// have no peer access.
    pub fn load_with(&self, plan: Plan, bindings: Bindings) -> Pending<Program> {
        let options = &plan.0.options;
        if options.devices > 1 && options.peer_to_peer && !self.are_peers {
            let problem = "the plan copies straight between devices that do not allow it; plan with the group's `plan_options`";
            return Pending::ready(Err(Error::invalid(problem)));
        }
        Program::load(
            self.executors.iter().map(|executor| executor.0.clone()).collect(),
            plan,
            bindings,
        )
    }
}

impl fmt::Debug for DeviceGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceGroup").field(&self.executors).finish()
    }
}
