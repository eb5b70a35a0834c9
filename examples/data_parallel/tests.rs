//! Several ranks against one, and the launchers' variables.

use super::*;

/// The batch does not divide evenly.
const MODEL: Model = Model { layers: 3, width: 24, batch: 50 };

async fn trained(device: Device, world: usize) -> Vec<Trained> {
    let executors = (0..world).map(|_| Executor::open(device).unwrap()).collect();
    let ranks = join_here(executors, Duration::from_secs(60)).await.unwrap();
    try_join_all(ranks.iter().map(|(gpu, ranks)| MODEL.train(gpu, ranks, 30, true))).await.unwrap()
}

fn assert_close(ours: &Trained, theirs: &Trained) {
    let furthest =
        ours.weights.iter().zip(&theirs.weights).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(furthest < 1e-5, "{furthest}");
    assert!(ours.losses[29] < 0.8 * ours.losses[0], "{:?}", ours.losses);
}

#[tokio::test]
async fn four_ranks_learn_what_one_does_from_the_whole_batch() {
    let (one, four) = (trained(Device::Cpu, 1).await, trained(Device::Cpu, 4).await);
    assert!(
        four.iter().all(|rank| rank.weights == four[0].weights && rank.losses == four[0].losses)
    );
    assert_close(&four[0], &one[0]);

    // No backward pass waits for an all-reduce, or shares its lane.
    let profile = four[0].profile.as_ref().unwrap();
    let lane = profile.ops().find(|op| op.name() == "all-reduce 2").unwrap().lane();
    for op in profile
        .ops()
        .filter(|op| op.name().starts_with("backward") || op.name().starts_with("gradient"))
    {
        assert!(
            op.lane() != lane
                && op
                    .waited_for()
                    .all(|(other, _)| other.lane() != lane && !other.name().starts_with("update")),
            "{op:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_gpu_learns_what_the_cpu_does() {
    assert_close(&trained(Device::AnyCuda, 1).await[0], &trained(Device::Cpu, 1).await[0]);
}

#[test]
fn each_launcher_gives_the_rank_and_a_file_for_the_job() {
    let find = |all: &str| {
        Launched::find(|name| {
            all.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        })
    };
    let slurm =
        "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=77 SLURM_STEP_ID=0";
    for (variables, file) in [
        (
            "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 TORCHELASTIC_RUN_ID=../a-b MASTER_PORT=29500",
            "-ab-29500",
        ),
        (
            "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0",
            "",
        ),
        (
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=9",
            "-9",
        ),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", ""),
        (slurm, "-77-0"),
        (&format!("PMI_RANK=5 PMI_SIZE=8 {slurm}"), "-77-0"),
    ] {
        let expected = Launched {
            rank: 5,
            world: 8,
            local_rank: 1,
            id_file: format!("data_parallel{file}.id").into(),
        };
        assert_eq!(find(variables), Ok(Some(expected)), "{variables}");
    }
    // A batch script has a rank, but is no step of the job.
    assert_eq!(find("SLURM_PROCID=0 SLURM_NTASKS=8"), Ok(None));
    assert!(find("RANK=x WORLD_SIZE=2").unwrap_err().contains("RANK is \"x\""));
}

#[tokio::test]
async fn the_id_goes_through_a_file_that_is_then_removed() {
    let folder = tempfile::tempdir().unwrap();
    let (cpu, limit) = (Executor::open(Device::Cpu).unwrap(), Duration::from_secs(30));
    let [first, second] = [0, 1].map(|rank| Launched {
        rank,
        world: 2,
        local_rank: rank,
        id_file: folder.path().join("id"),
    });
    let (late, early) =
        futures::try_join!(second.join(&cpu, limit), first.join(&cpu, limit)).unwrap();
    assert_eq!((early.rank(), late.rank(), folder.path().read_dir().unwrap().count()), (0, 1, 0));
    let alone = second.join(&cpu, Duration::from_millis(50)).await.unwrap_err();
    assert!(alone.to_string().contains("rank 0 did not write"), "{alone}");
}

#[tokio::test]
async fn the_id_replaces_only_an_earlier_id() {
    let folder = tempfile::tempdir().unwrap();
    let (cpu, limit) = (Executor::open(Device::Cpu).unwrap(), Duration::from_secs(30));
    let [id_file, neighbour] = ["data.id", "data.part"].map(|name| folder.path().join(name));
    let only = Launched { rank: 0, world: 1, local_rank: 0, id_file: id_file.clone() };
    let data = [7; 128];
    std::fs::write(&id_file, data).unwrap();
    std::fs::write(&neighbour, data).unwrap();
    assert!(only.join(&cpu, limit).await.unwrap_err().to_string().contains("no id file"));
    assert_eq!(std::fs::read(&id_file).unwrap(), data);

    std::fs::write(&id_file, [b"Overlane communicator id\n", &data[..]].concat()).unwrap();
    only.join(&cpu, limit).await.unwrap();
    assert_eq!(std::fs::read(&neighbour).unwrap(), data);
}

#[tokio::test]
async fn lost_output_still_leaves_the_profile() {
    lost_output::ends_well(async |console| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.profile");
        let mut options =
            Options::parse_from(["data_parallel", "--ranks=2", "--width=8", "--steps=2"]);
        options.profile = Some(path.clone());
        train(&options, None, console).await.unwrap();
        assert_eq!(Profile::load(path).unwrap().runs().len(), 1);
    })
    .await;
}
