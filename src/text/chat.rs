//! Conversations, and the prompts that they become.

use serde::{Deserialize, Serialize};

use super::markup::{Hide, Markup};
use super::template::Compiled;
use super::tokenizer::check_length;
use super::{Encoding, Tokenizer, marks};
use crate::{Error, Result};

/// Templates build control tokens from roles, so a role cannot be free text.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// `system` (or `developer`), `user`, `assistant` or `tool`.
    pub role: String,
    /// Always read as text, even where it spells a control token.
    pub content: String,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// What a chat template is told besides the messages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChatOptions {
    /// Whether the model should reason before it answers: the template's `enable_thinking`. `None` leaves it to the
    /// template, and a template without that switch ignores it.
    pub thinking: Option<bool>,
}

/// A conversation, ready for the model to answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// Ends with the opening of the assistant's turn.
    pub tokens: Vec<u32>,
    /// Whether the template has opened a think block, so that the reply starts with reasoning.
    pub thinking: bool,
}

impl Tokenizer {
    /// The tokens of a conversation, through the model's own chat template.
    ///
    /// `developer` messages count as `system` ones. Neighbouring system messages are merged, and later ones join the
    /// first if the template has no other place for them.
    ///
    /// # Errors
    /// [`Error::Template`] if the model has no template, or it fails or refuses the conversation. [`Error::Invalid`]
    /// for no messages, an unknown role or more than 16 MiB of text.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Prompt> {
        self.encode_chat_with(messages, &ChatOptions::default())
    }

    /// [`encode_chat`](Self::encode_chat), with options for the template.
    ///
    /// # Errors
    /// Those of [`encode_chat`](Self::encode_chat).
    pub fn encode_chat_with(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        let marked = self.render_marked(messages, options)?;
        Ok(Prompt {
            tokens: self.encode_marked(&marked, Encoding { bos: true, special: true })?,
            thinking: self.vocabulary.think_tags().is_open_after(&marked),
        })
    }

    /// The text that [`encode_chat`](Self::encode_chat) encodes, for people to read: in a string, what a user typed
    /// can no longer be told from a control token.
    ///
    /// # Errors
    /// Those of [`encode_chat`](Self::encode_chat).
    pub fn render_chat(&self, messages: &[Message]) -> Result<String> {
        self.render_chat_with(messages, &ChatOptions::default())
    }

    /// [`render_chat`](Self::render_chat), with options for the template.
    ///
    /// # Errors
    /// Those of [`encode_chat`](Self::encode_chat).
    pub fn render_chat_with(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        Ok(marks::remove(&self.render_marked(messages, options)?))
    }

    fn render_marked(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        check(messages)?;
        let template = self.template.as_ref().ok_or_else(|| {
            Error::Template("this model has no chat template\n  use --raw to continue plain text without one".into())
        })?;
        let compiled = template.compile()?;
        let messages = merge_system_messages(messages, &compiled);
        let markup = Markup::new(&self.vocabulary, template.source());
        let render = |hide| {
            let marked: Vec<Message> = messages.iter().map(|message| markup.mark(message, hide)).collect();
            compiled.render(&marked, options)
        };

        // Marks can change what a template does, so take the safest marking that leaves its text as it was.
        let expected = marks::remove(&render(Hide::Nothing)?);
        check_length(expected.len())?;
        for hide in [Hide::Openings, Hide::Tokens, Hide::TokensButReasoning] {
            if let Some(marked) = render(hide).ok().filter(|marked| marks::remove(marked) == expected) {
                return Ok(marked);
            }
        }
        // The template would act on markup that a user typed, so it does not get to see any.
        render(Hide::Tokens)
    }
}

fn check(messages: &[Message]) -> Result<()> {
    if messages.is_empty() {
        return Err(Error::Invalid("the conversation has no messages\n  give at least one".into()));
    }
    check_length(messages.iter().map(|message| message.role.len() + message.content.len()).sum())?;
    match messages.iter().find(|message| !ROLES.contains(&message.role.as_str())) {
        Some(Message { role, .. }) => {
            Err(Error::Invalid(format!("the role \"{role:.40}\" is unknown\n  use one of: {}", ROLES.join(", "))))
        }
        None => Ok(()),
    }
}

fn merge_system_messages(messages: &[Message], template: &Compiled) -> Vec<Message> {
    let is_system = |message: &Message| matches!(message.role.as_str(), "system" | "developer");
    let mut ordered: Vec<&Message> = messages.iter().collect();
    if messages.iter().skip_while(|message| is_system(message)).any(is_system) && !keeps_late_system_message(template) {
        ordered.sort_by_key(|message| !is_system(message));
    }
    let merge = |run: &[&Message]| {
        let contents: Vec<&str> = run.iter().map(|message| message.content.as_str()).collect();
        Message::new(if is_system(run[0]) { "system" } else { &run[0].role }, contents.join("\n\n"))
    };
    ordered.chunk_by(|a, b| is_system(a) && is_system(b)).map(merge).collect()
}

/// Many templates refuse a system message after the first turn, and some silently drop one.
fn keeps_late_system_message(template: &Compiled) -> bool {
    let (first, late) = ("(first instruction)", "(late instruction)");
    let probe = [
        Message::system(first),
        Message::user("a"),
        Message::assistant("b"),
        Message::system(late),
        Message::user("c"),
    ];
    template.render(&probe, &ChatOptions::default()).is_ok_and(|text| text.contains(first) && text.contains(late))
}
