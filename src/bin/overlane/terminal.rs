//! The spinner and the progress bar that a terminal shows during long work.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use overlane::observe::Progress;

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is well formed")
}

/// Runs `work`, with a spinner on standard error once 200 ms have passed. `work` gets the spinner,
/// or `None` if standard error is not a terminal.
pub fn while_busy<T>(doing: &'static str, work: impl FnOnce(Option<&ProgressBar>) -> T) -> T {
    let spinner =
        &ProgressBar::new_spinner().with_style(style(&format!("{{spinner}} {doing} {{elapsed}}")));
    if spinner.is_hidden() {
        return work(None);
    }
    let (working, ended) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                spinner.tick();
            }
            spinner.finish_and_clear();
        });
        let _working = working;
        work(Some(spinner))
    })
}

/// Turns a spinner into a bar.
pub fn show(bar: &ProgressBar, progress: Progress) {
    bar.set_style(style("{bar:40} {pos}/{len} ops {elapsed}"));
    bar.set_length(progress.total as u64);
    bar.set_position(progress.done as u64);
}
