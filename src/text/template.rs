//! Runs a model's Jinja chat template as transformers does.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};
use serde_json::Value as Json;

use super::{Conversation, marks, python};
use crate::{Error, Result};

/// One unit pays for an instruction or for 64 bytes of text, so this bounds both time and memory.
const FUEL: u64 = 10_000_000;

/// A chat template. It is compiled when used, so a model with a broken one still continues plain text.
pub(super) struct Template {
    source: String,
    /// `bos_token` and the like.
    named_tokens: BTreeMap<String, String>,
}

/// A template that is ready to run.
pub(super) struct Compiled<'a> {
    environment: Environment<'a>,
}

impl Template {
    pub fn new(source: &str, named_tokens: BTreeMap<String, String>) -> Self {
        // Jinja reads every kind of line ending as a newline.
        let source = marks::escape(source).replace("\r\n", "\n").replace('\r', "\n");
        Self { source: without_generation_tags(&source), named_tokens }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn compile(&self) -> Result<Compiled<'_>> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_fuel(Some(FUEL));
        python::install(&mut environment);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, token) in &self.named_tokens {
            environment.add_global(name.as_str(), token.as_str());
        }
        environment.add_template("chat", &self.source).map_err(failed)?;
        Ok(Compiled { environment })
    }
}

impl Compiled<'_> {
    /// The conversation, followed by the opening of the assistant's turn.
    /// The options are those of `conversation`. Its `messages` and `tools` come as the template takes them.
    pub fn render(&self, messages: &Json, tools: &Json, conversation: &Conversation) -> Result<String> {
        let variables = minijinja::context! {
            messages => minijinja::value::Serde(messages),
            add_generation_prompt => true,
            tools => minijinja::value::Serde(tools),
            documents => Value::from(()),
            enable_thinking => conversation.thinking.map_or(Value::UNDEFINED, Value::from),
            reasoning_effort => conversation.effort.map_or(Value::UNDEFINED, |effort| effort.name().into()),
        };
        self.environment.get_template("chat").and_then(|template| template.render(variables)).map_err(failed)
    }
}

/// `{% generation %}` marks the assistant's text for training. Here it only opens a scope.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" | "endgeneration" => part.replacen("generation", "with", 1),
            _ => part.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// The template's own reason for refusing a conversation.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

fn raise_exception(reason: &Value) -> Result<Value, minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Refusal(marks::remove(&reason.to_string()))))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &now())
        .map_err(|cause| minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string()))
}

#[cfg(not(target_family = "wasm"))]
fn now() -> jiff::ZonedDateTime {
    jiff::ZonedDateTime::now()
}

/// The browser knows the local offset, so no table of time zones has to be downloaded.
#[cfg(target_family = "wasm")]
fn now() -> jiff::ZonedDateTime {
    let date = js_sys::Date::new_0();
    let offset = jiff::tz::Offset::from_seconds((-60.0 * date.get_timezone_offset()) as i32);
    let time = jiff::Timestamp::from_millisecond(date.get_time() as i64).unwrap_or_default();
    time.to_zoned_datetime(offset.unwrap_or(jiff::tz::Offset::UTC).to_time_zone())
}

fn failed(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
    Error::Template(match causes.find_map(|cause| cause.downcast_ref::<Refusal>()) {
        Some(reason) => format!("the model's chat template refused the conversation: {reason}\n  change the messages"),
        None => format!("the model's chat template failed: {error}\n  use --raw to continue plain text without it"),
    })
}
