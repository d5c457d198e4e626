//! Errors, in the shape that each API's clients expect.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use snugfit::Error;

#[derive(Clone, Debug)]
pub struct Failure {
    status: StatusCode,
    message: String,
    /// The field at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// `problem` continues a sentence that the field's name starts.
    pub fn of_field(name: &str, problem: impl std::fmt::Display) -> Self {
        let name = format!("{name:.100}");
        let failure = Self::invalid(format!("`{name}` {problem}"));
        Self { param: Some(name), ..failure }
    }

    fn kind(&self) -> &'static str {
        match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        }
    }

    pub fn for_openai(&self) -> Value {
        json!({ "error": { "message": self.message, "type": self.kind(), "param": self.param, "code": self.code } })
    }

    pub fn for_anthropic(&self) -> Value {
        json!({ "type": "error", "error": { "type": self.kind(), "message": self.message } })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::PromptTooLong { .. } => Self { code: Some("context_length_exceeded"), ..Self::invalid(message) },
            Error::Invalid(_) | Error::Template(_) | Error::Unsupported(_) => Self::invalid(message),
            _ => Self::internal(message),
        }
    }
}

/// The guard writes the body, as it knows which API was asked.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}
