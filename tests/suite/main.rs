//! One suite for every back end. A test that needs a GPU or NVRTC is ignored where there is none.

#[path = "../support/kernels.rs"]
mod kernels;
#[path = "../support/layers.rs"]
mod layers;
#[path = "../support/random.rs"]
mod random;
#[path = "../support/shapes.rs"]
mod shapes;

#[path = "../support/world.rs"]
mod world;
#[macro_use]
mod harness;

mod admission;
mod arenas;
mod blocking;
mod budgets;
mod builtins;
mod channels;
mod chunks;
mod compile;
mod cuda;
mod device_lengths;
mod devices;
mod exits;
mod expressions;
mod faults;
mod files;
mod fuzz;
mod gates;
mod graphs;
mod host;
mod host_buffers;
mod inlining;
mod installations;
mod interop;
mod jobs;
mod lasting;
mod launches;
mod libraries;
mod linalg;
mod loops;
mod measuring;
mod modules;
mod nn;
mod observers;
mod overlap;
mod ownership;
mod pages;
mod pivots;
mod plans;
mod poison;
mod process;
mod profiles;
mod programs;
mod random_expressions;
mod ranks;
mod recordings;
mod regions;
mod replays;
mod resident;
mod rig;
mod runs;
mod scaling;
mod shared_arenas;
mod sharing;
mod soak;
mod sources;
mod staging;
mod stopping;
mod streams;
mod submission;
mod tensors;
mod tools;
mod tracker;
mod transforms;
mod variables;
mod varying;

fn main() -> std::process::ExitCode {
    if let Ok(what) = std::env::var(exits::EXIT_WHILE) {
        exits::leave_in_flight(&what).unwrap();
        return std::process::ExitCode::SUCCESS;
    }
    harness::run(&[
        graphs::register,
        plans::register,
        arenas::register,
        scaling::register,
        poison::register,
        profiles::register,
        budgets::register,
        files::register,
        runs::register,
        sharing::register,
        submission::register,
        loops::register,
        regions::register,
        replays::register,
        recordings::register,
        varying::register,
        device_lengths::register,
        channels::register,
        resident::register,
        devices::register,
        exits::register,
        ranks::register,
        fuzz::register,
        gates::register,
        programs::register,
        soak::register,
        stopping::register,
        inlining::register,
        chunks::register,
        measuring::register,
        modules::register,
        tools::register,
        observers::register,
        builtins::register,
        expressions::register,
        jobs::register,
        random_expressions::register,
        transforms::register,
        linalg::register,
        pivots::register,
        nn::register,
        installations::register,
        sources::register,
        launches::register,
        variables::register,
        libraries::register,
        host::register,
        lasting::register,
        overlap::register,
        pages::register,
        shared_arenas::register,
        staging::register,
        host_buffers::register,
        tensors::register,
        tracker::register,
        admission::register,
        blocking::register,
        ownership::register,
        streams::register,
        faults::register,
        compile::register,
        cuda::register,
        interop::register,
        process::register,
    ])
}
