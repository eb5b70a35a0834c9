//! The model of `examples/embed` against PyTorch, which runs in a process beside this one and takes
//! turns with it. Both have the same seeded weights, in `f32` with no TF32.

#[path = "../../examples/embed/model.rs"]
mod model;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use model::{Model, Size};
use serde_json::Value;

use crate::rig::{Outcome, Rig, Samples, ensure, micros};

pub async fn sentences(rig: Rig, count: usize) -> Outcome<Value> {
    let (file, size) = (tempfile::NamedTempFile::new()?, Size::MINI_LM);
    let mut command = Command::new("python3");
    command
        .args(["-c", include_str!("embed.py")])
        .arg(file.path())
        .args(size.tensors().into_iter().map(|it| it.0));
    let mut python = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut ask, answers) = python.stdin.take().zip(python.stdout.take()).ok_or("no pipes")?;
    let mut answers = BufReader::new(answers).lines();
    let mut answer = move || -> Outcome<String> {
        Ok(answers.next().ok_or("it needs python3 with torch and transformers")??)
    };
    let version: String = serde_json::from_str(&answer()?)?;

    let model =
        Model::load(&rig.gpu, size, bytemuck::pod_collect_to_vec(&std::fs::read(&file)?)).await?;
    let mut random = fastrand::Rng::with_seed(1);
    let ids = Vec::from_iter((0..count * 128).map(|_| random.u32(..size.words as u32)));
    let (batch, mut ours, mut samples) =
        (Vec::from_iter(ids.chunks(128)), Vec::new(), Samples::default());
    for round in 0..6 {
        writeln!(ask, "{batch:?}")?;
        let (times, expected): (Vec<f64>, Vec<Vec<f32>>) = serde_json::from_str(&answer()?)?;
        for time in times {
            let start = Instant::now();
            ours = model.embed(&batch).await?;
            samples.ours.extend((round > 0).then(|| micros(start)));
            samples.baseline.extend((round > 0).then_some(time));
        }
        let errors = Vec::from_iter(
            ours.iter().flatten().zip(expected.concat()).map(|(a, b)| (a - b).abs()),
        );
        ensure(
            errors.len() == count * model::HIDDEN && errors.iter().all(|&error| error < 1e-5),
            "the embeddings",
        )?;
    }
    drop(ask);
    python.wait()?;
    Ok(samples.report(&format!("PyTorch {version} with CUDA Graph replay")))
}
