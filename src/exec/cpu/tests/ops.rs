//! One op at a time.

use super::reference::{Draft, Reference};
use super::*;
use crate::graph::{Activation, Heads};
use crate::quant::{Format, GROUP};
use crate::simd::{Floats, MAX_LANES};

/// Runs tokens `0..count` as a prompt and then as decode steps, and holds the head's input against the reference.
fn check(model: &Model, count: usize, tolerance: f64, what: &str) {
    let (value, mut reference) = (model.graph.head.input, Reference::new(model));
    let tokens: Vec<u32> = (0..count as u32).collect();
    let mut expected = Vec::new();
    for &token in &tokens {
        reference.push(token, token as usize);
        expected.push(reference.values[value.0].clone());
    }
    let pages: Vec<u32> = (0..count.div_ceil(PAGE) as u32).rev().collect();
    for level in Level::all() {
        for (role, batch) in [(Role::Prefill, count), (Role::Decode, 5)] {
            let mut executor =
                load(level, model, Sizes { batch, pages: pages.len(), window_pages: 8, slots: 2, threads: 2 });
            for tokens in tokens.chunks(batch) {
                executor.run(&step(role, tokens, tokens[0] as usize, &pages)).unwrap();
                for (row, &token) in executor.value(value, tokens.len()).chunks(model.graph.widths[value.0]).zip(tokens)
                {
                    let error = error(row, &expected[token as usize]);
                    assert!(error <= tolerance, "{what}, {}, {role:?}, token {token}: {error:e}", level.name());
                }
            }
        }
    }
}

/// Embeds rows that 8 bits hold exactly, up to 70,000 in size, so that products with them need no tolerance for it.
fn exact_input(draft: &mut Draft, tokens: usize, cols: usize) -> ValueId {
    let mut values = vec![0.0; tokens * cols];
    for group in values.chunks_mut(cols).flat_map(|row| row.chunks_mut(GROUP)) {
        let scale = [0.0, 1.0, 300.0, 551.0][draft.rng.usize(..4)];
        // Groups of equal extremes would overflow sums that are too narrow.
        let least = [-127, -127, 127][draft.rng.usize(..3)];
        group.fill_with(|| f32::from(draft.rng.i8(least..=127)) * scale);
        group[draft.rng.usize(..group.len())] = 127.0 * scale;
    }
    let table = draft.table(cols, &values);
    draft.builder.embed(table)
}

#[test]
fn every_format_multiplies() {
    for &format in Format::ALL {
        let widths: &[usize] = match format.spec().block {
            _ if format.is_float() => &[4, 100, 580],
            GROUP => &[32, 576, 2880],
            _ => &[256, 768],
        };
        for &cols in widths {
            let mut draft = Draft::new(cols as u64);
            let input = exact_input(&mut draft, 14, cols);
            let matrices = [(format, 1), (format, 39), (Format::BF16, 7), (format, 65)];
            let matrices = matrices.map(|(format, rows)| draft.matrix(format, [rows, cols], rows < 50));
            let output = draft.builder.linear(input, None, &matrices);
            check(&draft.finish(output, 112), 14, 1e-5, &format!("{format} by {cols}"));
        }
    }
}

#[test]
fn every_format_embeds() {
    for &format in Format::ALL {
        let (mut draft, cols) = (Draft::new(1), if format.is_float() { 44 } else { 512 });
        let table = draft.random(format, [35, cols], 1.0);
        let output = draft.builder.embed(table);
        check(&draft.finish(output, cols), 35, 0.0, format.name());
    }
}

#[test]
fn norms_gates_and_residuals_hold_over_several_blocks_of_tokens() {
    for (format, activation, tolerance) in
        [(Format::F16, Activation::Gelu, 1e-5), (Format::Q8_0, Activation::Silu, 2e-2)]
    {
        let mut draft = Draft::new(2);
        let table = draft.random(Format::F32, [300, 64], 1.0);
        let (stream, norm) = (draft.builder.embed(table), draft.norm(64));
        let matrices = [true, false].map(|bias| draft.matrix(format, [96, 64], bias));
        let hidden = draft.builder.gated_linear(stream, norm, matrices, activation);
        let down = draft.matrix(format, [64, 96], true);
        draft.builder.add_linear(stream, hidden, down);
        check(&draft.finish(stream, 64), 300, tolerance, format.name());
    }
}

#[test]
fn gates_stay_right_at_ten_thousand() {
    for activation in [Activation::Silu, Activation::Gelu] {
        let mut draft = Draft::new(3);
        let table = draft.random(Format::F32, [9, 32], 1e4);
        let input = draft.builder.embed(table);
        let matrices = [(); 2].map(|()| draft.matrix(Format::F32, [36, 32], false));
        let output = draft.builder.gated_linear(input, None, matrices, activation);
        check(&draft.finish(output, 36), 9, 1e-5, &format!("{activation:?}"));
    }
}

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
    let sizes = (8..=256).step_by(8).map(|size| (2, 1, size, 5));
    for (heads, kv_heads, size, tokens) in shapes.into_iter().chain(sizes) {
        let heads = Heads { heads, kv_heads, size, window: None };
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
    let model = attention(Heads { heads: 2, kv_heads: 1, size: 16, window: None }, 20, 7e4, |_| rope(Pairs::Halves, 8));
    check(&model, 20, 1e-3, "keys and values past f16");
}

#[test]
fn angles_are_exact_at_position_one_million() {
    const POSITION: usize = 1_000_000;
    let mut model =
        attention(Heads { heads: 1, kv_heads: 1, size: 64, window: None }, 1, 1.0, |_| rope(Pairs::Halves, 32));
    let mut reference = Reference::new(&model);
    reference.push(0, POSITION);
    let expected = reference.values[0][..64].to_vec();
    model.graph.ops.pop();
    model.graph.head.input = ValueId(0);
    let mut executor = load(Level::best(), &model, Sizes { batch: 1, pages: 1, window_pages: 8, slots: 2, threads: 1 });
    executor.run(&step(Role::Decode, &[0], POSITION, &vec![0; POSITION / PAGE + 1])).unwrap();
    assert!(error(&executor.value(ValueId(0), 1)[..64], &expected) < 2e-7);
}

#[test]
fn exp_is_close_and_keeps_its_ends() {
    for level in Level::all() {
        let exp = |x: f32| {
            let mut lanes = [0.0; MAX_LANES];
            with_simd!(level, simd => Floats::splat(simd, x).exp().store(&mut lanes));
            lanes[0]
        };
        for x in (-8700..8800).map(|x| x as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{}: {x}", level.name());
        }
        assert_eq!(
            [f32::NEG_INFINITY, -88.0, 0.0, 89.0, f32::MAX].map(exp),
            [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]
        );
        assert!(exp(f32::NAN).is_nan());
    }
}
