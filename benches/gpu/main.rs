//! Overlane beside hand-written CUDA, on a GPU. It checks every result and prints a JSON line for
//! each case whose name contains one of the arguments.

#[macro_use]
mod rig;

mod pipeline;
mod replay;
mod waiting;

use futures::FutureExt;
use futures::future::BoxFuture;
use rig::{Outcome, Rig};

type Case = fn(Rig) -> BoxFuture<'static, Outcome<serde_json::Value>>;

const CASES: &[(&str, Case)] = &[
    ("replay/chain", |rig| replay::chain(rig).boxed()),
    ("await/empty", |rig| waiting::empty(rig).boxed()),
    ("pipeline/pinned", |rig| pipeline::pinned(rig).boxed()),
];

#[tokio::main]
async fn main() -> Outcome {
    if overlane::devices::count()? == 0 {
        eprintln!("the GPU benchmark is skipped: there is no GPU");
        return Ok(());
    }
    let filters: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let is_chosen =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    if !CASES.iter().any(|case| is_chosen(case.0)) {
        return Err(format!("no case matches {filters:?}").into());
    }
    let rig = Rig::new()?;
    eprintln!("{}", rig.gpu.device());
    for (name, case) in CASES.iter().filter(|case| is_chosen(case.0)) {
        let mut line =
            tokio::spawn(case(rig.clone())).await?.map_err(|error| format!("{name}: {error}"))?;
        line["case"] = (*name).into();
        println!("{line}");
        rig.gpu.trim().await?;
    }
    Ok(())
}
