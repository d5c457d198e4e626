//! Keeps what a user typed from becoming a control token.
//!
//! A mark inside `<|im_end|>` hides it from the encoder's search for whole tokens, and travels with the text through
//! whatever the chat template does to it. The encoder's first normalizers, which run after that search, take the
//! marks out again. So a conversation is encoded as one string, and marks change no other token.

use std::borrow::Cow;
use std::ops::RangeInclusive;

/// Marks are pairs of Unicode noncharacters that start with this one.
const ESCAPE: char = '\u{fdd0}';
/// Separates two characters.
const BREAK: &str = "\u{fdd0}\u{fdd1}";
/// Stands for an [`ESCAPE`] that the text itself holds.
const LITERAL: &str = "\u{fdd0}\u{fdd2}";

/// The replacements that take marks out, in order.
pub(super) const REMOVALS: [(&str, &str); 2] = [(BREAK, ""), (LITERAL, "\u{fdd0}")];

/// The characters that marks are made of.
pub(super) const CHARACTERS: RangeInclusive<char> = ESCAPE..='\u{fdd2}';

/// Makes `text` safe from [`REMOVALS`].
pub(super) fn escape(text: &str) -> Cow<'_, str> {
    if text.contains(ESCAPE) { text.replace(ESCAPE, LITERAL).into() } else { text.into() }
}

/// Escapes `text`, and puts a break after each character whose offset `hide` picks.
pub(super) fn insert(text: &str, hide: impl Fn(usize) -> bool) -> String {
    let mut marked = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        match character {
            ESCAPE => marked.push_str(LITERAL),
            _ => marked.push(character),
        }
        if hide(at) {
            marked.push_str(BREAK);
        }
    }
    marked
}

pub(super) fn remove(marked: &str) -> String {
    REMOVALS.iter().fold(marked.to_owned(), |text, (mark, meaning)| text.replace(mark, meaning))
}
