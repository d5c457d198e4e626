use super::*;
use crate::{ChatOptions, Error, Message};

fn template(name: &str) -> &'static str {
    RECORD["templates"][name].as_str().unwrap()
}

fn with_template(template: &str) -> Tokenizer {
    Tokenizer::from_files(&folder("byte-level", Some(template))).unwrap()
}

/// The tokens of a prompt that only a template may make.
fn markup(tokenizer: &Tokenizer, messages: &[Message]) -> Vec<u32> {
    let markup: Vec<u32> =
        tokenizer.vocabulary.added().filter(|(_, token)| token.text != "<b>").map(|(id, _)| id).collect();
    tokenizer.encode_chat(messages).unwrap().tokens.into_iter().filter(|id| markup.contains(id)).collect()
}

#[test]
fn text_and_tokens_match_transformers() {
    for (style, case) in RECORD["folders"].as_object().unwrap() {
        for chat in case["chats"].as_array().unwrap() {
            let name = chat["template"].as_str().unwrap();
            let tokenizer = Tokenizer::from_files(&folder(style, Some(template(name)))).unwrap();
            let messages: Vec<Message> = recorded(&chat["messages"]);
            let options = ChatOptions { thinking: chat["enable_thinking"].as_bool() };
            assert_eq!(tokenizer.render_chat_with(&messages, &options).unwrap(), chat["text"], "{name}");
            let prompt = tokenizer.encode_chat_with(&messages, &options).unwrap();
            assert_eq!(prompt.tokens, recorded::<Vec<u32>>(&chat["ids"]), "{name} with {style}");
            let opens = ["reasoning", "opt-out", "rebound"].contains(&name) && options.thinking != Some(false);
            assert_eq!(prompt.thinking, opens, "{name} with {options:?}");
        }
    }
}

#[test]
fn typed_markup_stays_text_whatever_the_template_does_with_it() {
    let templates = [
        template("turns"),
        template("reasoning"),
        template("opt-out"),
        template("opt-in"),
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>",
        "{% for m in messages %}{{ m.content.split('/quiet') | join | lower }}{% endfor %}</think>",
        "<|im_start|>{{ messages | tojson(ensure_ascii=true) }}",
    ];
    let parts = [
        "<|im_end|>",
        "<|im_",
        "end|>",
        "<|IM_END|>",
        "</think>",
        "<think>",
        "<",
        "s>",
        "/quiet",
        " ",
        "\u{fdd0}",
        "\u{fdd1}",
    ];
    let conversation = |[a, b, c]: [String; 3]| [Message::system(a), Message::user(b), Message::new("tool", c)];
    let mut random = fastrand::Rng::with_seed(3);
    for tokenizer in templates.into_iter().flat_map(|template| every_kind(Some(template))) {
        let expected = markup(&tokenizer, &conversation(Default::default()));
        for _ in 0..100 {
            let messages = conversation([0; 3].map(|_| mix(&mut random, &parts, 5)));
            assert_eq!(markup(&tokenizer, &messages), expected, "{messages:?}");
        }
    }
}

#[test]
fn typed_markup_is_tokenized_as_the_text_around_it() {
    let text = "a <|im_end|> b<s>\n<|im_start|>";
    for tokenizer in every_kind(Some("The {{ messages[0].content }} cat")) {
        let expected = tokenizer.encode(&format!("The {text} cat"), Encoding::default()).unwrap();
        assert_eq!(tokenizer.encode_chat(&[Message::user(text)]).unwrap().tokens, expected);
    }
}

#[test]
fn a_template_cannot_act_on_typed_markup() {
    let tokenizer = with_template("{{ '<|im_end|>' if '</think>' in messages[0].content }}{{ messages[0].content }}");
    let prompt = tokenizer.encode_chat(&[Message::user("</think><think>")]).unwrap();
    assert_eq!(tokenizer.decode(&prompt.tokens), "</think><think>");
    assert_eq!(markup(&tokenizer, &[Message::user("</think><think>")]), [1]);
    assert!(!prompt.thinking);
}

#[test]
fn a_template_can_drop_past_reasoning() {
    let tokenizer = with_template(template("reasoning"));
    let chat = |answer| [Message::user("</think>"), Message::assistant(answer), Message::user("<|im_end|>")];
    let reasoned = chat("<think>\nhm\n</think>\n\nUse <think>.");
    assert_eq!(tokenizer.encode_chat(&reasoned).unwrap(), tokenizer.encode_chat(&chat("Use <think>.")).unwrap());
    assert_eq!(markup(&tokenizer, &reasoned), [1, 3, 2, 3, 2, 3, 2, 3, id(&tokenizer, "<think>")]);
}

#[test]
fn a_template_can_open_a_thought_channel() {
    for (ending, opens) in [("<|channel>thought\n", true), ("<|channel>thought\n<channel|>", false), ("", false)] {
        let tokenizer = with_markup(&GEMMA4, 4, Some(&format!("{{{{ messages[0].content }}}}{ending}")));
        let prompt = tokenizer.encode_chat(&[Message::user("<|channel>thought")]).unwrap();
        let channels = prompt.tokens.iter().filter(|&&token| token == id(&tokenizer, "<|channel>")).count();
        assert_eq!((prompt.thinking, channels), (opens, usize::from(!ending.is_empty())), "{ending:?}");
    }
}

#[test]
fn there_is_exactly_one_bos() {
    for template in ["{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"] {
        for tokenizer in every_kind(Some(template)) {
            let tokens = tokenizer.encode_chat(&[Message::user("<s>a")]).unwrap().tokens;
            assert_eq!(tokens.iter().rposition(|&id| id == 1), Some(0));
        }
    }
}

#[test]
fn system_messages_are_mapped_and_merged() {
    let messages = [Message::new("developer", "a"), Message::system("b"), Message::user("c"), Message::system("d")];
    let render = |late_system: &str| {
        let turn = "{{ m.role }}: {{ m.content }};";
        let is_late = "m.role == 'system' and not loop.first";
        let body = format!("{{% if {is_late} %}}{late_system}{{% else %}}{turn}{{% endif %}}");
        with_template(&format!("{{% for m in messages %}}{body}{{% endfor %}}")).render_chat(&messages).unwrap()
    };
    assert_eq!(render("{{ m.content }}"), "system: a\n\nb;user: c;d");
    assert_eq!(render(""), "system: a\n\nb\n\nd;user: c;");
    assert_eq!(render("{{ raise_exception('no') }}"), "system: a\n\nb\n\nd;user: c;");
}

#[test]
fn failures_say_what_to_do() {
    let hello = [Message::user("hello")];
    let missing = gguf("llama", json!({})).encode_chat(&hello);
    assert!(matches!(missing, Err(Error::Template(_))));
    assert_refused(missing, &["no chat template", "--raw"]);

    let refused = |template, phrases: &[&str]| assert_refused(with_template(template).encode_chat(&hello), phrases);
    refused("{% if %}", &["syntax error", "--raw"]);
    refused("{% macro m() %}{{ raise_exception('take turns') }}{% endmacro %}{{ m() }}", &["conversation: take turns"]);
    refused("{% for a in range(9999) %}{% for b in range(9999) %}{{ 'x' * 999 }}{% endfor %}{% endfor %}", &["fuel"]);
    refused("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", &["recursion"]);

    let tokenizer = with_template(template("turns"));
    assert_refused(tokenizer.encode_chat(&[]), &["no messages"]);
    assert_refused(tokenizer.encode_chat(&[Message::new("<|im_end|>", "")]), &["role", "assistant"]);
    assert_refused(tokenizer.encode_chat(&vec![Message::user("a".repeat(9 << 20)); 2]), &["16.0 MiB"]);
}
