//! Draws a token from a row of logits.
//!
//! Every filter keeps the logits from some floor up, so nothing is sorted: the floors are found by selection.

use std::f32::consts::LN_2;

use crate::simd::{Floats, Simd};
use crate::step::{Draw, Extras, RULED_OUT, Sampling, Scores, Tweak, gumbel, mix};

/// Logits that are ruled out together, by their largest.
const BLOCK: usize = 64;

#[inline(always)]
pub(super) fn all_finite(logits: &[f32]) -> bool {
    // No early exit, so that the loop vectorises.
    logits.iter().fold(0, |most, logit| most.max(logit.abs().to_bits())) < f32::INFINITY.to_bits()
}

/// Discourages each of `recent` once.
pub(super) fn penalise(logits: &mut [f32], penalty: f32, recent: impl Iterator<Item = u32> + Clone) {
    if penalty == 1.0 {
        return;
    }
    for (index, id) in recent.clone().enumerate() {
        if let Some(logit) = logits.get_mut(id as usize)
            && !recent.clone().take(index).any(|earlier| earlier == id)
        {
            *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty }.clamp(f32::MIN, f32::MAX);
        }
    }
}

/// Puts ids out of reach, and leaves their logits finite.
pub(super) fn ban(logits: &mut [f32], ids: &[u32]) {
    for &id in ids {
        if let Some(logit) = logits.get_mut(id as usize) {
            *logit = RULED_OUT;
        }
    }
}

/// Applies biases, and the frequency and presence penalties. `uncounted` are the tokens that the tweaks' counts lack.
pub(super) fn tweak(
    logits: &mut [f32],
    extras: &Extras,
    tweaks: &[Tweak],
    uncounted: impl Iterator<Item = u32> + Clone,
) {
    let is_new = |&(index, id): &(usize, u32)| {
        tweaks.binary_search_by_key(&id, |tweak| tweak.id).is_err()
            && !uncounted.clone().take(index).any(|each| each == id)
    };
    let new = uncounted.clone().enumerate().filter(is_new).map(|(_, id)| Tweak { id, count: 0, bias: 0.0 });
    for Tweak { id, count, bias } in tweaks.iter().copied().chain(new) {
        let count = count as usize + uncounted.clone().filter(|&each| each == id).count();
        if let Some(logit) = logits.get_mut(id as usize) {
            *logit += bias - if count > 0 { count as f32 * extras.frequency + extras.presence } else { 0.0 };
        }
    }
}

/// Puts the ids whose bits are clear out of reach.
pub(super) fn mask(logits: &mut [f32], mask: &[u32]) {
    for (logits, bits) in logits.chunks_mut(32).zip(mask) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if bits >> bit & 1 == 1 { *logit } else { RULED_OUT };
        }
    }
}

/// The log probabilities of `token` and of the `count` likeliest.
#[inline(always)]
pub(super) fn score<S: Simd>(simd: S, logits: &[f32], token: u32, count: usize) -> Scores {
    let top = largest(simd, logits);
    let log_total = mass(simd, logits, top).ln() as f32;
    let taken = logits[(token as usize).min(logits.len() - 1)] - top - log_total;
    let mut scores = Scores { taken, ..Scores::default() };
    let (ids, values) = (&mut scores.ids[..count], &mut scores.top[..count]);
    values.fill(f32::MIN);
    if count > 0 {
        each_from(simd, logits, f32::MIN, |id, logit| {
            if let Some(rank) = values.iter().position(|&value| logit > value) {
                ids[rank..].rotate_right(1);
                values[rank..].rotate_right(1);
                (ids[rank], values[rank]) = (id, logit);
            }
            values[count - 1]
        });
    }
    values.iter_mut().for_each(|value| *value = *value - top - log_total);
    scores
}

/// Chooses among finite `logits`. `room` is at least as long.
#[inline(always)]
pub(super) fn draw<S: Simd>(simd: S, logits: &[f32], draw: &Draw, room: &mut [f32]) -> u32 {
    let Sampling { temperature, top_k, top_p, min_p, .. } = draw.sampling;
    let top = largest(simd, logits);
    let greedy = temperature <= 0.0 || top_k == 1;
    let mut floor = top;
    if !greedy {
        floor = if top_k == 0 || top_k as usize >= logits.len() {
            f32::MIN
        } else {
            kth(simd, logits, top_k as usize, room)
        };
        if top_p < 1.0 {
            floor = nucleus(simd, logits, (floor, top), top_p, room);
        }
        floor = floor.max(top + min_p.min(1.0).ln());
    }
    let (mut best, mut best_score) = (0, f32::NEG_INFINITY);
    each_from(
        simd,
        logits,
        floor,
        #[inline(always)]
        |id, logit| {
            let base = if greedy { 0.0 } else { (logit - top) / temperature };
            // Noise is under -ln(1 - uniform), which the uniform's leading ones bound without a logarithm.
            if base + LN_2 * (mix(draw.noise ^ mix(id)).leading_ones() + 2) as f32 > best_score {
                let score = if greedy { 0.0 } else { base + gumbel(draw.noise, id) };
                if score > best_score {
                    (best, best_score) = (id, score);
                }
            }
            floor
        },
    );
    best
}

#[inline(always)]
fn largest<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (mut most, vectors) = (Floats::splat(simd, f32::MIN), values.chunks_exact(S::LANES));
    let tail = vectors.remainder().iter().copied().fold(f32::MIN, f32::max);
    for values in vectors {
        most = most.max(Floats::load(simd, values));
    }
    most.largest().max(tail)
}

/// Calls `take(id, logit)` for the logits from `floor` up. It returns the floor for the rest.
#[inline(always)]
fn each_from<S: Simd>(simd: S, logits: &[f32], mut floor: f32, mut take: impl FnMut(u32, f32) -> f32) {
    for (first, block) in (0..).step_by(BLOCK).zip(logits.chunks(BLOCK)) {
        if largest(simd, block) >= floor {
            for (id, &logit) in (first..).zip(block) {
                if logit >= floor {
                    floor = take(id, logit);
                }
            }
        }
    }
}

/// Moves the `k` largest values to the front, and returns the least of them.
fn select(values: &mut [f32], k: usize) -> f32 {
    *values.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1
}

/// The `k`th largest logit.
#[inline(always)]
fn kth<S: Simd>(simd: S, logits: &[f32], k: usize, room: &mut [f32]) -> f32 {
    let (mut kept, mut floor) = (0, f32::MIN);
    each_from(
        simd,
        logits,
        floor,
        #[inline(always)]
        |_, logit| {
            room[kept] = logit;
            kept += 1;
            if kept == 2 * k + BLOCK {
                (floor, kept) = (select(&mut room[..kept], k), k);
            }
            floor
        },
    );
    select(&mut room[..kept], k)
}

/// The sum of `e^(value - top)`.
#[inline(always)]
fn mass<S: Simd>(simd: S, values: &[f32], top: f32) -> f64 {
    let mut total = 0.0;
    for block in values.chunks(16 * BLOCK) {
        let (mut sums, vectors) = (Floats::splat(simd, 0.0), block.chunks_exact(S::LANES));
        let tail: f32 = vectors.remainder().iter().map(|value| (value - top).exp()).sum();
        for values in vectors {
            sums = sums + (Floats::load(simd, values) - top).exp();
        }
        total += f64::from(sums.sum() + tail);
    }
    total
}

/// Copies the logits from `floor` up.
#[inline(always)]
fn gather<'a, S: Simd>(simd: S, logits: &[f32], floor: f32, room: &'a mut [f32]) -> &'a mut [f32] {
    let mut kept = 0;
    each_from(
        simd,
        logits,
        floor,
        #[inline(always)]
        |_, logit| {
            room[kept] = logit;
            kept += 1;
            floor
        },
    );
    &mut room[..kept]
}

/// The least of the fewest logits that hold `share` of the probability of those from `floor` up.
#[inline(always)]
fn nucleus<S: Simd>(simd: S, logits: &[f32], (floor, top): (f32, f32), share: f32, room: &mut [f32]) -> f32 {
    let (mut open, total);
    if floor > f32::MIN {
        open = gather(simd, logits, floor, room);
        total = mass(simd, open, top);
    } else {
        total = mass(simd, logits, top);
        // All the logits below this floor together hold less than what is to be cut.
        let least = (f64::from(1.0 - share) * total / logits.len() as f64).ln() as f32;
        open = gather(simd, logits, top + least.min(0.0), room);
    }
    let mut missing = f64::from(share) * total;
    while open.len() > 1 {
        let half = open.len() / 2;
        select(open, half);
        let (likelier, others) = open.split_at_mut(half);
        let held = mass(simd, likelier, top);
        (open, missing) = if held >= missing { (likelier, missing) } else { (others, missing - held) };
    }
    open[0]
}
