//! Embeddings, on both executors. The references are recorded by tests/peer/record_embeddings.py.

mod support;

use pollster::block_on;
use snugfit::synthetic::{Shape, Synthetic};
use snugfit::{EmbedOptions, Engine, Model, Options, Pooling, Request};
use support::{On, load};

const EVERYWHERE: [On; 3] = [On::Cpu, On::Adapter, On::AsGpu];
const POOLINGS: [Pooling; 3] = [Pooling::Mean, Pooling::First, Pooling::Last];

fn tiny() -> Model {
    Synthetic::new(Shape::TINY, "F16".parse().unwrap()).model().unwrap()
}

fn options(context: usize, batch: usize, parallel: usize) -> Options {
    Options { context: Some(context), batch, parallel, ..Options::default() }
}

fn pooled(pooling: Pooling) -> EmbedOptions {
    EmbedOptions { pooling: Some(pooling), ..EmbedOptions::default() }
}

fn embed(engine: &mut Engine, texts: &[impl AsRef<str>], options: EmbedOptions) -> Vec<Vec<f32>> {
    block_on(engine.embed(texts, options)).unwrap()
}

fn refusal(engine: &mut Engine, texts: &[&str]) -> String {
    block_on(engine.embed(texts, EmbedOptions::default())).unwrap_err().to_string()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum()
}

/// Both have unit length, and each pair has a cosine of at least 0.9999.
#[track_caller]
fn assert_close(found: &[Vec<f32>], expected: &[Vec<f32>], case: &str) {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().all(|vector| (dot(vector, vector) - 1.0).abs() < 1e-5), "{case}");
    let cosines: Vec<f64> = found.iter().zip(expected).map(|(a, b)| dot(a, b) / dot(b, b).sqrt()).collect();
    println!("{case}: {cosines:.7?}");
    assert!(cosines.iter().all(|&cosine| cosine >= 0.9999), "{case}: {cosines:?}");
}

#[test]
fn a_vector_does_not_depend_on_its_neighbours_or_on_the_batch() {
    let (model, mut random) = (tiny(), fastrand::Rng::with_seed(1));
    let texts =
        [3, 1, 30, 0, 2, 7, 63, 150, 38, 5].map(|count| (0..count).map(|_| random.digit(10)).collect::<String>());
    let mut alone = load(&model, On::Cpu, &options(192, 192, 1));
    let expected = POOLINGS.map(|pooling| embed(&mut alone, &texts, pooled(pooling)));
    assert!(dot(&expected[0][2], &expected[0][6]) < 0.999 && expected[0] != expected[2]);
    for on in EVERYWHERE {
        let mut engine = load(&model, on, &options(192, 75, 4));
        for (pooling, expected) in POOLINGS.into_iter().zip(&expected) {
            assert_close(&embed(&mut engine, &texts, pooled(pooling)), expected, &format!("{pooling:?} on {on:?}"));
        }
    }
}

#[test]
fn a_long_text_is_refused_unless_it_may_be_cut() {
    let mut engine = load(&tiny(), On::Cpu, &options(64, 16, 1));
    // Each digit is a token, after BOS and a space.
    let (fitting, long) = ("7".repeat(62), "7".repeat(62) + "12345");
    let message = refusal(&mut engine, &[&fitting, &long]);
    assert!(message.contains("text 2 has 69 tokens, and the context holds 64"), "{message}");
    let cut = embed(&mut engine, &[long], EmbedOptions { truncate: true, ..EmbedOptions::default() });
    assert_eq!(cut, embed(&mut engine, &[fitting], EmbedOptions::default()));
    assert!(embed(&mut engine, &[""; 0], EmbedOptions::default()).is_empty());
}

#[test]
fn embedding_waits_its_turn_and_leaves_replies_as_they_were() {
    let mut engine = load(&tiny(), On::Cpu, &options(128, 32, 2));
    let mut replies = Vec::new();
    for _ in 0..2 {
        engine.submit(Request::text("7".repeat(70)).max_tokens(6).seed(1)).unwrap();
        assert!(refusal(&mut engine, &["a"]).contains("under way"));
        while let Some(event) = block_on(engine.next()).unwrap() {
            if let snugfit::Event::Done { outcome, .. } = event {
                replies.push(outcome.tokens);
            }
        }
        embed(&mut engine, &["12345", "6"], EmbedOptions::default());
    }
    assert_eq!(replies[0], replies[1]);
}

#[cfg(feature = "hub")]
mod trained {
    use serde_json::Value;

    use super::*;

    const ENCODER: &str = "sentence-transformers/all-MiniLM-L6-v2";
    const DECODER: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

    fn recorded<T: serde::de::DeserializeOwned>(key: &str) -> Vec<T> {
        let record: Value = serde_json::from_str(include_str!("data/embeddings.json")).unwrap();
        serde_json::from_value(record[key].clone()).unwrap()
    }

    fn vectors(key: &str) -> Vec<Vec<f32>> {
        let number = |digits: &str| half::f16::from_bits(u16::from_str_radix(digits, 16).unwrap()).to_f32();
        let vector = |hex: &String| (0..hex.len()).step_by(4).map(|at| number(&hex[at..at + 4])).collect();
        recorded(key).iter().map(vector).collect()
    }

    fn open(id: &str) -> Model {
        block_on(Model::open(id)).unwrap()
    }

    #[test]
    fn an_encoder_matches_sentence_transformers() {
        let (model, texts) = (open(ENCODER), recorded::<String>("texts"));
        for on in EVERYWHERE {
            let mut engine = load(&model, on, &Options { parallel: 4, ..Options::default() });
            for (key, options) in [("encoder", EmbedOptions::default()), ("encoder first", pooled(Pooling::First))] {
                assert_close(&embed(&mut engine, &texts, options), &vectors(key), &format!("{key} on {on:?}"));
            }
        }
    }

    #[test]
    fn a_decoder_matches_transformers() {
        let (model, texts) = (open(DECODER), recorded::<String>("texts"));
        for on in if support::is_full() { &EVERYWHERE[..] } else { &[On::Cpu] } {
            let mut engine = load(&model, *on, &options(128, 48, 3));
            for (key, options) in [("decoder", EmbedOptions::default()), ("decoder mean", pooled(Pooling::Mean))] {
                assert_close(&embed(&mut engine, &texts, options), &vectors(key), &format!("{key} on {on:?}"));
            }
            let raw = embed(&mut engine, &texts[..2], EmbedOptions { normalize: false, ..EmbedOptions::default() });
            for (vector, length) in raw.iter().zip(recorded::<f64>("decoder lengths")) {
                assert!((dot(vector, vector).sqrt() / length - 1.0).abs() < 4e-3, "{on:?}");
            }
            assert!(refusal(&mut engine, &["a", ""]).contains("text 2 is empty"));
        }
    }

    #[test]
    fn an_encoder_sees_a_text_whole_and_does_not_generate() {
        let model = open(ENCODER);
        let mut engine = load(&model, On::Cpu, &options(512, 300, 1));
        assert!(refusal(&mut engine, &[&"a ".repeat(255)]).contains("257 tokens, and the model reads 256"));
        let error = engine.submit(Request::text("a")).unwrap_err().to_string();
        assert!(error.contains("snugfit embed"), "{error}");

        let mut engine = load(&model, On::Cpu, &options(512, 8, 1));
        let long = "one two three four five six seven";
        assert!(refusal(&mut engine, &[long]).contains("9 tokens, and a batch holds 8"));
        let cut = embed(&mut engine, &[long], EmbedOptions { truncate: true, ..EmbedOptions::default() });
        assert_eq!(cut, embed(&mut engine, &["one two three four five six"], EmbedOptions::default()));
    }
}
