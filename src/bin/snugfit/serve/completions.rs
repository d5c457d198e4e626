//! `/v1/completions`: continues plain text, or with `echo` scores it.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Map, Value, json};
use snugfit::{Encoding, Event, Logprobs, Prepared, Request, Tokenizer};

use super::failure::Result;
use super::fields::Fields;
use super::generate::{Envelope, Frames, Writer, append, finish_reason, generate, push};
use super::settings::{self, Settings};
use super::tokens::spell;
use super::{Server, Shared};

const OBJECT: &str = "text_completion";

pub async fn handle(State(server): Shared, body: Body) -> Result<Response> {
    generate(server, body, read).await
}

/// Each prompt's ids, and its text if it came as that.
fn prompts(tokenizer: &Tokenizer, fields: &mut Fields) -> Result<Vec<(Vec<u32>, Option<String>)>> {
    // The caller stands in for the chat template here, and so may write control tokens.
    let encoding = Encoding { bos: true, special: fields.take("parse_special")?.unwrap_or(true) };
    match &fields.peek("prompt")[0] {
        Value::Number(_) => Ok(vec![(fields.need("prompt")?, None)]),
        Value::Array(_) => Ok(fields.need::<Vec<_>>("prompt")?.into_iter().map(|ids| (ids, None)).collect()),
        _ => {
            let encode = |text: String| Ok((tokenizer.encode(&text, encoding)?, Some(text)));
            fields.one_or_more("prompt")?.into_iter().map(encode).collect()
        }
    }
}

fn read(server: &Server, fields: &mut Fields) -> Result<(Vec<Prepared>, Completions)> {
    let (tokenizer, format) = (server.tokenizer.clone(), fields.object("response_format")?);
    let prompts = prompts(&tokenizer, fields)?;
    if prompts.is_empty() {
        return Err(fields.fault("prompt", "is missing\n  add it"));
    }
    let (echo, top): (bool, Option<u32>) = (fields.or_default("echo")?, fields.take("logprobs")?);
    let count = settings::choices(fields, prompts.len())?;
    fields.only("best_of", count)?;
    fields.only("suffix", "")?;
    let settings = Settings::read(server, fields, "stop", &["max_tokens", "n_predict"])?;
    let constraint = settings::constraint(fields, format)?;
    let envelope = Envelope::new(server, "cmpl-", settings::includes_usage(fields)?);

    let mut writer = Completions { envelope, tokenizer, count, choices: Vec::new() };
    let mut prepared = Vec::new();
    for ((ids, text), choice) in prompts.iter().flat_map(|prompt| (0..count).map(move |choice| (prompt, choice))) {
        let request = constraint.iter().cloned().fold(Request::tokens(ids.clone()), Request::constrain);
        let request = top.filter(|_| echo).into_iter().fold(request, Request::prompt_logprobs);
        prepared.push(server.prepare(settings.apply(top.into_iter().fold(request, Request::logprobs), choice))?);

        let text = text.clone().unwrap_or_else(|| spell(&writer.tokenizer, ids));
        let (index, offset) = (writer.choices.len(), if echo { 0 } else { text.chars().count() });
        let empty = json!({ "index": index, "text": "", "logprobs": null, "finish_reason": null });
        let mut choice = Choice { whole: empty.clone(), unsent: empty, offset };
        if echo {
            choice.write(&text);
        }
        if echo && top.is_some() {
            // Nothing predicts the first token. If it is one that the encoder added, it takes no room in the text.
            let first = writer.tokenizer.spelling(ids[0]);
            let is_added = writer.tokenizer.bos() == Some(ids[0]) && !text.as_bytes().starts_with(first);
            choice.score(if is_added { &[] } else { first }, Value::Null, Value::Null);
        }
        writer.choices.push(choice);
    }
    Ok((prepared, writer))
}

struct Choice {
    whole: Value,
    /// Its next chunk.
    unsent: Value,
    /// Characters before the next token.
    offset: usize,
}

impl Choice {
    fn write(&mut self, text: &str) {
        [&mut self.whole, &mut self.unsent].into_iter().for_each(|each| append(&mut each["text"], text));
    }

    fn score(&mut self, token: &[u8], logprob: Value, top: Value) {
        let columns = [
            ("tokens", name(token).into()),
            ("token_logprobs", logprob),
            ("top_logprobs", top),
            ("text_offset", self.offset.into()),
        ];
        for (column, item) in columns {
            push(&mut self.whole["logprobs"][column], item.clone());
            push(&mut self.unsent["logprobs"][column], item);
        }
        self.offset += token.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
    }
}

/// A token's text, or OpenAI's notation for part of a character.
fn name(token: &[u8]) -> String {
    str::from_utf8(token).map_or_else(|_| format!("bytes:{}", token.escape_ascii()), String::from)
}

struct Completions {
    envelope: Envelope,
    tokenizer: Arc<Tokenizer>,
    /// Choices for each prompt.
    count: usize,
    choices: Vec<Choice>,
}

impl Writer for Completions {
    const SAYS_DONE: bool = true;

    fn start(&mut self, _: &[Prepared], _: &mut Frames) {}

    fn take(&mut self, index: usize, event: Event, out: &mut Frames) {
        let choice = &mut self.choices[index];
        match event {
            Event::Text { text, .. } => choice.write(&text),
            Event::Logprobs { logprobs: Logprobs { token, logprob, top, .. }, .. } => {
                let mut likeliest = Map::new();
                for (id, logprob) in top.into_iter().chain([(token, logprob)]) {
                    likeliest.entry(name(self.tokenizer.spelling(id))).or_insert(logprob.into());
                }
                return choice.score(self.tokenizer.spelling(token), logprob.into(), likeliest.into());
            }
            Event::Done { outcome, .. } => {
                let reason = Value::from(finish_reason(outcome.finish));
                (choice.whole["finish_reason"], choice.unsent["finish_reason"]) = (reason.clone(), reason);
                self.envelope.usage.add(&outcome, index.is_multiple_of(self.count));
            }
            _ => return,
        }
        out.push_back(self.envelope.wrap(OBJECT, vec![choice.unsent.clone()]));
        (choice.unsent["text"], choice.unsent["logprobs"]) = ("".into(), Value::Null);
    }

    fn end(&mut self, out: &mut Frames) -> Value {
        self.envelope.close(OBJECT, self.choices.drain(..).map(|choice| choice.whole).collect(), OBJECT, out)
    }
}
