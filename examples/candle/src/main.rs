//! candle's BERT as one op among Overlane's, replayed with its temporaries in the arena.
//!
//! The model has MiniLM-L6's shape and random weights. Each result is checked against candle alone.

mod bridge;

use std::sync::Arc;
use std::time::Instant;

use bridge::Borrowed;
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::bert::{BertModel, Config};
use overlane::interop::cudarc_0_19 as interop;
use overlane::ops::linalg::{self, Matrix};
use overlane::{BoxError, Graph, Op, ops};

const HIDDEN: usize = 384;
const MAX_TOKENS: usize = 128;
const RUNS: usize = 200;

fn main() -> Result<(), BoxError> {
    let device = Device::new_cuda_with_stream(0)?;
    let cuda = device.as_cuda_device()?.clone();
    // SAFETY: candle has one stream, and Overlane orders it with its own.
    unsafe { cuda.disable_event_tracking() };
    let config = Config {
        hidden_size: HIDDEN,
        num_hidden_layers: 6,
        intermediate_size: 1536,
        ..Config::default()
    };
    let weights = VarMap::new();
    BertModel::load(VarBuilder::from_varmap(&weights, DType::F32, &device), &config)?;
    // Variables would keep every temporary alive, for gradients.
    let weights = weights
        .data()
        .lock()
        .unwrap()
        .iter()
        .map(|(name, it)| (name.clone(), it.as_detached_tensor()))
        .collect();
    let model =
        Arc::new(BertModel::load(VarBuilder::from_tensors(weights, DType::F32, &device), &config)?);

    let sentence = |run: usize| {
        Vec::from_iter(
            (0..[MAX_TOKENS, 40][run % 2]).map(|at| ((run * 31 + at * 97) % 30_000) as u16),
        )
    };
    let (mut expected, mut alone) = (Vec::new(), Vec::new());
    for run in 0..RUNS {
        let start = Instant::now();
        let ids =
            Tensor::from_iter(sentence(run).into_iter().map(u32::from), &device)?.unsqueeze(0)?;
        expected
            .push(model.forward(&ids, &ids.zeros_like()?, None)?.sum((0, 1))?.to_vec1::<f32>()?);
        alone.push(start.elapsed());
    }

    let stream = cuda.cuda_stream();
    let bert = interop::call(&stream, 64 << 20, move |views| -> Result<(), BoxError> {
        // candle uploads shapes from ordinary memory, which no replay could read again.
        let _shapes_stay_on_the_device = cuda.enable_cuda_graph_htod_cache();
        // SAFETY: `ids` and its uses end with the closure, and the result's view has no other use.
        unsafe {
            let ids = Borrowed::<u32>::new(views, 0, (1, views.value::<usize>(2)?), &cuda)?;
            bridge::deliver::<f32>(views, 1, &model.forward(&ids, &ids.zeros_like()?, None)?)
        }
    })?;
    let mut graph = Graph::new();
    let tokens = graph.length("tokens", MAX_TOKENS);
    let (short_ids, sum) =
        (graph.input::<u16>("short ids", tokens), graph.output::<f32>("sum", HIDDEN));
    let (ids, ones) = (graph.buffer::<u32>("ids", tokens), graph.buffer::<f32>("ones", tokens));
    let states = graph.buffer::<f32>("states", tokens * HIDDEN);
    graph.add(ops::cast(short_ids, ids))?;
    // SAFETY: the closure reads `ids` and writes `states`.
    graph.add(unsafe { Op::raw(bert, (ids.read(), states.write(), tokens)) }.named("bert"))?;
    graph.add(ops::fill(ones, 1.0))?;
    graph.add(linalg::gemv(1.0, Matrix::row_major(states, tokens, HIDDEN).t(), ones, 0.0, sum))?;

    let gpu = interop::executor(stream.context())?;
    let program = gpu.load(graph.plan()?).wait()?;
    println!("planned peak: {}", program.plan().memory().device);
    let (mut frame, mut ours) = (program.frame().wait()?, Vec::new());
    for (run, expected) in expected.iter().enumerate() {
        let (start, sentence) = (Instant::now(), sentence(run));
        frame.set_len(tokens, sentence.len())?;
        frame[short_ids].copy_from_slice(&sentence);
        frame = program.run(frame).wait()?;
        ours.push(start.elapsed());
        if !frame[sum].iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-3) {
            return Err(format!("run {run} differs from candle's own").into());
        }
    }
    let [ours, alone] = [ours, alone].map(|mut times| *times.select_nth_unstable(RUNS / 2).1);
    println!(
        "{} of {RUNS} runs replayed; the median took {ours:.2?}, and with candle alone {alone:.2?}",
        gpu.stats().replayed
    );
    Ok(())
}
