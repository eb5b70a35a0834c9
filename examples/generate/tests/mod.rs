//! `reference.json` has what transformers gives: `reference.py` prints it.

#![expect(clippy::print_stdout, reason = "the test harness captures it")]

mod real;
mod seeded;
mod serving;

use std::io::sink;
use std::sync::LazyLock;

use overlane::{Device, Executor};
use serde_json::Value;

use crate::console::Console;
use crate::model::{Model, Planned};
use crate::{files, hub};

static REFERENCE: LazyLock<Value> =
    LazyLock::new(|| include_str!("reference.json").parse().unwrap());

fn quiet() -> Console<'static> {
    Console::new(sink(), sink())
}

fn open(device: Device) -> Executor {
    Executor::open(device).unwrap()
}

fn parsed<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

async fn load(gpu: &Executor, source: &hub::Source, pages: usize) -> Model {
    let config = files::config(source, &mut quiet()).await.unwrap();
    let weights = files::weights(gpu, source, &config, &mut quiet()).await.unwrap();
    Planned::new(gpu, &config, pages).unwrap().load(gpu, &weights).await.unwrap()
}

/// Those of the last step's pick with this number.
async fn logits(model: &Model, pick: usize) -> Vec<f32> {
    let len = model.config.vocabulary;
    model.logits.range(pick * len..(pick + 1) * len).download().await.unwrap()
}

/// The largest difference, which is infinite for a NaN.
fn error(ours: impl IntoIterator<Item = f32>, expected: &[f32]) -> f32 {
    let ours = Vec::from_iter(ours);
    assert_eq!(ours.len(), expected.len());
    let each = ours.iter().zip(expected).map(|(a, b)| (a - b).abs());
    each.map(|it| if it.is_nan() { f32::INFINITY } else { it }).fold(0.0, f32::max)
}
