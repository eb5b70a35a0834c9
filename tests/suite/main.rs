//! One suite for every back end. A test that needs a GPU or NVRTC is ignored where there is none.

#[path = "../support/kernels.rs"]
mod kernels;
#[path = "../support/layers.rs"]
mod layers;
#[path = "../support/random.rs"]
mod random;

#[path = "../support/world.rs"]
mod world;
#[macro_use]
mod harness;

mod admission;
mod budgets;
mod builtins;
mod chunks;
mod compile;
mod cuda;
mod devices;
mod faults;
mod files;
mod fuzz;
mod graphs;
mod host;
mod host_buffers;
mod inlining;
mod interop;
mod lasting;
mod libraries;
mod linalg;
mod loops;
mod measuring;
mod nn;
mod observers;
mod ownership;
mod pivots;
mod plans;
mod process;
mod profiles;
mod ranks;
mod regions;
mod resident;
mod runs;
mod soak;
mod streams;
mod submission;
mod tensors;
mod tools;
mod tracker;

fn main() -> std::process::ExitCode {
    harness::run(&[
        graphs::register,
        plans::register,
        profiles::register,
        budgets::register,
        files::register,
        runs::register,
        submission::register,
        loops::register,
        regions::register,
        resident::register,
        devices::register,
        ranks::register,
        fuzz::register,
        soak::register,
        inlining::register,
        chunks::register,
        measuring::register,
        tools::register,
        observers::register,
        builtins::register,
        linalg::register,
        pivots::register,
        nn::register,
        libraries::register,
        host::register,
        lasting::register,
        host_buffers::register,
        tensors::register,
        tracker::register,
        admission::register,
        ownership::register,
        streams::register,
        faults::register,
        compile::register,
        cuda::register,
        interop::register,
        process::register,
    ])
}
