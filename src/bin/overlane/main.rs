//! The `overlane` tool: lists devices, and plans and rehearses graph files.

mod arguments;
mod devices;
mod input;
mod json;
mod report;
mod terminal;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use arguments::{Command, Planning};
use clap::Parser;
use overlane::{BoxError, DeviceInfo, Executor, GraphFile, Plan, Rehearsal};

/// What there is to print about a file.
struct Outcome<'a> {
    file: &'a GraphFile,
    plan: &'a Plan,
    run: Option<(&'a Rehearsal, &'a DeviceInfo)>,
}

fn main() -> ExitCode {
    let command = Command::parse();
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let result = run(command, &mut out);
    let Err(error) = result.and(out.flush().map_err(Into::into)) else {
        return ExitCode::SUCCESS;
    };
    // Errors of reading come as text with the file's name, so these are of writing.
    let message = match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => return ExitCode::SUCCESS,
        Some(error) => format!("the output could not be written: {error}"),
        None => error.to_string(),
    };
    _ = writeln!(io::stderr(), "error: {}", terminal::printable(&message));
    ExitCode::FAILURE
}

fn run(command: Command, out: &mut impl Write) -> Result<(), BoxError> {
    match command {
        Command::Devices => devices::print(out),
        Command::Plan(planning) => {
            let file = terminal::while_busy("reading", || input::read(&planning.file))?;
            let plan = terminal::while_busy("planning", || file.plan(planning.options()))?;
            print(&Outcome { file: &file, plan: &plan, run: None }, &planning, out)?;
            // Freeing a million ops one by one takes longer than printing them.
            std::mem::forget((file, plan));
            Ok(())
        }
        Command::Rehearse { planning, device } => {
            let file = terminal::while_busy("reading", || input::read(&planning.file))?;
            let executor = device.map_or_else(Executor::new, Executor::open)?;
            let rehearse = || file.rehearse(&executor, planning.options());
            let rehearsal = terminal::while_busy("rehearsing", rehearse)?;
            let run = Some((&rehearsal, executor.device()));
            Ok(print(&Outcome { file: &file, plan: &rehearsal.plan, run }, &planning, out)?)
        }
    }
}

fn print(outcome: &Outcome, planning: &Planning, out: &mut impl Write) -> io::Result<()> {
    match planning {
        Planning { json: true, .. } => json::print(outcome, out),
        Planning { dot: true, .. } => out.write_all(outcome.plan.to_dot().as_bytes()),
        _ => report::print(outcome, out),
    }
}
