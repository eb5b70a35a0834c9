//! Overlane beside hand-written CUDA, on a GPU. It checks every result and prints a JSON line for
//! each case whose name contains one of the arguments.

#[macro_use]
mod rig;

mod align;
mod arena;
mod by_hand;
mod cholesky;
mod copies;
mod early;
mod embed;
mod expressions;
mod foreign;
mod generate;
mod inception;
mod manners;
mod many;
mod nvrtc;
mod once;
mod pipeline;
mod profiles;
mod python;
mod replay;
mod resident;
mod solver;
mod spectrum;
mod step;
mod streams;
mod vary;
mod waiting;

use futures::FutureExt;
use futures::future::BoxFuture;
use rig::{Outcome, Rig};
use vary::Changes;

type Case = fn(Rig) -> BoxFuture<'static, Outcome<serde_json::Value>>;

const CASES: &[(&str, Case)] = &[
    ("replay/chain", |rig| replay::chain(rig).boxed()),
    ("replay/chain-graph", |rig| replay::chain_graph(rig).boxed()),
    ("replay/independent", |rig| replay::independent(rig).boxed()),
    ("replay/stencil", |rig| replay::stencil(rig).boxed()),
    ("replay/inception", |rig| inception::inception(rig).boxed()),
    ("replay/cubin", |_| step::cubin().boxed()),
    ("vary/scalar", |rig| vary::against_host_updates(rig, Changes::Scalar).boxed()),
    ("vary/grid", |rig| vary::against_host_updates(rig, Changes::ScalarAndGrid).boxed()),
    ("vary/fixed", |rig| vary::against_fixed(rig).boxed()),
    ("vary/bind", |rig| vary::bind(rig).boxed()),
    ("vary/gemm", |rig| vary::gemm(rig, 256).boxed()),
    ("vary/gemm-4096", |rig| vary::gemm(rig, 4096).boxed()),
    ("vary/device-length", |rig| vary::device_length(rig).boxed()),
    ("stream/accumulate", |rig| streams::accumulate(rig).boxed()),
    ("stream/snapshot", |rig| streams::snapshot(rig).boxed()),
    ("stream/short", |rig| streams::short(rig).boxed()),
    ("stream/pageable", |rig| streams::pageable(rig).boxed()),
    ("share/beside", |rig| streams::beside(rig).boxed()),
    ("early/chain", |rig| async { early::chain(rig) }.boxed()),
    ("module/load", |rig| foreign::module(rig).boxed()),
    ("foreign/replay", |rig| foreign::replay(rig).boxed()),
    ("once/wide", |rig| once::wide(rig).boxed()),
    ("once/small", |rig| once::job(rig, 5, false).boxed()),
    ("once/again", |rig| once::job(rig, 50, true).boxed()),
    ("once/long", |rig| once::job(rig, 1000, false).boxed()),
    ("expr/chain", |rig| expressions::chain(rig).boxed()),
    ("expr/narrow", |rig| {
        expressions::worst(rig, &[("add", "f16"), ("scale", "f16"), ("add", "i8"), ("scale", "i8")])
            .boxed()
    }),
    ("expr/sum", |rig| {
        expressions::worst(
            rig,
            &[
                ("sum", "f32"),
                ("max", "f32"),
                ("dot", "f32"),
                ("sum", "f16"),
                ("max", "f16"),
                ("dot", "f16"),
            ],
        )
        .boxed()
    }),
    ("expr/rows", |rig| expressions::worst(rig, &[("rows", "f32"), ("columns", "f32")]).boxed()),
    ("expr/cg", |rig| solver::in_expressions(rig).boxed()),
    ("copy/device", |rig| expressions::copy(rig).boxed()),
    ("spectrum/stream", |rig| spectrum::stream(rig).boxed()),
    ("await/empty", |rig| waiting::empty(rig).boxed()),
    ("await/200us", |rig| waiting::short(rig).boxed()),
    ("await/cpu", |rig| manners::cpu(rig).boxed()),
    ("await/many", |rig| many::many(rig).boxed()),
    ("await/timer", |rig| manners::timer(rig).boxed()),
    ("pipeline/pinned", |rig| pipeline::pinned(rig).boxed()),
    ("arena/pipeline", |rig| pipeline::in_small_arena(rig).boxed()),
    ("arena/layers-1MiB", |rig| arena::layers(rig, 1 << 18).boxed()),
    ("arena/layers-64MiB", |rig| arena::layers(rig, 1 << 24).boxed()),
    ("pipeline/pageable", |rig| pipeline::pageable(rig).boxed()),
    ("copy/pageable", |rig| pipeline::upload(rig).boxed()),
    ("copy/small", |rig| copies::small(rig).boxed()),
    ("loop/cg", |rig| solver::cg(rig).boxed()),
    ("loop/step", |rig| step::in_a_loop(rig).boxed()),
    ("profile/overhead", |rig| profiles::overhead(rig).boxed()),
    ("profile/learn", |rig| profiles::learn(rig).boxed()),
    ("cholesky/device", |rig| cholesky::device(rig).boxed()),
    ("cholesky/host", |rig| cholesky::host(rig).boxed()),
    ("cholesky/quarter", |rig| cholesky::quarter(rig).boxed()),
    ("generate/135m", |rig| generate::against_transformers(rig, generate::smol_lm2_135m()).boxed()),
    ("generate/1b", |rig| generate::against_transformers(rig, generate::llama_1b()).boxed()),
    ("generate/hand", |rig| generate::hand(rig).boxed()),
    ("generate/limit", |rig| generate::limit(rig).boxed()),
    ("generate/serve", |rig| generate::serve(rig).boxed()),
    ("embed/single", |rig| embed::sentences(rig, 1).boxed()),
    ("embed/batch", |rig| embed::sentences(rig, 64).boxed()),
    ("resident/stencil-128", |rig| resident::stencil(rig, 128, 125).boxed()),
    ("resident/stencil-32", |rig| resident::stencil(rig, 32, 32).boxed()),
    ("resident/random", |rig| resident::random(rig).boxed()),
    ("resident/align", |rig| align::align(rig).boxed()),
    ("resident/choice", |rig| resident::choice(rig).boxed()),
    ("resident/metg", |rig| resident::metg(rig).boxed()),
];

#[tokio::main]
async fn main() -> Outcome {
    if overlane::devices::count()? == 0 {
        eprintln!("the GPU benchmark is skipped: there is no GPU");
        return Ok(());
    }
    if std::env::args().any(|argument| argument == step::ONE_PROCESS) {
        println!("{}", tokio::spawn(step::cubin_in_this_process(Rig::new()?)).await??);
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
    let mut failures = 0;
    for (name, case) in CASES.iter().filter(|case| is_chosen(case.0)) {
        match tokio::spawn(case(rig.clone())).await? {
            Ok(mut line) => {
                line["case"] = (*name).into();
                println!("{line}");
            }
            Err(error) => {
                eprintln!("{name}: {error}");
                failures += 1;
            }
        }
        rig.gpu.trim().await?;
    }
    if failures == 0 { Ok(()) } else { Err(format!("{failures} cases failed").into()) }
}
