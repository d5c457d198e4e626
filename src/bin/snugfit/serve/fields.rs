//! Reads a request's JSON field by field, so that whatever nobody read can be refused.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody, to_bytes};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use snugfit::{Bytes, Message};
use tokio::sync::OwnedSemaphorePermit;

use super::Server;
use super::failure::{Failure, Result};

const BODY_TIME: Duration = Duration::from_secs(60);

/// A request's place in the queue, which it keeps until its reply is sent.
pub type Place = OwnedSemaphorePermit;

/// Takes a place and a body, and has `read` make something of it on the pool. Fields that it leaves are an error.
pub async fn receive<T: Send + 'static>(
    server: &Arc<Server>,
    body: Body,
    read: impl FnOnce(&Server, &mut Fields) -> Result<T> + Send + 'static,
) -> Result<(T, Place)> {
    let too_large = || {
        let limit = Bytes(server.max_body as u64);
        let message = format!("the request's body is over {limit}, or was cut off\n  shorten it, or raise --max-body");
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if body.size_hint().lower() > server.max_body as u64 {
        return Err(too_large());
    }
    let bytes = tokio::time::timeout(BODY_TIME, to_bytes(body, server.max_body)).await;
    let late = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the request's body took over a minute\n  send it again");
    let bytes = bytes.map_err(late)?.map_err(|_| too_large())?;
    let full = |_| Failure::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full\n  try again soon, or raise --queue");
    let (place, server) = (server.places.clone().try_acquire_owned().map_err(full)?, server.clone());
    let work = tokio::task::spawn_blocking(move || {
        let malformed = |cause: serde_json::Error| {
            Failure::invalid(format!("the request's body is no JSON object: {:.200}\n  send one", cause.to_string()))
        };
        let mut fields = Fields { path: String::new(), map: serde_json::from_slice(&bytes).map_err(malformed)? };
        // Any name means the one model.
        fields.take::<String>("model")?;
        let value = read(&server, &mut fields)?;
        fields.finish().map(|()| (value, place))
    });
    work.await.map_err(|_| Failure::internal("the server failed while it read the request\n  please report this"))?
}

/// The fields of an object that have not been read yet. A null counts as missing.
#[derive(Default)]
pub struct Fields {
    /// What precedes their names in a message.
    path: String,
    map: Map<String, Value>,
}

impl Fields {
    pub fn fault(&self, name: &str, problem: impl std::fmt::Display) -> Failure {
        Failure::of_field(&format!("{}{name:.100}", self.path), problem)
    }

    /// Refuses a value that is none of the `choices`.
    pub fn unknown(&self, name: &str, value: &str, choices: &str) -> Failure {
        self.fault(name, format_args!("is \"{value:.40}\", which this server does not support\n  use {choices}"))
    }

    pub fn peek(&self, name: &str) -> &Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        serde_json::from_value(self.map.swap_remove(name).unwrap_or_default()).map_err(|cause| {
            self.fault(name, format_args!("is malformed: {:.200}\n  correct it, or leave it out", cause.to_string()))
        })
    }

    /// With `false`, zero or nothing for a missing field.
    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    pub fn need<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.fault(name, "is missing\n  add it"))
    }

    /// A list, which may also be given as its only item.
    pub fn one_or_more<T: DeserializeOwned>(&mut self, name: &str) -> Result<Vec<T>> {
        if self.peek(name).is_array() { self.need(name) } else { self.take(name).map(Vec::from_iter) }
    }

    /// The fields of a nested object; none if it is missing.
    pub fn object(&mut self, name: &str) -> Result<Self> {
        Ok(Self { map: self.or_default(name)?, path: format!("{}{name}.", self.path) })
    }

    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let maps = self.or_default::<Vec<_>>(name)?.into_iter().enumerate();
        Ok(maps.map(|(index, map)| Self { map, path: format!("{}{name}[{index}].", self.path) }).collect())
    }

    /// A string, or the texts of a list of parts.
    pub fn text(&mut self, name: &str) -> Result<String> {
        if !self.peek(name).is_array() {
            return self.or_default(name);
        }
        let texts = self.objects(name)?.into_iter().map(|mut part| match part.need::<String>("type")?.as_str() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.need("text"),
            other => Err(part.unknown("type", other, "text")),
        });
        Ok(texts.collect::<Result<Vec<String>>>()?.join("\n"))
    }

    /// A message's role and text. Only the assistant's may lack the latter.
    pub fn message(&mut self) -> Result<Message> {
        let role: String = self.need("role")?;
        if role != "assistant" && self.peek("content").is_null() {
            self.need::<String>("content")?;
        }
        Ok(Message::new(role, self.text("content")?))
    }

    /// Refuses a conversation that ends with the assistant's turn: the caller would expect it to be continued.
    pub fn check_last_turn(&self, name: &str, messages: &[Message]) -> Result<()> {
        if messages.last().is_some_and(|last| last.role == "assistant") {
            return Err(self.fault(name, "ends with a reply to continue\n  end it with the user's turn, or a tool's"));
        }
        Ok(())
    }

    /// Accepts fields that could change nothing about a reply.
    pub fn ignore(&mut self, names: &[&str]) {
        self.map.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Accepts a field only with the value that describes what the server does anyway.
    pub fn only(&mut self, name: &str, value: impl Into<Value>) -> Result<()> {
        let value = value.into();
        match self.take::<Value>(name)? {
            // 1 and 1.0 are the same.
            Some(other) if other != value && (!value.is_number() || other.as_f64() != value.as_f64()) => {
                Err(self.fault(name, format_args!("can only be {value} here\n  leave it out")))
            }
            _ => Ok(()),
        }
    }

    pub fn finish(&self) -> Result<()> {
        match self.map.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => Err(self.fault(name, "is not supported by this server\n  leave it out")),
            None => Ok(()),
        }
    }
}
