//! `/v1/embeddings`.

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use snugfit::Encoding;
use tokio::sync::oneshot;

use super::failure::{Failure, Result};
use super::fields::{Fields, receive};
use super::worker::{Job, stopped};
use super::{Server, Shared, reply};

const MAX_TEXTS: usize = 2048;

struct Order {
    texts: Vec<String>,
    tokens: usize,
    base64: bool,
    dimensions: Option<usize>,
}

fn read(server: &Server, fields: &mut Fields) -> Result<Order> {
    let texts: Vec<String> = fields.one_or_more("input")?;
    if !(1..=MAX_TEXTS).contains(&texts.len()) {
        return Err(fields.fault("input", format_args!("has {} texts\n  give from 1 to {MAX_TEXTS}", texts.len())));
    }
    let base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => return Err(fields.unknown("encoding_format", other, "float or base64")),
    };
    fields.ignore(&["user"]);
    let closing = usize::from(server.tokenizer.eos().is_some());
    let count = |text: &String| Ok(server.tokenizer.encode(text, Encoding::default())?.len() + closing);
    let tokens = texts.iter().map(count).sum::<Result<_>>()?;
    Ok(Order { texts, tokens, base64, dimensions: fields.take("dimensions")? })
}

pub async fn handle(State(server): Shared, body: Body) -> Result<Response> {
    let (Order { texts, tokens, base64, dimensions }, _place) = receive(&server, body, read).await?;
    let (sender, answer) = oneshot::channel();
    server.jobs.send(Job::Embed(texts, sender)).map_err(|_| stopped())?;
    let vectors = answer.await.map_err(|_| stopped())??;
    let width = vectors[0].len();
    if dimensions.is_some_and(|asked| asked != width) {
        return Err(Failure::of_field(
            "dimensions",
            format_args!("can only be {width} with this model\n  leave it out"),
        ));
    }
    // Millions of numbers take a while to print.
    let write = move || {
        let data = vectors.into_iter().enumerate().map(|(index, vector)| {
            let embedding: Value = match base64 {
                true => BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes))).into(),
                false => vector.into(),
            };
            json!({ "object": "embedding", "index": index, "embedding": embedding })
        });
        let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
        reply(&json!({ "object": "list", "model": server.name, "usage": usage, "data": data.collect::<Value>() }))
    };
    tokio::task::spawn_blocking(write).await.map_err(|_| stopped())
}
