//! The model of `examples/embed` against PyTorch.
//! Both have the same seeded weights, in `f32` with no TF32.

#[path = "../../examples/embed/model.rs"]
mod model;

use std::time::Instant;

use model::{Model, Size};
use serde_json::Value;

use crate::python::Python;
use crate::rig::{Outcome, Rig, Samples, ensure, micros};

pub async fn sentences(rig: Rig, count: usize) -> Outcome<Value> {
    let (file, size) = (tempfile::NamedTempFile::new()?, Size::MINI_LM);
    let names = size.tensors().into_iter().map(|it| it.0.into());
    let mut python = Python::start(
        include_str!("embed.py"),
        [file.path().as_os_str().to_owned()].into_iter().chain(names),
    )?;

    let model =
        Model::load(&rig.gpu, size, bytemuck::pod_collect_to_vec(&std::fs::read(&file)?)).await?;
    let mut random = fastrand::Rng::with_seed(1);
    let ids = Vec::from_iter((0..count * 128).map(|_| random.u32(..size.words as u32)));
    let (batch, mut ours, mut samples) =
        (Vec::from_iter(ids.chunks(128)), Vec::new(), Samples::default());
    for round in 0..6 {
        let (times, expected): (Vec<f64>, Vec<Vec<f32>>) = python.ask(batch.clone().into())?;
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
    Ok(samples.report(&format!("PyTorch {} with CUDA Graph replay", python.version)))
}
