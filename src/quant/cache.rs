//! Rounds keys and values for a quantized KV cache: the twin of `wgsl/lib/round.wgsl`.
//!
//! A block is as large as one of ggml's `Q8_0` or `Q4_0`: up to 32 codes and a 16-bit scale, with
//! `value = scale * (code - zero)`. The scale is a bf16, which has the range of the activations themselves.

use half::bf16;

use super::{Format, GROUP};

/// Scales that are tried for a block of `Q4_0`.
const TRIALS: usize = 8;

impl Format {
    /// The formats that a KV cache can have.
    pub const KV: [Self; 3] = [Self::F16, Self::Q8_0, Self::Q4_0];

    /// Bits of an element in a KV cache, without its share of a scale.
    pub(crate) fn code_bits(self) -> usize {
        8 * self.bytes(GROUP as u64) as usize / GROUP
    }

    /// The code that stands for zero.
    pub(crate) fn zero_code(self) -> f32 {
        (1 << (self.code_bits() - 1)) as f32
    }

    /// Scales that are tried for a block. With 8 bits, a better one gains nothing.
    pub(crate) fn trials(self) -> usize {
        if self == Self::Q4_0 { TRIALS } else { 1 }
    }
}

/// The elements that [`spread`] mixes: the largest power of two that divides a head.
pub(crate) fn spread_size(head: usize) -> usize {
    1 << head.trailing_zeros()
}

/// The orthonormal Walsh-Hadamard transform. It spreads a key's few large channels over all of them, so that they no
/// longer set the scale (Ashkboos et al., 2024). Queries get it too, which leaves the scores as they were.
#[inline(always)]
pub(crate) fn spread(head: &mut [f32]) {
    let size = spread_size(head.len());
    let factor = (size as f32).sqrt().recip();
    head.iter_mut().for_each(|value| *value *= factor);
    for step in (0..size.ilog2()).map(|stage| 1 << stage) {
        for both in head.chunks_exact_mut(2 * step) {
            let (low, high) = both.split_at_mut(step);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

/// The scale and the codes of up to 32 values. The scale is NaN unless all of them are finite.
#[inline(always)]
pub(crate) fn round_block(format: Format, values: &[f32]) -> (bf16, [u8; GROUP]) {
    // Adding this rounds to an integer on any processor.
    const ROUND: f32 = (3 << 22) as f32;
    let zero = format.zero_code();
    let level = |x: f32| (x.max(-zero).min(zero - 1.0) + ROUND) - ROUND;
    let inverse = |x: f32| if x.abs() < 1e-30 { 0.0 } else { 1.0 / x };
    // With the sign as their lowest bit, floats order by magnitude, NaN on top.
    let extreme = f32::from_bits(values.iter().fold(0, |top, x| x.to_bits().rotate_left(1).max(top)).rotate_right(1));

    // Each trial puts the extreme near the lowest level, rounds, and fits a scale by least squares. Sums of residuals
    // lose nothing to cancellation, so two devices very seldom disagree on the best trial.
    // The extreme itself must never fall half-way between two levels.
    let stretch = |trial: usize| 0.8 - zero - 0.25 * trial as f32;
    let ([mut residuals, mut products, mut squares], unit) = ([[0.0; TRIALS]; 3], inverse(extreme));
    for x in values.iter().map(|x| x * unit) {
        for trial in 0..TRIALS {
            let q = level(x * stretch(trial));
            let residual = x * stretch(trial) - q;
            residuals[trial] += residual * residual;
            products[trial] += residual * q;
            squares[trial] += q * q;
        }
    }
    let (mut least, mut scale) = (f32::MAX, 0.0);
    for trial in 0..format.trials() {
        let excess = products[trial] / squares[trial].max(1.0);
        let error = (residuals[trial] - excess * products[trial]) / stretch(trial).powi(2);
        if error < least {
            (least, scale) = (error, extreme / stretch(trial) * (1.0 + excess));
        }
    }
    let scale =
        if extreme.is_finite() { bf16::from_bits(((scale.to_bits() + 0x8000) >> 16) as u16) } else { bf16::NAN };
    let (mut codes, unit) = ([0; GROUP], inverse(scale.to_f32()));
    codes.iter_mut().zip(values).for_each(|(code, x)| *code = (level(x * unit) + zero) as u8);
    (scale, codes)
}
