//! Conversations, and the prompts that they become.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::markup::{Hide, Markup};
use super::template::Compiled;
use super::tokenizer::check_length;
use super::tools::{Body, spell_out};
use super::{Encoding, Tokenizer, Tool, ToolCall, marks};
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
    /// What the assistant thought first. The template decides whether the model sees it again.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// The tools that the assistant called.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// Who speaks. The template decides whether the model sees it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        let (role, content) = (role.into(), content.into());
        Self { role, content, reasoning: String::new(), tool_calls: Vec::new(), tool_call_id: None, name: None }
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

    /// The result of the [`ToolCall`] with this id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new("tool", content) }
    }

    pub(super) fn is_system(&self) -> bool {
        matches!(self.role.as_str(), "system" | "developer")
    }

    fn bytes(&self) -> usize {
        let calls = self.tool_calls.iter().map(|call| call.id.len() + call.name.len() + call.arguments.len());
        let labels: usize = self.tool_call_id.iter().chain(&self.name).map(String::len).sum();
        self.role.len() + self.content.len() + self.reasoning.len() + labels + calls.sum::<usize>()
    }
}

/// How long a model should reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Effort {
    Low,
    Medium,
    High,
}

impl Effort {
    pub(super) fn name(self) -> &'static str {
        ["low", "medium", "high"][self as usize]
    }
}

/// All that a chat template is told.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conversation<'a> {
    pub messages: &'a [Message],
    pub tools: &'a [Tool],
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
}

impl<'a> Conversation<'a> {
    fn plain(messages: &'a [Message], options: &ChatOptions) -> Self {
        Self { messages, thinking: options.thinking, ..Self::default() }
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
        self.encode_conversation(&Conversation::plain(messages, options))
    }

    pub(crate) fn encode_conversation(&self, conversation: &Conversation) -> Result<Prompt> {
        let marked = self.render_marked(conversation)?;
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
        Ok(marks::remove(&self.render_marked(&Conversation::plain(messages, options))?))
    }

    pub(super) fn render_marked(&self, conversation: &Conversation) -> Result<String> {
        let Conversation { messages, tools, .. } = *conversation;
        check(messages)?;
        let template = self.template.as_ref().ok_or_else(|| {
            Error::Template("this model has no chat template\n  use --raw to continue plain text without one".into())
        })?;
        let compiled = template.compile()?;
        let (syntax, most_calls) = (self.own_syntax(), messages.iter().map(|each| each.tool_calls.len()).max());
        if syntax.is_some_and(|syntax| syntax.body == Body::Harmony) && most_calls > Some(1) {
            return Err(Error::Template(
                "this model's chat template takes one tool call a message
  follow each call with its result"
                    .into(),
            ));
        }
        let (messages, tools) = match syntax {
            None if !tools.is_empty() || most_calls > Some(0) => {
                (merge_system_messages(&spell_out(messages, tools), &compiled), &[][..])
            }
            _ => (merge_system_messages(messages, &compiled), tools),
        };
        let messages = view(&messages);
        let tools = if tools.is_empty() { Value::Null } else { tools.iter().map(Tool::view).collect() };
        check_length(tools.to_string().len())?;
        let markup = Markup::new(&self.vocabulary, template.source());
        let render = |hide| compiled.render(&markup.mark(&messages, hide), &markup.mark(&tools, hide), conversation);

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

/// Messages as templates take them. Families read past reasoning under different names.
fn view(messages: &[Message]) -> Value {
    let mut names = std::collections::HashMap::new();
    let each = messages.iter().map(|message| {
        let mut view = json!({ "role": message.role, "content": message.content });
        if let Some(name) = &message.name {
            view["name"] = json!(name);
        }
        if !message.reasoning.is_empty() {
            view["reasoning_content"] = json!(message.reasoning);
            // gpt-oss's template refuses a call that has both.
            if message.content.is_empty() {
                view["thinking"] = json!(message.reasoning);
            }
        }
        if !message.tool_calls.is_empty() {
            names.extend(message.tool_calls.iter().map(|call| (&call.id, &call.name)));
            let function = |call: &ToolCall| json!({ "name": call.name, "arguments": call.parsed_arguments() });
            let call = |call: &ToolCall| json!({ "id": call.id, "type": "function", "function": function(call) });
            view["tool_calls"] = message.tool_calls.iter().map(call).collect();
        }
        if let Some(id) = &message.tool_call_id {
            view["tool_call_id"] = json!(id);
            if let Some(name) = names.get(id) {
                view["name"] = json!(name);
            }
        }
        view
    });
    each.collect()
}

fn check(messages: &[Message]) -> Result<()> {
    if messages.is_empty() {
        return Err(Error::Invalid("the conversation has no messages\n  give at least one".into()));
    }
    check_length(messages.iter().map(Message::bytes).sum())?;
    match messages.iter().find(|message| !ROLES.contains(&message.role.as_str())) {
        Some(Message { role, .. }) => {
            Err(Error::Invalid(format!("the role \"{role:.40}\" is unknown\n  use one of: {}", ROLES.join(", "))))
        }
        None => Ok(()),
    }
}

fn merge_system_messages(messages: &[Message], template: &Compiled) -> Vec<Message> {
    let is_system = Message::is_system;
    let mut ordered: Vec<&Message> = messages.iter().collect();
    if messages.iter().skip_while(|message| is_system(message)).any(is_system) && !keeps_late_system_message(template) {
        ordered.sort_by_key(|message| !is_system(message));
    }
    let merge = |run: &[&Message]| {
        let contents: Vec<&str> = run.iter().map(|message| message.content.as_str()).collect();
        if is_system(run[0]) {
            Message { name: run[0].name.clone(), ..Message::system(contents.join("\n\n")) }
        } else {
            run[0].clone()
        }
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
    template
        .render(&view(&probe), &Value::Null, &Conversation::default())
        .is_ok_and(|text| text.contains(first) && text.contains(late))
}
