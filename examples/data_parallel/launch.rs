//! Which rank this process is, and where it meets the others, by its launcher's variables.

use std::time::Duration;

use overlane::{BoxError, Communicator, CommunicatorId, Executor};

use crate::meeting::Meeting;

/// The rank, the number of ranks and the rank within the machine: for torchrun, Open MPI, MPICH and
/// srun. That is last, as the others often run inside it.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];
/// Those that tell one job from another, and are the same on all its machines.
const JOB: [&str; 3] = ["PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"];

#[derive(Debug, PartialEq)]
pub struct Launched {
    pub rank: usize,
    pub world: usize,
    pub local_rank: usize,
    pub meeting: Meeting,
}

impl Launched {
    /// `None` if no launcher started this process.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let Some([rank, world, local]) =
            LAUNCHERS.into_iter().find(|names| names[..2].iter().all(|it| variable(it).is_some()))
        else {
            return Ok(None);
        };
        let number = |name: &str| {
            let text = variable(name).unwrap_or_default();
            text.trim()
                .parse::<usize>()
                .map_err(|_| format!("{name} is {text:?}, which is not a count"))
        };
        // Under srun, PMI gives the ranks and only Slurm the local one.
        let local = [local, "SLURM_LOCALID", rank]
            .into_iter()
            .find(|it| variable(it).is_some())
            .unwrap_or(rank);
        let job = JOB
            .iter()
            .filter_map(|it| variable(it))
            .map(|it| format!("-{}", it.replace(|c: char| !c.is_ascii_alphanumeric(), "")));
        let meeting = match variable("MASTER_ADDR").zip(variable("MASTER_PORT")) {
            None => Meeting::File(format!("data_parallel{}.id", String::from_iter(job)).into()),
            Some((host, port)) => {
                let host = host.trim().trim_matches(['[', ']']).to_owned();
                let port = (port.trim().parse())
                    .map_err(|_| format!("MASTER_PORT is {port:?}, which is not a port"))?;
                match variable("TORCHELASTIC_USE_AGENT_STORE").as_deref() {
                    Some("True") => Meeting::Store(host, port),
                    _ => Meeting::Port(host, port),
                }
            }
        };
        Ok(Some(Self {
            rank: number(rank)?,
            world: number(world)?,
            local_rank: number(local)?,
            meeting,
        }))
    }

    pub async fn join(&self, gpu: &Executor, limit: Duration) -> Result<Communicator, BoxError> {
        if self.rank > 0 {
            let id = CommunicatorId::from_bytes(&self.meeting.fetch(self.rank, limit).await?)
                .map_err(|error| format!("{}: {error}", self.meeting))?;
            return Ok(Communicator::join(gpu, &id, self.rank, self.world, limit).await?);
        }
        let id = CommunicatorId::new(gpu)?;
        let joining = Communicator::join(gpu, &id, 0, self.world, limit);
        Ok(self.meeting.offer(id.as_bytes(), self.world, joining).await??)
    }
}
