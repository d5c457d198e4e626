//! Tools: what a model is offered, and how each family writes a call.

mod parse;
mod prompt;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(super) use self::parse::is_raw_text;
pub(super) use self::prompt::spell_out;
use super::Tokenizer;
use super::vocabulary::is_markup;
use crate::{Error, Result};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;

/// Parts a call's name from its arguments in Mistral's syntax.
pub(super) const ARGUMENTS: &str = "[ARGS]";
pub(super) const CALL_ID: &str = "[CALL_ID]";
/// Both ends of a string in Gemma's syntax.
pub(super) const QUOTE: &str = "<|\"|>";

/// A function that the model may ask its caller to run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tool {
    /// Up to 128 letters, digits and `_-.:/`.
    pub name: String,
    /// What it does, for the model to read.
    pub description: String,
    /// The JSON schema of the object that holds its arguments.
    pub parameters: Value,
    /// Holds its calls to its schema even under [`ToolChoice::Auto`]. Off by default.
    pub strict: bool,
}

impl Tool {
    /// A tool that is not strict.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        Self { name: name.into(), description: description.into(), parameters, strict: false }
    }

    /// As chat templates take it.
    pub(super) fn view(&self) -> Value {
        let Self { name, description, parameters, .. } = self;
        json!({ "type": "function", "function": { "name": name, "description": description, "parameters": parameters } })
    }
}

/// Whether a reply must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// What the result refers to.
    pub id: String,
    /// The tool's name. Unless the call was enforced, it may be one that was not offered.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl ToolCall {
    fn new(name: &str, arguments: &Value) -> Self {
        // Mistral's templates insist on nine letters or digits.
        let id = std::iter::repeat_with(fastrand::alphanumeric).take(9).collect();
        Self { id, name: name.into(), arguments: arguments.to_string() }
    }

    /// The arguments of a past call. Those that are no object stay the text that they are.
    pub(super) fn parsed_arguments(&self) -> Value {
        match serde_json::from_str(&self.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if self.arguments.trim().is_empty() => json!({}),
            _ => self.arguments.as_str().into(),
        }
    }
}

/// The tools of a request.
#[derive(Clone, Debug, Default)]
pub(crate) struct Offer {
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    /// The reply ends with its first call.
    pub single: bool,
}

impl Offer {
    pub fn check(&self) -> Result<()> {
        let refuse = |message: String| Err(Error::Invalid(message));
        if self.tools.len() > MAX_TOOLS {
            return refuse(format!("there are {} tools\n  offer at most {MAX_TOOLS}", self.tools.len()));
        }
        let mut names = HashSet::new();
        for Tool { name, parameters, .. } in &self.tools {
            if !is_name(name) || !names.insert(name) {
                return refuse(format!(
                    "the tool name \"{name:.140}\" is malformed, or given twice\n  \
                     give each tool its own, of 1 to {MAX_NAME_BYTES} letters, digits and _-.:/"
                ));
            }
            if !parameters.is_object() || parameters.get("type").is_some_and(|kind| kind != "object") {
                return refuse(format!(
                    "the parameters of {name} are no object\n  give a JSON schema of type \"object\""
                ));
            }
        }
        match &self.choice {
            ToolChoice::Required if names.is_empty() => refuse("a tool call is required\n  offer a tool".into()),
            ToolChoice::Named(name) if !names.contains(name) => {
                refuse(format!("the chosen tool \"{name:.140}\" is not offered\n  name one that is"))
            }
            _ => Ok(()),
        }
    }

    /// Whether calls are held to a grammar.
    pub fn is_enforced(&self) -> bool {
        self.choice != ToolChoice::Auto || self.tools.iter().any(|tool| tool.strict)
    }

    /// The tools that a reply may call.
    pub(super) fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| !matches!(&self.choice, ToolChoice::Named(name) if *name != tool.name))
    }

    /// Whether a tool's arguments are held to its schema.
    pub(super) fn holds(&self, tool: &Tool) -> bool {
        tool.strict || self.choice != ToolChoice::Auto
    }
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte))
}

/// What stands between a call's tags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Body {
    /// `{"name": "f", "arguments": {"a": 1}}`
    Object,
    /// A list of those.
    List,
    /// `{"name": "f", "parameters": {"a": 1}}`, as the whole reply.
    Bare,
    /// `f[ARGS]{"a": 1}`
    Named,
    /// `<function=f> <parameter=a> 1 </parameter> </function>`, on separate lines.
    Xml,
    /// `call:f{a:1,b:<|"|>text<|"|>}`
    Gemma,
    /// A message to `functions.f` that holds the arguments.
    Harmony,
}

/// How a family writes a call. A tag can be empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Syntax {
    pub open: &'static str,
    pub body: Body,
    pub close: &'static str,
}

impl Syntax {
    /// The most common one, which is also taught to models that have none.
    pub const HERMES: Self = Self { open: "<tool_call>", body: Body::Object, close: "</tool_call>" };
}

/// Each syntax, after the texts that a template holds if it writes that one. The first to match counts.
const SYNTAXES: [(&[&str], Syntax); 8] = [
    (&["<|channel|>", "functions."], Syntax { open: "", body: Body::Harmony, close: "" }),
    (&["<|tool_call>call:"], Syntax { open: "<|tool_call>", body: Body::Gemma, close: "<tool_call|>" }),
    (&["<tool_call>", "<parameter="], Syntax { body: Body::Xml, ..Syntax::HERMES }),
    (&["<tool_call>", "<tools>"], Syntax::HERMES),
    (&["[TOOL_CALLS]", ARGUMENTS], Syntax { open: "[TOOL_CALLS]", body: Body::Named, close: "" }),
    (&["[TOOL_CALLS]"], Syntax { open: "[TOOL_CALLS]", body: Body::List, close: "" }),
    (&["<TOOLCALL>"], Syntax { open: "<TOOLCALL>", body: Body::List, close: "</TOOLCALL>" }),
    (&["ipython", "\"parameters\""], Syntax { open: "", body: Body::Bare, close: "" }),
];

impl Tokenizer {
    /// `None` if the chat template knows no tools, or writes them in an unknown way.
    pub(super) fn own_syntax(&self) -> Option<Syntax> {
        let source = self.template.as_ref()?.source();
        SYNTAXES.iter().find(|(signs, _)| signs.iter().all(|sign| source.contains(sign))).map(|found| found.1)
    }

    pub(super) fn syntax(&self) -> Syntax {
        self.own_syntax().unwrap_or(Syntax::HERMES)
    }

    /// The token of a tag, where it has one. The same letters spelled out are then only a quotation.
    pub(super) fn tag_id(&self, tag: &str) -> Option<u32> {
        let template = self.template.as_ref().map(|template| template.source());
        self.vocabulary.added().find(|(_, token)| token.text == tag && is_markup(token, template)).map(|(id, _)| id)
    }
}
