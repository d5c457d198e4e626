//! Right answers at the sizes where a shader's loops run longest.
//!
//! Mesa 22.3's lavapipe silently ends a thread's loops after 65,535 rounds in all, so `tests/run debian` is where
//! these bite. The doctor's cases named `long loops` cover single kernels; these run whole models.

mod support;

use pollster::block_on;
use snugfit::synthetic::{Hybrid, Shape, Synthetic};
use snugfit::{Engine, Model, Options, Request, Sampling};
use support::{On, complete, is_full, load, random_ids, row_errors};

const TINIEST: Shape =
    Shape { layers: 1, embed: 16, ff: 16, heads: 1, kv_heads: 1, head_size: 8, context: 65_536, ..Shape::TINY };

fn model(shape: Shape) -> Model {
    Synthetic::new(shape, "F32".parse().unwrap()).model().unwrap()
}

/// The logits after the last few of `ids`.
fn last_logits(engine: &mut Engine, ids: &[u32]) -> Vec<Vec<f32>> {
    let mut rows = Vec::new();
    block_on(engine.logits(ids, ids.len() - 8, |row| rows.push(row.to_vec()))).unwrap();
    rows
}

#[test]
fn a_long_prompt_takes_no_memory_and_agrees_with_the_cpu() {
    // With a second layer, the last rows depend on the attention of every token.
    let (tokens, layers) = if is_full() { (40_000, 2) } else { (9000, 1) };
    let (model, ids) = (model(Shape { layers, ..TINIEST }), random_ids(tokens, TINIEST.vocabulary, 1));
    let options = Options { context: Some(tokens + 100), ..Options::default() };
    let [mut gpu, mut cpu] = [On::Adapter, On::Cpu].map(|on| load(&model, on, &options));
    let before = gpu.allocations();

    let (_, worst) = row_errors(&last_logits(&mut gpu, &ids), &last_logits(&mut cpu, &ids));
    assert!(worst < 1e-3, "{worst}");
    let reply = |engine: &mut Engine| {
        let request = Request::tokens(ids.clone()).sampling(Sampling::GREEDY).max_tokens(6);
        complete(engine, [request]).remove(0).tokens
    };
    assert_eq!(reply(&mut gpu), reply(&mut cpu));
    assert_eq!(gpu.allocations(), before);
}

#[test]
fn a_recurrent_model_takes_a_batch_of_any_size() {
    let hybrid = Some(Hybrid { key_heads: 1, value_heads: 1, experts: 0, used: 0 });
    let (model, tokens) = (model(Shape { hybrid, ..TINIEST }), 12_000);
    let ids = random_ids(tokens, TINIEST.vocabulary, 2);
    let options = Options { context: Some(tokens), batch: tokens, ..Options::default() };
    let [found, expected] = [On::Adapter, On::Cpu].map(|on| last_logits(&mut load(&model, on, &options), &ids));
    let (_, worst) = row_errors(&found, &expected);
    assert!(worst < 1e-3, "{worst}");
}
