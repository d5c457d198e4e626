//! The sizes of a model, and the formats of its matrices.

use std::str::FromStr;

use crate::error::{Error, Result};
use crate::quant::{Format, GROUP};

/// The sizes and settings of a model of the `llama` family, or of a Qwen3.5 hybrid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// Transformer layers.
    pub layers: usize,
    /// The width of the residual stream: a multiple of 4.
    pub embed: usize,
    /// The width of the feed-forward layers, or of each expert: a multiple of 4.
    pub ff: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a head: a multiple of 8, up to 256.
    pub head_size: usize,
    /// Tokens. It takes 259 to spell any text.
    pub vocabulary: usize,
    /// The context that the model claims to be trained for.
    pub context: usize,
    /// Whether the embeddings also give the logits.
    pub tied: bool,
    /// Whether every layer's matrices have biases.
    pub biases: bool,
    /// The base of RoPE's frequencies.
    pub rope_base: f32,
    /// Elements of a head that rotate; `None` for all, which is the only `llama` that llama.cpp loads.
    pub rope_size: Option<usize>,
    /// How RoPE is stretched.
    pub rope_scaling: Scaling,
    /// Makes it a Qwen3.5, which has no biases.
    pub hybrid: Option<Hybrid>,
}

/// What a Qwen3.5 adds to a shape. Three layers in four are gated delta-nets, with heads of 128 elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hybrid {
    /// A delta-net's heads of queries and keys.
    pub key_heads: usize,
    /// Its heads of values: a multiple of `key_heads`.
    pub value_heads: usize,
    /// Experts in a layer, besides the shared one; 0 in a dense model.
    pub experts: usize,
    /// Experts that a token takes.
    pub used: usize,
}

impl Hybrid {
    pub(super) const HEAD_SIZE: usize = 128;
    /// The last of so many layers has attention.
    pub(super) const PERIOD: usize = 4;
}

/// A way to stretch RoPE over a longer context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// No scaling.
    None,
    /// Every frequency is divided.
    Linear {
        /// By how much.
        factor: f32,
    },
    /// Llama 3's scaling, stored as a tensor of divisors.
    Llama3 {
        /// What the lowest frequencies are divided by.
        factor: f32,
        /// The context before stretching.
        original: usize,
    },
    /// YaRN.
    Yarn {
        /// What the lowest frequencies are divided by.
        factor: f32,
        /// The context before stretching.
        original: usize,
    },
}

impl Shape {
    /// A model of about a million weights, for tests.
    pub const TINY: Self = Self::llama([2, 256, 512, 4, 2, 64, 512, 8192], false);

    /// The shapes that have names: those of SmolLM2 135M, Llama 3.2, Llama 2 and Qwen3.5. `qwen35moe-8b` is a fifth
    /// of the layers of `qwen35moe-35b`, and the small ones are made up, for slow devices.
    pub const NAMED: &[(&str, Self)] = &[
        ("tiny", Self::TINY),
        ("llama-135m", Self::llama([30, 576, 1536, 9, 3, 64, 49_152, 8192], true)),
        ("llama-1b", Self::llama([16, 2048, 8192, 32, 8, 64, 128_256, 131_072], true)),
        ("llama-3b", Self::llama([28, 3072, 8192, 24, 8, 128, 128_256, 131_072], true)),
        ("llama-7b", Self::llama([32, 4096, 11_008, 32, 32, 128, 32_000, 4096], false)),
        ("llama-13b", Self::llama([40, 5120, 13_824, 40, 40, 128, 32_000, 4096], false)),
        ("qwen35-small", Self::qwen35([8, 768, 2560, 4, 1, 32_000], [4, 8, 0, 0], true)),
        ("qwen35-0.8b", Self::qwen35([24, 1024, 3584, 8, 2, 248_320], [16, 16, 0, 0], true)),
        ("qwen35-9b", Self::qwen35([32, 4096, 12_288, 16, 4, 248_320], [16, 32, 0, 0], false)),
        ("qwen35moe-small", Self::qwen35([8, 768, 256, 4, 1, 32_000], [4, 8, 64, 4], true)),
        ("qwen35moe-8b", Self::qwen35([8, 2048, 512, 16, 2, 248_320], [16, 32, 256, 8], false)),
        ("qwen35moe-35b", Self::qwen35([40, 2048, 512, 16, 2, 248_320], [16, 32, 256, 8], false)),
    ];

    const fn qwen35(sizes: [usize; 6], [key_heads, value_heads, experts, used]: [usize; 4], tied: bool) -> Self {
        let [layers, embed, ff, heads, kv_heads, vocabulary] = sizes;
        let plain = Self::llama([layers, embed, ff, heads, kv_heads, 256, vocabulary, 262_144], tied);
        let hybrid = Some(Hybrid { key_heads, value_heads, experts, used });
        Self { rope_base: 1e7, rope_size: Some(64), hybrid, ..plain }
    }

    const fn llama(sizes: [usize; 8], tied: bool) -> Self {
        let [layers, embed, ff, heads, kv_heads, head_size, vocabulary, context] = sizes;
        let (biases, rope_base, rope_size, rope_scaling) = (false, 10_000.0, None, Scaling::None);
        Self {
            layers,
            embed,
            ff,
            heads,
            kv_heads,
            head_size,
            vocabulary,
            context,
            tied,
            biases,
            rope_base,
            rope_size,
            rope_scaling,
            hybrid: None,
        }
    }
}

impl FromStr for Shape {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        lookup("shape", name, Self::NAMED)
    }
}

/// Which format each matrix gets. Where rows are not whole blocks of it, a format with smaller blocks stands in.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// One format for all.
    Only(Format),
    /// llama-quantize's `Q4_0`: the logits' matrix is Q6_K.
    Q4_0,
    /// llama-quantize's `Q4_K_M`: Q4_K, with Q6_K for the logits and for half of the value and down matrices.
    Q4_K_M,
}

/// What decides a matrix's place in a mix.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Logits,
    /// The value or down matrix of this layer.
    Sensitive(usize),
    Other,
}

impl Mix {
    pub(super) fn format(self, part: Part, layers: usize, cols: usize) -> Format {
        let favoured = |layer| layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let wanted = match (self, part) {
            (Self::Only(format), _) => format,
            (_, Part::Logits) => Format::Q6_K,
            (Self::Q4_0, _) => Format::Q4_0,
            (Self::Q4_K_M, Part::Sensitive(layer)) if favoured(layer) => Format::Q6_K,
            (Self::Q4_K_M, _) => Format::Q4_K,
        };
        match wanted {
            _ if wanted.is_float() || cols.is_multiple_of(wanted.spec().block) => wanted,
            _ if !cols.is_multiple_of(GROUP) => Format::F16,
            Format::Q4_K => Format::Q5_0,
            Format::Q5_K => Format::Q5_1,
            Format::Q6_K => Format::Q8_0,
            _ => Format::Q4_0,
        }
    }

    /// GGUF's `general.file_type`.
    pub(super) fn file_type(self) -> usize {
        match self {
            Self::Only(Format::F32) => 0,
            Self::Only(Format::F16) => 1,
            Self::Only(Format::Q4_0) | Self::Q4_0 => 2,
            Self::Only(Format::Q4_1) => 3,
            Self::Only(Format::Q8_0) => 7,
            Self::Only(Format::Q5_0) => 8,
            Self::Only(Format::Q5_1) => 9,
            Self::Only(Format::Q2_K) => 10,
            Self::Only(Format::Q3_K) => 11,
            Self::Only(Format::Q4_K) => 14,
            Self::Q4_K_M => 15,
            Self::Only(Format::Q5_K) => 16,
            Self::Only(Format::Q6_K) => 18,
            Self::Only(Format::IQ2_XXS) => 19,
            Self::Only(Format::IQ2_XS) => 20,
            Self::Only(Format::IQ3_XXS) => 23,
            Self::Only(Format::IQ1_S) => 24,
            Self::Only(Format::IQ4_NL) => 25,
            Self::Only(Format::IQ3_S) => 26,
            Self::Only(Format::IQ2_S) => 29,
            Self::Only(Format::IQ4_XS) => 30,
            Self::Only(Format::IQ1_M) => 31,
            Self::Only(Format::BF16) => 32,
            Self::Only(Format::TQ1_0) => 36,
            Self::Only(Format::TQ2_0) => 37,
            Self::Only(Format::MXFP4) => 38,
            Self::Only(Format::NVFP4) => 39,
            Self::Only(Format::Q1_0) => 40,
        }
    }
}

impl FromStr for Mix {
    type Err = Error;

    /// `Q4_0` and `Q4_K_M` are llama-quantize's mixes; any other format's name is that format alone.
    fn from_str(name: &str) -> Result<Self> {
        let single = Format::ALL.iter().filter(|&&format| format != Format::Q4_0);
        let mut mixes = vec![("Q4_0", Self::Q4_0), ("Q4_K_M", Self::Q4_K_M)];
        mixes.extend(single.map(|&format| (format.name(), Self::Only(format))));
        lookup("format", name, &mixes)
    }
}

impl std::fmt::Display for Mix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Only(format) => format.name(),
            Self::Q4_0 => "Q4_0",
            Self::Q4_K_M => "Q4_K_M",
        })
    }
}

fn lookup<T: Copy>(what: &str, name: &str, table: &[(&str, T)]) -> Result<T> {
    table.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, found)| found).ok_or_else(|| {
        let names: Vec<&str> = table.iter().map(|&(known, _)| known).collect();
        Error::Invalid(format!("there is no synthetic {what} {name:?}\n  choose one of {}", names.join(", ")))
    })
}
