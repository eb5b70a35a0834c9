//! Which rank this process is, by its launcher's variables, and the id that goes through a file.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use overlane::{BoxError, Communicator, CommunicatorId, Executor};

/// The rank, the number of ranks and the rank within the machine: for torchrun, Open MPI, MPICH and
/// srun. That is last, as the others often run inside it.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];
/// Those that tell one job from another.
const JOB: [&str; 6] = [
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_PORT",
    "PMIX_NAMESPACE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
];
/// How an id file starts, which tells one that a killed job left from a file of the user's.
const ID_HEADER: &[u8] = b"Overlane communicator id\n";

#[derive(Debug, PartialEq)]
pub struct Launched {
    pub rank: usize,
    pub world: usize,
    pub local_rank: usize,
    pub id_file: PathBuf,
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
        let id_file = format!("data_parallel{}.id", String::from_iter(job)).into();
        Ok(Some(Self {
            rank: number(rank)?,
            world: number(world)?,
            local_rank: number(local)?,
            id_file,
        }))
    }

    pub async fn join(&self, gpu: &Executor, limit: Duration) -> Result<Communicator, BoxError> {
        if self.rank > 0 {
            let id = read_id(&self.id_file, limit).await?;
            return Ok(Communicator::join(gpu, &id, self.rank, self.world, limit).await?);
        }
        let id = CommunicatorId::new(gpu)?;
        write_id(&self.id_file, &id)
            .map_err(|error| format!("cannot write {}: {error}", self.id_file.display()))?;
        let joined = Communicator::join(gpu, &id, 0, self.world, limit).await;
        _ = std::fs::remove_file(&self.id_file);
        Ok(joined?)
    }
}

/// The id's bytes, if this is an id file.
fn id_in(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(4096).read_to_end(&mut bytes).ok()?;
    bytes.strip_prefix(ID_HEADER).map(<[u8]>::to_vec)
}

/// Writes by renaming, so that nobody reads half of it.
fn write_id(path: &Path, id: &CommunicatorId) -> io::Result<()> {
    if let Ok(old) = path.symlink_metadata()
        && !(old.is_file() && (old.len() == 0 || id_in(path).is_some()))
    {
        return Err(io::Error::other("what is there is no id file; choose another --id-file"));
    }
    let path = std::path::absolute(path)?;
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    draft.write_all(&[ID_HEADER, id.as_bytes()].concat())?;
    draft.persist(&path)?;
    Ok(())
}

/// A file that is older than the limit is left from a job that was killed.
async fn read_id(path: &Path, limit: Duration) -> Result<CommunicatorId, BoxError> {
    let start = Instant::now();
    while start.elapsed() < limit {
        let written = path.metadata().and_then(|it| it.modified());
        if written.is_ok_and(|at| at.elapsed().unwrap_or_default() < limit)
            && let Some(bytes) = id_in(path)
        {
            return Ok(CommunicatorId::from_bytes(&bytes)
                .map_err(|error| format!("{}: {error}", path.display()))?);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Err(format!(
        "rank 0 did not write {} within {limit:?}; all ranks must see that folder",
        path.display()
    )
    .into())
}
