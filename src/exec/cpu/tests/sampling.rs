//! Draws, against sorting and against their distribution.

use fastrand::Rng;

use super::*;
use crate::step::{Draw, Sampling, gumbel, mix};

fn drawn(level: Level, logits: &[f32], sampling: Sampling, noise: u32) -> u32 {
    let draw = Draw { sampling, noise, ..Draw::greedy(0, u32::MAX) };
    with_simd!(level, simd => sample::draw(simd, logits, &draw, &mut vec![0.0; logits.len()]))
}

/// The least logit that passes the filters.
fn floor(logits: &[f32], Sampling { top_k, top_p, min_p, .. }: Sampling) -> f32 {
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let (top, kth) = (sorted[0], *sorted.get((top_k as usize).wrapping_sub(1)).unwrap_or(&f32::MIN));
    sorted.retain(|&logit| logit >= kth);
    let weight = |logit: &f32| f64::from(logit - top).exp();
    let mut missing = f64::from(top_p) * sorted.iter().map(weight).sum::<f64>();
    let edge = sorted.iter().find(|logit| {
        missing -= weight(logit);
        top_p < 1.0 && missing <= 0.0
    });
    edge.map_or(kth, |&edge| edge).max(top + min_p.ln())
}

#[test]
fn a_draw_is_the_one_that_sorting_gives() {
    let mut rng = Rng::with_seed(6);
    for case in 0..600 {
        let (len, spread) = ([1, 7, 300, 5003][case % 4], [1.0, 8.0, 40.0][case % 3]);
        // Coarse logits tie at the filters' edges.
        let steps = rng.choice([11.0, 1e6]).unwrap();
        let logits: Vec<f32> = (0..len).map(|_| (rng.f32().powi(4) * steps).floor() / steps * spread - 5.0).collect();
        let sampling = Sampling {
            temperature: rng.choice([0.0, 0.3, 1.0, 50.0]).unwrap(),
            top_k: rng.choice([0, 0, 1, 2, 40, 1000, u32::MAX]).unwrap(),
            top_p: rng.choice([1.0, 0.0, 0.513, 0.951]).unwrap(),
            min_p: rng.choice([0.0, 0.0, 0.05, 1.0]).unwrap(),
            repeat_penalty: 1.0,
        };
        let (floor, top) = (floor(&logits, sampling), logits.iter().copied().fold(f32::MIN, f32::max));
        let noise = rng.u32(..);
        let score = |id: &u32| match logits[*id as usize] {
            logit if sampling.temperature == 0.0 || sampling.top_k == 1 => logit,
            logit => (logit - top) / sampling.temperature + gumbel(noise, *id),
        };
        let passing = (0..len).filter(|&id| logits[id as usize] >= floor);
        let expected = passing.rev().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap();
        for level in Level::all() {
            assert_eq!(drawn(level, &logits, sampling, noise), expected, "case {case}, {sampling:?}, {}", level.name());
        }
    }
}

#[test]
fn draws_follow_the_tempered_distribution_of_the_survivors() {
    const DRAWS: u32 = 40_000;
    let probabilities = [0.15f32, 0.4, 0.03, 0.25, 0.1, 0.07];
    // Top-k leaves 0.9, of which the first three hold 89%.
    let sampling = Sampling { temperature: 2.0, top_k: 4, top_p: 0.85, min_p: 0.0, repeat_penalty: 1.0 };
    let (level, mut counts) = (Level::best(), [0.0; 6]);
    (0..DRAWS).for_each(|seed| counts[drawn(level, &probabilities.map(f32::ln), sampling, mix(seed)) as usize] += 1.0);
    let weights = probabilities.map(|p| if p >= 0.15 { p.sqrt() } else { 0.0 });
    for (count, weight) in counts.into_iter().zip(weights) {
        let expected = weight / weights.iter().sum::<f32>() * DRAWS as f32;
        assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{counts:?}");
    }
}

#[test]
fn the_penalty_counts_a_token_once() {
    let mut logits = [4.0, -4.0, 1.0];
    sample::penalise(&mut logits, 2.0, [0, 1, 0, 9].into_iter());
    assert_eq!(logits, [2.0, -8.0, 1.0]);
}

#[test]
fn a_step_applies_each_draws_row_limit_and_recent_tokens() {
    let mut draft = Draft::new(7);
    let table = draft.table(4, &[1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0]);
    let weight = draft.table(4, &[3.0, 1.0, 0.0, 0.0, 2.0, 4.0, 0.0, 0.0, 9.0, 9.0, 0.0, 0.0]);
    let head = Head { input: draft.builder.embed(table), norm: None, matrix: Matrix::from(weight), cap: None };
    let mut executor = load(
        Level::best(),
        &draft.finish_with(head),
        Sizes { batch: 2, pages: 1, window_pages: 8, slots: 2, threads: 1 },
    );
    let sampling = Sampling { repeat_penalty: 2.0, ..Sampling::GREEDY };
    let draws = [(0, 0, 3, 0..0), (1, 1, 2, 0..0), (0, 2, 2, 0..0), (0, 3, 2, 0..1)];
    let draws =
        draws.map(|(row, cell, limit, recent)| Draw { cell, sampling, recent, ..Draw::greedy(row, limit) }).to_vec();
    executor.run(&Step { draws, recent: vec![Token::Known(0)], ..step(Role::Prefill, &[0, 1], 0, &[0]) }).unwrap();
    assert_eq!([0, 1, 2, 3].map(|cell| executor.drawn(cell)), [2, 1, 0, 1]);
}
