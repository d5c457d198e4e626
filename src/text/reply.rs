//! Turns generated ids into text as they arrive.
//!
//! Bytes become whole characters, reasoning is set apart, and the answer is cut at a stop string. Each stage holds
//! back only what the next token could still change, so the text does not depend on how it was cut into tokens.

use std::sync::Arc;

use super::Tokenizer;
use super::vocabulary::{Harmony, ThinkTags};

/// What the generated text follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// Plain text, which it continues exactly.
    Raw,
    /// The opening of the assistant's turn, and of a think block if `thinking`.
    Chat { thinking: bool },
}

/// Some text of a reply, never empty.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Piece {
    Text(String),
    Reasoning(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// A think block may yet open.
    Start,
    /// A think block has opened, and its label may yet follow.
    Label,
    /// The header of a harmony message, which is held until it is whole and never shown.
    Header,
    Reasoning,
    Answer,
    Stopped,
}

/// One reply in progress.
pub(crate) struct Reply {
    tokenizer: Arc<Tokenizer>,
    /// Apply to the answer alone: a stop such as a newline must not end the reasoning before it.
    stops: Vec<String>,
    tags: ThinkTags,
    /// Where a tag has a token, the same letters spelled out are only a quotation.
    open_id: Option<u32>,
    close_id: Option<u32>,
    harmony: Option<Harmony>,
    stage: Stage,
    /// The start of a character.
    bytes: Vec<u8>,
    /// Text that may be the start of a tag or of a stop string.
    held: String,
    /// The next character is dropped if it is SentencePiece's leading space.
    skip_space: bool,
    /// White space is dropped until other text comes, as it only pads a tag.
    skip_padding: bool,
}

impl Reply {
    pub fn new(tokenizer: Arc<Tokenizer>, stops: &[String], mode: Mode) -> Self {
        let tags = tokenizer.vocabulary.think_tags();
        let stage = match mode {
            Mode::Raw => Stage::Answer,
            Mode::Chat { thinking: true } => Stage::Reasoning,
            Mode::Chat { thinking: false } => Stage::Start,
        };
        Self {
            stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(),
            tags,
            open_id: tokenizer.vocabulary.find_added(tags.open),
            close_id: tokenizer.vocabulary.find_added(tags.close),
            harmony: tokenizer.vocabulary.harmony().filter(|_| mode != Mode::Raw),
            stage,
            bytes: Vec::new(),
            held: String::new(),
            skip_space: mode != Mode::Raw && tokenizer.space_prefix,
            skip_padding: stage == Stage::Reasoning,
            tokenizer,
        }
    }

    /// Takes the next token and emits the text that is now certain. Returns whether a stop string has completed.
    pub fn push(&mut self, id: u32, emit: &mut impl FnMut(Piece)) -> bool {
        let opens_header = self.harmony.is_some_and(|each| [each.start, each.channel, each.end].contains(&id));
        match self.stage {
            Stage::Stopped => {}
            _ if opens_header => {
                self.advance(true, emit);
                if self.stage != Stage::Stopped {
                    self.stage = Stage::Header;
                }
            }
            Stage::Header if self.harmony.is_some_and(|harmony| harmony.message == id) => {
                // A message with a recipient is a call to a tool, and not meant for the user either.
                let private = self.held.contains("analysis") || self.held.contains("to=");
                self.enter(if private { Stage::Reasoning } else { Stage::Answer }, self.held.len());
                self.skip_padding = false;
            }
            Stage::Start if Some(id) == self.open_id && self.bytes.is_empty() && self.held.trim().is_empty() => {
                self.enter(Stage::Label, self.held.len());
            }
            Stage::Label | Stage::Reasoning if Some(id) == self.close_id => {
                self.advance(true, emit);
                self.enter(Stage::Answer, 0);
            }
            _ => {
                self.bytes.extend(self.tokenizer.vocabulary.bytes(id));
                self.advance(false, emit);
            }
        }
        self.stage == Stage::Stopped
    }

    /// Emits what was held back, once no more tokens will come.
    pub fn finish(&mut self, emit: &mut impl FnMut(Piece)) {
        self.advance(true, emit);
    }

    /// Moves on from a tag that ends `tag_end` bytes into the held text.
    fn enter(&mut self, stage: Stage, tag_end: usize) {
        self.held.drain(..tag_end);
        self.stage = stage;
        self.skip_padding = true;
    }

    /// Emits all that is certain, which is everything at the `end`.
    fn advance(&mut self, end: bool, emit: &mut impl FnMut(Piece)) {
        self.take_characters(end);
        loop {
            if self.skip_padding {
                self.held.drain(..self.held.len() - self.held.trim_start().len());
                self.skip_padding = self.held.is_empty();
            }
            match self.stage {
                Stage::Start => {
                    let text = self.held.trim_start();
                    match text.strip_prefix(self.tags.open).filter(|_| self.open_id.is_none()) {
                        Some(rest) => self.enter(Stage::Label, self.held.len() - rest.len()),
                        None if !end && self.tags.open.starts_with(text) => return,
                        None => self.stage = Stage::Answer,
                    }
                }
                Stage::Label => match self.held.starts_with(self.tags.label) {
                    true => self.enter(Stage::Reasoning, self.tags.label.len()),
                    false if !end && self.tags.label.starts_with(&self.held) => return,
                    false => self.stage = Stage::Reasoning,
                },
                Stage::Reasoning => {
                    let spelled = self.close_id.is_none().then_some(self.tags.close);
                    let (text, closed) = take_until(&mut self.held, spelled.as_slice(), end);
                    text.map(Piece::Reasoning).into_iter().for_each(&mut *emit);
                    if !closed {
                        return;
                    }
                    self.enter(Stage::Answer, self.tags.close.len());
                }
                Stage::Answer => {
                    let (text, stopped) = take_until(&mut self.held, &self.stops, end);
                    text.map(Piece::Text).into_iter().for_each(&mut *emit);
                    if !stopped {
                        return;
                    }
                    self.stage = Stage::Stopped;
                }
                Stage::Header | Stage::Stopped => return,
            }
        }
    }

    fn take_characters(&mut self, end: bool) {
        let invalid_tail = self.bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = !end && str::from_utf8(invalid_tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.bytes.len() - if may_complete { invalid_tail.len() } else { 0 };
        if whole > 0 {
            let start = usize::from(std::mem::take(&mut self.skip_space) && self.bytes[0] == b' ');
            self.held.push_str(&String::from_utf8_lossy(&self.bytes[start..whole]));
            self.bytes.drain(..whole);
        }
    }
}

/// Takes the text before the first of `delimiters` to complete, and says whether one did. Short of the `end`, a tail
/// that may grow into a delimiter stays held.
fn take_until(held: &mut String, delimiters: &[impl AsRef<str>], end: bool) -> (Option<String>, bool) {
    let delimiters = || delimiters.iter().map(AsRef::as_ref);
    let found = delimiters().filter_map(|delimiter| held.find(delimiter).map(|at| (at + delimiter.len(), at))).min();
    let may_grow = |&at: &usize| !end && delimiters().any(|delimiter| delimiter.starts_with(&held[at..]));
    let certain = match found {
        Some((_, at)) => at,
        None => held.char_indices().map(|(at, _)| at).find(may_grow).unwrap_or(held.len()),
    };
    ((certain > 0).then(|| held.drain(..certain).collect()), found.is_some())
}
