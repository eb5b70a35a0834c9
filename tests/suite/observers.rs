//! What outside observers see: `tracing` spans and NVTX ranges.

use std::sync::{Arc, Mutex};

use overlane::{Device, Executor, Graph, Op, ops};
use tracing::span::{Attributes, Id};
use tracing::{Event, Instrument, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::harness::{Outcome, Suite, fake_library, is_child, rerun};

const NVTX_TEST: &str = "observers::nvtx_gets_ranges_for_loads_runs_and_ops";

pub fn register(suite: &mut Suite) {
    tests!(suite.alone: spans_nest_under_the_callers_across_await);
    suite.add(NVTX_TEST, suite.can_fake_libraries, nvtx_gets_ranges_for_loads_runs_and_ops);
}

/// Notes the path of each span, and of each event of this test.
struct Paths(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Paths {
    fn on_new_span(&self, _: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let names = context.span_scope(id).unwrap().from_root().map(|span| span.name());
        self.0.lock().unwrap().push(Vec::from_iter(names).join("/"));
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        if event.metadata().target() == module_path!() {
            let names = context.event_scope(event).into_iter().flat_map(|it| it.from_root());
            self.0
                .lock()
                .unwrap()
                .push(names.map(|span| span.name()).collect::<Vec<_>>().join("/") + "!");
        }
    }
}

async fn spans_nest_under_the_callers_across_await(gpu: Executor) -> Outcome {
    let paths = Arc::<Mutex<Vec<String>>>::default();
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(Paths(paths.clone())),
    )?;
    let work = async move {
        let mut graph = Graph::new();
        graph.add(Op::host((), || tracing::info!("on a worker")))?;
        let program = gpu.load(graph.plan()?).await?;
        program.run(program.frame().await?).await?;
        tracing::info!("afterwards");
        overlane::Result::<()>::Ok(())
    };
    tokio::spawn(work.instrument(tracing::info_span!("mine"))).await??;
    assert_eq!(
        *paths.lock().unwrap(),
        ["mine", "mine/plan", "mine/load", "mine/run", "mine/run!", "mine!"]
    );
    Ok(())
}

fn nvtx_gets_ranges_for_loads_runs_and_ops() -> Outcome {
    if is_child() {
        let mut graph = Graph::named("demo");
        let x = graph.buffer::<u32>("x", 1);
        graph.add(ops::fill(x, 1).named("only op"))?;
        let program = Executor::open(Device::Cpu)?.load(graph.plan()?).wait()?;
        return Ok(program.run(program.frame().wait()?).wait().map(drop)?);
    }
    let folder = tempfile::tempdir()?;
    let log = folder.path().join("log");
    fake_library(folder.path(), "libnvtx3interop.so.1", include_str!("../support/fake_nvtx.c"))?;
    rerun(NVTX_TEST, |child| {
        child.env("OVERLANE_LIBRARY_PATH", folder.path()).env("NVTX_INJECTION64_PATH", &log)
    });
    assert_eq!(
        std::fs::read_to_string(log)?,
        "start load demo\nend \nstart run demo\npush only op\npop \nend \n"
    );
    Ok(())
}
