//! The default model, from the hub.

use std::sync::Arc;

use overlane::Device;

use super::*;
use crate::chat::Message;
use crate::engine::Engine;
use crate::model::{Part, Sampling};
use crate::server::{Service, router};

/// For logits of up to about 30.
const MAX_ERROR: f32 = 0.25;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the model hub, and python3 with openai"]
async fn the_real_model_matches_transformers_and_serves_openais_client() {
    let source = files::source(crate::DEFAULT_MODEL).unwrap();
    let mut model = load(&open(Device::Cpu), &source, 2).await;
    let (chat, mut worst) =
        (files::chat(&source, &model.config, &mut quiet()).await.unwrap(), 0f32);
    for case in REFERENCE["real"].as_array().unwrap() {
        let mut tokens =
            chat.prompt(&[Message { role: "user", content: parsed(&case["text"]) }]).unwrap();
        assert_eq!(tokens, parsed::<Vec<u32>>(&case["prompt"]));
        let mut position = 0;
        for (token, expected) in
            parsed::<Vec<u32>>(&case["tokens"])
                .into_iter()
                .zip(parsed::<Vec<Vec<f32>>>(&case["logits"]))
        {
            let part = Part {
                position,
                tokens: &tokens,
                pages: &[1, 0],
                sampling: Some(Sampling::default()),
            };
            assert_eq!(
                model.step(&[part]).await.unwrap(),
                [token],
                "at {position} of {}",
                case["text"]
            );
            let ours = logits(&model, 0).await;
            worst = worst.max(error(
                ours.iter().copied().step_by(2048).chain([ours[token as usize]]),
                &expected,
            ));
            (position, tokens) = (position + tokens.len(), vec![token]);
        }
    }
    println!("the largest error is {worst}");
    assert!(worst <= MAX_ERROR);

    let engine = Engine::start(model, chat.stops.clone(), 4);
    let service = Service { name: crate::DEFAULT_MODEL.into(), chat: Arc::new(chat), engine };
    let (server, case) =
        (crate::listen::listen(router(service), 0).await.unwrap(), &REFERENCE["real"][1]);
    let mut python = std::process::Command::new("python3");
    python.args(["-c", include_str!("client.py"), &format!("http://{server}/v1")]);
    python.args(["text", "answer"].map(|key| case[key].as_str().unwrap()));
    assert!(tokio::task::block_in_place(|| python.status()).unwrap().success());
}
