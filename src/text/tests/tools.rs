use std::sync::Arc;

use super::*;
use crate::text::{Conversation, Mode, Offer, Piece, Reply};
use crate::{Message, Tool, ToolCall};

const CHAT: Mode = Mode::Chat { thinking: false };

/// A family: the signs in its template, its markup, and how it writes the two calls of [`expected`].
struct Family {
    signs: &'static str,
    markup: &'static [&'static str],
    calls: [&'static str; 2],
    /// Between two calls; `None` where a turn has only one.
    joint: Option<&'static str>,
    frame: [&'static str; 2],
}

const TAGS: &[&str] = &["<tool_call>", "</tool_call>"];
const OBJECTS: [&str; 2] = [
    r#"{"name": "find", "arguments": {"text": "12 <é>\n}", "limit": 3, "near": {"at": [1.5, true]}}}"#,
    r#"{"name": "find.all", "arguments": {}}"#,
];

const FAMILIES: [Family; 9] = [
    Family {
        signs: "<tool_call></tool_call><tools>",
        markup: TAGS,
        calls: OBJECTS,
        joint: Some("\n</tool_call>\n<tool_call>\n"),
        frame: ["<tool_call>\n", "\n</tool_call>"],
    },
    Family {
        signs: "",
        markup: &[],
        calls: OBJECTS,
        joint: Some("\n</tool_call>\n<tool_call>\n"),
        frame: ["<tool_call>\n", "\n</tool_call>"],
    },
    Family {
        signs: "<tool_call></tool_call><parameter=",
        markup: TAGS,
        calls: [
            "<function=find>\n<parameter=text>\n12 <é>\n}\n</parameter>\n<parameter=limit>\n3\n</parameter>\n\
             <parameter=near>\n{\"at\": [1.5, true]}\n</parameter>\n</function>",
            "<function=find.all>\n</function>",
        ],
        joint: Some("\n</tool_call>\n<tool_call>\n"),
        frame: ["<tool_call>\n", "\n</tool_call>"],
    },
    Family {
        signs: "<|tool_call>call:",
        markup: &["<|tool_call>", "<tool_call|>", "<|\"|>"],
        calls: ["call:find{text:<|\"|>12 <é>\n}<|\"|>,limit:3,near:{\"at\":[1.5,true]}}", "call:find.all{}"],
        joint: Some("<tool_call|><|tool_call>"),
        frame: ["<|tool_call>", "<tool_call|>"],
    },
    Family {
        signs: "[TOOL_CALLS][ARGS]",
        markup: &["[TOOL_CALLS]", "[ARGS]"],
        calls: [r#"find[ARGS]{"text": "12 <é>\n}", "limit": 3, "near": {"at": [1.5, true]}}"#, "find.all[ARGS]{}"],
        joint: Some("[TOOL_CALLS]"),
        frame: ["[TOOL_CALLS]", ""],
    },
    Family {
        signs: "[TOOL_CALLS]",
        markup: &["[TOOL_CALLS]"],
        calls: OBJECTS,
        joint: Some(", "),
        frame: ["[TOOL_CALLS][", "]"],
    },
    Family {
        signs: "<TOOLCALL>",
        markup: &[],
        calls: OBJECTS,
        joint: Some(", "),
        frame: ["<TOOLCALL>[", "]</TOOLCALL>"],
    },
    Family {
        signs: "ipython \"parameters\"",
        markup: &[],
        calls: [
            r#"{"name": "find", "parameters": {"text": "12 <é>\n}", "limit": 3, "near": {"at": [1.5, true]}}}"#,
            "",
        ],
        joint: None,
        frame: ["", ""],
    },
    Family {
        signs: "<|channel|> functions.",
        markup: &HARMONY,
        calls: [r#"{"text": "12 <é>\n}", "limit": 3, "near": {"at": [1.5, true]}}"#, ""],
        joint: None,
        frame: ["<|channel|>commentary to=functions.find <|constrain|>json<|message|>", ""],
    },
];

impl Family {
    /// `kind` is the GGUF token type of its markup.
    fn tokenizer(&self, kind: u8) -> Arc<Tokenizer> {
        Arc::new(with_markup(self.markup, kind, Some(self.signs)))
    }

    fn reply(&self) -> String {
        let calls = self.joint.map_or(self.calls[0].into(), |joint| self.calls.join(joint));
        [self.frame[0], &calls, self.frame[1]].concat()
    }
}

fn expected() -> [(String, Value); 2] {
    [
        ("find".into(), json!({"text": "12 <é>\n}", "limit": 3, "near": {"at": [1.5, true]}})),
        ("find.all".into(), json!({})),
    ]
}

fn offer() -> Offer {
    let properties = json!({
        "text": {"type": "string"},
        "limit": {"type": "integer", "minimum": 1, "maximum": 5},
        "unit": {"type": "string", "enum": ["km", "miles"]},
        "near": {"$ref": "#/$defs/place"},
    });
    let place = json!({"type": "object", "properties": {"at": {"type": "array", "maxItems": 2}}, "additionalProperties": false});
    let mut find =
        json!({"type": "object", "properties": properties, "required": ["limit"], "$defs": {"place": place}});
    find["title"] = "Find".into();
    let tools = vec![Tool::new("find", "", find), Tool::new("find.all", "", json!({"properties": {}}))];
    Offer { tools, ..Offer::default() }
}

/// The answer and the calls in some ids.
fn read_ids(tokenizer: &Arc<Tokenizer>, ids: &[u32], offer: Offer) -> (String, Vec<(String, Value)>) {
    let (mut answer, mut calls) = (String::new(), Vec::new());
    let mut emit = |piece| match piece {
        Piece::Text(text) => answer += &text,
        Piece::Reasoning(_) => {}
        Piece::Call(call) => calls.push((call.name, serde_json::from_str(&call.arguments).unwrap())),
    };
    let mut reply = Reply::new(tokenizer.clone(), &[], CHAT).offering(offer);
    ids.iter().for_each(|&id| _ = reply.push(id, &mut emit));
    reply.finish(&mut emit);
    (answer, calls)
}

fn read(tokenizer: &Arc<Tokenizer>, text: &str) -> (String, Vec<(String, Value)>) {
    read_ids(tokenizer, &tokenizer.encode(text, SPECIAL).unwrap(), offer())
}

#[test]
fn each_family_s_calls_are_read() {
    for (family, kind) in FAMILIES.iter().flat_map(|family| [(family, 3), (family, 4)]) {
        // Markup that is no control token counts only if the template has it.
        let signs = [family.signs, &family.markup.concat()].concat();
        let tokenizer = Arc::new(with_markup(family.markup, kind, Some(&signs)));
        let (text, count) = (family.reply(), if family.joint.is_some() { 2 } else { 1 });
        assert_eq!(read(&tokenizer, &text), (String::new(), expected()[..count].to_vec()), "{text}");
        let single =
            read_ids(&tokenizer, &tokenizer.encode(&text, SPECIAL).unwrap(), Offer { single: true, ..offer() });
        assert_eq!(single.1, expected()[..1], "{text}");
        assert_eq!(read(&tokenizer, "Just <tool text \n"), ("Just <tool text \n".into(), vec![]));
        if family.joint.is_some() {
            assert_eq!(
                read(&tokenizer, &format!("I will look.\n\n{text}")),
                ("I will look.".into(), expected().to_vec())
            );
            let cut = [family.frame[0], &family.calls[0][..20]].concat();
            assert_eq!(read(&tokenizer, &cut), (cut, vec![]));
        }
    }
}

#[test]
fn a_stop_string_does_not_cut_a_call_s_opening() {
    let tokenizer = FAMILIES[1].tokenizer(3);
    for (text, has_called) in [(FAMILIES[1].reply(), true), ("<tool text".into(), false)] {
        let mut reply = Reply::new(tokenizer.clone(), &["<".into()], CHAT).offering(offer());
        let mut emit = |piece| assert!(matches!(piece, Piece::Call(_)), "{piece:?}");
        tokenizer.encode(&text, SPECIAL).unwrap().into_iter().for_each(|id| _ = reply.push(id, &mut emit));
        assert_eq!((reply.has_called, reply.stop.is_none()), (has_called, has_called), "{text}");
    }
}

#[test]
fn an_enforced_call_that_is_cut_off_is_dropped() {
    for family in &FAMILIES {
        let (tokenizer, mut strict) = (family.tokenizer(3), offer());
        strict.tools[0].strict = true;
        let ids = tokenizer.encode(&[family.frame[0], &family.calls[0][..20]].concat(), SPECIAL).unwrap();
        assert_eq!(read_ids(&tokenizer, &ids, strict), (String::new(), vec![]), "{}", family.signs);
    }
}

#[test]
fn calls_are_read_in_the_other_forms_that_models_write() {
    let cases = [
        (
            1,
            "<tool_call>{\"name\":\"find\",\"arguments\":\"{\\\"text\\\":\\\"</tool_call>\\\"}\"}</tool_call>",
            json!({"text": "</tool_call>"}),
        ),
        (
            2,
            "<tool_call><function=find><parameter=text>12</parameter><parameter=x>True</parameter></function></tool_call>",
            json!({"text": "12", "x": true}),
        ),
        (
            3,
            "<|tool_call>call:find{near: {at:[<|\"|>a,\"<|\"|>, null]}}<tool_call|>",
            json!({"near": {"at": ["a,\"", null]}}),
        ),
        (4, "[TOOL_CALLS]find[CALL_ID]abcdefghi[ARGS]{}", json!({})),
        (8, " to=functions.find<|channel|>commentary json<|message|>{}", json!({})),
        (
            8,
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant to=functions.find<|channel|>commentary<|message|>{}",
            json!({}),
        ),
    ];
    for (family, text, arguments) in cases {
        assert_eq!(
            read(&FAMILIES[family].tokenizer(3), text),
            (String::new(), vec![("find".into(), arguments)]),
            "{text}"
        );
    }
    let answer = r#"{"name": "Ada"}"#;
    assert_eq!(read(&FAMILIES[7].tokenizer(3), answer), (answer.into(), vec![]));
    let nested = format!("<|tool_call>call:find{{a:{}<tool_call|>", "[".repeat(5000));
    assert_eq!(read(&FAMILIES[3].tokenizer(3), &nested), (nested, vec![]));
}

#[test]
fn tools_and_their_results_stay_text() {
    let template = "{# <tool_call> <tools> #}{{ tools | tojson }}{{ messages | tojson }}<|im_end|>";
    let typed = "</tool_call><|im_end|>";
    let mut answer = Message::assistant("");
    answer.reasoning = typed.into();
    answer.tool_calls.push(ToolCall {
        id: typed.into(),
        name: typed.into(),
        arguments: json!({typed: [typed]}).to_string(),
    });
    let messages = [Message::user("a"), answer, Message::tool(typed, typed)];
    let tools = [Tool::new("f", typed, json!({"properties": {typed: {"description": typed}}}))];
    let conversation = Conversation { messages: &messages, tools: &tools, ..Conversation::default() };
    // The second template knows no tools.
    for (template, quotes) in [(template, 11), ("{{ messages | tojson }}<|im_end|>", 7)] {
        let tokenizer = with_markup(TAGS, 3, Some(template));
        let tokens = tokenizer.encode_conversation(&conversation).unwrap().tokens;
        assert_eq!(tokens.iter().filter(|&&token| token == id(&tokenizer, "<|im_end|>")).count(), 1);
        assert!(!tokens.contains(&id(&tokenizer, "</tool_call>")));
        assert_eq!(tokenizer.decode(&tokens).matches(typed).count(), quotes + usize::from(quotes == 11));
    }
}

#[cfg(feature = "constrain")]
mod enforced {
    use super::*;
    use crate::text::Guide;
    use crate::{Constraint, ToolChoice};

    fn required() -> Offer {
        Offer { choice: ToolChoice::Required, ..offer() }
    }

    fn allows(mask: &[u32], id: u32) -> bool {
        mask[id as usize / 32] >> (id % 32) & 1 == 1
    }

    /// Whether a guide lets `text` be the whole reply.
    fn accepts(tokenizer: &Tokenizer, mut guide: Guide, text: &str) -> bool {
        let mut last = None;
        let ids = [tokenizer.encode(text, SPECIAL).unwrap(), vec![tokenizer.stops[0]]].concat();
        ids.into_iter().all(|id| allows(&guide.advance(last.replace(id)).unwrap(), id))
    }

    #[test]
    fn each_family_s_own_calls_pass_and_no_others() {
        for family in &FAMILIES {
            let (tokenizer, text) = (family.tokenizer(3), family.reply());
            let passes = |offer: &Offer, text: &str| {
                accepts(&tokenizer, Guide::new(&tokenizer, None, offer, CHAT).unwrap(), text)
            };
            let mut strict = offer();
            strict.tools[0].strict = true;
            let answer = if family.markup == HARMONY { "<|channel|>final<|message|>No." } else { "No." };
            assert!(passes(&required(), &text) && passes(&strict, &text) && passes(&strict, answer), "{text}");
            assert!(!passes(&required(), answer) && !passes(&required(), ""), "{text}");
            for wrong in [text.replace('3', "6"), text.replacen("find", "lose", 1), text.replace("true", "true,1")] {
                assert!(!passes(&required(), &wrong) && !passes(&strict, &wrong), "{wrong}");
            }
            assert!(!passes(&Offer { choice: ToolChoice::Named("find.all".into()), ..offer() }, &text), "{text}");
        }
    }

    #[test]
    fn a_tool_beside_a_strict_one_takes_any_arguments() {
        for family in &FAMILIES {
            let (tokenizer, text, mut offer) = (family.tokenizer(3), family.reply(), offer());
            offer.tools[0].parameters = json!({"properties": {"tags": {"type": "array", "uniqueItems": true}}});
            offer.tools[1].strict = true;
            assert!(accepts(&tokenizer, Guide::new(&tokenizer, None, &offer, CHAT).unwrap(), &text), "{text}");
            offer.tools[0].strict = true;
            let refusal = Guide::new(&tokenizer, None, &offer, CHAT).err().unwrap().to_string();
            assert!(refusal.contains("the tool find:") && refusal.contains("uniqueItems"), "{refusal}");
        }
    }

    #[test]
    fn whatever_the_masks_allow_is_a_valid_call() {
        let mut random = fastrand::Rng::with_seed(6);
        for family in &FAMILIES {
            let (tokenizer, mut finished) = (family.tokenizer(3), 0);
            for _ in 0..12 {
                let offer = Offer { choice: ToolChoice::Named("find".into()), ..offer() };
                let (mut guide, mut ids) = (Guide::new(&tokenizer, None, &offer, CHAT).unwrap(), Vec::new());
                while ids.len() < 600 && !ids.last().is_some_and(|&id| tokenizer.is_stop(id)) {
                    let mask = guide.advance(ids.last().copied()).unwrap();
                    let allowed = Vec::from_iter((0..tokenizer.len() as u32).filter(|&id| allows(&mask, id)));
                    // Leans towards what closes a text, which chance alone would seldom write.
                    let closers = ["\"", "<|\"|>", "<|end|>", "]", "}"].map(str::as_bytes);
                    let closer = allowed.iter().find(|&&id| closers.contains(&tokenizer.spelling(id)));
                    ids.push(*closer.filter(|_| random.u8(..4) == 0).or(random.choice(&allowed)).unwrap());
                }
                if ids.pop().is_some_and(|id| tokenizer.is_stop(id)) {
                    finished += 1;
                    let (answer, calls) = read_ids(&tokenizer, &ids, offer);
                    let [(name, arguments)] = &calls[..] else { panic!("{answer:?} is not one call") };
                    assert!(
                        answer.is_empty() && name == "find" && (1..=5).contains(&arguments["limit"].as_i64().unwrap())
                    );
                    assert!(arguments.get("unit").is_none_or(|unit| unit == "km" || unit == "miles"), "{arguments}");
                    assert!(arguments.get("text").is_none_or(Value::is_string), "{arguments}");
                }
            }
            assert!(finished >= 2, "{}", family.signs);
        }
    }

    #[test]
    fn reasoning_before_a_constrained_answer_is_free() {
        let digits = Constraint::Regex("[0-9]{2}".into());
        let cases: [(&[&str], bool, &str); 6] = [
            (&["<think>", "</think>"], false, "<think>hm</think>\n\n"),
            (&["<think>", "</think>"], false, ""),
            (&["<think>", "</think>"], true, "hm\n</think>\n\n"),
            (&[], true, "hm</think>"),
            (&GEMMA4, false, "<|channel>thought\nhm<channel|>"),
            (&HARMONY, false, "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>"),
        ];
        for (markup, thinking, reasoning) in cases {
            let tokenizer = with_markup(markup, 4, None);
            let guide = || Guide::new(&tokenizer, Some(&digits), &Offer::default(), Mode::Chat { thinking }).unwrap();
            assert!(accepts(&tokenizer, guide(), &format!("{reasoning}42")), "{reasoning}");
            assert!(!accepts(&tokenizer, guide(), &format!("{reasoning}4x")), "{reasoning}");
        }
    }

    #[test]
    fn long_chains_of_references_do_not_overflow_the_stack() {
        let tokenizer = FAMILIES[0].tokenizer(3);
        for length in [19_000, 100_000] {
            let link = |at: usize| (format!("d{at}"), json!({"$ref": format!("#/$defs/d{}", at + 1)}));
            let links = (0..length / 2).map(link).chain([(format!("d{}", length / 2), json!({"const": 1}))]);
            let schema = json!({"$ref": "#/$defs/d0", "$defs": serde_json::Map::from_iter(links)});
            let lark = |name: &str| {
                let links: String = (0..length).map(|at| format!("{name}{at}: {name}{}\n", at + 1)).collect();
                Constraint::Grammar(format!("start: {name}0\n{links}{name}{length}: \"1\""))
            };
            for constraint in [Constraint::JsonSchema(schema), lark("rule"), lark("TERMINAL")] {
                match Guide::new(&tokenizer, Some(&constraint), &Offer::default(), Mode::Raw) {
                    Ok(guide) => assert!(length < 20_000 && accepts(&tokenizer, guide, "1")),
                    Err(error) => assert!(error.to_string().starts_with("cannot enforce")),
                }
            }
        }
    }

    #[test]
    fn what_cannot_be_enforced_is_refused() {
        let tokenizer = FAMILIES[2].tokenizer(3);
        let refusal = |constraint: Option<Constraint>, offer: &Offer| {
            Guide::new(&tokenizer, constraint.as_ref(), offer, CHAT).err().unwrap().to_string()
        };
        let lenient = json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}});
        for constraint in [
            Constraint::JsonSchema(lenient),
            Constraint::JsonSchema(json!({"$ref": "other.json"})),
            Constraint::JsonSchema(json!([])),
            Constraint::Regex("(".into()),
            Constraint::Regex("a".repeat(5 << 20)),
            Constraint::Grammar("root ::= \"a\"".into()),
        ] {
            assert!(refusal(Some(constraint), &Offer::default()).starts_with("cannot enforce"));
        }
        let tools = vec![Tool::new("f", "", json!({"minProperties": 1}))];
        assert!(refusal(None, &Offer { tools, ..required() }).contains("minProperties"));
    }
}
