//! What waiting costs the rest of the process: CPU time, and the punctuality of its timers.

use std::time::{Duration, Instant};

use futures::FutureExt;
use serde_json::{Value, json};

use crate::many::Ours;
use crate::rig::{Outcome, Rig, ensure, micros, quantile};
use crate::waiting::spinning;

const WAIT: Duration = Duration::from_millis(200);

/// The user and system time of all threads.
fn cpu_micros() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

/// CPU time, rather than wall time, for a kernel of 200 ms and for as long with nothing to do.
pub async fn cpu(rig: Rig) -> Outcome<Value> {
    let (program, count, mut theirs) = spinning(&rig, WAIT).await?;
    let (mut frame, mut times) = (program.frame().await?, [const { Vec::new() }; 3]);
    for _ in 0..5 {
        let start = cpu_micros();
        frame = program.run(frame).await?;
        let awaited = cpu_micros();
        theirs.run()?;
        let blocked = cpu_micros();
        tokio::time::sleep(WAIT).await;
        times[0].push(awaited - start);
        times[1].push(blocked - awaited);
        times[2].push(cpu_micros() - blocked);
    }
    ensure(count.download().await? == [5] && theirs.count()? == 5, "the count")?;
    let [ours_us, baseline_us, idle_us] = times.map(|times| quantile(&times, 0.5));
    Ok(json!({
        "ours_us": ours_us, "baseline": "CPU time of a blocking synchronize", "baseline_us": baseline_us,
        "idle_us": idle_us,
    }))
}

/// How much longer than 1 ms each sleep of that length lasts, for a second.
async fn lateness() -> Vec<f64> {
    let (start, mut late) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_secs(1) {
        let asleep = Instant::now();
        tokio::time::sleep(Duration::from_millis(1)).await;
        late.push(micros(asleep) - 1000.0);
    }
    late
}

/// A timer's lateness while the tasks of `await/many` run on its runtime, and while nothing does.
pub async fn timer(rig: Rig) -> Outcome<Value> {
    let (load, frames) = Ours::new(&rig).await?;
    let (mut frames, idle) = (load.round(frames).await?, tokio::spawn(lateness()).await?);
    let mut timer = tokio::spawn(lateness());
    let loaded = loop {
        frames = load.round(frames).await?;
        if let Some(late) = (&mut timer).now_or_never() {
            break late?;
        }
    };
    Ok(json!({
        "ours_us": quantile(&loaded, 0.5), "ours_p99_us": quantile(&loaded, 0.99),
        "baseline": "the lateness on an idle runtime",
        "baseline_us": quantile(&idle, 0.5), "baseline_p99_us": quantile(&idle, 0.99),
    }))
}
