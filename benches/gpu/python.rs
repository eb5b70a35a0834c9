//! A baseline in Python, which runs in a process beside this one and takes turns with it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde::de::DeserializeOwned;

use crate::rig::Outcome;

/// The script prints its library's version, and then answers each line, all in JSON.
pub struct Python {
    child: Child,
    answers: BufReader<ChildStdout>,
    pub version: String,
}

impl Python {
    pub fn start(script: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Outcome<Self> {
        let mut command = Command::new("python3");
        let mut child = command
            .args(["-c", script])
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().ok_or("no pipe")?);
        let mut python = Self { child, answers, version: String::new() };
        python.version = python.answer()?;
        Ok(python)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, question: serde_json::Value) -> Outcome<T> {
        writeln!(self.child.stdin.as_ref().ok_or("no pipe")?, "{question}")?;
        self.answer()
    }

    fn answer<T: DeserializeOwned>(&mut self) -> Outcome<T> {
        let line = (&mut self.answers)
            .lines()
            .next()
            .ok_or("the baseline has ended; it needs python3 with its imports")?;
        Ok(serde_json::from_str(&line?)?)
    }
}

impl Drop for Python {
    /// Closes its input, at which it ends.
    fn drop(&mut self) {
        _ = self.child.wait();
    }
}
