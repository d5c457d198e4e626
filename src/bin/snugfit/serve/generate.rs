//! Takes a request to the engine, and its events back to the client: as a stream, or gathered into one reply.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use snugfit::{Event, Finish, Intake, Outcome, Prepared, Request};
use tokio::sync::mpsc;

use super::failure::{Failure, Result};
use super::fields::{Fields, Place, receive};
use super::worker::{Job, Update, stopped};
use super::{Server, reply};

/// The messages of a stream that wait to be sent. One with a `type` is an event of that name.
pub type Frames = VecDeque<Value>;

/// Writes events in one API's terms.
pub trait Writer: Send + 'static {
    /// Whether its streams end with `[DONE]`.
    const SAYS_DONE: bool;
    fn start(&mut self, prepared: &[Prepared], out: &mut Frames);
    /// `choice` counts the prepared requests.
    fn take(&mut self, choice: usize, event: Event, out: &mut Frames);
    /// Returns the reply for a client that does not stream.
    fn end(&mut self, out: &mut Frames) -> Value;
    fn fail(&mut self, failure: &Failure) -> Value {
        failure.for_openai()
    }
}

impl Server {
    pub fn intake(&self) -> Result<&Intake> {
        self.intake.as_ref().map_err(Failure::clone)
    }

    pub fn prepare(&self, request: Request) -> Result<Prepared> {
        Ok(self.intake()?.prepare(request)?)
    }
}

/// Answers with the requests and the writer that `read` makes of a body.
pub async fn generate<W: Writer>(
    server: Arc<Server>,
    body: Body,
    read: impl FnOnce(&Server, &mut Fields) -> Result<(Vec<Prepared>, W)> + Send + 'static,
) -> Result<Response> {
    let read = move |server: &Server, fields: &mut Fields| Ok((fields.or_default("stream")?, read(server, fields)?));
    let ((streams, (prepared, mut writer)), _place) = receive(&server, body, read).await?;
    let (mut frames, open, (sender, updates)) = (Frames::new(), prepared.len(), mpsc::unbounded_channel());
    writer.start(&prepared, &mut frames);
    server.jobs.send(Job::Generate(prepared, sender)).map_err(|_| stopped())?;
    // If the client leaves, this is dropped, and the worker finds the channel closed.
    let mut flow = Flow { writer, frames, updates, open, _place };
    if streams {
        let events =
            futures_util::stream::unfold(flow, async |mut flow| Some((Ok::<_, Infallible>(flow.next().await?), flow)));
        return Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new())).into_response());
    }
    while flow.open > 0 {
        flow.advance().await?;
        flow.frames.clear();
    }
    Ok(reply(&flow.writer.end(&mut flow.frames)))
}

struct Flow<W> {
    writer: W,
    frames: Frames,
    updates: mpsc::UnboundedReceiver<Update>,
    /// Choices that have not ended.
    open: usize,
    _place: Place,
}

impl<W: Writer> Flow<W> {
    async fn advance(&mut self) -> Result<()> {
        let (choice, event) = self.updates.recv().await.ok_or_else(stopped)??;
        if let Event::Done { outcome, .. } = &event {
            outcome.failure.as_ref().map_or(Ok(()), |message| Err(Failure::invalid(message)))?;
            self.open -= 1;
        }
        self.writer.take(choice, event, &mut self.frames);
        Ok(())
    }

    async fn next(&mut self) -> Option<sse::Event> {
        while self.frames.is_empty() && self.open > 0 {
            match self.advance().await {
                Ok(()) if self.open > 0 => {}
                Ok(()) => {
                    self.writer.end(&mut self.frames);
                    self.frames.extend(W::SAYS_DONE.then(|| "[DONE]".into()));
                }
                Err(failure) => {
                    self.open = 0;
                    self.frames.push_back(self.writer.fail(&failure));
                }
            }
        }
        let frame = self.frames.pop_front()?;
        let event = frame["type"].as_str().into_iter().fold(sse::Event::default(), sse::Event::event);
        Some(event.data(frame.as_str().map_or_else(|| frame.to_string(), String::from)))
    }
}

/// The tokens of a request's choices.
#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

impl Usage {
    /// Only the `first` choice of a prompt counts its tokens.
    pub fn add(&mut self, outcome: &Outcome, first: bool) {
        self.generated += outcome.tokens.len();
        if first {
            self.prompt += outcome.prompt_tokens;
            self.cached += outcome.cached_tokens;
        }
    }

    pub fn for_completions(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt, "completion_tokens": self.generated, "total_tokens": self.prompt + self.generated,
            "prompt_tokens_details": { "cached_tokens": self.cached },
        })
    }
}

/// The fields that all of a completion's chunks, and its whole reply, have in common.
pub struct Envelope {
    head: Value,
    pub usage: Usage,
    pub includes_usage: bool,
}

impl Envelope {
    pub fn new(server: &Server, prefix: &str, includes_usage: bool) -> Self {
        let head = json!({ "id": super::new_id(prefix), "created": super::now(), "model": server.name });
        Self { head, usage: Usage::default(), includes_usage }
    }

    pub fn wrap(&self, object: &str, choices: Vec<Value>) -> Value {
        let mut all = self.head.clone();
        (all["object"], all["choices"]) = (object.into(), choices.into());
        all
    }

    /// The whole reply. A stream gets its usage, in a `chunk` of its own.
    pub fn close(&self, object: &str, choices: Vec<Value>, chunk: &str, out: &mut Frames) -> Value {
        let [whole, last] = [self.wrap(object, choices), self.wrap(chunk, Vec::new())].map(|mut each| {
            each["usage"] = self.usage.for_completions();
            each
        });
        out.extend(self.includes_usage.then_some(last));
        whole
    }
}

pub fn finish_reason(finish: Finish) -> &'static str {
    match finish {
        Finish::Length | Finish::Context => "length",
        Finish::ToolCalls => "tool_calls",
        _ => "stop",
    }
}

/// Appends to a string in a reply, which may still be null.
pub fn append(target: &mut Value, more: &str) {
    match target {
        Value::String(text) => text.push_str(more),
        _ => *target = more.into(),
    }
}

/// Appends to a list in a reply, which may still be null, and returns the item's index.
pub fn push(target: &mut Value, item: Value) -> usize {
    match target {
        Value::Array(items) => items.push(item),
        _ => *target = vec![item].into(),
    }
    target.as_array().map_or(0, |items| items.len() - 1)
}
