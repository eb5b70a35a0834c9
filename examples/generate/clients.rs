//! Clients that load a server of this process, and what they measure.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use overlane::{BoxError, Executor};
use serde_json::{Value, json};

use crate::console::Console;
use crate::server::Service;

const WORDS: [&str; 8] = ["the", "river", "carried", "seven", "boats", "past", "quiet", "villages"];
const ANSWER_TOKENS: usize = 128;

/// The status and the lines of a reply. Dropping those disconnects. Blocks.
pub fn post(
    server: SocketAddr,
    body: &str,
) -> Result<(u16, impl Iterator<Item = std::io::Result<String>> + use<>), BoxError> {
    let request = ureq::post(format!("http://{server}/v1/chat/completions")).config();
    let reply = request.proxy(None).http_status_as_error(false).build().send(body)?;
    Ok((reply.status().as_u16(), BufReader::new(reply.into_body().into_reader()).lines()))
}

#[derive(Default)]
struct Seen {
    /// Of the answers that were read to their ends.
    tokens: u64,
    first_token_us: Vec<u64>,
}

/// Each prompt has 32 to 480 words. A tenth of the requests are left after their first few tokens. Blocks.
fn client(server: SocketAddr, model: &str, seed: u64, until: Instant) -> Result<Seen, BoxError> {
    let (mut random, mut seen) = (fastrand::Rng::with_seed(seed), Seen::default());
    while Instant::now() < until {
        let words =
            Vec::from_iter((0..random.usize(32..=480)).map(|_| WORDS[random.usize(..WORDS.len())]));
        let body = json!({
            "model": model, "messages": [{"role": "user", "content": words.join(" ")}], "seed": random.u32(..),
            "max_tokens": ANSWER_TOKENS, "stream": true, "stream_options": {"include_usage": true},
        });
        let (start, patience) =
            (Instant::now(), if random.u8(..10) == 0 { random.usize(1..16) } else { usize::MAX });
        let (status, lines) = post(server, &body.to_string())?;
        // The first has only the role.
        let chunks = lines
            .filter(|line| !line.as_ref().is_ok_and(|it| it.is_empty() || it == "data: [DONE]"));
        for (nth, line) in chunks.skip(usize::from(status == 200)).take(patience).enumerate() {
            let chunk: Value = serde_json::from_str(line?.trim_start_matches("data: "))?;
            if let Some(error) = chunk.get("error") {
                return Err(format!("status {status}: {error}").into());
            }
            seen.first_token_us.extend((nth == 0).then(|| start.elapsed().as_micros() as u64));
            seen.tokens += chunk["usage"]["completion_tokens"].as_u64().unwrap_or(0);
        }
    }
    Ok(seen)
}

/// Prints a JSON line for each round. The first makes most recordings.
pub async fn measure(
    gpu: &Executor,
    service: &Service,
    server: SocketAddr,
    round: Duration,
    console: &mut Console<'_>,
) -> Result<(), BoxError> {
    for clients in [64, 1, 16, 64, 64] {
        let start = Instant::now();
        let tasks = (0..clients).map(|nth| {
            let model = service.name.clone();
            tokio::task::spawn_blocking(move || client(server, &model, nth, start + round))
        });
        let all = futures::future::try_join_all(tasks)
            .await?
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        let rate =
            all.iter().map(|it| it.tokens).sum::<u64>() as f64 / start.elapsed().as_secs_f64();
        let mut times = Vec::from_iter(all.into_iter().flat_map(|it| it.first_token_us));
        times.sort_unstable();
        // The last to leave frees its pages after a step.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let stats = gpu.stats();
        let line = json!({
            "clients": clients, "requests": times.len(), "tokens_a_second": rate.round(),
            "first_token_p50_us": times.get(times.len() / 2), "first_token_p99_us": times.get(times.len() * 99 / 100),
            "device_bytes": stats.device.get(), "pinned_bytes": stats.pinned.get(),
            "pages_in_use": service.engine.pages_in_use.load(Relaxed),
        });
        writeln!(console, "{line}");
        if !console.is_open() {
            break;
        }
    }
    Ok(())
}
