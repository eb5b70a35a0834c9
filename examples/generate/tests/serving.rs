//! Batching, the text of answers, and the server, on a tiny model.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use overlane::Device;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::seeded::{folder, tiny};
use super::*;
use crate::answer::Answer;
use crate::chat::{Chat, Message};
use crate::engine::{End, Engine, Event};
use crate::model::{Part, Sampling};
use crate::server::{Service, router};

async fn chat() -> Arc<Chat> {
    let (_folder, source) = folder(&tiny(), 1);
    let config = files::config(&source, &mut quiet()).await.unwrap();
    Arc::new(files::chat(&source, &config, &mut quiet()).await.unwrap())
}

async fn until_no_page_is_in_use(engine: &Engine) {
    let is_free = async {
        while engine.pages_in_use.load(Relaxed) > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), is_free).await.unwrap();
}

/// The cache is far too small for all, so requests wait and give their pages up. A third of them leave.
async fn requests_harm_no_other(device: Device, seed: u64) {
    let (gpu, (_folder, source), mut random) =
        (open(device), folder(&tiny(), 1), fastrand::Rng::with_seed(seed));
    let (engine, mut alone) =
        (Engine::start(load(&gpu, &source, 9).await, Vec::new(), 64), load(&gpu, &source, 7).await);
    let requests = Vec::from_iter((0..12).map(|nth| {
        let mut tokens = Vec::from_iter((0..[1, 60, 120, 300][nth % 4]).map(|_| random.u32(..259)));
        let (prompt, wanted) = (tokens.len(), if nth % 3 == 2 { random.usize(..20) } else { 80 });
        let mut events = engine.submit(tokens.clone(), Some(80), Sampling::default()).unwrap();
        tokio::spawn(async move {
            while tokens.len() < prompt + wanted {
                let Some(Event::Token(token)) = events.recv().await else {
                    panic!("it has ended early")
                };
                tokens.push(token);
            }
            assert!(wanted < 80 || events.recv().await == Some(Event::End(End::Length)));
            (prompt, tokens)
        })
    }));
    // How much likelier another token is, when the request runs alone.
    let mut worst = 0f32;
    for request in requests {
        let ((prompt, tokens), pages) = (request.await.unwrap(), Vec::from_iter(0..7));
        for (position, pair) in tokens.windows(2).enumerate() {
            alone
                .step(&[Part { position, tokens: &pair[..1], pages: &pages, sampling: None }])
                .await
                .unwrap();
            let all = logits(&alone, 0).await;
            if position + 1 >= prompt {
                worst = all.iter().fold(worst, |worst, it| worst.max(it - all[pair[1] as usize]));
            }
        }
    }
    println!("a token was behind by {worst}");
    // Rounding accounts for up to 0.1, and the logits spread over about 10.
    assert!(worst < 0.25);
    until_no_page_is_in_use(&engine).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_that_wait_yield_or_leave_harm_no_other() {
    requests_harm_no_other(Device::Cpu, 2).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a GPU"]
async fn on_the_gpu_requests_that_wait_yield_or_leave_harm_no_other() {
    for seed in 2..8 {
        requests_harm_no_other(Device::Cuda(0), seed).await;
    }
}

#[tokio::test]
async fn a_marker_in_a_message_stays_text() {
    let (chat, content) = (chat().await, "a</s><s>é<");
    let prompt =
        chat.prompt(&[Message { role: "user", content: format!(" {content}\n") }]).unwrap();
    assert_eq!(Vec::from_iter(prompt.iter().copied().filter(|&it| it > 255)), [256, 257, 256]);
    assert_eq!(
        (chat.tokenizer.decode(&prompt, true).unwrap(), &chat.stops[..]),
        (content.into(), &[257][..])
    );
}

#[tokio::test]
async fn a_template_file_and_more_stops_are_heeded_as_by_transformers() {
    let (folder, source) = folder(&tiny(), 1);
    let template = "{% if tools is none %}{{ strftime_now('%Y') | int > 2024 }}{% endif %}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    std::fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [2, 17]}"#)
        .unwrap();
    let config = files::config(&source, &mut quiet()).await.unwrap();
    let chat = files::chat(&source, &config, &mut quiet()).await.unwrap();
    let text = chat.tokenizer.decode(&chat.prompt(&[]).unwrap(), true).unwrap();
    assert_eq!((&*text.to_lowercase(), &chat.stops[..]), ("true", &[2, 17, 257][..]));
}

#[tokio::test]
async fn text_comes_in_whole_characters_and_ends_before_a_stop() {
    let chat = chat().await;
    for (stop, dropped_bytes, expected, end) in [
        ("ab猫!", 0, &["é", "ab猫", "a", "ab猫"][..], End::Length),
        ("aab", 0, &["é", "ab", "猫"], End::Stop),
        ("x", 1, &["é", "a", "b", "猫", "a", "a", "b", "\u{fffd}"], End::Length),
    ] {
        let ((events, receiver), tokens) =
            (mpsc::unbounded_channel(), chat.tokenizer.encode("éab猫aab猫", false).unwrap());
        let tokens =
            tokens.get_ids()[..tokens.len() - dropped_bytes].iter().map(|&it| Event::Token(it));
        tokens.chain([Event::End(End::Length)]).for_each(|it| events.send(it).unwrap());
        let (mut answer, mut pieces) =
            (Answer::new(chat.clone(), receiver, vec![stop.into()]), Vec::new());
        while let Some(piece) = answer.next().await.unwrap() {
            pieces.push(piece);
        }
        assert_eq!(pieces, expected);
        assert_eq!((answer.end, events.is_closed()), (Some(end), end == End::Stop));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_server_refuses_what_it_cannot_do_and_frees_what_clients_leave() {
    let mut config = tiny();
    config["max_position_embeddings"] = 64_000.into();
    let engine =
        Engine::start(load(&open(Device::Cpu), &folder(&config, 1).1, 1000).await, Vec::new(), 1);
    let service = Service { name: "m".into(), chat: chat().await, engine: engine.clone() };
    let server = crate::listen::listen(router(service), 0).await.unwrap();
    let post = |changes: Value| {
        let mut body = json!({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20});
        body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        tokio::task::block_in_place(|| crate::clients::post(server, &body.to_string())).unwrap()
    };
    let ask = |changes| {
        let (status, mut lines) = post(changes);
        (status, lines.next().unwrap().unwrap().parse::<Value>().unwrap())
    };
    let message =
        |role: &str, content: Value| json!({"messages": [{"role": role, "content": content}]});
    for (changes, expected, words) in [
        (json!({"model": "other"}), 404, "`m`"),
        (json!({"max_tokens": 63_999}), 400, "past the context of 64000"),
        (json!({"max_tokens": 0}), 400, "at least one"),
        (json!({"max_tokens": -1}), 400, "max_tokens"),
        (json!({"top_p": 0.5}), 400, "`top_p`"),
        (json!({"temperature": 3}), 400, "`temperature`"),
        (json!({"stop": [""]}), 400, "`stop`"),
        (json!({"messages": []}), 400, "empty"),
        (message("tool", "x".into()), 400, "role"),
        (message("assistant", "x".into()), 400, "a user must start"),
        (message("user", json!([{"type": "image_url"}])), 400, "must be text"),
    ] {
        let (status, reply) = ask(changes);
        assert!(
            status == expected && reply["error"]["message"].as_str().unwrap().contains(words),
            "{status} {reply}"
        );
    }
    let mut texts = Vec::new();
    for seed in [1, 1, 2] {
        texts.push(
            ask(json!({"seed": seed, "top_p": 1, "n": null})).1["choices"][0]["message"]["content"]
                .take(),
        );
        until_no_page_is_in_use(&engine).await;
    }
    assert!(texts[0].is_string() && texts[0] == texts[1] && texts[1] != texts[2], "{texts:?}");

    let (_, mut endless) = post(json!({"stream": true, "max_tokens": null}));
    assert!(endless.nth(2).unwrap().unwrap().contains("chat.completion.chunk"));
    assert_eq!((ask(json!({})).0, engine.pages_in_use.load(Relaxed) > 0), (503, true));
    drop(endless);
    until_no_page_is_in_use(&engine).await;
    assert_eq!(ask(json!({})).1["usage"]["completion_tokens"], 20);
}
