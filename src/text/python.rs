//! The ways of Python that chat templates rely on, where minijinja has other ways.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::marks;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
}

/// `json.dumps`, with the defaults that transformers gives it.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(indent) if indent.as_str().is_some() => Some(indent.to_string()),
        Some(width) => Some(" ".repeat(u8::try_from(width)?.into())),
        None => None,
    };
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let mut json = Json {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        comma,
        colon,
        text: String::new(),
    };
    options.assert_all_used()?;
    json.value(value, 0)?;
    Ok(json.text)
}

struct Json {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    text: String,
}

impl Json {
    /// A template can build a value that holds itself, or that doubles at every level.
    const MAX_DEPTH: usize = 128;
    const MAX_BYTES: usize = 128 << 20;

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let refuse =
            |what: String| Err(Error::new(ErrorKind::InvalidOperation, format!("cannot write {what} as JSON")));
        if depth > Self::MAX_DEPTH || self.text.len() > Self::MAX_BYTES {
            return refuse("so large a value".into());
        }
        match value.kind() {
            ValueKind::None => self.text.push_str("null"),
            ValueKind::Bool => write!(self.text, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(self.text, "{value}")?,
            ValueKind::Number => self.text.push_str(&float(value.clone().try_into()?)),
            ValueKind::String => self.string(&value.to_string())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(value, depth)?,
            kind => return refuse(format!("a value that is {kind}")),
        }
        Ok(())
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text.push_str(&self.comma);
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string())?;
                self.text.push_str(&self.colon);
            }
            self.value(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn string(&mut self, text: &str) -> std::fmt::Result {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && !marks::CHARACTERS.contains(&character) {
                character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(self.text, "\\u{unit:04x}"))?;
            } else {
                self.text.push(character);
            }
        }
        Ok(())
    }
}

/// Rust and Python choose the same digits and the same notation, but Python's exponent has a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
