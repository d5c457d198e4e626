//! Anthropic's `/v1/messages`, and its `count_tokens`.

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use snugfit::{Event, Finish, Message, Prepared, Request, ToolCall, ToolChoice};

use super::failure::{Failure, Result};
use super::fields::{Fields, receive};
use super::generate::{Frames, Writer, append, generate, push};
use super::settings::{self, Settings};
use super::{Server, Shared, new_id, reply};

pub async fn handle(State(server): Shared, body: Body) -> Result<Response> {
    generate(server, body, |server, fields| {
        if fields.peek("max_tokens").is_null() {
            fields.need::<usize>("max_tokens")?;
        }
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": server.name, "content": [],
            "stop_reason": null, "stop_sequence": null,
        });
        Ok((vec![server.prepare(read(server, fields)?)?], Messages { message, block: Value::Null }))
    })
    .await
}

pub async fn count_tokens(State(server): Shared, body: Body) -> Result<Response> {
    let count = |server: &Server, fields: &mut Fields| Ok(server.intake()?.encode(&read(server, fields)?)?.len());
    Ok(reply(&json!({ "input_tokens": receive(&server, body, count).await?.0 })))
}

fn read(server: &Server, fields: &mut Fields) -> Result<Request> {
    let mut messages =
        Vec::from_iter(Some(fields.text("system")?).filter(|text| !text.is_empty()).map(Message::system));
    let turns = fields.objects("messages")?;
    if turns.is_empty() {
        return Err(fields.fault("messages", "is empty\n  add the user's turn"));
    }
    turns.into_iter().try_for_each(|turn| add_turn(turn, &mut messages))?;
    fields.check_last_turn("messages", &messages)?;

    let mut config = fields.object("output_config")?;
    let format =
        if config.peek("format").is_null() { fields.object("output_format")? } else { config.object("format")? };
    let request = settings::constraint(fields, format)?.into_iter().fold(Request::chat(&messages), Request::constrain);
    let request = settings::reason(offer(request, fields)?, &mut config, "effort")?;
    let mut thinking = fields.object("thinking")?;
    let request = match thinking.take::<String>("type")?.as_deref() {
        None => request,
        Some("enabled" | "adaptive") => request.thinking(true),
        Some("disabled") => request.thinking(false),
        Some(other) => return Err(thinking.unknown("type", other, "enabled, adaptive or disabled")),
    };
    // The API treats the budget as a wish, and so does this server. `max_tokens` bounds reasoning and answer together.
    thinking.take::<usize>("budget_tokens")?;
    thinking.only("display", "summarized").and(thinking.finish()).and(config.finish())?;
    Ok(Settings::read(server, fields, "stop_sequences", &["max_tokens"])?.apply(request, 0))
}

/// A turn's tool results become messages of their own, before its text.
fn add_turn(mut turn: Fields, messages: &mut Vec<Message>) -> Result<()> {
    let mut message = Message::new(turn.need::<String>("role")?, "");
    let (mut texts, before) = (Vec::new(), messages.len());
    if !turn.peek("content").is_array() {
        texts.push(turn.need("content")?);
    }
    for mut block in turn.objects("content")? {
        match block.need::<String>("type")?.as_str() {
            "text" => texts.push(block.need::<String>("text")?),
            "thinking" => message.reasoning += &block.need::<String>("thinking")?,
            "redacted_thinking" => {}
            "tool_use" => {
                let arguments = block.need::<Value>("input")?.to_string();
                message.tool_calls.push(ToolCall { id: block.need("id")?, name: block.need("name")?, arguments });
            }
            "tool_result" => {
                let label = if block.or_default("is_error")? { "Error: " } else { "" };
                messages.push(Message::tool(
                    block.need::<String>("tool_use_id")?,
                    [label, &block.text("content")?].concat(),
                ));
            }
            other => return Err(block.unknown("type", other, "text, thinking, tool_use or tool_result")),
        }
    }
    message.content = texts.join("\n");
    if !texts.is_empty() || messages.len() == before {
        messages.push(message);
    }
    Ok(())
}

fn offer(request: Request, fields: &mut Fields) -> Result<Request> {
    let tools = fields.objects("tools")?.into_iter().map(|mut tool| {
        tool.ignore(&["cache_control", "eager_input_streaming"]);
        tool.only("type", "custom").and_then(|()| settings::tool(tool, "input_schema"))
    });
    let (tools, mut choice) = (tools.collect::<Result<Vec<_>>>()?, fields.object("tool_choice")?);
    let request = request.parallel_calls(!choice.or_default::<bool>("disable_parallel_tool_use")?);
    let request = match choice.take::<String>("type")?.as_deref() {
        Some("none") => request,
        None | Some("auto") => request.tools(tools),
        Some("any") => request.tools(tools).tool_choice(ToolChoice::Required),
        Some("tool") => request.tools(tools).tool_choice(ToolChoice::Named(choice.need("name")?)),
        Some(other) => return Err(choice.unknown("type", other, "none, auto, any or tool")),
    };
    choice.finish().map(|()| request)
}

struct Messages {
    message: Value,
    /// The block that is being written, or null.
    block: Value,
}

impl Messages {
    fn send(&self, kind: &str, mut fields: Value, out: &mut Frames) {
        let index = self.message["content"].as_array().map_or(0, Vec::len);
        (fields["type"], fields["index"]) = (format!("content_block_{kind}").into(), index.into());
        out.push_back(fields);
    }

    fn open(&mut self, block: Value, out: &mut Frames) {
        self.close(out);
        self.send("start", json!({ "content_block": block }), out);
        self.block = block;
    }

    fn close(&mut self, out: &mut Frames) {
        if !self.block.is_null() {
            self.send("stop", json!({}), out);
            push(&mut self.message["content"], self.block.take());
        }
    }

    /// Adds to a block of this `kind`, whose text has the same name.
    fn write(&mut self, kind: &str, text: &str, out: &mut Frames) {
        if self.block.get("type").is_none_or(|open| open != kind) {
            let mut block = json!({ "type": kind, kind: "" });
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.open(block, out);
        }
        append(&mut self.block[kind], text);
        self.send("delta", json!({ "delta": { "type": format!("{kind}_delta"), kind: text } }), out);
    }
}

/// Here the input tokens leave out those that were cached.
fn usage(prompt: usize, cached: usize, generated: usize) -> Value {
    json!({
        "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    })
}

impl Writer for Messages {
    const SAYS_DONE: bool = false;

    fn start(&mut self, prepared: &[Prepared], out: &mut Frames) {
        self.message["usage"] = usage(prepared[0].prompt().len(), 0, 0);
        out.push_back(json!({ "type": "message_start", "message": self.message }));
    }

    fn take(&mut self, _: usize, event: Event, out: &mut Frames) {
        match event {
            Event::Text { text, .. } => self.write("text", &text, out),
            Event::Reasoning { text, .. } => self.write("thinking", &text, out),
            Event::ToolCall { call: ToolCall { id, name, arguments }, .. } => {
                self.open(json!({ "type": "tool_use", "id": id, "name": name, "input": {} }), out);
                self.send("delta", json!({ "delta": { "type": "input_json_delta", "partial_json": arguments } }), out);
                self.block["input"] = serde_json::from_str(&arguments).unwrap_or_default();
                self.close(out);
            }
            Event::Done { outcome, .. } => {
                self.close(out);
                let reason = match outcome.finish {
                    Finish::Length => "max_tokens",
                    Finish::Context => "model_context_window_exceeded",
                    Finish::ToolCalls => "tool_use",
                    _ if outcome.stop.is_some() => "stop_sequence",
                    _ => "end_turn",
                };
                let usage = usage(outcome.prompt_tokens, outcome.cached_tokens, outcome.tokens.len());
                let delta = json!({ "stop_reason": reason, "stop_sequence": outcome.stop });
                out.push_back(json!({ "type": "message_delta", "delta": delta, "usage": usage }));
                out.push_back(json!({ "type": "message_stop" }));
                (self.message["stop_reason"], self.message["stop_sequence"]) = (reason.into(), outcome.stop.into());
                self.message["usage"] = usage;
            }
            _ => {}
        }
    }

    fn end(&mut self, _: &mut Frames) -> Value {
        self.message.take()
    }

    fn fail(&mut self, failure: &Failure) -> Value {
        failure.for_anthropic()
    }
}
