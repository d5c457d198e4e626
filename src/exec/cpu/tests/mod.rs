//! Every SIMD level of this machine, against the reference.

mod ops;
mod reference;
mod sampling;
mod steps;

use self::reference::Model;
use super::*;
use crate::graph::{Pairs, Rope};
use crate::step::PAGE;

fn load(level: Level, model: &Model, sizes: Sizes) -> Executor {
    let weights = Weights::from_bytes(model.bytes.clone());
    let mut executor =
        pollster::block_on(Executor::load_for(level, &model.graph, &weights, sizes, &mut |_| ())).unwrap();
    // Whatever a step has not written must not matter.
    executor.caches.memory.view_mut::<u8>().fill(0xff);
    executor.core.input.floats.view_mut::<u8>().fill(0xff);
    executor.core.input.quantized.view_mut::<u8>().fill(0xff);
    executor
}

/// A step of one run.
fn step(role: Role, tokens: &[u32], position: usize, pages: &[u32]) -> Step {
    let mut step = Step { role, ..Step::default() };
    step.push_run(tokens.iter().copied().map(Token::Known), position, pages);
    step
}

fn rope(pairs: Pairs, count: usize) -> Rope {
    let frequencies = (0..count).map(|i| 1e4f64.powf(-(i as f64) / count as f64)).collect();
    Rope { frequencies, divisors: None, magnitude: 1.0, pairs, beyond: None }
}

/// The length of the difference, over that of `expected`.
fn error(values: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(values.len(), expected.len());
    let wrong: f64 = values.iter().zip(expected).map(|(&value, expected)| (f64::from(value) - expected).powi(2)).sum();
    (wrong / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}
