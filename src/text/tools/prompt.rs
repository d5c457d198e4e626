//! Teaches tools to a model whose chat template knows none, in plain messages.

use serde_json::json;

use super::{Syntax, Tool};
use crate::text::Message;

/// The conversation with its tools, calls and results written into system, assistant and user messages.
pub(in crate::text) fn spell_out(messages: &[Message], tools: &[Tool]) -> Vec<Message> {
    let Syntax { open, close, .. } = Syntax::HERMES;
    let mut plain: Vec<Message> = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let follows_result = index > 0 && messages[index - 1].role == "tool";
        let calls = message.tool_calls.iter().map(|call| {
            format!("{open}\n{{\"name\": {}, \"arguments\": {}}}\n{close}", json!(call.name), call.parsed_arguments())
        });
        let (role, content) = match message.role.as_str() {
            "tool" => ("user", format!("<tool_response>\n{}\n</tool_response>", message.content)),
            role => (role, message.content.clone()),
        };
        let content = Vec::from_iter([content].into_iter().filter(|text| !text.is_empty()).chain(calls)).join("\n");
        // Many templates insist that the user and the assistant take turns.
        match plain.last_mut().filter(|_| follows_result && role == "user") {
            Some(results) => results.content += &format!("\n{content}"),
            None => plain.push(Message { name: message.name.clone(), ..Message::new(role, content) }),
        }
    }
    if !tools.is_empty() {
        let list: String = tools.iter().map(|tool| format!("{}\n", tool.view()["function"])).collect();
        let lesson = format!(
            "You can call these functions:\n{list}\nTo call one, write:\n\
             {open}\n{{\"name\": \"the function's name\", \"arguments\": {{\"a parameter\": \"its value\"}}}}\n{close}\n\
             Its result comes back in the next message. If you need no function, just answer."
        );
        plain.insert(plain.iter().take_while(|message| message.is_system()).count(), Message::system(lesson));
    }
    plain
}
