//! Turns generated ids into text as they arrive.
//!
//! Bytes become whole characters, reasoning and tool calls are set apart, and the answer is cut at a stop string. Each
//! stage holds back only what the next token could still change, so the text does not depend on how it was cut into
//! tokens.

use std::sync::Arc;

use super::tools::{ARGUMENTS, Body, Syntax};
use super::vocabulary::{Harmony, ThinkTags};
use super::{Offer, Tokenizer, ToolCall, ToolChoice};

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
    Call(ToolCall),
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
    /// A tool call, which is held until it is whole. A malformed one becomes text, unless it was enforced.
    Call,
    Stopped,
}

/// What a reply needs in order to find tool calls.
struct Calls {
    offer: Offer,
    syntax: Syntax,
    open_id: Option<u32>,
    close_id: Option<u32>,
    /// Whether all that opens like a call is one, so that it can only be whole or cut off.
    is_enforced: bool,
    /// White space at the end of the answer so far, which is dropped if a call follows.
    gap: String,
    /// No spelled closing tag before this byte of the held text ends the call.
    searched: usize,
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
    calls: Option<Calls>,
    /// The stop string that ended it.
    pub stop: Option<String>,
    pub has_called: bool,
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
            calls: None,
            stop: None,
            has_called: false,
            tokenizer,
        }
    }

    /// Has it look for calls of these tools, if there are any.
    pub fn offering(mut self, offer: Offer) -> Self {
        if !offer.tools.is_empty() {
            let syntax = self.tokenizer.syntax();
            let [open_id, close_id] = [syntax.open, syntax.close].map(|tag| self.tokenizer.tag_id(tag));
            let is_enforced = offer.is_enforced();
            // A reply that must call has no answer to cut.
            self.stops.retain(|_| offer.choice == ToolChoice::Auto);
            self.calls = Some(Calls { offer, syntax, open_id, close_id, is_enforced, gap: String::new(), searched: 0 });
        }
        self
    }

    /// Leaves the answer as a constraint has shaped it, if there is one: with its leading space, and cut by no stop.
    pub fn exact(mut self, is_exact: bool) -> Self {
        if is_exact {
            (self.skip_space, self.stops) = (false, Vec::new());
            if let Some(calls) = &mut self.calls {
                // Such an answer may spell what opens a call.
                calls.is_enforced = calls.open_id.is_some() || calls.syntax.body == Body::Harmony;
            }
        }
        self
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.stage, Stage::Label | Stage::Reasoning)
    }

    /// Takes the next token and emits the text that is now certain. Returns whether the reply must end here.
    pub fn push(&mut self, id: u32, emit: &mut impl FnMut(Piece)) -> bool {
        let opens_header = self.harmony.is_some_and(|each| [each.start, each.channel, each.end].contains(&id));
        let (opens_call, closes_call) =
            self.calls.as_ref().map_or((false, false), |calls| (calls.open_id == Some(id), calls.close_id == Some(id)));
        match self.stage {
            Stage::Stopped => {}
            _ if opens_header => {
                self.advance(true, emit);
                if self.stage != Stage::Stopped {
                    self.stage = Stage::Header;
                    self.held.push(' ');
                }
            }
            Stage::Start | Stage::Answer | Stage::Call if opens_call => {
                self.advance(true, emit);
                if self.stage != Stage::Stopped {
                    self.enter(Stage::Call, 0);
                }
            }
            Stage::Call if closes_call => {
                self.take_characters(true);
                self.end_call(true, emit);
            }
            Stage::Header if self.harmony.is_some_and(|harmony| harmony.message == id) => {
                let header = std::mem::take(&mut self.held);
                let recipient = header.split_once("to=functions.").and_then(|(_, rest)| rest.split([' ', '<']).next());
                (self.stage, self.skip_padding) = match recipient.filter(|_| self.calls.is_some()) {
                    Some(name) => {
                        self.held = format!("{name}{ARGUMENTS}");
                        (Stage::Call, false)
                    }
                    // A message to any other recipient is not meant for the user either.
                    None if header.contains("analysis") || header.contains("to=") => (Stage::Reasoning, false),
                    None => (Stage::Answer, false),
                };
            }
            Stage::Start if Some(id) == self.open_id && self.bytes.is_empty() && self.held.trim().is_empty() => {
                self.enter(Stage::Label, self.held.len());
            }
            Stage::Label | Stage::Reasoning if Some(id) == self.close_id => {
                self.advance(true, emit);
                self.enter(Stage::Answer, 0);
            }
            stage => {
                let (vocabulary, is_markup) =
                    (&self.tokenizer.vocabulary, matches!(stage, Stage::Call | Stage::Header));
                self.bytes.extend(if is_markup { vocabulary.spelling(id) } else { vocabulary.bytes(id) });
                self.advance(false, emit);
            }
        }
        self.stage == Stage::Stopped
    }

    /// Emits what was held back, once no more tokens will come.
    pub fn finish(&mut self, emit: &mut impl FnMut(Piece)) {
        self.advance(true, emit);
        let gap = self.calls.as_mut().map(|calls| std::mem::take(&mut calls.gap));
        gap.filter(|gap| !gap.is_empty() && !self.has_called).map(Piece::Text).into_iter().for_each(emit);
    }

    /// Moves on from a tag that ends `tag_end` bytes into the held text.
    fn enter(&mut self, stage: Stage, tag_end: usize) {
        self.held.drain(..tag_end);
        self.stage = stage;
        self.skip_padding = stage != Stage::Call;
    }

    fn answer(&mut self, mut text: String, emit: &mut impl FnMut(Piece)) {
        if let Some(Calls { gap, offer, .. }) = &mut self.calls {
            // Where a call is demanded, any text is part of one that was cut off.
            if offer.choice != ToolChoice::Auto {
                return;
            }
            let tail = text.split_off(text.trim_end().len());
            if !text.is_empty() {
                text.insert_str(0, &std::mem::take(gap));
            }
            *gap += &tail;
        }
        if !text.is_empty() {
            emit(Piece::Text(text));
        }
    }

    /// Emits the calls in the first `length` bytes of the held text, and moves on from `tag_end`. False, with nothing
    /// changed, if they are malformed.
    fn take_calls(&mut self, length: usize, tag_end: usize, emit: &mut impl FnMut(Piece)) -> bool {
        let Some(Calls { offer, syntax, gap, searched, .. }) = &mut self.calls else { return false };
        let Some(found) = syntax.body.parse(&self.held[..length], &offer.tools) else { return false };
        let (most, stage) = if offer.single { (1, Stage::Stopped) } else { (usize::MAX, Stage::Answer) };
        found.into_iter().take(most).map(Piece::Call).for_each(emit);
        (*gap, *searched, self.has_called) = (String::new(), 0, true);
        self.enter(stage, tag_end);
        true
    }

    /// Ends a call with all the held text, which the token of a closing tag follows if it `is_closed`.
    fn end_call(&mut self, is_closed: bool, emit: &mut impl FnMut(Piece)) {
        if !self.take_calls(self.held.len(), self.held.len(), emit)
            && let Some(Calls { syntax, searched, is_enforced, .. }) = &mut self.calls
        {
            *searched = 0;
            let text =
                [syntax.open, &std::mem::take(&mut self.held), if is_closed { syntax.close } else { "" }].concat();
            self.stage = Stage::Answer;
            if is_closed || !*is_enforced {
                self.answer(text, emit);
            }
        }
    }

    /// Looks for a spelled closing tag. One inside an argument leaves the call incomplete, and so does not end it.
    fn find_call_end(&mut self, emit: &mut impl FnMut(Piece)) {
        while let Some(Calls { syntax: Syntax { close, .. }, close_id: None, searched, .. }) = &mut self.calls
            && !close.is_empty()
        {
            let Some(at) = self.held[*searched..].find(*close).map(|at| at + *searched) else {
                *searched = self.held.floor_char_boundary(self.held.len().saturating_sub(close.len())).max(*searched);
                return;
            };
            let tag_end = at + close.len();
            *searched = tag_end;
            if self.take_calls(at, tag_end, emit) {
                return;
            }
        }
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
                    let body = self.calls.as_ref().map(|calls| calls.syntax.body);
                    match text.strip_prefix(self.tags.open).filter(|_| self.open_id.is_none()) {
                        Some(rest) => self.enter(Stage::Label, self.held.len() - rest.len()),
                        None if !end && self.tags.open.starts_with(text) => return,
                        // The prompt ends inside a header, where a recipient may follow.
                        None if body == Some(Body::Harmony) && text.starts_with("to=") => self.stage = Stage::Header,
                        None if body == Some(Body::Harmony) && !end && "to=".starts_with(text) => return,
                        None if body == Some(Body::Bare) && text.starts_with('{') => self.stage = Stage::Call,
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
                    let (text, closed) = take_until(&mut self.held, spelled.into_iter(), end);
                    text.map(Piece::Reasoning).into_iter().for_each(&mut *emit);
                    if closed.is_none() {
                        return;
                    }
                    self.enter(Stage::Answer, self.tags.close.len());
                }
                Stage::Answer => {
                    let spelled = self.calls.as_ref().filter(|calls| calls.open_id.is_none());
                    let open = spelled.map(|calls| calls.syntax.open).filter(|open| !open.is_empty());
                    // What is or may become an opening tag is out of the stop strings' reach.
                    let mut tag = std::mem::take(&mut self.held);
                    let (before, opened) = take_until(&mut tag, open.into_iter(), end);
                    self.held = before.unwrap_or_default();
                    let (text, found) =
                        take_until(&mut self.held, self.stops.iter().map(String::as_str), end || opened.is_some());
                    self.held += &tag;
                    self.answer(text.unwrap_or_default(), emit);
                    match (found, opened.and(open)) {
                        (Some(index), _) => (self.stop, self.stage) = (Some(self.stops[index].clone()), Stage::Stopped),
                        (None, Some(open)) => self.enter(Stage::Call, open.len()),
                        (None, None) => return,
                    }
                }
                Stage::Call => {
                    self.find_call_end(emit);
                    match self.stage {
                        Stage::Call if end => self.end_call(false, emit),
                        Stage::Call => return,
                        _ => {}
                    }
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

/// Takes the text before the first of `delimiters` to complete, and says which one did. Short of the `end`, a tail
/// that may grow into a delimiter stays held.
fn take_until<'a>(
    held: &mut String,
    delimiters: impl Iterator<Item = &'a str> + Clone,
    end: bool,
) -> (Option<String>, Option<usize>) {
    let delimiters = || delimiters.clone();
    let find = |(index, delimiter): (usize, &str)| held.find(delimiter).map(|at| (at + delimiter.len(), at, index));
    let found = delimiters().enumerate().filter_map(find).min();
    let may_grow = |&at: &usize| !end && delimiters().any(|delimiter| delimiter.starts_with(&held[at..]));
    let certain = match found {
        Some((_, at, _)) => at,
        None => held.char_indices().map(|(at, _)| at).find(may_grow).unwrap_or(held.len()),
    };
    ((certain > 0).then(|| held.drain(..certain).collect()), found.map(|found| found.2))
}
