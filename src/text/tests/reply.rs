use std::sync::Arc;

use super::*;
use crate::text::{Mode, Piece, Reply};

const CHAT: Mode = Mode::Chat { thinking: false };
const THINKING: Mode = Mode::Chat { thinking: true };

/// The reasoning, the answer, and whether a stop string ended it. Tokens keep coming after a stop, as they do when
/// steps run ahead.
fn stream(tokenizer: &Arc<Tokenizer>, ids: &[u32], stops: &[String], mode: Mode) -> (String, String, bool) {
    let (mut reasoning, mut answer) = (String::new(), String::new());
    let mut emit = |piece| {
        let (whole, text) = match piece {
            Piece::Reasoning(text) => (&mut reasoning, text),
            Piece::Text(text) => (&mut answer, text),
            Piece::Call(call) => panic!("no tool was offered: {call:?}"),
        };
        assert!(!text.is_empty());
        whole.push_str(&text);
    };
    let mut reply = Reply::new(tokenizer.clone(), stops, mode);
    let stopped = ids.iter().fold(false, |_, &id| reply.push(id, &mut emit));
    reply.finish(&mut emit);
    (reasoning, answer, stopped)
}

/// A byte-level vocabulary whose think tags have the given GGUF token type.
fn with_think_type(kind: u8) -> Arc<Tokenizer> {
    Arc::new(with_markup(&["<think>", "</think>"], kind, None))
}

#[test]
fn streamed_text_equals_unstreamed_text() {
    let mut random = fastrand::Rng::with_seed(4);
    for tokenizer in every_kind(None).map(Arc::new) {
        for _ in 0..500 {
            let mut ids = tokenizer.encode("a👩‍👧é", TEXT_ONLY).unwrap();
            for _ in 0..random.usize(..12) {
                ids.insert(random.usize(1..=ids.len()), random.u32(..tokenizer.len() as u32 + 9));
            }
            let ids = [tokenizer.encode("x", TEXT_ONLY).unwrap(), ids].concat();
            assert_eq!(stream(&tokenizer, &ids, &[], CHAT).1, tokenizer.decode(&ids), "{ids:?}");
        }
    }
}

#[test]
fn only_raw_text_keeps_a_leading_sentencepiece_space() {
    let tokenizer = Arc::new(gguf("llama", json!({})));
    let ids = [&[u32::MAX, 1], &tokenizer.encode("cat", TEXT_ONLY).unwrap()[..]].concat();
    assert_eq!(stream(&tokenizer, &ids, &[], Mode::Raw).1, " cat");
    assert_eq!(stream(&tokenizer, &ids, &[], CHAT).1, "cat");
}

#[test]
fn text_ends_before_the_first_stop_string_to_complete() {
    let tokenizer = Arc::new(gguf("gpt2", json!({})));
    let parts = ["a", "at", " c", "日", "本", "🦀"];
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..2000 {
        let text = mix(&mut random, &parts, 12);
        let stops = [0; 2].map(|_| mix(&mut random, &parts, 3));
        let cut = (0..=text.len()).filter_map(|end| text.get(..end)).find_map(|prefix| {
            stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| prefix.strip_suffix(stop)).min()
        });
        let (_, answer, stopped) = stream(&tokenizer, &tokenizer.encode(&text, TEXT_ONLY).unwrap(), &stops, Mode::Raw);
        assert_eq!((answer.as_str(), stopped), (cut.unwrap_or(&text), cut.is_some()), "{text:?} with {stops:?}");
    }
}

#[test]
fn text_is_held_no_longer_than_it_must_be() {
    let tokenizer = Arc::new(gguf("gpt2", json!({})));
    let mut reply = Reply::new(tokenizer.clone(), &["QZ".into()], CHAT);
    let emitted = tokenizer.encode("XQY🦀QZ", TEXT_ONLY).unwrap().into_iter().map(|id| {
        let mut piece = None;
        reply.push(id, &mut |new| piece = Some(new));
        piece
    });
    let text = |text: &str| Some(Piece::Text(text.into()));
    let emitted: Vec<_> = emitted.collect();
    assert_eq!(emitted[..4], [text("X"), None, text("QY"), None]);
    assert_eq!(emitted[emitted.len() - 3..], [text("🦀"), None, None]);
}

#[test]
fn reasoning_stays_out_of_the_answer() {
    let cases = [
        (CHAT, "\n<think>\nhm. 🦀\n</think>\n\nYes. More", "hm. 🦀\n", "Yes"),
        (THINKING, "\nhm</think> Yes", "hm", "Yes"),
        (CHAT, "<think>\n\n</think>\n\nYes", "", "Yes"),
        (CHAT, "<think>cut off </thi", "cut off </thi", ""),
        (CHAT, " <thin ice", "", " <thin ice"),
        (CHAT, " <thi", "", " <thi"),
    ];
    // The tags are spelled out, are control tokens, and are added tokens.
    for tokenizer in [1, 3, 4].map(with_think_type) {
        for (mode, text, reasoning, answer) in cases {
            let got = stream(&tokenizer, &tokenizer.encode(text, SPECIAL).unwrap(), &[".".into()], mode);
            assert_eq!((got.0.as_str(), got.1.as_str()), (reasoning, answer), "{text:?}");
        }
    }
}

#[test]
fn each_family_s_markup_sets_reasoning_apart() {
    let analysis = "<|channel|>analysis<|message|>hm. 🦀<|end|><|start|>assistant";
    let cases: [(&[&str], String, &str, &str); 11] = [
        (&["[THINK]", "[/THINK]"], "[THINK]hm[/THINK]Yes".into(), "hm", "Yes"),
        (&GEMMA4, "<|channel>thought\nthought. hm\n<channel|>Yes".into(), "thought. hm\n", "Yes"),
        (&GEMMA4, "<|channel>thought\n<channel|>Yes".into(), "", "Yes"),
        (&GEMMA4, "<|channel>thought<channel|>Yes".into(), "", "Yes"),
        (&GEMMA4, "<|channel>though<channel|>thought".into(), "though", "thought"),
        (&GEMMA4, "thought".into(), "", "thought"),
        (&HARMONY, format!("{analysis}<|channel|>final<|message|> analysis. More"), "hm. 🦀", " analysis"),
        (&HARMONY, format!("{analysis}<|channel|>fin"), "hm. 🦀", ""),
        (&HARMONY, format!("{analysis} to=a.b<|channel|>commentary <|constrain|>json<|message|>1"), "hm. 🦀1", ""),
        (&HARMONY, "<|channel|>final<|message|>Yes.<|end|><|channel|>final<|message|>No".into(), "", "Yes"),
        (&HARMONY, "No header".into(), "", "No header"),
    ];
    for (markup, text, reasoning, answer) in cases {
        for tokenizer in [3, 4].map(|kind| Arc::new(with_markup(markup, kind, None))) {
            let got = stream(&tokenizer, &tokenizer.encode(&text, SPECIAL).unwrap(), &[".".into()], CHAT);
            assert_eq!((got.0.as_str(), got.1.as_str()), (reasoning, answer), "{text:?}");
        }
    }
}

#[test]
fn tags_elsewhere_are_text() {
    let tokenizer = with_think_type(4);
    for (mode, text) in [(Mode::Raw, "<think>a</think>b"), (CHAT, "Write <think>a</think>b")] {
        assert_eq!(stream(&tokenizer, &tokenizer.encode(text, SPECIAL).unwrap(), &[], mode).1, text);
    }
    let quoted = ["</th", "ink> a", "</think>b"].map(|part| tokenizer.encode(part, SPECIAL).unwrap()).concat();
    assert_eq!(stream(&tokenizer, &quoted, &[], THINKING), ("</think> a".into(), "b".into(), false));
}
