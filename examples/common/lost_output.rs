//! The test that every example takes: how it ends when its output cannot be written.

use std::io::Write;
use std::process::ExitCode;

use crate::console::Console;

/// Runs the example into a closed pipe, and then into a full disk. It must succeed both times.
pub async fn ends_well(example: impl AsyncFn(&mut Console)) {
    let ending = async |out: &mut dyn Write| {
        let mut errors = Vec::new();
        let mut console = Console::new(out, &mut errors);
        example(&mut console).await;
        (console.finish(0), String::from_utf8(errors).unwrap())
    };
    let (reader, mut closed_pipe) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(ending(&mut closed_pipe).await, (ExitCode::SUCCESS, String::new()));

    let mut full_disk: &mut [u8] = &mut [];
    let (status, errors) = ending(&mut full_disk).await;
    assert_eq!((status, errors.lines().count()), (ExitCode::from(2), 1));
    assert!(errors.starts_with("error: the output could not be written"), "{errors}");
}
