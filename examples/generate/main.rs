//! Answers a prompt with a language model of the Llama family, or serves it as OpenAI's API does.
//!
//! Exits with 2 if it fails.

#![warn(clippy::print_stdout, clippy::print_stderr)]

mod answer;
mod chat;
mod clients;
#[path = "../common/console.rs"]
mod console;
mod engine;
mod files;
#[path = "../common/hub.rs"]
mod hub;
#[path = "../common/listen.rs"]
mod listen;
mod model;
mod openai;
mod server;
#[cfg(test)]
mod tests;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use answer::Answer;
use chat::Message;
use clap::{Args, Parser, Subcommand, value_parser};
use console::Console;
use engine::{End, Engine};
use model::config::PAGE;
use model::{MAX_PICKS, Planned, Sampling};
use overlane::{BoxError, Bytes, Executor, Profile};
use server::Service;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Those that run, and those that wait.
const MAX_REQUESTS: usize = 256;

/// Answers a prompt with a language model of the Llama family.
#[derive(Parser)]
#[command(subcommand_negates_reqs = true)]
struct Options {
    /// A folder, or a repository of the model hub.
    #[arg(long, default_value = DEFAULT_MODEL, global = true)]
    model: String,
    /// All the memory that it may take on the device, such as 2GiB. What the model leaves goes to the cache.
    #[arg(long, value_name = "SIZE", global = true)]
    budget: Option<Bytes>,
    #[command(flatten)]
    question: Question,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Args, Default, PartialEq)]
struct Question {
    /// Put `--` before one that is the name of a command.
    #[arg(required = true)]
    prompt: Option<String>,
    /// A system message, in place of the template's own.
    #[arg(long)]
    system: Option<String>,
    /// The most tokens of the answer. Without it, the answer may fill the context.
    #[arg(long)]
    max_tokens: Option<NonZero<usize>>,
    /// From 0, which picks the likeliest token, to 2.
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Writes the timeline of the last step: .html, .json (Perfetto), .svg or .profile.
    #[arg(long, value_name = "OUT")]
    profile: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Serves OpenAI's /v1/chat/completions and /v1/models, on loopback.
    Serve {
        #[arg(long, default_value_t = 8080)]
        port: u16,
    },
    /// Loads a server of its own with 1, 16 and 64 clients, and prints what they measure.
    Measure {
        /// How long each of the five rounds lasts.
        #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
        seconds: u16,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    let mut console = Console::standard();
    let options: Options = console.options();
    match async { run(&Executor::new()?, options, &mut console).await }.await {
        Ok(()) => console.finish(0),
        Err(error) => console.fail(2, error),
    }
}

async fn run(gpu: &Executor, options: Options, console: &mut Console<'_>) -> Result<(), BoxError> {
    options.question.profile.iter().try_for_each(Profile::check_path)?;
    if !(0.0..=2.0).contains(&options.question.temperature) {
        return Err("--temperature must be from 0 to 2".into());
    } else if options.command.is_some() && options.question != Question::default() {
        return Err("a command takes no prompt, and only the options --model and --budget".into());
    }
    let (service, ops) = load(gpu, &options, console).await?;
    match options.command {
        None => ask(gpu, &service, ops, options.question, console).await,
        Some(Command::Serve { port }) => {
            let address = listen::listen(server::router(service), port).await?;
            console.note(format!("listening     http://{address}/v1"));
            Ok(tokio::signal::ctrl_c().await?)
        }
        Some(Command::Measure { seconds }) => {
            let address = listen::listen(server::router(service.clone()), 0).await?;
            clients::measure(gpu, &service, address, Duration::from_secs(seconds.into()), console)
                .await
        }
    }
}

/// Also gives the number of ops in a step.
async fn load(
    gpu: &Executor,
    options: &Options,
    console: &mut Console<'_>,
) -> Result<(Service, usize), BoxError> {
    let source = files::source(&options.model)?;
    let config = files::config(&source, console).await?;
    let chat = Arc::new(files::chat(&source, &config, console).await?);

    let requests = if options.command.is_some() { MAX_PICKS } else { 1 };
    let mut max_pages = config.context.div_ceil(PAGE).saturating_mul(requests).clamp(1, 1 << 20);
    if options.budget.is_none() {
        max_pages = max_pages
            .min(if requests > 1 && gpu.device().is_gpu() { 131_072 } else { 16_384 } / PAGE);
    }
    let budget = options.budget.unwrap_or(Bytes::new(gpu.free_memory()?.get() / 10 * 9));
    let planned = Planned::within(gpu, &config, budget, max_pages)?;
    console.note(format!("device        {}\n{planned}", gpu.device()));

    let (ops, weights) = (planned.ops(), files::weights(gpu, &source, &config, console).await?);
    let engine =
        Engine::start(planned.load(gpu, &weights).await?, chat.stops.clone(), MAX_REQUESTS);
    let cause =
        if engine.context < config.context { ", which a larger --budget raises" } else { "" };
    console.note(format!("context       {} tokens{cause}", engine.context));
    Ok((Service { name: options.model.clone(), chat, engine }, ops))
}

async fn ask(
    gpu: &Executor,
    service: &Service,
    ops: usize,
    question: Question,
    console: &mut Console<'_>,
) -> Result<(), BoxError> {
    let Question { prompt, system, max_tokens, temperature, seed, profile } = question;
    let messages = [("system", system), ("user", prompt)].into_iter();
    let messages = messages.filter_map(|(role, content)| Some(Message { role, content: content? }));
    let prompt = service.chat.prompt(&Vec::from_iter(messages))?;
    let (profiler, start) = (profile.map(|path| (gpu.profiler(ops), path)), Instant::now());
    let events = service.engine.submit(
        prompt,
        max_tokens.map(NonZero::get),
        Sampling { temperature, seed },
    )?;
    let mut answer = Answer::new(service.chat.clone(), events, Vec::new());
    while console.is_open()
        && let Some(piece) = answer.next().await?
    {
        write!(console, "{piece}");
    }
    writeln!(console);
    let cut = if answer.end == Some(End::Length) {
        "; that is the limit, so the answer is cut off"
    } else {
        ""
    };
    console.note(format!("made          {} tokens in {:.2?}{cut}", answer.tokens, start.elapsed()));
    if let Some((profiler, path)) = profiler {
        let profile = profiler.finish().await?;
        console.note(format!("\n{profile}"));
        profile.save(path)?;
    }
    Ok(())
}
