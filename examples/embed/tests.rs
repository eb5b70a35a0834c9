//! A small model with seeded weights, and the real one against its reference.

#![expect(clippy::print_stdout, reason = "the test harness captures it")]

use std::io::sink;

use overlane::Device;
use serde_json::{Value, json};

use super::*;
use crate::clients::Client;
use crate::model::Embeddings;

/// Sentences, each with what sentence-transformers gives for it.
const REFERENCE: &str = include_str!("reference.json");

async fn service(
    device: Device,
    size: Size,
    (weights, tokenizer): (Vec<f32>, tokenizers::Tokenizer),
) -> (Executor, Service) {
    let gpu = Executor::open(device).unwrap();
    let batcher = Batcher::start(Model::load(&gpu, size, weights).await.unwrap());
    (
        gpu,
        Service {
            batcher,
            tokenizer: Arc::new(tokenizer),
            admission: Arc::new(Semaphore::new(64)),
            time_limit: TIME_LIMIT,
        },
    )
}

async fn small(device: Device) -> (Executor, Service) {
    let (size, mut random) = (Size { words: 4, layers: 1 }, fastrand::Rng::with_seed(1));
    let weights =
        (0..size.tensors().iter().map(|it| it.1).sum()).map(|_| random.f32() * 0.6 - 0.3).collect();
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "a": 1, "b": 2, "c": 3}},
    });
    service(device, size, (weights, tokenizer.to_string().parse().unwrap())).await
}

async fn embed(service: &Service, text: &str) -> Embeddings {
    let mut out = Vec::new();
    lines(service, text.as_bytes(), &mut Console::new(&mut out, sink())).await.unwrap();
    out.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

/// The least cosine between the pairs.
fn agreement(first: &Embeddings, second: &Embeddings) -> f64 {
    assert!(first.len() == second.len() && !first.is_empty());
    let dot = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>()
    };
    let cosines = first.iter().zip(second).map(|(a, b)| dot(a, b) / (dot(a, a) * dot(b, b)).sqrt());
    cosines.inspect(|it| assert!(it.is_finite())).fold(1.0, f64::min)
}

async fn ask(server: SocketAddr, body: &str) -> (u16, Value) {
    ask_at(server, "/embed", body).await
}

async fn ask_at(server: SocketAddr, path: &str, body: &str) -> (u16, Value) {
    let mut client = Client::connect(server).await.unwrap();
    client.send_to(path, body).await.unwrap();
    let (status, body) = client.receive().await.unwrap();
    (status, serde_json::from_str(&body).unwrap())
}

#[tokio::test]
async fn each_request_gets_its_own_embeddings_whatever_its_batch_and_whoever_leaves() {
    let ((gpu, service), mut alone) = (small(Device::Cpu).await, Vec::new());
    let texts = ["a", "b a", "a b", &"c a b ".repeat(15)];
    for text in texts {
        alone.extend(embed(&service, text).await);
    }
    assert!(agreement(&vec![alone[1].clone()], &vec![alone[2].clone()]) < 0.999_99);
    let (server, held) = (listen(service.clone(), 0).await.unwrap(), gpu.stats().device);
    let asking = (0..12).map(async |nth| {
        let body = json!({"inputs": [texts[nth % 4]]}).to_string();
        Client::connect(server).await.unwrap().send(&body).await.unwrap();
        let (status, answer) = ask(server, &body).await;
        let embeddings = serde_json::from_value(answer["embeddings"].clone()).unwrap();
        assert!(status == 200 && agreement(&embeddings, &vec![alone[nth % 4].clone()]) > 0.999_999);
    });
    futures::future::join_all(asking).await;
    let all_permits = tokio::time::timeout(TIME_LIMIT, service.admission.acquire_many(64));
    assert!(all_permits.await.is_ok() && gpu.stats().device == held);
}

#[tokio::test]
async fn what_cannot_be_served_is_refused_with_the_reason() {
    let (_, service) = small(Device::Cpu).await;
    let server = listen(service.clone(), 0).await.unwrap();
    let refused = async |server, body: Value, status, words| {
        let (got, answer) = ask(server, &body.to_string()).await;
        assert!(
            got == status && answer["error"].as_str().unwrap().contains(words),
            "{got}: {answer}"
        );
    };
    refused(server, json!({"input": "a"}), 400, "inputs").await;
    refused(server, json!({"inputs": vec!["a"; 33]}), 413, "33 inputs").await;
    refused(server, json!({"inputs": ["a".repeat(256 << 10)]}), 413, "bytes at most").await;
    let hasty = listen(Service { time_limit: Duration::ZERO, ..service.clone() }, 0).await.unwrap();
    refused(hasty, json!({"inputs": ["a ".repeat(100)]}), 504, "no result").await;
    let all_permits = service.admission.acquire_many(64).await;
    refused(server, json!({"inputs": ["a"]}), 503, "overloaded").await;
    drop(all_permits);
    assert_eq!(ask(server, r#"{"inputs": []}"#).await, (200, json!({"embeddings": []})));
    assert!(
        lines(&service, &b"a\n\xff"[..], &mut Console::new(sink(), sink()))
            .await
            .unwrap_err()
            .to_string()
            .contains("line 2")
    );
}

#[tokio::test]
async fn openais_format_and_a_single_text_give_the_same_numbers() {
    use base64::prelude::{BASE64_STANDARD, Engine};

    let server = listen(small(Device::Cpu).await.1, 0).await.unwrap();
    let own = ask(server, r#"{"inputs": ["b a"]}"#).await.1;
    assert_eq!(ask(server, r#"{"inputs": "b a"}"#).await.1, own);
    let open_ai = async |body: Value| ask_at(server, "/v1/embeddings", &body.to_string()).await;
    let expected = json!({
        "object": "list",
        "data": [{"object": "embedding", "index": 0, "embedding": own["embeddings"][0]}],
        "model": files::REPOSITORY,
        "usage": {"prompt_tokens": 2, "total_tokens": 2},
    });
    assert_eq!(open_ai(json!({"input": "b a", "model": "any"})).await, (200, expected));
    let packed = open_ai(json!({"input": ["b a"], "encoding_format": "base64"})).await.1;
    let numbers: Vec<f32> = serde_json::from_value(own["embeddings"][0].clone()).unwrap();
    assert_eq!(
        packed["data"][0]["embedding"],
        BASE64_STANDARD.encode(bytemuck::cast_slice(&numbers))
    );
    for (body, words) in [
        (json!({"input": [1, 2]}), "a text or a list"),
        (json!({"input": "a", "dimensions": 3}), "384 dimensions"),
        (json!({"input": "a", "encoding_format": "int8"}), "int8"),
    ] {
        let (status, answer) = open_ai(body).await;
        assert!(
            status == 400 && answer["error"]["message"].as_str().unwrap().contains(words),
            "{answer}"
        );
    }
}

#[tokio::test]
async fn lost_output_stops_the_work() {
    let (_, service) = small(Device::Cpu).await;
    lost_output::ends_well(async |console| {
        let text = "a\n".repeat(5000);
        let mut input = text.as_bytes();
        lines(&service, &mut input, console).await.unwrap();
        assert!(!input.is_empty());
    })
    .await;
}

/// From the folder that `EMBED_MODEL` names, or else from the hub.
async fn real(device: Device) -> (Embeddings, Embeddings) {
    let folder = std::env::var_os("EMBED_MODEL").map(PathBuf::from);
    let files = files::read(folder.as_deref(), &mut Console::standard()).await.unwrap();
    let (_, service) = service(device, Size::MINI_LM, files).await;
    let (texts, expected): (Vec<String>, Embeddings) =
        serde_json::from_str::<Vec<(String, Vec<f32>)>>(REFERENCE).unwrap().into_iter().unzip();
    let text = format!("\u{feff}{}\r\n", texts.join("\r\n"));
    let (mut ours, mut alone) = (embed(&service, &text).await, Vec::new());
    assert_eq!(ours, embed(&service, &text).await);
    for text in texts {
        alone.extend(embed(&service, &format!("{text}\n")).await);
    }
    ours.extend(alone);
    (ours, [expected.clone(), expected].concat())
}

#[tokio::test]
#[ignore = "needs the model"]
async fn the_real_model_matches_the_reference() {
    let (ours, expected) = real(Device::Cpu).await;
    println!("least cosine with the reference: {}", agreement(&ours, &expected));
    assert!(agreement(&ours, &expected) >= 0.9999);
}

#[tokio::test]
#[ignore = "needs a GPU and the model"]
async fn the_gpu_agrees_with_the_cpu_on_real_weights() {
    let ((gpu, expected), (cpu, _)) = (real(Device::AnyCuda).await, real(Device::Cpu).await);
    let [with_cpu, with_reference] = [cpu, expected].map(|other| agreement(&gpu, &other));
    println!("least cosine with the CPU: {with_cpu}; with the reference: {with_reference}");
    assert!(with_cpu >= 0.999_999 && with_reference >= 0.9999);
}
