//! Starts the tool, and judges how it ended.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

/// A bundle has the tool in `bin`, beside the folder of its tests.
fn path() -> PathBuf {
    let bundled = std::env::current_exe().unwrap().with_file_name("../bin/overlane");
    if bundled.is_file() { bundled } else { env!("CARGO_BIN_EXE_overlane").into() }
}

pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(path());
    command.args(arguments.split_whitespace());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn feed(command: &mut Command, input: &str) -> Ended {
    let mut child = command.spawn().unwrap();
    // The tool may rightly end without reading.
    _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    Ended(child.wait_with_output().unwrap())
}

pub fn run(arguments: &str, input: &str) -> Ended {
    feed(&mut command(arguments), input)
}

pub struct Ended(pub Output);

impl Ended {
    /// What it printed, given that it succeeded with no complaint.
    #[track_caller]
    pub fn text(self) -> String {
        assert!(self.0.status.success() && self.0.stderr.is_empty(), "{:?}", self.0);
        String::from_utf8(self.0.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) {
        let message = String::from_utf8_lossy(&self.0.stderr);
        assert!(self.0.status.code() == Some(code) && self.0.stdout.is_empty(), "{:?}", self.0);
        assert!(message.starts_with("error: "), "{message}");
        assert!(words.iter().all(|word| message.contains(word)), "{words:?} in: {message}");
    }
}
