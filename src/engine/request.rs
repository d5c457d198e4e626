//! What goes into an engine, and what comes out.

use crate::error::{Error, Result};
use crate::session::RequestId;
use crate::step::Sampling;
use crate::text::{ChatOptions, Message};

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub(super) enum Input {
    Chat(Vec<Message>, ChatOptions),
    Text(String),
    Tokens(Vec<u32>),
}

/// A prompt, and how to continue it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(super) input: Input,
    pub(super) max_tokens: Option<usize>,
    pub(super) sampling: Option<Sampling>,
    pub(super) seed: Option<u64>,
    pub(super) stops: Vec<String>,
}

impl Request {
    /// Answers a conversation, through the model's chat template. Control tokens typed in a message stay text.
    pub fn chat(messages: &[Message]) -> Self {
        Self::new(Input::Chat(messages.to_vec(), ChatOptions::default()))
    }

    /// Continues plain text. Control tokens typed in it stay text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Input::Text(text.into()))
    }

    /// Continues exactly these token ids.
    pub fn tokens(ids: impl Into<Vec<u32>>) -> Self {
        Self::new(Input::Tokens(ids.into()))
    }

    fn new(input: Input) -> Self {
        Self { input, max_tokens: None, sampling: None, seed: None, stops: Vec::new() }
    }

    /// Stops after this many tokens. Otherwise a reply ends by itself, or when the context is full.
    pub fn max_tokens(mut self, count: usize) -> Self {
        self.max_tokens = Some(count);
        self
    }

    /// Has the model reason before it answers a conversation, or not, where its chat template has a switch for that.
    /// Otherwise the template decides.
    pub fn thinking(mut self, on: bool) -> Self {
        if let Input::Chat(_, options) = &mut self.input {
            options.thinking = Some(on);
        }
        self
    }

    /// Replaces the model's recommended sampling.
    pub fn sampling(mut self, sampling: Sampling) -> Self {
        self.sampling = Some(sampling);
        self
    }

    /// Makes the reply repeatable. Otherwise each request gets a random seed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Ends the reply before this text. A request can have up to 256 stop strings, of up to 4,096 bytes.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    pub(super) fn check_stops(&self) -> Result<()> {
        if self.stops.len() > MAX_STOPS || self.stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
            return Err(Error::Invalid(format!(
                "a stop string is empty or too long, or there are too many\n  \
                 give at most {MAX_STOPS}, of 1 to {MAX_STOP_BYTES} bytes each"
            )));
        }
        Ok(())
    }
}

impl Sampling {
    /// [`Error::Invalid`] if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        let settings = [
            ("the temperature", self.temperature, 0.0..=100.0),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("the repeat penalty", self.repeat_penalty, 0.01..=100.0),
        ];
        match settings.iter().find(|(_, value, range)| !range.contains(value)) {
            None => Ok(()),
            Some((name, value, range)) => Err(Error::Invalid(format!(
                "{name} is {value}\n  give a number from {} to {}",
                range.start(),
                range.end()
            ))),
        }
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its turn, or wrote a stop string.
    Stop,
    /// The reply reached [`Request::max_tokens`].
    Length,
    /// The context is full.
    Context,
    /// [`Engine::cancel`](super::Engine::cancel) was called.
    Cancelled,
}

/// How a request ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// Why it ended.
    pub finish: Finish,
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// How many of them an earlier request had already computed.
    pub cached_tokens: usize,
    /// The ids that were generated, a closing end-of-turn token included.
    pub tokens: Vec<u32>,
}

/// Something that happened to a request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// More of the prompt has been read. The last of these has `done == total`, and precedes all text.
    Prompt {
        /// Whose prompt.
        request: RequestId,
        /// Tokens read so far.
        done: usize,
        /// Tokens in the prompt.
        total: usize,
    },
    /// More of the answer, in whole characters.
    Text {
        /// Whose answer.
        request: RequestId,
        /// The new text.
        text: String,
    },
    /// More of what the model thinks before it answers.
    Reasoning {
        /// Whose reasoning.
        request: RequestId,
        /// The new text.
        text: String,
    },
    /// A request's last event.
    Done {
        /// Which request.
        request: RequestId,
        /// How it ended.
        outcome: Outcome,
    },
}
