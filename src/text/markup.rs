//! Chooses where a message gets the [`marks`] that keep it text.

use serde_json::Value;

use super::marks;
use super::vocabulary::{ThinkTags, Vocabulary, is_markup};

/// How much of a message is marked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hide {
    Nothing,
    /// Every character that could open a token, so that cutting and joining the text does not make one.
    Openings,
    /// Whole tokens, and the start of one at the end of a message.
    Tokens,
    /// The same, but for the tags around the assistant's past reasoning, which templates look for in order to drop it.
    TokensButReasoning,
}

/// The spellings that only the template may turn into tokens.
pub(super) struct Markup<'a> {
    tokens: Spellings<'a>,
    /// Their first characters.
    openings: Vec<char>,
    /// Added tokens that are text, such as `<b>`, from each opening in them on. A mark there would break them.
    words: Spellings<'a>,
    think: ThinkTags,
}

impl<'a> Markup<'a> {
    pub fn new(vocabulary: &'a Vocabulary, template: &str) -> Self {
        let think = vocabulary.think_tags();
        let (tokens, words): (Vec<_>, Vec<_>) =
            vocabulary.added().map(|(_, token)| token).partition(|token| is_markup(token, Some(template)));
        let tokens = Spellings::new(tokens.iter().map(|token| token.text.as_str()).chain([think.open, think.close]));
        let mut openings: Vec<char> = tokens.0.iter().filter_map(|token| token.chars().next()).collect();
        openings.dedup();
        let tails = |word: &'a str| word.match_indices(openings.as_slice()).map(move |(at, _)| &word[at..]);
        let words = Spellings::new(words.iter().flat_map(|word| tails(&word.text)));
        Self { tokens, openings, words, think }
    }

    /// Marks every string in what a template is given: messages, tools, or a part of them.
    pub fn mark(&self, value: &Value, hide: Hide) -> Value {
        match value {
            Value::String(text) => self.mark_text(text, false, hide).into(),
            Value::Array(items) => items.iter().map(|item| self.mark(item, hide)).collect(),
            Value::Object(fields) => {
                let mark_field = |(key, field): (&String, &Value)| {
                    let marked = match field.as_str().filter(|_| key == "content" && value["role"] == "assistant") {
                        Some(answer) => self.mark_text(answer, true, hide).into(),
                        None => self.mark(field, hide),
                    };
                    (self.mark_text(key, false, hide), marked)
                };
                Value::Object(fields.iter().map(mark_field).collect())
            }
            _ => value.clone(),
        }
    }

    fn mark_text(&self, content: &str, is_answer: bool, hide: Hide) -> String {
        let ThinkTags { open, close, .. } = self.think;
        // Templates trim a message before they join it to other text.
        let trimmed = content.trim_end();
        let reasoning_end = content.rfind(close).filter(|_| is_answer);
        marks::insert(content, |at| {
            let tail = trimmed.get(at..).unwrap_or(&content[at..]);
            let is_reasoning_tag = || Some(at) <= reasoning_end && (tail.starts_with(open) || tail.starts_with(close));
            content[at..].starts_with(self.openings.as_slice())
                && match hide {
                    Hide::Nothing => false,
                    Hide::Openings => self.tokens.open(tail) || !self.words.open(tail),
                    Hide::Tokens => self.tokens.open(tail),
                    Hide::TokensButReasoning => self.tokens.open(tail) && !is_reasoning_tag(),
                }
        })
    }
}

/// Sorted, so that those with a common start lie together.
struct Spellings<'a>(Vec<&'a str>);

impl<'a> Spellings<'a> {
    fn new(spellings: impl Iterator<Item = &'a str>) -> Self {
        let mut sorted: Vec<&str> = spellings.collect();
        sorted.sort_unstable();
        Self(sorted)
    }

    /// Whether `text` starts with one of them, or is itself the start of one.
    fn open(&self, text: &str) -> bool {
        let mut candidates = self.0.as_slice();
        for (index, byte) in text.bytes().enumerate() {
            let start = candidates.partition_point(|each| each.as_bytes().get(index) < Some(&byte));
            let end = candidates.partition_point(|each| each.as_bytes().get(index) <= Some(&byte));
            candidates = &candidates[start..end];
            match candidates.first() {
                None => return false,
                Some(shortest) if shortest.len() == index + 1 => return true,
                Some(_) => {}
            }
        }
        true
    }
}
