//! Clients that load a server of this process, and what they measure.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use overlane::{BoxError, Executor};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::console::Console;

const WORDS: [&str; 8] = ["the", "river", "carried", "seven", "boats", "past", "quiet", "villages"];

/// A connection that is kept alive.
pub struct Client(BufReader<TcpStream>);

impl Client {
    pub async fn connect(server: SocketAddr) -> Result<Self, BoxError> {
        let stream = TcpStream::connect(server).await?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    pub async fn send(&mut self, body: &str) -> Result<(), BoxError> {
        self.send_to("/embed", body).await
    }

    pub async fn send_to(&mut self, path: &str, body: &str) -> Result<(), BoxError> {
        let request = format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        Ok(self.0.write_all(request.as_bytes()).await?)
    }

    /// The status and the body.
    pub async fn receive(&mut self) -> Result<(u16, String), BoxError> {
        let mut head = String::new();
        while self.0.read_line(&mut head).await? > 2 {}
        let after = |key| {
            head.split_once(key)
                .and_then(|it| it.1.split_whitespace().next())
                .ok_or("the answer is cut off")
        };
        let mut body = vec![0; after("content-length:")?.parse()?];
        self.0.read_exact(&mut body).await?;
        Ok((after("HTTP/1.1")?.parse()?, String::from_utf8(body)?))
    }
}

/// Each request is one sentence of 4 to 40 words. Returns the microseconds of each that was answered.
async fn client(
    server: SocketAddr,
    seed: u64,
    until: Instant,
    leaves_early: bool,
) -> Result<Vec<u64>, BoxError> {
    let (mut random, mut times, mut client) =
        (fastrand::Rng::with_seed(seed), Vec::new(), Client::connect(server).await?);
    while Instant::now() < until {
        let words =
            Vec::from_iter((0..random.usize(4..=40)).map(|_| WORDS[random.usize(..WORDS.len())]));
        let (body, start) = (json!({"inputs": [words.join(" ")]}).to_string(), Instant::now());
        client.send(&body).await?;
        if leaves_early {
            tokio::time::sleep(Duration::from_millis(random.u64(..2))).await;
            client = Client::connect(server).await?;
            continue;
        }
        match client.receive().await? {
            (200, _) => times.push(start.elapsed().as_micros() as u64),
            (status, why) => return Err(format!("status {status}: {why}").into()),
        }
    }
    Ok(times)
}

fn resident_bytes() -> Option<u64> {
    let (mut system, own) = (sysinfo::System::new(), sysinfo::get_current_pid().ok()?);
    system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[own]), false);
    Some(system.process(own)?.memory())
}

/// Prints a JSON line for each round. The first makes most recordings, and in the last four a tenth of
/// the clients disconnect before each answer.
pub async fn measure(
    gpu: &Executor,
    server: SocketAddr,
    round: Duration,
    console: &mut Console<'_>,
) -> Result<(), BoxError> {
    for (clients, leaving) in
        [(256, 0), (1, 0), (16, 0), (256, 0), (256, 26), (256, 26), (256, 26), (256, 26)]
    {
        let start = Instant::now();
        let tasks =
            (0..clients).map(|nth| tokio::spawn(client(server, nth, start + round, nth < leaving)));
        let mut times = futures::future::try_join_all(tasks)
            .await?
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let (rate, stats) = (times.len() as f64 / start.elapsed().as_secs_f64(), gpu.stats());
        times.sort_unstable();
        let line = json!({
            "clients": clients, "disconnecting": leaving, "requests_a_second": rate.round(),
            "p50_us": times.get(times.len() / 2), "p99_us": times.get(times.len() * 99 / 100),
            "device_bytes": stats.device.get(), "pinned_bytes": stats.pinned.get(), "resident_bytes": resident_bytes(),
        });
        writeln!(console, "{line}");
        if !console.is_open() {
            break;
        }
    }
    Ok(())
}
