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
fn each_launcher_gives_the_rank_and_where_to_meet() {
    let find = |all: &str| {
        Launched::find(|name| {
            all.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        })
    };
    let slurm =
        "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=77 SLURM_STEP_ID=0";
    let (torch, file) = ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", |it| {
        Meeting::File(format!("data_parallel{it}.id").into())
    });
    for (variables, meeting) in [
        (
            &*format!("{torch} MASTER_ADDR=a MASTER_PORT=29500 TORCHELASTIC_USE_AGENT_STORE=True"),
            Meeting::Store("a".into(), 29500),
        ),
        (&format!("{slurm} MASTER_ADDR=[::1] MASTER_PORT=7"), Meeting::Port("::1".into(), 7)),
        (&format!("{torch} SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0"), file("")),
        (
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_NAMESPACE=../9",
            file("-9"),
        ),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", file("")),
        (slurm, file("-77-0")),
        (&format!("PMI_RANK=5 PMI_SIZE=8 {slurm}"), file("-77-0")),
    ] {
        let expected = Launched { rank: 5, world: 8, local_rank: 1, meeting };
        assert_eq!(find(variables), Ok(Some(expected)), "{variables}");
    }
    assert!(
        find(&format!("{torch} MASTER_ADDR=a MASTER_PORT=70000"))
            .unwrap_err()
            .contains("not a port")
    );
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
        meeting: Meeting::File(folder.path().join("id")),
    });
    let (late, early) =
        futures::try_join!(second.join(&cpu, limit), first.join(&cpu, limit)).unwrap();
    assert_eq!((early.rank(), late.rank(), folder.path().read_dir().unwrap().count()), (0, 1, 0));
    let alone = second.join(&cpu, Duration::from_millis(50)).await.unwrap_err();
    assert!(alone.to_string().contains("rank 0 gave no id"), "{alone}");
}

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[tokio::test]
async fn ranks_meet_at_a_port_again_and_again() {
    let (cpu, limit) = (Executor::open(Device::Cpu).unwrap(), Duration::from_secs(30));
    let meeting = Meeting::Port("localhost".into(), free_port());
    let ranks = [2, 0, 1].map(|rank| Launched {
        rank,
        world: 3,
        local_rank: rank,
        meeting: meeting.clone(),
    });
    for _ in 0..2 {
        let joined = try_join_all(ranks.iter().map(|it| it.join(&cpu, limit))).await.unwrap();
        assert_eq!(Vec::from_iter(joined.iter().map(Communicator::rank)), [2, 0, 1]);
    }
    let alone = ranks[0].join(&cpu, Duration::from_millis(200)).await.unwrap_err().to_string();
    assert!(alone.contains("rank 0 gave no id") && alone.contains("localhost"), "{alone}");
}

/// A rank of the test below. Ranks on the CPU cannot join across processes, so each leaves the id that it got
/// in a file. The last rank fails the first attempt, which restarts them all.
async fn be_a_rank(folder: PathBuf, launched: Launched) {
    let Launched { rank, world, meeting, .. } = launched;
    let (failed, limit) = (folder.join("failed"), Duration::from_secs(60));
    let attempt = u8::from(failed.exists());
    let file = |rank| folder.join(format!("{attempt}-{rank}"));
    let all_have_it = async {
        while !(0..world).all(|rank| file(rank).exists()) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    if rank == 0 {
        // The others find the store as the first attempt left it.
        tokio::time::sleep(Duration::from_secs(2)).await;
        std::fs::write(file(0), [attempt; 128]).unwrap();
        meeting.offer(&[attempt; 128], world, all_have_it).await.unwrap();
    } else {
        std::fs::write(file(rank), meeting.fetch(rank, limit).await.unwrap()).unwrap();
        all_have_it.await;
    }
    if attempt == 0 {
        if rank == world - 1 {
            std::fs::write(failed, "").unwrap();
            std::process::exit(1);
        }
        tokio::time::sleep(limit).await;
    }
}

#[tokio::test]
#[ignore = "needs torchrun"]
async fn ranks_of_two_torchruns_meet_again_after_a_restart() {
    if let Some(launched) = Launched::find(|name| std::env::var(name).ok()).unwrap() {
        return be_a_rank(std::env::var_os("FOLDER").unwrap().into(), launched).await;
    }
    // Whether torchrun's store has the port, or rank 0 does.
    for leaves_the_port in ["0", "1"] {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let nodes = [(); 2].map(|()| {
            std::process::Command::new("torchrun")
                .args(
                    "--nnodes=2 --nproc-per-node=2 --max-restarts=2 --local-addr=127.0.0.1"
                        .split(' '),
                )
                .args([
                    "--rdzv-backend=c10d",
                    &format!("--rdzv-endpoint=127.0.0.1:{port}"),
                    "--no-python",
                ])
                .arg(std::env::current_exe().unwrap())
                .args(["--ignored", "two_torchruns"])
                .env("FOLDER", folder.path())
                .env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", leaves_the_port)
                .spawn()
                .unwrap()
        });
        assert_eq!(nodes.map(|mut node| node.wait().unwrap().success()), [true; 2]);
        for (attempt, rank) in (0..2).flat_map(|attempt| (0..4).map(move |rank| (attempt, rank))) {
            let id = std::fs::read(folder.path().join(format!("{attempt}-{rank}"))).unwrap();
            assert_eq!(id, [attempt; 128]);
        }
    }
}

#[tokio::test]
async fn the_id_replaces_only_an_earlier_id() {
    let folder = tempfile::tempdir().unwrap();
    let (cpu, limit) = (Executor::open(Device::Cpu).unwrap(), Duration::from_secs(30));
    let [id_file, neighbour] = ["data.id", "data.part"].map(|name| folder.path().join(name));
    let only =
        Launched { rank: 0, world: 1, local_rank: 0, meeting: Meeting::File(id_file.clone()) };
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
