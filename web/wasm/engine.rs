//! Requests and events. No method may be called while another is being awaited.

use std::collections::{BTreeMap, VecDeque};

use serde::Deserialize;
use serde_json::json;
use snugfit::{EmbedOptions, Event, Finish, Message, Pooling, Request, RequestId, Sampling};
use wasm_bindgen::prelude::*;

use crate::{Result, parse};

/// Milliseconds of work that are kept in flight. Firefox takes 100 to bring a result back.
const AHEAD: f64 = 200.0;
/// Steps in flight, however slow they are.
const LEAST_STEPS: usize = 3;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Messages(Vec<Message>),
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    seed: Option<i64>,
    stop: Vec<String>,
    thinking: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Embedding {
    pooling: Option<Pool>,
    normalize: Option<bool>,
    truncate: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Pool {
    Mean,
    First,
    Last,
}

/// A loaded model. Freeing it destroys its device.
#[wasm_bindgen]
pub struct Engine {
    engine: snugfit::Engine,
    recommended: Sampling,
    /// JavaScript's number for each request under way.
    numbers: BTreeMap<RequestId, u32>,
    /// When the events of the last [`AHEAD`] milliseconds came.
    recent: VecDeque<f64>,
}

impl Engine {
    pub(crate) fn new(engine: snugfit::Engine, recommended: Sampling) -> Self {
        Self { engine, recommended, numbers: BTreeMap::new(), recent: VecDeque::new() }
    }

    /// Keeps a few more steps in flight than have just come back. Where readbacks set the pace, that number grows
    /// until the GPU does; a slow GPU keeps few, so that little is wasted when a reply ends.
    fn pace(&mut self) {
        let now = js_sys::Date::now();
        self.recent.retain(|time| (now - time).abs() < AHEAD);
        self.engine.limit_in_flight(LEAST_STEPS + self.recent.len());
        self.recent.push_back(now);
    }
}

#[wasm_bindgen]
impl Engine {
    /// The report of the plan that was loaded.
    pub fn report(&self) -> String {
        json!(self.engine.report()).to_string()
    }

    /// Queues a request, whose events will carry `number`.
    pub fn submit(&mut self, number: u32, input: &str, settings: &str) -> Result<()> {
        let (given, usual): (Settings, _) = (parse("the request", settings)?, self.recommended);
        let mut request = match parse("the prompt", input)? {
            Input::Messages(messages) => Request::chat(&messages),
            Input::Text(text) => Request::text(text),
            Input::Tokens(ids) => Request::tokens(ids),
        };
        request = request.sampling(Sampling {
            temperature: given.temperature.unwrap_or(usual.temperature),
            top_k: given.top_k.unwrap_or(usual.top_k),
            top_p: given.top_p.unwrap_or(usual.top_p),
            min_p: given.min_p.unwrap_or(usual.min_p),
            repeat_penalty: given.repeat_penalty.unwrap_or(usual.repeat_penalty),
        });
        request = given.max_tokens.into_iter().fold(request, Request::max_tokens);
        request = given.seed.map(i64::cast_unsigned).into_iter().fold(request, Request::seed);
        request = given.thinking.into_iter().fold(request, Request::thinking);
        request = given.stop.into_iter().fold(request, Request::stop);
        self.numbers.insert(self.engine.submit(request)?, number);
        Ok(())
    }

    /// Ends a request, if it is still under way. Its last event is still to come.
    pub fn cancel(&mut self, number: u32) {
        self.numbers.iter().filter(|entry| *entry.1 == number).for_each(|(&id, _)| self.engine.cancel(id));
    }

    /// The next event, as `[number, event]`; nothing when no request is left. An error ends every request.
    pub async fn next(&mut self) -> Result<Option<String>> {
        loop {
            self.pace();
            let (id, event) = match self.engine.next().await.inspect_err(|_| self.numbers.clear())? {
                None => return Ok(None),
                Some(Event::Prompt { request, done, total }) => {
                    (request, json!({ "type": "prompt", "done": done, "total": total }))
                }
                Some(Event::Text { request, text }) => (request, json!({ "type": "text", "text": text })),
                Some(Event::Reasoning { request, text }) => (request, json!({ "type": "reasoning", "text": text })),
                Some(Event::Done { request, outcome }) => {
                    let finish = if outcome.finish == Finish::Stop { "stop" } else { "length" };
                    let (prompt, cached, tokens) = (outcome.prompt_tokens, outcome.cached_tokens, outcome.tokens.len());
                    let done = json!({ "type": "done", "finish": finish, "prompt": prompt, "cached": cached, "tokens": tokens });
                    (request, done)
                }
                Some(_) => continue,
            };
            let number =
                if event["type"] == "done" { self.numbers.remove(&id) } else { self.numbers.get(&id).copied() };
            return Ok(Some(json!([number, event]).to_string()));
        }
    }

    /// The vectors of `texts`, one after another. No request may be under way.
    pub async fn embed(&mut self, texts: String, options: String) -> Result<Vec<f32>> {
        let (texts, given): (Vec<String>, Embedding) = (parse("the texts", &texts)?, parse("the options", &options)?);
        let usual = EmbedOptions::default();
        let options = EmbedOptions {
            pooling: given.pooling.map(|pool| match pool {
                Pool::Mean => Pooling::Mean,
                Pool::First => Pooling::First,
                Pool::Last => Pooling::Last,
            }),
            normalize: given.normalize.unwrap_or(usual.normalize),
            truncate: given.truncate.unwrap_or(usual.truncate),
        };
        Ok(self.engine.embed(&texts, options).await?.concat())
    }

    /// The logits that follow each of `ids`, one row after another. No request may be under way.
    pub async fn logits(&mut self, ids: String) -> Result<Vec<f32>> {
        /// Logits in one answer: 128 MiB.
        const MOST: usize = 1 << 25;
        let (ids, mut rows): (Vec<u32>, _) = (parse("the ids", &ids)?, Vec::new());
        let most = MOST / self.engine.vocabulary();
        if ids.len() > most {
            let message = format!("the logits of {} ids would take over 128 MiB\n  give at most {most}", ids.len());
            return Err(snugfit::Error::Invalid(message).into());
        }
        self.engine.logits(&ids, 0, |row| rows.extend_from_slice(row)).await?;
        Ok(rows)
    }
}
