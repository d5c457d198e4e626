//! Ropes, caches and attention.

use super::*;
use crate::graph::{Attention, Heads};
use crate::quant::Format;

fn attention(heads: Heads, tokens: usize, deviation: f32, rope: impl FnOnce(&mut Draft) -> Rope) -> Model {
    let mut draft = Draft::new(heads.size as u64);
    let table = draft.random(Format::F32, [tokens, (heads.heads + 2 * heads.kv_heads) * heads.size], deviation);
    let (qkv, rope) = (draft.builder.embed(table), rope(&mut draft));
    let output = draft.builder.attention(qkv, heads, rope, 2.0 / deviation.powi(2) / (heads.size as f32).sqrt());
    draft.finish(output, heads.heads * heads.size)
}

#[test]
fn attention_takes_any_group_and_head_size() {
    let shapes = [(7, 1, 8, 1100), (9, 3, 64, 140), (4, 2, 80, 70), (2, 2, 24, 200), (50, 1, 16, 9), (4, 1, 256, 66)];
    let sizes = (8..=256).step_by(8).chain([504, 512]).map(|size| (2, 1, size, 5));
    for (heads, kv_heads, size, tokens) in shapes.into_iter().chain(sizes) {
        let heads = Heads::new(heads, kv_heads, size);
        let model = attention(heads, tokens, 1.0, |draft| match kv_heads {
            1 => rope(Pairs::Adjacent, size / 2),
            _ => Rope { divisors: Some(draft.vector(size / 4)), magnitude: 1.2, ..rope(Pairs::Halves, size / 4) },
        });
        // A key that rounds to the other f16 in f32 than in f64 sets the tolerance.
        check(&model, tokens, 1e-3, &format!("{heads:?}"));
    }
}

#[test]
fn the_cache_saturates() {
    let model = attention(Heads::new(2, 1, 16), 20, 7e4, |_| rope(Pairs::Halves, 8));
    check(&model, 20, 1e-3, "keys and values past f16");
}

#[test]
fn a_quantized_cache_takes_any_head_size_and_large_activations() {
    let shapes = [(7, 1, 8, 200), (9, 3, 64, 140), (4, 2, 80, 70), (2, 2, 24, 70), (2, 1, 96, 70), (2, 1, 512, 9)];
    // A code that rounds the other way in f32 than in f64 sets the tolerance.
    for (format, tolerance) in [(Format::Q8_0, 1e-2), (Format::Q4_0, 5e-2)] {
        for (heads, kv_heads, size, tokens) in shapes {
            let heads = Heads { format, window: (size == 24).then_some(9), ..Heads::new(heads, kv_heads, size) };
            let model = attention(heads, tokens, if size == 96 { 7e6 } else { 1.0 }, |_| rope(Pairs::Halves, size / 2));
            check(&model, tokens, tolerance, &format!("{heads:?}"));
        }
    }
}

#[test]
fn angles_are_exact_at_position_one_million() {
    const POSITION: usize = 1_000_000;
    let mut model = attention(Heads::new(1, 1, 64), 1, 1.0, |_| rope(Pairs::Halves, 32));
    let expected = Reference::new(&model, &[0], POSITION).values[0][0][..64].to_vec();
    model.graph.ops.pop();
    model.graph.widths.pop();
    model.graph.head.input = ValueId(0);
    let mut executor = load(Level::best(), &model, sizes(1));
    executor.run(&step(Role::Decode, &[0], POSITION, &vec![0; POSITION / PAGE + 1])).unwrap();
    assert!(error(&executor.value(ValueId(0), 1)[..64], &expected) < 2e-7);
}

/// Lets `change` at the two ops of a plain layer.
fn varied(heads: Heads, tokens: usize, change: impl FnOnce(&mut Draft, &mut RopeStore, &mut Attention)) -> Model {
    let (mut draft, queries, keys) = (Draft::new(8), heads.heads * heads.size, heads.kv_heads * heads.size);
    let qkv = draft.input([tokens, queries + 2 * keys + 12], 1.0);
    let (cache, output) = (draft.builder.cache(heads), draft.builder.value(queries));
    let (stored, rope) = (Some([queries + keys + 8, queries + 4]), rope(Pairs::Halves, heads.size / 2));
    let mut store =
        RopeStore { qkv, cache, stored, rope, query_norm: None, key_norm: None, value_norm: None, warmth: None };
    let mut attend = Attention { qkv, cache, scale: 0.3, cap: None, sinks: None, causal: true, output };
    change(&mut draft, &mut store, &mut attend);
    draft.builder.push(Op::RopeStore(store));
    draft.builder.push(Op::Attention(attend));
    draft.finish(attend.output, queries)
}

const HEADS: Heads = Heads::new(6, 2, 24);

#[test]
fn a_window_hides_older_keys_and_frees_their_pages() {
    for (window, heads) in [(1, 2), (5, 6), (63, 2), (64, 10), (65, 2), (200, 4)] {
        let model = varied(Heads { heads, window: Some(window), ..HEADS }, 340, |_, _, _| ());
        check(&model, 340, 1e-3, &format!("a window of {window}"));
    }
}

#[test]
fn scores_take_sinks_and_a_cap() {
    for (sinks, cap) in [(Some(3.0), None), (Some(1e4), None), (None, Some(2.0)), (Some(1.0), Some(50.0))] {
        let model = varied(HEADS, 200, |draft, _, attend| {
            (attend.sinks, attend.cap) = (sinks.map(|size| draft.between(HEADS.heads, -size, size)), cap);
        });
        check(&model, 200, 1e-3, &format!("sinks up to {sinks:?}, a cap of {cap:?}"));
    }
}

#[test]
fn heads_are_normed_and_warmed_and_keys_can_be_values() {
    let model = varied(HEADS, 70, |draft, store, _| {
        (store.query_norm, store.key_norm) = (draft.norm(HEADS.size), draft.norm(HEADS.size));
        (store.value_norm, store.warmth) = (Some(1e-6), Some((0.3, 16)));
        store.stored = Some([HEADS.heads * HEADS.size; 2]);
    });
    check(&model, 70, 1e-3, "norms");
}

#[test]
fn a_layer_reads_the_cache_of_an_earlier_one() {
    for format in Format::KV {
        let model = varied(Heads { window: Some(30), format, ..HEADS }, 150, |draft, store, attend| {
            draft.builder.push(Op::RopeStore(store.clone()));
            let qkv = draft.input([150, HEADS.heads * HEADS.size], 1.0);
            (store.qkv, store.stored, store.rope, attend.qkv) = (qkv, None, rope(Pairs::Adjacent, 4), qkv);
        });
        check(&model, 150, if format == Format::F16 { 1e-3 } else { 2e-2 }, &format!("a shared cache of {format}"));
    }
}

#[test]
fn an_encoder_sees_its_whole_run_and_no_other() {
    let model = varied(HEADS, 150, |_, store, attend| (store.rope, attend.causal) = (rope(Pairs::Halves, 0), false));
    let (runs, mut step, mut expected) = ([(0..3, [4, 9, 9]), (3..150, [2, 0, 1])], Step::default(), Vec::new());
    for (tokens, pages) in runs {
        expected.extend(
            Reference::new(&model, &Vec::from_iter(tokens.clone()), 0).values[model.graph.head.input.0].concat(),
        );
        step.push_run(tokens.map(Token::Known), 0, &pages);
    }
    for level in Level::all() {
        let mut executor = load(level, &model, sizes(150));
        executor.run(&step).unwrap();
        assert!(error(executor.value(model.graph.head.input, 150), &expected) < 1e-4, "{}", level.name());
    }
}
