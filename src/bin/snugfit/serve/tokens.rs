//! `/tokenize` and `/detokenize`, as llama-server has them.

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use snugfit::{Encoding, Tokenizer};

use super::failure::Result;
use super::fields::receive;
use super::{Shared, reply};

pub async fn tokenize(State(server): Shared, body: Body) -> Result<Response> {
    let response = receive(&server, body, |server, fields| {
        let (bos, special) = (fields.or_default("add_special")?, fields.take("parse_special")?.unwrap_or(true));
        let ids = server.tokenizer.encode(&fields.need::<String>("content")?, Encoding { bos, special })?;
        let with_piece = |id: u32| {
            let bytes = server.tokenizer.spelling(id);
            json!({ "id": id, "piece": str::from_utf8(bytes).map_or_else(|_| bytes.into(), Value::from) })
        };
        let tokens =
            if fields.or_default("with_pieces")? { ids.into_iter().map(with_piece).collect() } else { json!(ids) };
        Ok(reply(&json!({ "tokens": tokens })))
    });
    Ok(response.await?.0)
}

pub async fn detokenize(State(server): Shared, body: Body) -> Result<Response> {
    let response = receive(&server, body, |server, fields| {
        let (ids, count): (Vec<u32>, _) = (fields.need("tokens")?, server.tokenizer.len());
        match ids.iter().find(|&&id| id as usize >= count) {
            Some(id) => Err(fields.fault("tokens", format_args!("holds {id}\n  ids run from 0 to {}", count - 1))),
            None => Ok(reply(&json!({ "content": spell(&server.tokenizer, &ids) }))),
        }
    });
    Ok(response.await?.0)
}

/// The text of some ids, with the tags of control tokens.
pub fn spell(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    String::from_utf8_lossy(&Vec::from_iter(ids.iter().flat_map(|&id| tokenizer.spelling(id)).copied())).into_owned()
}
