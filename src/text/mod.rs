//! Tokenizers, chat templates and reply text.

mod chat;
mod gguf;
mod json;
mod marks;
mod markup;
mod python;
mod reply;
mod splits;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;

pub use chat::{ChatOptions, Message, Prompt};
pub(crate) use json::Files;
pub(crate) use reply::{Mode, Piece, Reply};
pub use tokenizer::{Encoding, Tokenizer};
