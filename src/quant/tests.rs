use fastrand::Rng;

use super::*;

/// The `gguf` package's answers, from tests/peer/record_quants.py.
fn record() -> serde_json::Value {
    serde_json::from_str(include_str!("../../tests/data/quants.json")).unwrap()
}

/// Cases of a format, its bytes and its values.
fn recorded(direction: &str) -> Vec<(Format, Vec<u8>, Vec<f32>)> {
    let unhex = |text: &serde_json::Value| -> Vec<u8> {
        let pairs = text.as_str().unwrap().as_bytes().chunks(2);
        pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
    };
    let case = |case: &serde_json::Value| {
        let format = *Format::ALL.iter().find(|format| case["format"] == format.name()).unwrap();
        (format, unhex(&case["bytes"]), bytemuck::pod_collect_to_vec(&unhex(&case["values"])))
    };
    record()[direction].as_array().unwrap().iter().map(case).collect()
}

fn random(format: Format, count: usize, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![0; format.bytes(count as u64) as usize];
    randomize(format, 0.02, rng, &mut bytes);
    bytes
}

fn decoded(format: Format, bytes: &[u8], count: usize) -> Vec<f32> {
    let mut values = vec![0.0; count];
    decode(format, bytes, &mut values);
    values
}

#[test]
fn every_format_decodes_to_the_bits_that_gguf_gives() {
    let cases = recorded("decode");
    assert_eq!(cases.iter().map(|case| case.0).collect::<Vec<_>>(), Format::ALL);
    for (format, bytes, expected) in cases {
        let values = decoded(format, &bytes, expected.len());
        assert_eq!(bytemuck::cast_slice::<_, u32>(&values), bytemuck::cast_slice::<_, u32>(&expected), "{format}");
    }
}

/// Enough blocks to reach every point of every grid, and every 8-bit scale.
#[test]
fn thousands_of_blocks_decode_to_the_digest_that_gguf_gives() {
    const COUNT: usize = 1 << 18;
    const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
    let record = record();
    for &format in Format::ALL {
        let byte = |at: u64| ((at.wrapping_mul(MIX) ^ at.wrapping_mul(MIX) >> 32).wrapping_mul(MIX) >> 56) as u8;
        let bytes: Vec<u8> = (0..format.bytes(COUNT as u64)).map(byte).collect();
        let values = decoded(format, &bytes, COUNT).into_iter().zip((1u64..).step_by(2));
        let terms = values.filter(|(value, _)| value.is_finite()).map(|(value, odd)| u64::from(value.to_bits()) * odd);
        assert_eq!(record["digests"][format.name()], terms.fold(0, u64::wrapping_add), "{format}");
    }
}

#[test]
fn encoders_give_the_bytes_that_gguf_gives() {
    for (format, expected, mut values) in recorded("encode") {
        let mut bytes = vec![0; expected.len()];
        encode(format, &values, &mut bytes);
        assert_eq!(bytes, expected, "{format}");
        values[40] = f32::NAN;
        encode(format, &values, &mut bytes);
        assert!(!all_finite(format, &bytes), "{format} swallowed a NaN");
    }
}

#[test]
fn random_weights_have_the_deviation_asked_for() {
    const COUNT: usize = 1 << 16;
    for &format in Format::ALL {
        let values = decoded(format, &random(format, COUNT, &mut Rng::with_seed(1)), COUNT);
        let mean = values.iter().sum::<f32>() / COUNT as f32;
        let deviation = (values.iter().map(|x| x * x).sum::<f32>() / COUNT as f32).sqrt();
        assert!(mean.abs() < 0.001 && (deviation / 0.02 - 1.0).abs() < 0.06, "{format}: {mean} ± {deviation}");
    }
}

#[test]
fn all_finite_agrees_with_the_decoder_wherever_damage_falls() {
    for &format in Format::ALL {
        let sound = random(format, 512, &mut Rng::with_seed(2));
        assert!(all_finite(format, &sound));
        for at in (0..sound.len()).step_by(2) {
            for damage in [0xffffu16, 0x7c00, 0x7f80, 0x7bff] {
                let mut bytes = sound.clone();
                bytes[at..at + 2].copy_from_slice(&damage.to_le_bytes());
                let finite = decoded(format, &bytes, 512).iter().all(|value| value.is_finite());
                let signed = format == Format::NVFP4 && at % 36 < 4 && damage & 0x8080 != 0;
                assert_eq!(all_finite(format, &bytes), finite && !signed, "{format}, {damage:#x} at byte {at}");
            }
        }
    }
}

#[test]
fn the_kv_cache_rounds_no_worse_than_ggmls_encoders_at_any_magnitude() {
    let mut rng = Rng::with_seed(5);
    let values: Vec<f32> = (0..200 * GROUP).map(|_| (0..6).map(|_| rng.f32() - 0.5).sum()).collect();
    let squared_error = |found: &[f32]| values.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
    for (format, most) in [(Format::Q8_0, 1.02), (Format::Q4_0, 0.92)] {
        let (mut bytes, mut theirs) = (vec![0; format.bytes(values.len() as u64) as usize], values.clone());
        encode(format, &values, &mut bytes);
        decode(format, &bytes, &mut theirs);
        for size in [1e-20, 1.0, 7e4, 1e30] {
            let round = |block: &[f32]| {
                let (scale, codes) = round_block(format, &Vec::from_iter(block.iter().map(|x| x * size)));
                codes.map(|code| scale.to_f32() / size * (f32::from(code) - format.zero_code()))
            };
            let ratio = squared_error(&Vec::from_iter(values.chunks(GROUP).flat_map(round))) / squared_error(&theirs);
            assert!(ratio < most, "{format} near {size}: {ratio}");
        }
        assert_eq!(round_block(format, &[0.0; 8]).0.to_f32(), 0.0);
        assert!([f32::NAN, f32::NEG_INFINITY].iter().all(|&x| round_block(format, &[1.0, x]).0.is_nan()));
    }
}
