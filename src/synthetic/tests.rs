use super::*;
use crate::quant::Format;

fn formats(recipe: &str, suffix: &str) -> Vec<Format> {
    tensors(recipe).filter(|tensor| tensor.name.ends_with(suffix)).map(|tensor| tensor.format).collect()
}

fn tensors(recipe: &str) -> impl Iterator<Item = crate::file::Tensor> {
    let Synthetic { shape, mix, .. } = recipe.parse().unwrap();
    tensors::list(&shape, mix).into_iter().map(|filled| filled.tensor)
}

#[test]
fn named_shapes_are_sound_and_hybrids_as_large_as_the_published_text_models() {
    for &(name, shape) in Shape::NAMED {
        assert_eq!(Synthetic::new(shape, Mix::Q4_K_M).contents().err().map(|error| error.to_string()), None, "{name}");
    }
    let millions = |recipe| tensors(recipe).map(|tensor| (tensor.rows * tensor.cols) as u64).sum::<u64>() / 1_000_000;
    assert_eq!(["qwen35-0.8b", "qwen35-9b", "qwen35moe-35b"].map(millions), [752, 8953, 34_660]);
}

#[test]
fn mixes_choose_as_llama_quantize_does() {
    // What llama-quantize makes of SmolLM2, where only the down matrices have rows of whole 256s.
    let favoured = [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29];
    let by_layer =
        |high, low| (0..30).map(|layer| if favoured.contains(&layer) { high } else { low }).collect::<Vec<_>>();
    assert_eq!(formats("llama-135m:Q4_K_M", "ffn_down.weight"), by_layer(Format::Q6_K, Format::Q4_K));
    assert_eq!(formats("llama-135m:Q4_K_M", "attn_v.weight"), by_layer(Format::Q8_0, Format::Q5_0));
    assert_eq!(formats("llama-135m:q4_0", "token_embd.weight"), [Format::Q8_0]);
    assert_eq!(formats("llama-7b:Q4_0", "token_embd.weight"), [Format::Q4_0]);
    assert_eq!(formats("llama-7b:Q4_0", "output.weight").last(), Some(&Format::Q6_K));
}

#[test]
fn unknown_names_and_impossible_shapes_are_errors() {
    assert!("llama-8b".parse::<Synthetic>().unwrap_err().to_string().contains("llama-7b, llama-13b"));
    assert!("tiny:Q9".parse::<Synthetic>().unwrap_err().to_string().contains("Q4_0, Q4_K_M, F32"));
    let tiny = Shape::TINY;
    for shape in [
        Shape { layers: usize::MAX, ..tiny },
        Shape { layers: 0, ..tiny },
        Shape { embed: 0, ..tiny },
        Shape { kv_heads: 3, ..tiny },
        Shape { vocabulary: 0, ..tiny },
        Shape { rope_size: Some(3), ..tiny },
        Shape { hybrid: Some(Hybrid { key_heads: 0, value_heads: 4, experts: 0, used: 0 }), ..tiny },
        Shape { hybrid: Some(Hybrid { key_heads: 2, value_heads: 4, experts: 4, used: 5 }), ..tiny },
        Shape { hybrid: Some(Hybrid { key_heads: 2, value_heads: 4, experts: usize::MAX, used: 2 }), ..tiny },
    ] {
        assert!(Synthetic::new(shape, Mix::Q4_0).model().is_err(), "{shape:?}");
    }
}

/// Recorded logits stand on these bytes.
#[test]
fn a_recipe_always_gives_the_same_file() {
    let fingerprint = |seed| {
        let shape = Shape { biases: true, rope_scaling: Scaling::Llama3 { factor: 8.0, original: 64 }, ..Shape::TINY };
        let mut bytes = Vec::new();
        Synthetic { shape, mix: Mix::Q4_K_M, seed }.write(&mut bytes).unwrap();
        bytes.iter().fold(0, |hash, &byte| crate::step::mix(hash ^ u32::from(byte)))
    };
    assert_eq!(fingerprint(0), 3_684_407_318);
    assert_ne!(fingerprint(1), fingerprint(0));
}
