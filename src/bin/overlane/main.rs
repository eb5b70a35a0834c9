//! The `overlane` tool: lists devices, plans and rehearses graph files, and opens profiles.

mod arguments;
mod devices;
mod input;
mod json;
#[path = "../../base/printable.rs"]
mod printable;
mod report;
mod terminal;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use arguments::{Command, Planning};
use clap::Parser;
use overlane::devices::DeviceInfo;
use overlane::observe::Rehearsal;
use overlane::{BoxError, Executor, GraphFile, Plan, Profile};

/// What there is to print about a file.
struct Outcome<'a> {
    file: &'a GraphFile,
    plan: &'a Plan,
    run: Option<(&'a Rehearsal, &'a DeviceInfo)>,
    profile: Option<Profile>,
}

fn main() -> ExitCode {
    let command = Command::parse();
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let result = run(command, &mut out);
    let Err(error) = result.and(out.flush().map_err(Into::into)) else {
        return ExitCode::SUCCESS;
    };
    // Read errors arrive as strings with the file's name, so an `io::Error` is a write error.
    let message = match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => return ExitCode::SUCCESS,
        Some(error) => format!("the output could not be written: {error}"),
        None => error.to_string(),
    };
    _ = writeln!(io::stderr(), "error: {}", printable::printable(&message));
    ExitCode::FAILURE
}

fn run(command: Command, out: &mut impl Write) -> Result<(), BoxError> {
    match command {
        Command::Devices => devices::print(out),
        Command::Plan { planning, devices, no_peer_to_peer } => {
            let file = read(&planning)?;
            let options = planning.options().devices(devices.into()).peer_to_peer(!no_peer_to_peer);
            let plan = terminal::while_busy("planning", |_| file.plan(options))?;
            let profile = planning.profile.as_ref().map(|_| plan.profile());
            print(&Outcome { file: &file, plan: &plan, run: None, profile }, &planning, out)?;
            // Freeing a million ops one by one takes longer than printing them.
            std::mem::forget((file, plan));
            Ok(())
        }
        Command::Rehearse { planning, device } => {
            let (file, options) = (read(&planning)?, planning.options());
            let executor = device.map_or_else(Executor::new, Executor::open)?;
            let profiler = planning.profile.as_ref().map(|_| executor.profiler(usize::MAX));
            let rehearsal = terminal::while_busy("rehearsing", |bar| match bar {
                Some(bar) if is_long(&file, &planning) => {
                    file.rehearse_with_progress(&executor, options, |it| terminal::show(bar, it))
                }
                _ => file.rehearse(&executor, options),
            })?;
            let (run, profile) = (
                Some((&rehearsal, executor.device())),
                profiler.map(|it| it.finish().wait()).transpose()?,
            );
            print(&Outcome { file: &file, plan: &rehearsal.plan, run, profile }, &planning, out)
        }
        Command::Profile { file, exports } => {
            exports.iter().try_for_each(Profile::check_path)?;
            let profile = terminal::while_busy("reading", |_| input::profile(&file))?;
            exports.iter().try_for_each(|path| profile.save(path))?;
            Ok(writeln!(out, "{profile}")?)
        }
    }
}

fn read(planning: &Planning) -> Result<GraphFile, BoxError> {
    planning.profile.iter().try_for_each(Profile::check_path)?;
    Ok(terminal::while_busy("reading", |_| input::graph(&planning.file))?)
}

/// Reporting progress slows a run a little, so only a long run gets a progress bar.
fn is_long(file: &GraphFile, planning: &Planning) -> bool {
    let rough = file.plan(planning.options().effort(Duration::ZERO));
    rough.is_ok_and(|plan| plan.makespan() >= Duration::from_millis(500))
}

fn print(outcome: &Outcome, planning: &Planning, out: &mut impl Write) -> Result<(), BoxError> {
    if let Some((profile, path)) = outcome.profile.as_ref().zip(planning.profile.as_ref()) {
        profile.save(path)?;
    }
    Ok(match planning {
        Planning { json: true, .. } => json::print(outcome, out),
        Planning { dot: true, .. } => out.write_all(outcome.plan.to_dot().as_bytes()),
        _ => report::print(outcome, out),
    }?)
}
