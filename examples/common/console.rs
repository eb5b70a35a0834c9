//! Prints for the examples, where `println!` would panic on a closed pipe or a full disk.
//!
//! A failed write stops the printing but not the work, so results and profiles are still saved.

use std::fmt::{Arguments, Display};
use std::io::{self, Write};
use std::process::ExitCode;

pub struct Console<'a> {
    out: Box<dyn Write + 'a>,
    errors: Box<dyn Write + 'a>,
    /// The first write to `out` that failed.
    failure: Option<io::Error>,
}

impl<'a> Console<'a> {
    pub fn new(out: impl Write + 'a, errors: impl Write + 'a) -> Self {
        Self { out: Box::new(out), errors: Box::new(errors), failure: None }
    }

    pub fn standard() -> Self {
        Self::new(io::stdout(), io::stderr())
    }

    /// Parses the command line, or exits. Unlike `Parser::parse`, it fails if the help is lost.
    pub fn options<T: clap::Parser>(&mut self) -> T {
        T::try_parse().unwrap_or_else(|message| {
            if message.use_stderr() {
                message.exit();
            }
            self.failure = message.print().err();
            std::process::exit(self.status(0).into())
        })
    }

    /// What `writeln!(console, …)` calls.
    pub fn write_fmt(&mut self, text: Arguments) {
        if self.is_open() {
            self.failure = self.out.write_fmt(text).and_then(|()| self.out.flush()).err();
        }
    }

    /// False once a write has failed. Work whose only result is what it prints can then stop.
    pub fn is_open(&self) -> bool {
        self.failure.is_none()
    }

    /// Writes a line to standard error. If that fails, there is nowhere left to say so.
    pub fn note(&mut self, line: impl Display) {
        _ = writeln!(self.errors, "{line}");
    }

    pub fn fail(mut self, status: u8, error: impl Display) -> ExitCode {
        self.note(format_args!("error: {error}"));
        self.finish(status)
    }

    /// Gives `status`, or 2 if output was lost. A reader that left, as `head` does, is no loss.
    pub fn finish(mut self, status: u8) -> ExitCode {
        self.status(status).into()
    }

    fn status(&mut self, status: u8) -> u8 {
        match self.failure.take() {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                self.note(format_args!("error: the output could not be written: {error}"));
                2
            }
            _ => status,
        }
    }
}
