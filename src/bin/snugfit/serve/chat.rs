//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use snugfit::{Event, Message, Prepared, Request, Tokenizer, ToolCall};

use super::failure::Result;
use super::fields::Fields;
use super::generate::{Envelope, Frames, Writer, append, finish_reason, generate, push};
use super::settings::{self, Settings};
use super::{Server, Shared};

const CHUNK: &str = "chat.completion.chunk";

pub async fn handle(State(server): Shared, body: Body) -> Result<Response> {
    generate(server, body, read).await
}

fn read(server: &Server, fields: &mut Fields) -> Result<(Vec<Prepared>, Chat)> {
    let messages = fields.objects("messages")?.into_iter().map(message).collect::<Result<Vec<_>>>()?;
    fields.check_last_turn("messages", &messages)?;
    let request = settings::offer(Request::chat(&messages), fields)?;
    let format = fields.object("response_format")?;
    let request = settings::constraint(fields, format)?.into_iter().fold(request, Request::constrain);
    let request = settings::reason(request, fields, "reasoning_effort")?;
    let mut variables = fields.object("chat_template_kwargs")?;
    let request = settings::reason(request, &mut variables, "reasoning_effort")?;
    let mut request = variables.take("enable_thinking")?.into_iter().fold(request, Request::thinking);
    variables.finish()?;
    match (fields.or_default("logprobs")?, fields.or_default("top_logprobs")?) {
        (true, top) => request = request.logprobs(top),
        (false, 0) => {}
        (false, _) => return Err(fields.fault("top_logprobs", "needs `logprobs`\n  set that to true")),
    }
    fields.only("store", false)?;
    fields.only("modalities", json!(["text"]))?;
    fields.only("verbosity", "medium")?;

    let settings = Settings::read(server, fields, "stop", &["max_completion_tokens", "max_tokens", "n_predict"])?;
    let (count, envelope) =
        (settings::choices(fields, 1)?, Envelope::new(server, "chatcmpl-", settings::includes_usage(fields)?));
    let prepared = (0..count).map(|choice| server.prepare(settings.apply(request.clone(), choice)));
    let choice =
        |index| json!({ "index": index, "message": { "role": "assistant", "content": null }, "logprobs": null });
    let (choices, unsent) = ((0..count).map(choice).collect(), vec![Vec::new(); count]);
    Ok((prepared.collect::<Result<_>>()?, Chat { envelope, tokenizer: server.tokenizer.clone(), choices, unsent }))
}

/// Clients send a reply back with whatever fields their SDK has added, so those that are left do not matter.
fn message(mut fields: Fields) -> Result<Message> {
    let mut message = fields.message()?;
    message.name = fields.take("name")?;
    message.reasoning = fields.take("reasoning_content")?.or(fields.take("reasoning")?).unwrap_or_default();
    message.tool_call_id = fields.take("tool_call_id")?;
    for mut call in fields.objects("tool_calls")? {
        let mut function = call.object("function")?;
        let arguments = match function.or_default("arguments")? {
            Value::String(text) => text,
            Value::Null => String::new(),
            other => other.to_string(),
        };
        message.tool_calls.push(ToolCall { id: call.or_default("id")?, name: function.need("name")?, arguments });
    }
    for name in ["function_call", "audio"] {
        fields.only(name, Value::Null)?;
    }
    Ok(message)
}

struct Chat {
    envelope: Envelope,
    tokenizer: Arc<Tokenizer>,
    /// As the whole reply has them.
    choices: Vec<Value>,
    /// For each choice, the logprobs that go with its next chunk.
    unsent: Vec<Vec<Value>>,
}

impl Chat {
    fn send(&mut self, index: usize, delta: Value, out: &mut Frames) {
        let unsent = std::mem::take(&mut self.unsent[index]);
        let logprobs = (!unsent.is_empty()).then(|| json!({ "content": unsent }));
        let finish = &self.choices[index]["finish_reason"];
        let choice = json!({ "index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish });
        out.push_back(self.envelope.wrap(CHUNK, vec![choice]));
    }

    fn token(&self, (id, logprob): (u32, f32)) -> Value {
        let bytes = self.tokenizer.spelling(id);
        json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes })
    }
}

impl Writer for Chat {
    const SAYS_DONE: bool = true;

    fn start(&mut self, prepared: &[Prepared], out: &mut Frames) {
        (0..prepared.len()).for_each(|index| self.send(index, json!({ "role": "assistant", "content": null }), out));
    }

    fn take(&mut self, index: usize, event: Event, out: &mut Frames) {
        let message = &mut self.choices[index]["message"];
        let delta = match event {
            Event::Text { text, .. } => {
                append(&mut message["content"], &text);
                json!({ "content": text })
            }
            Event::Reasoning { text, .. } => {
                append(&mut message["reasoning_content"], &text);
                json!({ "reasoning_content": text })
            }
            Event::ToolCall { call: ToolCall { id, name, arguments }, .. } => {
                let mut call =
                    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
                call["index"] = push(&mut message["tool_calls"], call.clone()).into();
                json!({ "tool_calls": [call] })
            }
            Event::Logprobs { logprobs, .. } if !self.tokenizer.is_stop(logprobs.token) => {
                let mut entry = self.token((logprobs.token, logprobs.logprob));
                entry["top_logprobs"] = logprobs.top.iter().map(|&each| self.token(each)).collect();
                push(&mut self.choices[index]["logprobs"]["content"], entry.clone());
                return self.unsent[index].push(entry);
            }
            Event::Done { outcome, .. } => {
                if message.get("tool_calls").is_none() {
                    append(&mut message["content"], "");
                }
                self.choices[index]["finish_reason"] = finish_reason(outcome.finish).into();
                self.envelope.usage.add(&outcome, index == 0);
                json!({})
            }
            _ => return,
        };
        self.send(index, delta, out);
    }

    fn end(&mut self, out: &mut Frames) -> Value {
        self.envelope.close("chat.completion", std::mem::take(&mut self.choices), CHUNK, out)
    }
}
