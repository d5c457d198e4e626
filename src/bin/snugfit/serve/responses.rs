//! `/v1/responses`, without stored state: a client sends the whole conversation each time.

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use snugfit::{Event, Finish, Message, Prepared, Request, ToolCall};

use super::failure::{Failure, Result};
use super::fields::Fields;
use super::generate::{Frames, Writer, append, generate, push};
use super::settings::{self, Settings};
use super::{Server, Shared, new_id, now};

/// The request's fields that a response repeats.
const REPEATED: [&str; 10] = [
    "instructions",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "text",
    "reasoning",
    "temperature",
    "top_p",
    "max_output_tokens",
    "metadata",
];

pub async fn handle(State(server): Shared, body: Body) -> Result<Response> {
    generate(server, body, read).await
}

fn read(server: &Server, fields: &mut Fields) -> Result<(Vec<Prepared>, Responses)> {
    let mut response = json!({
        "id": new_id("resp_"), "object": "response", "created_at": now(), "model": server.name, "status": "in_progress",
        "output": [], "error": null, "incomplete_details": null, "usage": null, "store": false,
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
    });
    for name in REPEATED.into_iter().filter(|name| !fields.peek(name).is_null()) {
        response[name] = fields.peek(name).clone();
    }
    if let Some(name) = ["previous_response_id", "conversation"].into_iter().find(|name| !fields.peek(name).is_null()) {
        return Err(fields.fault(name, "needs a server that stores conversations\n  send the earlier items in `input`"));
    }
    let request = settings::offer(Request::chat(&messages(fields)?), fields)?;
    let (mut text, mut reasoning) = (fields.object("text")?, fields.object("reasoning")?);
    let request = settings::constraint(fields, text.object("format")?)?.into_iter().fold(request, Request::constrain);
    let request = settings::reason(request, &mut reasoning, "effort")?;
    // Reasoning comes whole and in the clear, so there is nothing to summarise or to encrypt.
    reasoning.ignore(&["summary"]);
    if let Some(other) =
        fields.or_default::<Vec<String>>("include")?.iter().find(|each| *each != "reasoning.encrypted_content")
    {
        return Err(fields.unknown("include", other, "none"));
    }
    text.only("verbosity", "medium")?;
    for (name, value) in [
        ("store", json!(false)),
        ("background", json!(false)),
        ("truncation", json!("disabled")),
        ("top_logprobs", json!(0)),
    ] {
        fields.only(name, value)?;
    }
    settings::includes_usage(fields).and(text.finish()).and(reasoning.finish())?;
    let request = Settings::read(server, fields, "stop", &["max_output_tokens"])?.apply(request, 0);
    Ok((vec![server.prepare(request)?], Responses { response, item: Value::Null, sequence: 0 }))
}

fn messages(fields: &mut Fields) -> Result<Vec<Message>> {
    let mut messages = Vec::from_iter(fields.take::<String>("instructions")?.map(Message::system));
    if !fields.peek("input").is_array() {
        messages.push(Message::user(fields.need::<String>("input")?));
    }
    // An assistant's turn is several items: its reasoning, its text and its calls.
    fn turn(messages: &mut Vec<Message>) -> &mut Message {
        if messages.last().is_none_or(|last| last.role != "assistant") {
            messages.push(Message::assistant(""));
        }
        let last = messages.len() - 1;
        &mut messages[last]
    }
    for mut item in fields.objects("input")? {
        match item.take::<String>("type")?.as_deref() {
            None | Some("message") if item.peek("role") == "assistant" => {
                let content = &mut turn(&mut messages).content;
                *content += &[if content.is_empty() { "" } else { "\n\n" }, &item.text("content")?].concat();
            }
            None | Some("message") => messages.push(item.message()?),
            Some("reasoning") => turn(&mut messages).reasoning += &item.text("content")?,
            Some("function_call") => {
                let call = ToolCall {
                    id: item.need("call_id")?,
                    name: item.need("name")?,
                    arguments: item.need("arguments")?,
                };
                turn(&mut messages).tool_calls.push(call);
            }
            Some("function_call_output") => {
                messages.push(Message::tool(item.need::<String>("call_id")?, item.text("output")?))
            }
            Some(other) => {
                return Err(item.unknown("type", other, "message, reasoning, function_call or function_call_output"));
            }
        }
    }
    fields.check_last_turn("input", &messages).map(|()| messages)
}

struct Responses {
    response: Value,
    /// The item that is being written, or null.
    item: Value,
    sequence: usize,
}

impl Responses {
    fn frame(&mut self, kind: &str, mut fields: Value) -> Value {
        (fields["type"], fields["sequence_number"]) = (format!("response.{kind}").into(), self.sequence.into());
        self.sequence += 1;
        fields
    }

    fn send_response(&mut self, kind: &str, out: &mut Frames) {
        out.push_back(self.frame(kind, json!({ "response": self.response })));
    }

    /// Sends an event about the item that is being written.
    fn send(&mut self, kind: &str, mut fields: Value, out: &mut Frames) {
        fields["output_index"] = self.response["output"].as_array().map_or(0, Vec::len).into();
        if fields.get("item").is_none() {
            fields["item_id"] = self.item["id"].clone();
        }
        if fields.get("item").is_none() && self.item.get("content").is_some() {
            fields["content_index"] = 0.into();
        }
        if kind.starts_with("output_text") {
            fields["logprobs"] = json!([]);
        }
        out.push_back(self.frame(kind, fields));
    }

    fn open(&mut self, prefix: &str, mut item: Value, out: &mut Frames) {
        self.close("completed", out);
        (item["id"], item["status"]) = (new_id(prefix).into(), "in_progress".into());
        self.item = item;
        self.send("output_item.added", json!({ "item": self.item }), out);
    }

    fn close(&mut self, status: &str, out: &mut Frames) {
        if self.item.is_null() {
            return;
        }
        let part = self.part().clone();
        if let Some(kind) = part["type"].as_str() {
            self.send(&format!("{kind}.done"), json!({ "text": part["text"] }), out);
            self.send("content_part.done", json!({ "part": part }), out);
        }
        self.item["status"] = status.into();
        self.send("output_item.done", json!({ "item": self.item }), out);
        push(&mut self.response["output"], self.item.take());
    }

    /// Adds to a part of this `kind`, in a new item unless the present one has it.
    fn write(&mut self, kind: &str, text: &str, out: &mut Frames) {
        if self.part()["type"] != kind {
            let mut part = json!({ "type": kind, "text": "" });
            if kind == "output_text" {
                part["annotations"] = json!([]);
                self.open("msg_", json!({ "type": "message", "role": "assistant", "content": [] }), out);
            } else {
                self.open("rs_", json!({ "type": "reasoning", "summary": [], "content": [] }), out);
            }
            self.send("content_part.added", json!({ "part": part }), out);
            push(&mut self.item["content"], part);
        }
        append(&mut self.item["content"][0]["text"], text);
        self.send(&format!("{kind}.delta"), json!({ "delta": text }), out);
    }

    fn part(&self) -> &Value {
        &self.item["content"][0]
    }
}

impl Writer for Responses {
    const SAYS_DONE: bool = false;

    fn start(&mut self, _: &[Prepared], out: &mut Frames) {
        self.send_response("created", out);
        self.send_response("in_progress", out);
    }

    fn take(&mut self, _: usize, event: Event, out: &mut Frames) {
        match event {
            Event::Text { text, .. } => self.write("output_text", &text, out),
            Event::Reasoning { text, .. } => self.write("reasoning_text", &text, out),
            Event::ToolCall { call: ToolCall { id, name, arguments }, .. } => {
                self.open("fc_", json!({ "type": "function_call", "call_id": id, "name": name, "arguments": "" }), out);
                self.send("function_call_arguments.delta", json!({ "delta": arguments }), out);
                self.send("function_call_arguments.done", json!({ "name": name, "arguments": arguments }), out);
                self.item["arguments"] = arguments.into();
                self.close("completed", out);
            }
            Event::Done { outcome, .. } => {
                let is_cut = matches!(outcome.finish, Finish::Length | Finish::Context);
                let status = if is_cut { "incomplete" } else { "completed" };
                self.close(status, out);
                let (input, output) = (outcome.prompt_tokens, outcome.tokens.len());
                self.response["status"] = status.into();
                self.response["incomplete_details"] = json!(is_cut.then(|| json!({ "reason": "max_output_tokens" })));
                self.response["usage"] = json!({
                    "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
                    "input_tokens_details": { "cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0 },
                    "output_tokens_details": { "reasoning_tokens": outcome.reasoning_tokens },
                });
                self.send_response(status, out);
            }
            _ => {}
        }
    }

    fn end(&mut self, _: &mut Frames) -> Value {
        self.response.take()
    }

    fn fail(&mut self, failure: &Failure) -> Value {
        self.response["status"] = "failed".into();
        self.response["error"] = json!({ "code": "server_error", "message": failure.for_openai()["error"]["message"] });
        self.frame("failed", json!({ "response": self.response }))
    }
}
