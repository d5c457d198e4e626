//! Requests and events. No method may be called while another is being awaited.

use std::collections::{BTreeMap, VecDeque};

use serde::Deserialize;
use serde_json::{Value, json};
use snugfit::{EmbedOptions, Event, Finish, Message, Pooling, Request, RequestId, Sampling, Tool};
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
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    thinking: Option<bool>,
    tools: Option<Vec<Function>>,
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
}

impl From<Function> for Tool {
    fn from(Function { name, description, parameters }: Function) -> Self {
        let no_parameters = || json!({ "type": "object", "properties": {} });
        Self::new(name, description.unwrap_or_default(), parameters.unwrap_or_else(no_parameters))
    }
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

/// As `Event` in `src/runner.ts`.
fn describe(event: Event) -> Option<Value> {
    Some(match event {
        Event::Prompt { done, total, .. } => json!({ "type": "prompt", "done": done, "total": total }),
        Event::Text { text, .. } => json!({ "type": "text", "text": text }),
        Event::Reasoning { text, .. } => json!({ "type": "reasoning", "text": text }),
        Event::ToolCall { call, .. } => json!({ "type": "call", "call": call }),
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
    /// JavaScript's number for each request under way.
    numbers: BTreeMap<RequestId, u32>,
    /// When the steps of the last [`AHEAD`] milliseconds came.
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
        request = given.logit_bias.into_iter().flatten().fold(request, |request, (id, bias)| request.bias(id, bias));
        request = request
            .penalties(given.frequency_penalty.unwrap_or(0.0), given.presence_penalty.unwrap_or(0.0))
            .tools(Vec::from_iter(given.tools.into_iter().flatten().map(Tool::from)))
            .parallel_calls(given.parallel_tool_calls.unwrap_or(true));
        self.numbers.insert(self.engine.submit(request)?, number);
        Ok(())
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
            events.extend(number.zip(describe(event)));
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
