//! The model of `examples/generate`, with seeded weights and a context of 512: the time of one token.

#[path = "../../examples/generate/model/mod.rs"]
#[allow(dead_code, reason = "only the server needs some of it")]
mod model;

use std::time::Instant;

use model::config::{Config, PAGE};
use model::kernels::{self, LONE_THREADS, THREADS};
use model::{MAX_TOKENS, Model, Part, Planned, Sampling};
use overlane::half::bf16;
use overlane::{DeviceBuffer, Job, expr};
use serde_json::{Value, json};

use crate::by_hand::{HandGraph, Launch};
use crate::nvrtc::compile;
use crate::python::Python;
use crate::rig::{Outcome, RawFunction, Rig, Samples, address, ensure, load, micros, quantile};

const CONTEXT: usize = 512;
const STEPS: usize = 32;
/// Of each request.
const PAGES: usize = (CONTEXT + STEPS).div_ceil(PAGE);

pub fn smol_lm2_135m() -> Value {
    json!({
        "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
        "num_key_value_heads": 3, "vocab_size": 49_152, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
        "rope_theta": 1e5, "tie_word_embeddings": true,
    })
}

pub fn llama_1b() -> Value {
    json!({
        "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5, "tie_word_embeddings": true,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    })
}

/// Gains of 1, and other weights within ±1/32.
async fn seeded(rig: &Rig, config: &Config) -> Outcome<DeviceBuffer<bf16>> {
    let (weights, mut job, mut end) =
        (rig.gpu.unwritten("weights", config.weights_len()).await?, Job::new(), 0);
    let (all, bits) = (job.share(&weights), expr::index().cast::<u32>() * 2_654_435_761);
    let bits = (&bits ^ (&bits >> 15)) * 2_246_822_519;
    job.assign(all, (((bits >> 24).cast::<f32>() - 127.5) / 4096.0).cast::<bf16>())?;
    for (_, shape) in config.tensors() {
        end += shape.iter().product::<usize>();
        if let [len] = shape[..] {
            job.assign(all.range(end - len..end), bf16::ONE)?;
        }
    }
    rig.gpu.submit(job).await?;
    Ok(weights)
}

/// A model whose cache has a prompt for each of some requests.
struct Prefilled {
    model: Model,
    pages: Vec<usize>,
    prompts: Vec<Vec<u32>>,
}

impl Prefilled {
    async fn new(
        rig: &Rig,
        config: &Config,
        weights: &DeviceBuffer<bf16>,
        requests: usize,
    ) -> Outcome<Self> {
        let mut model =
            Planned::new(&rig.gpu, config, requests * PAGES)?.load(&rig.gpu, weights).await?;
        let (pages, mut random) =
            (Vec::from_iter(0..requests * PAGES), fastrand::Rng::with_seed(1));
        let prompt =
            |_| Vec::from_iter((0..CONTEXT).map(|_| random.u32(..config.vocabulary as u32)));
        let prompts = Vec::from_iter((0..requests).map(prompt));
        for (prompt, pages) in prompts.iter().zip(pages.chunks(PAGES)) {
            for (tokens, position) in prompt.chunks(MAX_TOKENS).zip((0..).step_by(MAX_TOKENS)) {
                model.step(&[Part { position, tokens, pages, sampling: None }]).await?;
            }
        }
        Ok(Self { model, pages, prompts })
    }

    /// Each entry has a request, how far it is past its prompt, and its token.
    async fn step(&mut self, batch: &[(usize, usize, u32)]) -> Outcome<Vec<u32>> {
        let parts = batch.iter().map(|(request, step, token)| Part {
            position: CONTEXT + step,
            tokens: std::slice::from_ref(token),
            pages: &self.pages[request * PAGES..][..PAGES],
            sampling: Some(Sampling::default()),
        });
        self.model.step(&Vec::from_iter(parts)).await
    }

    /// The time and the token of each of the first request's steps, from token 0 on.
    async fn generate(&mut self) -> Outcome<(Vec<f64>, Vec<u32>)> {
        let (mut times, mut tokens) = (Vec::new(), Vec::new());
        for step in 0..STEPS {
            let (start, token) = (Instant::now(), tokens.last().copied().unwrap_or(0));
            tokens.push(self.step(&[(0, step, token)]).await?[0]);
            times.push(micros(start));
        }
        Ok((times, tokens))
    }

    async fn logits(&self) -> Outcome<Vec<f32>> {
        Ok(self.model.logits.range(..self.model.config.vocabulary).download().await?)
    }
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a * b)).sum::<f64>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

pub async fn against_transformers(rig: Rig, shape: Value) -> Outcome<Value> {
    let (config, file) = (Config::parse(&shape)?, tempfile::NamedTempFile::new()?);
    let arguments = [shape.to_string().into(), file.path().as_os_str().to_owned()].into_iter();
    let names = config.tensors().into_iter().map(|it| it.0.into());
    let mut python = Python::start(include_str!("generate.py"), arguments.chain(names))?;
    let weights =
        rig.gpu.upload("weights", bytemuck::pod_collect_to_vec(&std::fs::read(&file)?)).await?;
    let (mut ours, mut samples, mut agreement) =
        (Prefilled::new(&rig, &config, &weights, 1).await?, Samples::default(), 0.0);
    for round in 0..8 {
        let (times, tokens, logits): (Vec<f64>, Vec<u32>, Vec<f32>) =
            python.ask(json!([ours.prompts[0], STEPS]))?;
        for (step, (time, token)) in times.into_iter().zip(tokens).enumerate() {
            let start = Instant::now();
            ours.step(&[(0, step, token)]).await?;
            samples.ours.extend((round > 2).then(|| micros(start)));
            samples.baseline.extend((round > 2).then_some(time));
        }
        // Theirs keeps all activations in bf16.
        agreement = cosine(&ours.logits().await?, &logits);
        ensure(agreement > 0.995, &format!("the logits, whose cosine is {agreement}"))?;
    }
    let mut line = samples.report(&format!("transformers, compiled by PyTorch {}", python.version));
    line["cosine"] = agreement.into();
    Ok(line)
}

/// The model's kernels and those of `generate.cu`.
fn by_hand(
    rig: &Rig,
    config: &Config,
) -> Outcome<impl Fn(&str, usize, usize) -> Outcome<Launch> + use<>> {
    let module = load(
        &rig.context,
        &compile(&rig.context, &(kernels::source(config) + include_str!("generate.cu")))?,
    )?;
    Ok(move |name: &str, blocks: usize, threads: usize| {
        let function = RawFunction::find(module, name)?;
        Ok(Launch { function, blocks: blocks as u32, threads: threads as u32, shared_bytes: 0 })
    })
}

pub async fn hand(rig: Rig) -> Outcome<Value> {
    let (config, stream) = (Config::parse(&smol_lm2_135m())?, rig.context.new_stream()?);
    let &Config { hidden, inner, vocabulary, .. } = &config;
    let weights = seeded(&rig, &config).await?;
    let mut ours = Prefilled::new(&rig, &config, &weights, 1).await?;
    let pages = Vec::from_iter(
        (0..PAGES).flat_map(|it| [it, it + 1]).map(|it| (it * config.page_len()) as u64),
    );
    let (weights, cache) = (weights.download().await?, ours.model.cache.download().await?);
    let bytes: [&[u8]; 4] = [
        bytemuck::cast_slice(&weights),
        bytemuck::cast_slice(&cache),
        bytemuck::cast_slice(&pages),
        bytemuck::cast_slice(&config.frequencies),
    ];
    let given = bytes.map(|it| stream.clone_htod(it)).into_iter().collect::<Result<Vec<_>, _>>()?;
    let scratch =
        (0..5).map(|_| stream.alloc_zeros::<f32>(vocabulary)).collect::<Result<Vec<_>, _>>()?;
    let [table, cache, pages, frequencies] = [0, 1, 2, 3].map(|at| address(&given[at]));
    let [x, queries, attended, gated, logits] = [0, 1, 2, 3, 4].map(|at| address(&scratch[at]));
    // SAFETY: the word is read only after a step has written it.
    let (mut row_buffer, picked) =
        (stream.alloc_zeros::<u32>(3)?, unsafe { rig.context.alloc_pinned::<u32>(1) }?);
    let (row, for_host) = (address(&row_buffer), picked.as_ptr()?.expose_provenance() as u64);

    let (launch, mut theirs, mut nodes, mut end) =
        (by_hand(&rig, &config)?, HandGraph::new(&rig)?, 0usize, table);
    let mut add = |launch: Launch, args: &[u64]| {
        nodes += 1;
        let args = Vec::from_iter(args.iter().map(|it| it as _));
        // SAFETY: the launches are those of the example's graph. An `int` takes the low half of its word.
        unsafe { theirs.add_launch(launch, &args, nodes.checked_sub(2).as_slice()) }
    };
    let mut next = |len: usize| {
        end += 2 * len as u64;
        end - 2 * len as u64
    };
    let product = |name, rows, columns| launch(name, kernels::blocks(rows, columns), THREADS);
    add(launch("embed", 1, THREADS)?, &[x, next(vocabulary * hidden), row, 1])?;
    for layer in 0..config.layers as u64 {
        let (gain, matrix) = (next(hidden), next(config.projected() * hidden));
        add(
            product("project", config.projected(), hidden)?,
            &[queries, matrix, gain, x, cache, pages, row, frequencies, layer],
        )?;
        add(
            launch("attend_alone", config.heads, LONE_THREADS)?,
            &[attended, queries, 0, cache, pages, row, layer, 1],
        )?;
        add(
            product("add_attended", hidden, config.queries())?,
            &[x, next(hidden * config.queries()), attended],
        )?;
        let (gain, matrix) = (next(hidden), next(2 * inner * hidden));
        add(product("gate", 2 * inner, hidden)?, &[gated, matrix, gain, x])?;
        add(product("add_inner", hidden, inner)?, &[x, next(hidden * inner), gated])?;
    }
    add(product("score", vocabulary, hidden)?, &[logits, table, next(hidden), x])?;
    add(launch("advance", 1, 1024)?, &[row, logits, for_host])?;

    let mut samples = Samples::default();
    for round in 0..12 {
        let (times, tokens) = ours.generate().await?;
        stream.memcpy_htod(&[0, CONTEXT as u32, 0], &mut row_buffer)?;
        stream.synchronize()?;
        for (time, token) in times.into_iter().zip(tokens) {
            let start = Instant::now();
            theirs.run()?;
            samples.baseline.extend((round > 2).then(|| micros(start)));
            samples.ours.extend((round > 2).then_some(time));
            ensure(picked.as_slice()?[0] == token, "a token")?;
        }
    }
    ensure(cosine(&ours.logits().await?, &stream.clone_dtoh(&scratch[4])?) > 0.9999, "the logits")?;
    Ok(samples.report("the same kernels in a CUDA Graph, with the position in device memory"))
}

pub async fn limit(rig: Rig) -> Outcome<Value> {
    let (config, stream) = (Config::parse(&llama_1b())?, rig.context.new_stream()?);
    let weights = seeded(&rig, &config).await?;
    let (mut ours, weights) =
        (Prefilled::new(&rig, &config, &weights, 1).await?, weights.download().await?);
    let (words, pieces): (&[[u16; 2]], _) = (bytemuck::cast_slice(&weights), weights.len() / 8);
    let (copy, blocks) =
        (stream.clone_htod(bytemuck::cast_slice::<_, u16>(words))?, pieces.div_ceil(4 * THREADS));
    let (seen, mut theirs) =
        (stream.alloc_zeros::<u32>(blocks * THREADS / 32)?, HandGraph::new(&rig)?);
    stream.synchronize()?;
    // SAFETY: it reads that many pieces, and writes a word for each warp.
    unsafe {
        theirs.add_launch(
            by_hand(&rig, &config)?("read_all", blocks, THREADS)?,
            &[&address(&seen), &address(&copy), &pieces],
            &[],
        )
    }?;
    // The first steps run on streams, one kernel after another.
    let (mut samples, (_, first)) = (Samples::default(), ours.generate().await?);
    for round in 0..8 {
        let (times, tokens) = ours.generate().await?;
        ensure(tokens == first, "the tokens")?;
        for time in times.into_iter().filter(|_| round > 1) {
            let start = Instant::now();
            theirs.run()?;
            samples.baseline.push(micros(start));
            samples.ours.push(time);
        }
    }
    let expected = words.iter().fold(0, |all, &it| all ^ bytemuck::cast::<_, u32>(it));
    ensure(stream.clone_dtoh(&seen)?.iter().fold(0, |all, it| all ^ it) == expected, "the words")?;
    Ok(samples.report("one kernel that reads the weights"))
}

/// Both sides take each size from 16 to 32 equally often. Ours has other requests in each step.
pub async fn serve(rig: Rig) -> Outcome<Value> {
    let (config, mut random) = (Config::parse(&smol_lm2_135m())?, fastrand::Rng::with_seed(2));
    let weights = seeded(&rig, &config).await?;
    let mut moving = Prefilled::new(&rig, &config, &weights, 48).await?;
    let mut fixed = Prefilled::new(&rig, &config, &weights, 32).await?;
    let (mut samples, mut requests) = (Samples::default(), Vec::from_iter(1..48));
    let mut sizes = Vec::from_iter((16..=32).flat_map(|size| [size; 8]));
    for round in 0..6 {
        sizes.sort_unstable();
        let start = Instant::now();
        for &size in &sizes {
            fixed.step(&Vec::from_iter((0..size).map(|request| (request, 0, 7)))).await?;
        }
        samples.baseline.extend((round > 1).then(|| micros(start) / sizes.len() as f64));
        random.shuffle(&mut sizes);
        let start = Instant::now();
        for &size in &sizes {
            random.shuffle(&mut requests);
            let others = requests[..size - 1]
                .iter()
                .map(|&request| (request, random.usize(..STEPS), random.u32(..1000)));
            moving.step(&Vec::from_iter([(0, 0, 7)].into_iter().chain(others))).await?;
        }
        samples.ours.extend((round > 1).then(|| micros(start) / sizes.len() as f64));
        ensure(
            cosine(&moving.logits().await?, &fixed.logits().await?) > 0.999,
            "the first request's logits",
        )?;
    }
    let mut line = samples.report("our own step, with the same requests for eight steps at a time");
    line["tokens_a_second"] = (24e6 / quantile(&samples.ours, 0.5)).round().into();
    Ok(line)
}
