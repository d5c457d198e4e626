//! Bounds each regular expression before llguidance sees it.
//!
//! llguidance looks at its fuel only between two derivatives, and the cost of one grows with the square of the optional
//! parts in an expression. These bounds keep one derivative small, and the fuel then bounds how many there are.

use std::collections::HashMap;

use serde_json::Value;

use super::refusal;
use crate::{Bytes, Result};

const MAX_BYTES: usize = 64 << 10;
const MAX_OPERATORS: usize = 1000;
/// What can make a part optional. An empty alternative needs a group.
const OPERATORS: [char; 5] = ['?', '*', '+', '{', '('];

/// Returns how many operators it has.
pub(super) fn check_regex(pattern: &str) -> Result<usize> {
    if pattern.len() > MAX_BYTES {
        return Err(refusal(format_args!("a pattern is over {}", Bytes(MAX_BYTES as u64))));
    }
    check_count(pattern.matches(OPERATORS).count())
}

fn check_count(count: usize) -> Result<usize> {
    if count > MAX_OPERATORS {
        return Err(refusal(format_args!("a pattern or terminal has over {MAX_OPERATORS} groups and repetitions")));
    }
    Ok(count)
}

pub(super) fn check_schema(schema: &Value) -> Result<()> {
    let keyed = schema["patternProperties"].as_object().into_iter().flat_map(|map| map.keys().map(String::as_str));
    keyed.chain(schema["pattern"].as_str()).try_for_each(|pattern| check_regex(pattern).map(drop))?;
    match schema {
        Value::Array(items) => items.iter().try_for_each(check_schema),
        Value::Object(keywords) => keywords.values().try_for_each(check_schema),
        _ => Ok(()),
    }
}

/// A definition in Lark that becomes one expression, with the terminals that it names written out.
#[derive(Default)]
struct Terminal<'a> {
    operators: usize,
    names: Vec<&'a str>,
}

pub(super) fn check_lark(source: &str) -> Result<()> {
    let mut terminals = HashMap::<&str, Terminal>::new();
    let (mut rest, mut current, mut starts_line) = (source, None, true);
    while let Some(first) = rest.chars().next() {
        let token;
        (token, rest) = rest.split_at(token_length(rest, first));
        let (mut operators, mut name) = (0, None);
        match first {
            '\n' | '\r' | '|' => starts_line = first != '|',
            '/' if !token.starts_with("//") => operators = check_regex(token)?,
            // It may be a pattern in a schema.
            '"' => _ = check_regex(&serde_json::from_str(token).unwrap_or_else(|_| token.to_owned()))?,
            _ if token == "%lark" => starts_line = true,
            _ if is_word(first) && std::mem::take(&mut starts_line) => {
                // A rule with options, such as `lazy`, is compiled as a terminal too.
                let is_terminal = is_terminal(token) || token == "%ignore" || rest.trim_start().starts_with('[');
                current = is_terminal.then_some(token);
            }
            _ if is_word(first) => name = is_terminal(token).then_some(token),
            _ => operators = usize::from(first == '[' || OPERATORS.contains(&first)),
        }
        if let Some(terminal) = current.map(|current| terminals.entry(current).or_default()) {
            terminal.operators += operators;
            terminal.names.extend(name);
        }
    }
    let mut known = HashMap::new();
    terminals.keys().try_for_each(|name| expand(name, &terminals, &mut known).map(drop))
}

/// The operators of a terminal and of all that it names. Each counts for at least one, as it may be optional.
fn expand<'a>(
    name: &'a str,
    terminals: &HashMap<&str, Terminal<'a>>,
    known: &mut HashMap<&'a str, usize>,
) -> Result<usize> {
    let Some(terminal) = terminals.get(name) else { return Ok(1) };
    if let Some(&count) = known.get(name) {
        return Ok(count);
    }
    // This ends a cycle, which the compiler refuses.
    known.insert(name, 1);
    let named = terminal.names.iter().map(|name| expand(name, terminals, known)).sum::<Result<usize>>()?;
    let count = check_count(terminal.operators + named)?.max(1);
    known.insert(name, count);
    Ok(count)
}

fn is_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-%".contains(character)
}

fn is_terminal(word: &str) -> bool {
    word.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase())
}

/// The bytes of the comment, string, pattern, special token, word or sign at the start of `text`.
fn token_length(text: &str, first: char) -> usize {
    let mut is_escaped = false;
    let closes = |character: char| {
        let closes = !is_escaped && character == first;
        is_escaped = !is_escaped && character == '\\';
        closes
    };
    let length = match first {
        _ if first == '#' || text.starts_with("//") => text.find('\n'),
        '"' | '/' => text[1..].find(closes).map(|at| at + 2),
        '<' => text.find(['>', '\n']),
        _ if is_word(first) => text.find(|character| !is_word(character)),
        _ => Some(first.len_utf8()),
    };
    length.unwrap_or(text.len())
}
