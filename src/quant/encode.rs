//! Making weights, from floats or at random, and checking them for damage.

use fastrand::Rng;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Format, GROUP};

/// Encodes `values` to the bytes that ggml's reference encoders give.
///
/// # Panics
/// Unless `format` is a float format, `Q8_0` or `Q4_0`.
pub(crate) fn encode(format: Format, values: &[f32], out: &mut [u8]) {
    assert_eq!(out.len() as u64, format.bytes(values.len() as u64), "{} weights of {format}", values.len());
    match format {
        Format::F32 => out.copy_from_slice(bytemuck::cast_slice(values)),
        Format::F16 => {
            let mut halves = [f16::ZERO; 256];
            for (values, out) in values.chunks(halves.len()).zip(out.chunks_mut(size_of_val(&halves))) {
                halves[..values.len()].convert_from_f32_slice(values);
                out.copy_from_slice(bytemuck::cast_slice(&halves[..values.len()]));
            }
        }
        Format::BF16 => {
            for (&value, out) in values.iter().zip(out.as_chunks_mut().0) {
                *out = bf16::from_f32(value).to_le_bytes();
            }
        }
        Format::Q8_0 => encode_blocks(
            values,
            out,
            |extreme| extreme.abs() / 127.0,
            |x, q: &mut [u8; 32]| {
                *q = x.map(|x| x.round() as i8 as u8);
            },
        ),
        Format::Q4_0 => encode_blocks(
            values,
            out,
            |extreme| extreme / -8.0,
            |x, q: &mut [u8; 16]| {
                let nibbles = x.map(|x| ((x + 8.5) as u8).min(15));
                *q = std::array::from_fn(|i| nibbles[i] | nibbles[i + 16] << 4);
            },
        ),
        _ => panic!("there is no encoder for {format}"),
    }
}

/// Writes blocks of an f16 scale, made from the value of largest magnitude, and `N` bytes that `pack` makes from the
/// values divided by it. A NaN counts as largest, so that it spoils the scale instead of vanishing.
fn encode_blocks<const N: usize>(
    values: &[f32],
    out: &mut [u8],
    scale: impl Fn(f32) -> f32,
    pack: impl Fn([f32; GROUP], &mut [u8; N]),
) {
    for (values, block) in values.as_chunks::<GROUP>().0.iter().zip(out.chunks_exact_mut(2 + N)) {
        let larger = |best: f32, &x: &f32| if x.abs().to_bits() > best.abs().to_bits() { x } else { best };
        let scale = scale(values.iter().fold(0.0, larger));
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        pack(values.map(|x| x * inverse), block.last_chunk_mut().expect("a whole block"));
    }
}

/// Whether whole blocks, or float weights, are free of NaN and infinity.
pub(crate) fn all_finite(format: Format, bytes: &[u8]) -> bool {
    // No early exit, so that the loops vectorise.
    let halves = |bytes: &[u8], exponent: u16| {
        bytes.as_chunks().0.iter().fold(0, |most, &half| most.max(u16::from_le_bytes(half) & exponent)) != exponent
    };
    let mut scales = bytes.chunks_exact(format.block_bytes()).map(|block| &block[format.scales()]);
    match format {
        Format::F32 => bytes.as_chunks().0.iter().fold(true, |all, &word| all & f32::from_le_bytes(word).is_finite()),
        Format::F16 => halves(bytes, f16::INFINITY.to_bits()),
        Format::BF16 => halves(bytes, bf16::INFINITY.to_bits()),
        // The largest exponents overflow with the larger weights.
        Format::MXFP4 => scales.all(|scale| scale[0] < 253),
        // These scales are unsigned. Every byte decodes to a number, so only a sign tells of damage.
        Format::NVFP4 => scales.flatten().all(|&scale| scale < 0x80),
        // The top nibbles of bytes 7 and 5 are the high byte of an f16.
        Format::IQ1_M => scales.all(|scale| f16::from_le_bytes([0, scale[7] & 0xf0 | scale[5] >> 4]).is_finite()),
        _ => scales.all(|scale| halves(scale, f16::INFINITY.to_bits())),
    }
}

/// Fills `out` with valid blocks of random bits, whose weights have a mean of about zero and a standard deviation
/// of about `deviation`. The bytes are the same on every platform.
pub(crate) fn randomize(format: Format, deviation: f32, rng: &mut Rng, out: &mut [u8]) {
    // The deviation of random bits under a scale of 1, and the second scale that then centres them.
    let (spread, centre) = match format {
        Format::F32 | Format::F16 | Format::BF16 => return randomize_floats(format, deviation, rng, out),
        Format::Q4_0 => (4.64, 0.0),
        Format::Q4_1 => (4.61, -7.5),
        Format::Q5_0 => (9.25, 0.0),
        Format::Q5_1 => (9.23, -15.5),
        Format::Q8_0 => (73.9, 0.0),
        Format::Q2_K => (13.9, 1.5),
        Format::Q3_K => (43.3, 0.0),
        Format::Q4_K => (258.0, 7.5),
        Format::Q5_K => (527.0, 15.5),
        Format::Q6_K => (1365.0, 0.0),
        Format::MXFP4 | Format::NVFP4 => (5.85, 0.0),
        Format::IQ4_NL => (67.5, 0.0),
        Format::IQ4_XS => (1250.0, 0.0),
        Format::IQ3_S => (140.0, 0.0),
        Format::IQ3_XXS => (142.0, 0.0),
        Format::IQ2_S => (56.4, 0.0),
        Format::IQ2_XS => (55.8, 0.0),
        Format::IQ2_XXS => (53.3, 0.0),
        Format::IQ1_S => (7.2, 0.0),
        Format::IQ1_M => (7.21, 0.0),
        Format::TQ1_0 => (0.817, 0.0),
        Format::TQ2_0 => (1.23, 0.0),
        Format::Q1_0 => (1.0, 0.0),
    };
    for block in out.chunks_exact_mut(format.block_bytes()) {
        for at in (0..block.len()).step_by(8) {
            let at = at.min(block.len() - 8);
            block[at..at + 8].copy_from_slice(&rng.u64(..).to_le_bytes());
        }
        let noise = uniform(rng);
        let scale = deviation / spread * (0.75 + noise.abs() / 2.0).copysign(noise);
        let scales = &mut block[format.scales()];
        match format {
            Format::MXFP4 => scales[0] = dither(scale, 251, |code| f32::from_bits(u32::from(code) << 23) / 2.0, rng),
            Format::NVFP4 => {
                scales.fill_with(|| {
                    dither(scale, 125, |code| f16::from_bits(u16::from(code) << 7).to_f32() * 128.0, rng)
                });
            }
            Format::IQ1_M => {
                for (i, byte) in scales.iter_mut().skip(1).step_by(2).enumerate() {
                    *byte = *byte & 15 | ((f16::from_f32(scale).to_bits() >> (4 * i)) as u8) << 4;
                }
            }
            _ => {
                for (out, value) in scales.as_chunks_mut().0.iter_mut().zip([scale, scale * centre]) {
                    *out = f16::from_f32(value).to_le_bytes();
                }
            }
        }
    }
}

/// The 8-bit float below `scale`, at most `most`, or the next one, by chances that keep the mean square.
fn dither(scale: f32, most: u8, value: impl Fn(u8) -> f32, rng: &mut Rng) -> u8 {
    let fits = |code: u8| code <= most && value(code) <= scale.abs();
    let below = (0..8).rev().fold(0, |code, bit| if fits(code | 1 << bit) { code | 1 << bit } else { code });
    let [low, high] = [below, below + 1].map(|code| value(code) * value(code));
    below + u8::from(uniform(rng).abs() * (high - low) < scale * scale - low)
}

fn randomize_floats(format: Format, deviation: f32, rng: &mut Rng, out: &mut [u8]) {
    let (mut values, size) = ([0.0; 256], format.bytes(1) as usize);
    for out in out.chunks_mut(values.len() * size) {
        let values = &mut values[..out.len() / size];
        values.fill_with(|| uniform(rng) * deviation * 3f32.sqrt());
        encode(format, values, out);
    }
}

/// From -1 to 1.
fn uniform(rng: &mut Rng) -> f32 {
    rng.u64(..) as i32 as f32 / (1u32 << 31) as f32
}
