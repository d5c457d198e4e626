//! Reads a request, as `src/request.ts` writes them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use snugfit::{Constraint, Message, Request, Sampling, Tool, ToolChoice};

use crate::{Result, parse};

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
    tool_choice: Option<Choice>,
    parallel_tool_calls: Option<bool>,
    constraint: Option<Format>,
    logprobs: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Choice {
    Auto,
    Required,
    Function(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    JsonObject,
    JsonSchema(Value),
    Regex(String),
    Grammar(String),
}

#[derive(Deserialize)]
struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
}

impl From<Function> for Tool {
    fn from(Function { name, description, parameters, strict }: Function) -> Self {
        let no_parameters = || json!({ "type": "object", "properties": {} });
        let mut tool = Self::new(name, description.unwrap_or_default(), parameters.unwrap_or_else(no_parameters));
        tool.strict = strict.unwrap_or(false);
        tool
    }
}

pub fn read(input: &str, settings: &str, usual: Sampling) -> Result<Request> {
    let given: Settings = parse("the request", settings)?;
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
    request = given.logprobs.into_iter().fold(request, Request::logprobs);
    request = given.constraint.into_iter().fold(request, |request, format| {
        request.constrain(match format {
            Format::JsonObject => Constraint::JsonObject,
            Format::JsonSchema(schema) => Constraint::JsonSchema(schema),
            Format::Regex(pattern) => Constraint::Regex(pattern),
            Format::Grammar(text) => Constraint::Grammar(text),
        })
    });
    Ok(request
        .tool_choice(match given.tool_choice {
            None | Some(Choice::Auto) => ToolChoice::Auto,
            Some(Choice::Required) => ToolChoice::Required,
            Some(Choice::Function(name)) => ToolChoice::Named(name),
        })
        .penalties(given.frequency_penalty.unwrap_or(0.0), given.presence_penalty.unwrap_or(0.0))
        .tools(Vec::from_iter(given.tools.into_iter().flatten().map(Tool::from)))
        .parallel_calls(given.parallel_tool_calls.unwrap_or(true)))
}
