//! The sizes of a model, and the formats of its matrices.

use std::str::FromStr;

use crate::error::{Error, Result};
use crate::quant::{Format, GROUP};

/// The sizes and settings of a model of the `llama` family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// Transformer layers.
    pub layers: usize,
    /// The width of the residual stream: a multiple of 4.
    pub embed: usize,
    /// The width of the feed-forward layers: a multiple of 4.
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
    /// Elements of a head that rotate; `None` for all, which is the only choice that llama.cpp loads.
    pub rope_size: Option<usize>,
    /// How RoPE is stretched.
    pub rope_scaling: Scaling,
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

    /// The shapes that have names: those of SmolLM2 135M, Llama 3.2 and Llama 2.
    pub const NAMED: &[(&str, Self)] = &[
        ("tiny", Self::TINY),
        ("llama-135m", Self::llama([30, 576, 1536, 9, 3, 64, 49_152, 8192], true)),
        ("llama-1b", Self::llama([16, 2048, 8192, 32, 8, 64, 128_256, 131_072], true)),
        ("llama-3b", Self::llama([28, 3072, 8192, 24, 8, 128, 128_256, 131_072], true)),
        ("llama-7b", Self::llama([32, 4096, 11_008, 32, 32, 128, 32_000, 4096], false)),
        ("llama-13b", Self::llama([40, 5120, 13_824, 40, 40, 128, 32_000, 4096], false)),
    ];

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
