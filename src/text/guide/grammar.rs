//! Writes the grammar of a whole reply in Lark: free reasoning, then the answer or the calls.

use std::fmt::Write;

use serde_json::{Value, json};

use super::limits::{check_lark, check_regex, check_schema};
use super::{Constraint, refusal};
use crate::text::tools::{ARGUMENTS, Body, CALL_ID, QUOTE, Syntax, is_raw_text};
use crate::text::{Mode, Offer, Tokenizer, Tool, ToolChoice};
use crate::{Bytes, Result};

const MAX_BYTES: usize = 4 << 20;
/// Brackets, commas and lines in one schema or grammar. They bound how deep its compiler recurses.
const MAX_PARTS: usize = 20_000;
/// Between the parts of JSON. Without a bound, a model can write white space for ever.
const JSON_SPACE: &str = r" |\n[ \t]{0,20}";
/// What the schema of a tool's arguments may say where they are written one by one.
const OBJECT_KEYWORDS: [&str; 9] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$schema",
    "title",
    "description",
];

/// The grammar in the form that `matcher.rs` compiles.
pub(super) fn build(
    tokenizer: &Tokenizer,
    constraint: Option<&Constraint>,
    offer: &Offer,
    mode: Mode,
) -> Result<Value> {
    let mut lark = Lark { tokenizer, source: "TEXT: /(?s:.+)/\nPADDING: /\\n{1,2}/\n".into(), rules: 0 };
    let syntax = tokenizer.syntax();
    let harmony = tokenizer.vocabulary.harmony().is_some() && mode != Mode::Raw;
    let header = if harmony { lark.tags(&["<|channel|>", "final", "<|message|>"]) } else { String::new() };
    let mut endings = Vec::new();
    if !offer.tools.is_empty() {
        let (open, rest) = (lark.tags(&[syntax.open]), lark.calls(syntax, offer)?);
        let is_free = offer.choice == ToolChoice::Auto && constraint.is_none();
        let opening = if is_free && !syntax.open.is_empty() { lark.text_until(syntax.open) } else { open };
        endings.push(format!("{opening} {rest}"));
    }
    match constraint {
        _ if offer.choice != ToolChoice::Auto => {}
        Some(_) => endings.push(format!("{header} @answer")),
        None if syntax.body == Body::Bare => endings.push(r"/\s*[^{\s](?s:.*)/".into()),
        None => endings.push(format!("{header} TEXT?")),
    }

    let tags = tokenizer.vocabulary.think_tags();
    let reasoning = match mode {
        _ if harmony => {
            let [open, close] = [["<|channel|>", "analysis", "<|message|>"], ["<|end|>", "<|start|>", "assistant"]];
            format!("({} TEXT? {})?", lark.tags(&open), lark.tags(&close))
        }
        Mode::Chat { thinking: true } => format!("{} PADDING?", lark.text_until(tags.close)),
        Mode::Chat { thinking: false } if tokenizer.tag_id(tags.open).is_some() => {
            format!("({} {} PADDING?)?", lark.tags(&[tags.open]), lark.text_until(tags.close))
        }
        _ => String::new(),
    };
    let main = format!("start: {reasoning} ({})\n{}", endings.join(" | "), lark.source);
    let mut grammar = json!({ "main": main });
    if let Some((kind, answer)) = constraint.map(answer).transpose()? {
        grammar[kind] = answer;
    }
    Ok(grammar)
}

fn answer(constraint: &Constraint) -> Result<(&'static str, Value)> {
    Ok(match constraint {
        Constraint::JsonObject => ("schema", tidy(json!({ "type": "object" }))?),
        Constraint::JsonSchema(schema) => {
            check(&schema.to_string()).and_then(|()| check_schema(schema))?;
            ("schema", tidy(schema.clone())?)
        }
        Constraint::Regex(pattern) => check_regex(pattern).map(|_| ("regex", json!(pattern)))?,
        Constraint::Grammar(text) => check(text).and_then(|()| check_lark(text)).map(|()| ("lark", json!(text)))?,
    })
}

fn check(source: &str) -> Result<()> {
    if source.matches(['{', '[', '(', ',', '\n', '\r']).count() > MAX_PARTS {
        return Err(refusal(format_args!("it has over {MAX_PARTS} brackets, commas and lines")));
    }
    check_size(source.len())
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES { Err(refusal(format_args!("it is over {}", Bytes(MAX_BYTES as u64)))) } else { Ok(()) }
}

/// Bounds a schema's white space. That also replaces any options of the caller's, which could waive keywords.
fn tidy(schema: Value) -> Result<Value> {
    let mut keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Bool(true) => Default::default(),
        _ => return Err(refusal("a schema is no object")),
    };
    keywords.insert("x-guidance".into(), json!({ "whitespace_pattern": JSON_SPACE }));
    Ok(keywords.into())
}

/// Rules in the making. Its methods return expressions over them.
struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    source: String,
    rules: usize,
}

impl Lark<'_> {
    fn rule(&mut self, options: &str, body: impl std::fmt::Display) -> String {
        self.rules += 1;
        _ = writeln!(self.source, "r{}{options}: {body}", self.rules);
        format!("r{}", self.rules)
    }

    /// These in a row, each as its token if it has one.
    fn tags(&self, tags: &[&str]) -> String {
        let each = |tag: &&str| self.tokenizer.tag_id(tag).map_or_else(|| literal(tag), |id| format!("<[{id}]>"));
        Vec::from_iter(tags.iter().filter(|tag| !tag.is_empty()).map(each)).join(" ")
    }

    /// Any text, and then `tag`.
    fn text_until(&mut self, tag: &str) -> String {
        match self.tokenizer.tag_id(tag) {
            Some(id) => format!("TEXT? <[{id}]>"),
            None => self.rule("[lazy]", format_args!("TEXT? {}", literal(tag))),
        }
    }

    fn json(&mut self, schema: Value) -> Result<String> {
        let rule = self.rule("", format_args!("%json {}", tidy(schema)?));
        check_size(self.source.len()).map(|()| rule)
    }

    /// All that follows the first call's opening tag.
    fn calls(&mut self, syntax: Syntax, offer: &Offer) -> Result<String> {
        let is_named = matches!(offer.choice, ToolChoice::Named(_));
        let bodies =
            offer.callable().map(|tool| self.body(syntax.body, tool, offer.holds(tool))).collect::<Result<Vec<_>>>()?;
        let call = self.rule("", bodies.join(" | "));
        let (open, close) = (self.tags(&[syntax.open]), self.tags(&[syntax.close]));
        let more = |each: String| if offer.single || is_named { String::new() } else { format!("({each})*") };
        Ok(match syntax.body {
            Body::Bare | Body::Harmony => call,
            Body::List => format!("\"[\" {call} {} \"]\" {close}", more(format!("\", \" {call}"))),
            Body::Object | Body::Xml => format!("{call} {close} {}", more(format!("\"\\n\" {open} {call} {close}"))),
            Body::Named | Body::Gemma => format!("{call} {close} {}", more(format!("{open} {call} {close}"))),
        })
    }

    /// A call of one tool, with any arguments unless it `is_held` to its schema.
    fn body(&mut self, body: Body, tool: &Tool, is_held: bool) -> Result<String> {
        let name = &tool.name;
        if is_held {
            check(&tool.parameters.to_string()).and_then(|()| check_schema(&tool.parameters))?;
        }
        let (before, after) = match body {
            Body::Object => (literal(&format!("\n{{\"name\": \"{name}\", \"arguments\": ")), "}\n"),
            Body::List => (literal(&format!("{{\"name\": \"{name}\", \"arguments\": ")), "}"),
            Body::Bare => (literal(&format!("{{\"name\": \"{name}\", \"parameters\": ")), "}"),
            Body::Named => {
                let has_ids = self.tokenizer.template.as_ref().is_some_and(|each| each.source().contains(CALL_ID));
                let id = if has_ids { self.tags(&[CALL_ID]) + " /[a-zA-Z0-9]{9}/" } else { String::new() };
                (format!("{} {id} {}", literal(name), self.tags(&[ARGUMENTS])), "")
            }
            Body::Harmony => {
                let recipient = format!("commentary to=functions.{name} ");
                (self.tags(&["<|channel|>", &recipient, "<|constrain|>", "json", "<|message|>"]), "")
            }
            Body::Xml => (literal(&format!("\n<function={name}>\n")), "</function>\n"),
            Body::Gemma => (literal(&format!("call:{name}{{")), "}"),
        };
        let arguments = if !is_held {
            self.any_arguments(body)?
        } else if matches!(body, Body::Xml | Body::Gemma) {
            self.one_by_one(body, tool)?
        } else {
            let mut schema = tool.parameters.clone();
            schema["type"] = "object".into();
            // An argument that the tool does not list is of no use to it.
            if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
                schema["additionalProperties"] = false.into();
            }
            self.json(schema)?
        };
        Ok(format!("{before} {arguments} {}", self.tags(&[after])))
    }

    fn any_arguments(&mut self, body: Body) -> Result<String> {
        Ok(match body {
            Body::Xml => format!(r#"(/<parameter=[^<>\n]+>\n/ {} "\n")*"#, self.text_until("</parameter>")),
            Body::Gemma => {
                let (open, text, other) = (self.tags(&[QUOTE]), self.text_until(QUOTE), self.json(json!({}))?);
                let argument = self.rule("", format_args!(r#"/[^<>:",{{}}\s]+:/ ({open} {text} | {other})"#));
                format!(r#"({argument} ("," {argument})*)?"#)
            }
            _ => self.json(json!({ "type": "object" }))?,
        })
    }

    /// A tool's arguments in the order of its schema, in a syntax that is not JSON.
    fn one_by_one(&mut self, body: Body, Tool { name, parameters, .. }: &Tool) -> Result<String> {
        let keywords = parameters.as_object().into_iter().flat_map(|keywords| keywords.keys());
        let properties = parameters["properties"].as_object().cloned().unwrap_or_default();
        let required = parameters["required"].as_array().map_or(&[][..], Vec::as_slice);
        let is_odd = |key: &String| key.is_empty() || key.trim() != key || key.contains(['<', '>', ':', '"', '}']);
        let flaw = (keywords.into_iter().find(|key| !OBJECT_KEYWORDS.contains(&key.as_str())).cloned())
            .or_else(|| properties.keys().find(|key| is_odd(key)).cloned())
            .or_else(|| {
                required
                    .iter()
                    .find(|key| key.as_str().is_none_or(|key| !properties.contains_key(key)))
                    .map(Value::to_string)
            })
            // Each argument's schema becomes a root of its own.
            .or_else(|| parameters.to_string().contains(r##""$ref":"#""##).then(|| "$ref".into()));
        if let Some(flaw) = flaw {
            return Err(refusal(format_args!("this model's calls cannot express {flaw} in the parameters of {name}")));
        }

        // From the last argument back: the rest of them where none has been written yet, and where one has.
        let comma = if body == Body::Gemma { "\",\"" } else { "" };
        let [mut first, mut later] = [(); 2].map(|()| self.rule("", "\"\""));
        for (key, schema) in properties.iter().rev() {
            let argument = self.argument(body, key, schema, parameters)?;
            let or = |rest: &str| if required.contains(&json!(key)) { String::new() } else { format!("| {rest}") };
            first = self.rule("", format_args!("{argument} {later} {}", or(&first)));
            later = self.rule("", format_args!("{comma} {argument} {later} {}", or(&later)));
        }
        Ok(first)
    }

    fn argument(&mut self, body: Body, key: &str, schema: &Value, root: &Value) -> Result<String> {
        let is_xml = body == Body::Xml;
        let head = literal(&if is_xml { format!("<parameter={key}>\n") } else { format!("{key}:") });
        let (open, close) = if is_xml { ("", "\n</parameter>\n") } else { (QUOTE, QUOTE) };
        let value = match schema["enum"].as_array() {
            _ if !is_raw_text(schema) => {
                let mut own = tidy(schema.clone())?;
                for key in ["$defs", "definitions"].into_iter().filter(|key| root.get(key).is_some()) {
                    own[key] = root[key].clone();
                }
                format!("{} {}", self.json(own)?, self.tags(&[if is_xml { close } else { "" }]))
            }
            Some(choices) => {
                let choices = Vec::from_iter(choices.iter().map(Value::to_string)).join(" | ");
                format!("{} ({choices}) {}", self.tags(&[open]), self.tags(&[close]))
            }
            None if is_xml => self.text_until("</parameter>") + " \"\\n\"",
            None => format!("{} {}", self.tags(&[open]), self.text_until(close)),
        };
        Ok(self.rule("", format_args!("{head} {value}")))
    }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}
