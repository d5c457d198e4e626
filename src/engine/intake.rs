//! Checks and encodes requests. That needs no device, so a server can do it beside the engine's thread.

use std::sync::Arc;

use super::request::{Finish, Input, Outcome, Request};
use super::{Active, check_ids};
use crate::error::{Error, Result};
use crate::session::Drawing;
use crate::step::Sampling;
use crate::text::{Conversation, Encoding, Guide, Mode, Reply, Tokenizer};

/// Prepares requests for one engine, on any thread. It comes from [`Engine::intake`](super::Engine::intake).
#[derive(Clone, Debug)]
pub struct Intake {
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) sampling: Sampling,
    /// Rows of logits.
    pub(super) vocabulary: usize,
    pub(super) context: usize,
}

/// A request that is checked and encoded, with its constraint compiled.
pub struct Prepared {
    pub(super) intake: Intake,
    pub(super) prompt: Vec<u32>,
    /// Where its last message starts, or zero.
    pub(super) boundary: usize,
    pub(super) drawing: Drawing,
    pub(super) active: Active,
}

impl Prepared {
    /// The ids of the prompt.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }
}

impl Intake {
    /// The ids of a request's prompt, whether or not they fit the context.
    ///
    /// # Errors
    /// Those of [`Tokenizer::encode_chat`], and [`Error::Invalid`] for a malformed tool.
    pub fn encode(&self, request: &Request) -> Result<Vec<u32>> {
        Ok(self.prompt(request)?.0)
    }

    fn prompt(&self, request: &Request) -> Result<(Vec<u32>, Mode)> {
        request.offer.check()?;
        Ok(match &request.input {
            Input::Chat(messages) => {
                let Request { thinking, effort, offer, .. } = request;
                let conversation = Conversation { messages, tools: &offer.tools, thinking: *thinking, effort: *effort };
                let prompt = self.tokenizer.encode_conversation(&conversation)?;
                (prompt.tokens, Mode::Chat { thinking: prompt.thinking })
            }
            _ if !request.offer.tools.is_empty() => {
                return Err(Error::Invalid("tools need a conversation\n  give messages instead of plain text".into()));
            }
            Input::Tokens(ids) => (ids.clone(), Mode::Raw),
            Input::Text(text) => (self.tokenizer.encode(text, Encoding { bos: true, special: false })?, Mode::Raw),
        })
    }

    /// Does all the work on a request that comes before the device's.
    ///
    /// # Errors
    /// Those of [`Intake::encode`]; [`Error::PromptTooLong`]; [`Error::Invalid`] for a setting out of range, or a
    /// constraint that cannot be enforced.
    pub fn prepare(&self, request: Request) -> Result<Prepared> {
        let Self { tokenizer, context, .. } = self;
        let limit = tokenizer.len().min(self.vocabulary);
        let mut drawing = Drawing { sampling: request.sampling.unwrap_or(self.sampling), ..request.drawing.clone() };
        drawing.seed = request.seed.unwrap_or_else(|| fastrand::u64(..));
        drawing.sampling.check()?;
        request.check(limit)?;
        let (prompt, mode) = self.prompt(&request)?;
        check_ids(&prompt, if drawing.prompt_top.is_some() { limit } else { self.vocabulary })?;
        if prompt.len() >= *context {
            return Err(Error::PromptTooLong { prompt: prompt.len(), context: *context });
        }
        let (most, finish) = match request.max_tokens {
            Some(count) if count <= context - prompt.len() => (count, Finish::Length),
            _ => (context - prompt.len(), Finish::Context),
        };

        let is_guided = request.is_constrained();
        let Request { constraint, offer, stops, .. } = request;
        let mut guide = is_guided.then(|| Guide::new(tokenizer, constraint.as_ref(), &offer, mode)).transpose()?;
        drawing.mask = guide.as_mut().map(|guide| guide.advance(None)).transpose()?;
        let active = Active {
            reply: Reply::new(tokenizer.clone(), &stops, mode).offering(offer).exact(constraint.is_some()),
            guide,
            outcome: Outcome::new(finish, prompt.len()),
            most,
            read: 0,
            top: drawing.top,
            prompt_top: drawing.prompt_top,
        };
        // Of the ends of turns, the last one closes the last message.
        let mut ends = (0..prompt.len()).rev().filter(|&at| tokenizer.is_stop(prompt[at]));
        let boundary = ends.nth(1).map_or(0, |at| at + 1);
        Ok(Prepared { intake: self.clone(), prompt, boundary, drawing, active })
    }
}
