//! Reads what a model wrote between a call's tags.

use serde_json::{Map, Value};

use super::{ARGUMENTS, Body, CALL_ID, QUOTE, Tool, ToolCall, is_name};

/// As deep as serde_json reads.
const MAX_DEPTH: usize = 128;

impl Body {
    /// `None` if the text is malformed or incomplete.
    pub(in crate::text) fn parse(self, text: &str, tools: &[Tool]) -> Option<Vec<ToolCall>> {
        let text = text.trim();
        let one = match self {
            Self::List => {
                let list: Vec<Value> = serde_json::from_str(text).ok()?;
                return list.iter().map(object).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty());
            }
            Self::Object => object(&serde_json::from_str(text).ok()?),
            // Without a tag, only its name tells a call from an answer in JSON.
            Self::Bare => object(&serde_json::from_str(text).ok()?).filter(|call| find(tools, &call.name).is_some()),
            Self::Named | Self::Harmony => {
                let (head, arguments) = text.split_once(ARGUMENTS)?;
                call(head.split(CALL_ID).next()?.trim(), &serde_json::from_str(arguments).ok()?)
            }
            Self::Xml => xml(text, tools),
            Self::Gemma => {
                let text = text.strip_prefix("call:")?;
                let (name, mut rest) = text.split_at(text.find('{')?);
                call(name, &gemma(&mut rest, 0).filter(|_| rest.is_empty())?)
            }
        };
        Some(vec![one?])
    }
}

fn find<'a>(tools: &'a [Tool], name: &str) -> Option<&'a Tool> {
    tools.iter().find(|tool| tool.name == name)
}

fn call(name: &str, arguments: &Value) -> Option<ToolCall> {
    (is_name(name) && arguments.is_object()).then(|| ToolCall::new(name, arguments))
}

fn object(value: &Value) -> Option<ToolCall> {
    let name = value["name"].as_str()?;
    match value.get("arguments").or(value.get("parameters")) {
        None => call(name, &Map::new().into()),
        Some(Value::String(text)) => call(name, &serde_json::from_str(text).ok()?),
        Some(arguments) => call(name, arguments),
    }
}

fn xml(text: &str, tools: &[Tool]) -> Option<ToolCall> {
    let (name, mut rest) = text.strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let mut arguments = Map::new();
    while !rest.trim_start().is_empty() {
        let (key, tail) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let value;
        (value, rest) = tail.split_once("</parameter>")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let schema = find(tools, name).map_or(&Value::Null, |tool| &tool.parameters["properties"][key]);
        arguments.insert(key.into(), typed(value.strip_suffix('\n').unwrap_or(value), schema));
    }
    call(name, &arguments.into())
}

/// Whether a schema takes any string, or one of a list, and says nothing more. In the syntaxes that are not JSON, such
/// a value is enforced as the family writes it, and any other as JSON.
pub(in crate::text) fn is_raw_text(schema: &Value) -> bool {
    let is_harmless = |key: &String| ["type", "enum", "description", "title", "default", "examples"].contains(&&**key);
    let choices = schema["enum"].as_array().map_or(&[][..], Vec::as_slice);
    schema["type"] == "string"
        && schema.as_object().is_some_and(|keys| keys.keys().all(is_harmless))
        && choices.iter().all(Value::is_string)
}

/// A value that was written without quotes. Only its schema tells the number 1 from the text "1".
fn typed(text: &str, schema: &Value) -> Value {
    let parsed = match text.trim() {
        _ if is_raw_text(schema) => None,
        // Templates write past calls as Python prints them, and models follow.
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        text => serde_json::from_str(text).ok(),
    };
    parsed.filter(|value| admits(schema, value)).unwrap_or_else(|| text.into())
}

/// Whether a schema's types include that of `value`. One that names none admits all.
fn admits(schema: &Value, value: &Value) -> bool {
    let is_its_type = |name: &Value| match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(_) => name == "number" || name == "integer",
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    };
    match (&schema["type"], schema["anyOf"].as_array().or(schema["oneOf"].as_array())) {
        (Value::Array(names), _) => names.iter().any(is_its_type),
        (Value::Null, options) => options.is_none_or(|options| options.iter().any(|option| admits(option, value))),
        (name, _) => is_its_type(name),
    }
}

/// Takes one value from the start of `rest`: JSON, in which keys may be bare and strings may stand in [`QUOTE`]s.
fn gemma(rest: &mut &str, depth: usize) -> Option<Value> {
    if depth > MAX_DEPTH {
        None
    } else if eat(rest, QUOTE) {
        let text;
        (text, *rest) = rest.split_once(QUOTE)?;
        Some(text.into())
    } else if eat(rest, "[") {
        items(rest, "]", |rest| gemma(rest, depth + 1)).map(Value::Array)
    } else if eat(rest, "{") {
        let pair = |rest: &mut &str| {
            let key = match rest.starts_with(QUOTE) || rest.starts_with('"') {
                true => gemma(rest, depth + 1)?.as_str()?.to_owned(),
                false => take(rest, rest.find(':')?).trim().to_owned(),
            };
            eat(rest, ":").then_some(())?;
            Some((key, gemma(rest, depth + 1)?))
        };
        items(rest, "}", pair).map(|pairs| Value::Object(Map::from_iter(pairs)))
    } else if rest.starts_with('"') {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter();
        let value = values.next()?.ok();
        take(rest, values.byte_offset());
        value
    } else {
        match take(rest, rest.find([',', '}', ']'])?).trim() {
            "None" => Some(Value::Null),
            word => serde_json::from_str(word).ok(),
        }
    }
}

/// Takes items with commas between them, and `close`.
fn items<T>(rest: &mut &str, close: &str, item: impl Fn(&mut &str) -> Option<T>) -> Option<Vec<T>> {
    let mut all = Vec::new();
    while !eat(rest, close) {
        (all.is_empty() || eat(rest, ",")).then_some(())?;
        *rest = rest.trim_start();
        all.push(item(rest)?);
    }
    Some(all)
}

/// Skips white space, and takes `word` if it follows.
fn eat(rest: &mut &str, word: &str) -> bool {
    *rest = rest.trim_start();
    rest.strip_prefix(word).map(|tail| *rest = tail).is_some()
}

fn take<'a>(rest: &mut &'a str, bytes: usize) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(bytes);
    taken
}
