//! Sentence embeddings with sentence-transformers/all-MiniLM-L6-v2, for a file or over HTTP.
//!
//! Exits with 2 if it fails.

#![warn(clippy::print_stdout, clippy::print_stderr)]

mod batcher;
mod clients;
#[path = "../common/console.rs"]
mod console;
mod files;
mod formats;
#[path = "../common/hub.rs"]
mod hub;
#[path = "../common/listen.rs"]
mod listen;
#[cfg(test)]
#[path = "../common/lost_output.rs"]
mod lost_output;
mod model;
mod server;
#[cfg(test)]
mod tests;

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use batcher::{Batcher, MOST_PER_REQUEST};
use clap::{Parser, Subcommand, value_parser};
use console::Console;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use model::{Model, Size};
use overlane::{BoxError, Executor};
use server::Service;
use tokio::sync::Semaphore;

const MOST_OPEN_REQUESTS: usize = 1024;
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Embeds sentences. One of more than 256 tokens is cut there, as the reference does.
#[derive(Parser)]
struct Options {
    /// A folder with model.safetensors and tokenizer.json. Without one, they come from the model hub.
    #[arg(long, value_name = "FOLDER", global = true)]
    model: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Prints a JSON array for each line of a UTF-8 file, or of standard input for -.
    Lines { file: PathBuf },
    /// Serves POST /embed, with {"inputs": [text, …]}, and OpenAI's /v1/embeddings, on loopback.
    Serve {
        #[arg(long, default_value_t = 8080)]
        port: u16,
    },
    /// Loads a server of its own with 1, 16 and 256 clients, and prints what they measure.
    Measure {
        /// How long each of the eight rounds lasts.
        #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
        seconds: u16,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    let mut console = Console::standard();
    let options: Options = console.options();
    match run(options, &mut console).await {
        Ok(()) => console.finish(0),
        Err(error) => console.fail(2, error),
    }
}

async fn run(options: Options, console: &mut Console<'_>) -> Result<(), BoxError> {
    let (gpu, (weights, tokenizer)) =
        (Executor::new()?, files::read(options.model.as_deref(), console).await?);
    let model = Model::load(&gpu, Size::MINI_LM, weights).await?;
    console.note(format!("device        {}\nmemory        {}", gpu.device(), gpu.stats().device));
    let admission = Arc::new(Semaphore::new(MOST_OPEN_REQUESTS));
    let service = Service {
        batcher: Batcher::start(model),
        tokenizer: Arc::new(tokenizer),
        admission,
        time_limit: TIME_LIMIT,
    };
    match options.command {
        Command::Lines { file } if file == Path::new("-") => {
            lines(&service, std::io::stdin().lock(), console).await
        }
        Command::Lines { file } => {
            let input = std::fs::File::open(&file)
                .map_err(|error| format!("{}: {error}", file.display()))?;
            lines(&service, BufReader::new(input), console).await
        }
        Command::Serve { port } => {
            console.note(format!("listening     http://{}/embed", listen(service, port).await?));
            Ok(tokio::signal::ctrl_c().await?)
        }
        Command::Measure { seconds } => {
            let round = Duration::from_secs(seconds.into());
            clients::measure(&gpu, listen(service, 0).await?, round, console).await
        }
    }
}

/// Serves until the runtime ends.
async fn listen(service: Service, port: u16) -> Result<SocketAddr, BoxError> {
    listen::listen(server::router(service), port).await
}

async fn lines(
    service: &Service,
    input: impl BufRead,
    console: &mut Console<'_>,
) -> Result<(), BoxError> {
    let bar = ProgressBar::new_spinner();
    let numbered = (1..)
        .zip(input.lines())
        .map(|(at, line)| line.map_err(|error| format!("line {at}: {error}")));
    let embed = async |texts: Vec<Result<String, String>>| {
        let (texts, tokenizer) =
            (texts.into_iter().collect::<Result<Vec<_>, _>>()?, service.tokenizer.clone());
        let sentences =
            tokio::task::spawn_blocking(move || server::tokenise(&tokenizer, &texts)).await??;
        service.batcher.embed(sentences).await
    };
    let mut embedded =
        std::pin::pin!(stream::iter(numbered).chunks(MOST_PER_REQUEST).map(&embed).buffered(32));
    while console.is_open()
        && let Some(embeddings) = embedded.try_next().await?
    {
        for embedding in &embeddings {
            writeln!(console, "{}", serde_json::to_string(embedding)?);
        }
        bar.inc(embeddings.len() as u64);
        bar.set_message(format!("{} lines", bar.position()));
    }
    bar.finish_and_clear();
    Ok(())
}
