//! Activations and norms, on rows of any length.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use crate::graph::Activation;
use crate::simd::{Floats, Level, MAX_LANES, Simd, with_simd};

/// Where [`Activation::ClampedSilu`] clamps.
const LIMIT: f32 = 7.0;

/// Loads a vector, with zeros for what `values` is too short to give.
#[inline(always)]
pub(super) fn load_some<S: Simd>(simd: S, values: &[f32]) -> Floats<S> {
    if values.len() >= S::LANES {
        return Floats::load(simd, values);
    }
    let mut lanes = [0.0; MAX_LANES];
    lanes[..values.len()].copy_from_slice(values);
    Floats::load(simd, &lanes)
}

/// Stores as many lanes as `values` has room for.
#[inline(always)]
pub(super) fn store_some<S: Simd>(vector: Floats<S>, values: &mut [f32]) {
    if values.len() >= S::LANES {
        return vector.store(values);
    }
    let mut lanes = [0.0; MAX_LANES];
    vector.store(&mut lanes);
    values.copy_from_slice(&lanes[..values.len()]);
}

/// Finite for every finite `x`: an exponential that overflows only ever divides.
#[inline(always)]
pub(super) fn activation<S: Simd>(simd: S, activation: Activation, x: Floats<S>) -> Floats<S> {
    let (zero, one) = (Floats::splat(simd, 0.0), Floats::splat(simd, 1.0));
    let (factor, minus_z) = match activation {
        Activation::Silu => (x, x * -1.0),
        Activation::Sigmoid => (one, x * -1.0),
        Activation::Gelu => (x, x * (x * x * 0.044715 + 1.0) * (-SQRT_2 * FRAC_2_SQRT_PI)),
        Activation::ClampedSilu => {
            let x = Floats::splat(simd, LIMIT).min(x);
            (x, x * -1.702)
        }
        Activation::ReluSquared => return zero.max(x) * zero.max(x),
        Activation::GeluErf => {
            // erfc to 1.5e-7: Abramowitz and Stegun, 7.1.26.
            let size = (x.words() & 0x7fff_ffff).floats();
            let t = one / (size * (0.327_591_1 * FRAC_1_SQRT_2) + 1.0);
            let mut series = zero;
            for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
                series = (series + coefficient) * t;
            }
            return zero.max(x) - size * 0.5 * series * (x * x * -0.5).exp();
        }
    };
    factor / (minus_z.exp() + 1.0)
}

/// `values = activation(values)`.
pub(super) fn activate(level: Level, function: Activation, values: &mut [f32]) {
    with_simd!(level, simd => activate_with(simd, function, values));
}

#[inline(always)]
fn activate_with<S: Simd>(simd: S, function: Activation, values: &mut [f32]) {
    for values in values.chunks_mut(S::LANES) {
        store_some(activation(simd, function, load_some(simd, values)), values);
    }
}

/// `ups *= activation(gates)`, where a single gate stands for all.
pub(super) fn gate(level: Level, function: Activation, gates: &[f32], ups: &mut [f32]) {
    with_simd!(level, simd => gate_with(simd, function, gates, ups));
}

#[inline(always)]
fn gate_with<S: Simd>(simd: S, function: Activation, gates: &[f32], ups: &mut [f32]) {
    for (index, ups) in ups.chunks_mut(S::LANES).enumerate() {
        let gate = match *gates {
            [only] => Floats::splat(simd, only),
            _ => load_some(simd, &gates[index * S::LANES..]),
        };
        let mut up = load_some(simd, ups);
        if function == Activation::ClampedSilu {
            up = Floats::splat(simd, -LIMIT).max(Floats::splat(simd, LIMIT).min(up)) + 1.0;
        }
        store_some(activation(simd, function, gate) * up, ups);
    }
}

/// `values = cap * tanh(values / cap)`.
#[inline(always)]
pub(super) fn soft_cap<S: Simd>(simd: S, cap: f32, values: &mut [f32]) {
    for values in values.chunks_mut(S::LANES) {
        // Past this tanh rounds to 1.
        let growth = Floats::splat(simd, 20.0).min(load_some(simd, values) * (2.0 / cap)).exp();
        store_some((growth - 1.0) / (growth + 1.0) * cap, values);
    }
}

pub(super) fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

#[inline(always)]
pub(super) fn sum<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let mut sums = Floats::splat(simd, 0.0);
    for values in row.chunks(S::LANES) {
        sums = sums + load_some(simd, values);
    }
    sums.sum()
}

/// `1 / sqrt(Σ row² / count + epsilon)`.
#[inline(always)]
pub(super) fn inverse_root<S: Simd>(simd: S, row: &[f32], count: usize, epsilon: f32) -> f32 {
    let (mut sums, vectors) = (Floats::splat(simd, 0.0), row.chunks_exact(S::LANES));
    let tail: f32 = vectors.remainder().iter().map(|value| value * value).sum();
    for values in vectors {
        let values = Floats::load(simd, values);
        sums = values.mul_add(values, sums);
    }
    let scale = ((sums.sum() + tail) / count as f32 + epsilon).sqrt().recip();
    // A sum that overflowed must not pass for a row of zeros.
    if scale == 0.0 { f32::NAN } else { scale }
}

/// An RMS norm in place.
#[inline(always)]
pub(super) fn normalise<S: Simd>(simd: S, row: &mut [f32], weights: Option<&[f32]>, epsilon: f32) {
    let scale = inverse_root(simd, row, row.len(), epsilon);
    match weights {
        Some(weights) => row.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * scale * weight),
        None => row.iter_mut().for_each(|value| *value *= scale),
    }
}

#[inline(always)]
pub(super) fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// `values = scale * terms`, or `+=` when `residual`.
#[inline(always)]
pub(super) fn put_scaled(values: &mut [f32], terms: &[f32], scale: f32, residual: bool) {
    for (value, term) in values.iter_mut().zip(terms) {
        *value = if residual { *value + scale * term } else { scale * term };
    }
}
