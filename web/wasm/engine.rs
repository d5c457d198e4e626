//! Requests and events. No method may be called while another is being awaited.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use snugfit::{EmbedOptions, Event, Finish, Logprobs, Pooling, RequestId, Sampling, Tokenizer};
use wasm_bindgen::prelude::*;

use crate::grammar::Grammars;
use crate::{Result, parse};

/// Milliseconds of work that are kept in flight. Firefox takes 100 to bring a result back.
const AHEAD: f64 = 200.0;
/// Steps in flight, however slow they are.
const LEAST_STEPS: usize = 3;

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

/// As `Event` in `src/runner.ts`.
fn describe(event: Event, tokenizer: &Tokenizer) -> Option<Value> {
    Some(match event {
        Event::Prompt { done, total, .. } => json!({ "type": "prompt", "done": done, "total": total }),
        Event::Text { text, .. } => json!({ "type": "text", "text": text }),
        Event::Reasoning { text, .. } => json!({ "type": "reasoning", "text": text }),
        Event::ToolCall { call, .. } => json!({ "type": "call", "call": call }),
        Event::Logprobs { logprobs: Logprobs { token, logprob, top, .. }, .. } if !tokenizer.is_stop(token) => {
            let spell = |(id, logprob): (u32, f32)| json!({ "bytes": tokenizer.spelling(id), "logprob": logprob });
            json!({ "type": "logprobs", "taken": spell((token, logprob)), "top": Value::from_iter(top.into_iter().map(spell)) })
        }
        Event::Done { outcome, .. } if outcome.finish == Finish::Failed => {
            json!({ "type": "failed", "message": outcome.failure })
        }
        Event::Done { outcome, .. } => {
            let finish = match outcome.finish {
                Finish::Stop => "stop",
                Finish::ToolCalls => "tool_calls",
                _ => "length",
            };
            let (prompt, cached, tokens) = (outcome.prompt_tokens, outcome.cached_tokens, outcome.tokens.len());
            json!({ "type": "done", "finish": finish, "prompt": prompt, "cached": cached, "tokens": tokens })
        }
        _ => return None,
    })
}

/// A loaded model. Freeing it destroys its device.
#[wasm_bindgen]
pub struct Engine {
    engine: snugfit::Engine,
    recommended: Sampling,
    /// A model without one takes no request.
    tokenizer: Option<Arc<Tokenizer>>,
    has_grammars: bool,
    /// JavaScript's number for each request under way.
    numbers: BTreeMap<RequestId, u32>,
    /// When the steps of the last [`AHEAD`] milliseconds came.
    recent: VecDeque<f64>,
}

impl Engine {
    pub(crate) fn new(engine: snugfit::Engine, model: &snugfit::Model) -> Self {
        let (recommended, tokenizer) = (model.recommended_sampling(), model.tokenizer().ok());
        Self { engine, recommended, tokenizer, has_grammars: false, numbers: BTreeMap::new(), recent: VecDeque::new() }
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

    /// Lets requests be constrained.
    pub fn attach(&mut self, grammars: Grammars) {
        self.has_grammars = true;
        if let Some(tokenizer) = &self.tokenizer {
            crate::grammar::attach(tokenizer, grammars);
        }
    }

    /// Queues a request, whose events will carry `number`. Returns false if that must wait for `attach`.
    pub fn submit(&mut self, number: u32, input: &str, settings: &str) -> Result<bool> {
        let request = crate::request::read(input, settings, self.recommended)?;
        if request.is_constrained() && !self.has_grammars {
            return Ok(false);
        }
        self.numbers.insert(self.engine.submit(request)?, number);
        Ok(true)
    }

    /// Ends a request, if it is still under way. Its last event is still to come.
    pub fn cancel(&mut self, number: u32) {
        self.numbers.iter().filter(|entry| *entry.1 == number).for_each(|(&id, _)| self.engine.cancel(id));
    }

    /// Works for one step, and returns its events, each as `[number, event]`. An error ends every request.
    pub async fn step(&mut self) -> Result<String> {
        self.pace();
        self.engine.work().await.inspect_err(|_| self.numbers.clear())?;
        let mut events = Vec::new();
        while let Some(event) = self.engine.poll() {
            let number = match event {
                Event::Done { request, .. } => self.numbers.remove(&request),
                _ => self.numbers.get(&event.request()).copied(),
            };
            events.extend(number.zip(self.tokenizer.as_ref().and_then(|tokenizer| describe(event, tokenizer))));
        }
        Ok(json!(events).to_string())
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
