//! How byte-level vocabularies cut text into words, by the name that a GGUF file gives in `tokenizer.ggml.pre`.
//!
//! The patterns are those of each model's tokenizer.json, and the names are llama.cpp's. The `tokenizers` crate runs
//! the common patterns without a regex engine when they are spelled exactly as here.

use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pipeline::PreTokenizer;
use tokenizers::pre_tokenizers::{Digits, Sequence, Split, SplitPattern};

use super::vocabulary::damaged;
use crate::{Error, Result};

/// One way to cut text.
pub(super) struct Splits {
    names: &'static [&'static str],
    /// Each pattern cuts the pieces that the one before it left.
    patterns: &'static [&'static str],
    /// Tiktoken's rule, that a word in the vocabulary is one token whatever the merges say.
    pub whole_words: bool,
    /// Whether sequences start with BOS, when the file does not say.
    pub bos: bool,
}

const TABLE: &[Splits] = &[
    Splits::new(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
    Splits::new(&["gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "mellum", "trillion", "exaone4"], &[GPT2]),
    Splits::new(&["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"], &[DIGIT, GPT2]),
    Splits::tiktoken(&["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"], &[CL100K]),
    Splits::tiktoken(&["tekken", "pixtral"], &[TEKKEN]),
    Splits::new(&["dbrx", "smaug-bpe"], &[CL100K]),
    Splits::new(&["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan"], &[QWEN2]),
    Splits::new(&["qwen35"], &[QWEN35]),
    Splits::new(&["gpt-4o", "llama4"], &[O200K]),
    Splits::new(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
    Splits::new(&["deepseek-coder"], &[NEWLINE, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
    Splits::new(&["deepseek-llm"], &[NEWLINE, DEEPSEEK_WORD, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, r"\p{N}+"]),
    Splits::new(
        &["deepseek-v3"],
        &[r"\p{N}{1,3}", "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+", DEEPSEEK3],
    ),
    Splits::new(&["poro-chat", "bloom", "gpt3-finnish"], &[BLOOM]),
    Splits::new(&["viking"], &[BLOOM, DIGIT]),
];

const DIGIT: &str = r"\p{N}";
const NEWLINE: &str = r"[\r\n]";
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const CL100K: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK3: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"##,
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
);
const DEEPSEEK_CJK: &str = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+";
const DEEPSEEK_PUNCTUATION: &str = r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+";
/// The letters that had case when the model was made.
const DEEPSEEK_WORD: &str = concat!(
    r"\s?[",
    r"A-Za-z\x{b5}\x{c0}-\x{d6}\x{d8}-\x{f6}\x{f8}-\x{1ba}\x{1bc}-\x{1bf}\x{1c4}-\x{293}\x{295}-\x{2af}",
    r"\x{370}-\x{373}\x{376}\x{377}\x{37b}-\x{37d}\x{37f}\x{386}\x{388}-\x{38a}\x{38c}\x{38e}-\x{3a1}",
    r"\x{3a3}-\x{3f5}\x{3f7}-\x{481}\x{48a}-\x{52f}\x{531}-\x{556}\x{10a0}-\x{10c5}\x{13a0}-\x{13f5}",
    r"\x{13f8}-\x{13fd}\x{1c90}-\x{1cba}\x{1cbd}-\x{1cbf}\x{1d00}-\x{1d2b}\x{1d6b}-\x{1d77}\x{1d79}-\x{1d9a}",
    r"\x{1e00}-\x{1f15}\x{1f18}-\x{1f1d}\x{1f20}-\x{1f45}\x{1f48}-\x{1f4d}\x{1f50}-\x{1f57}\x{1f59}\x{1f5b}",
    r"\x{1f5d}\x{1f5f}-\x{1f7d}\x{1f80}-\x{1fb4}\x{1fb6}-\x{1fbc}\x{1fbe}\x{1fc2}-\x{1fc4}\x{1fc6}-\x{1fcc}",
    r"\x{1fd0}-\x{1fd3}\x{1fd6}-\x{1fdb}\x{1fe0}-\x{1fec}\x{1ff2}-\x{1ff4}\x{1ff6}-\x{1ffc}\x{2102}\x{2107}",
    r"\x{210a}-\x{2113}\x{2115}\x{2119}-\x{211d}\x{2124}\x{2126}\x{2128}\x{212a}-\x{212d}\x{212f}-\x{2134}\x{2139}",
    r"\x{213c}-\x{213f}\x{2145}-\x{2149}\x{214e}\x{2183}\x{2184}\x{2c00}-\x{2c7b}\x{2c7e}-\x{2ce4}",
    r"\x{2ceb}-\x{2cee}\x{2cf2}\x{2cf3}\x{a640}-\x{a66d}\x{a680}-\x{a69b}\x{a722}-\x{a76f}\x{a771}-\x{a787}",
    r"\x{a78b}-\x{a78e}\x{ab70}-\x{abbf}\x{fb00}-\x{fb06}\x{fb13}-\x{fb17}\x{ff21}-\x{ff3a}\x{ff41}-\x{ff5a}",
    r"\x{10400}-\x{1044f}\x{104b0}-\x{104d3}\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}",
    r"\x{118a0}-\x{118df}\x{1e900}-\x{1e943}",
    "]+",
);

impl Splits {
    const fn new(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self { names, patterns, whole_words: false, bos: false }
    }

    const fn tiktoken(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self { names, patterns, whole_words: true, bos: true }
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        TABLE.iter().flat_map(|splits| splits.names).copied()
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        TABLE.iter().find(|splits| splits.names.contains(&name)).ok_or_else(|| {
            let supported = Self::names().collect::<Vec<_>>().join(", ");
            Error::Unsupported(format!("the pre-tokenizer {name:?} is not supported\n  these are: {supported}"))
        })
    }

    pub fn pre_tokenizer(&self) -> Result<PreTokenizer> {
        let steps = self.patterns.iter().map(|&pattern| match pattern {
            DIGIT => Ok(PreTokenizer::Digits(Digits::new(true))),
            _ => Split::new(SplitPattern::Regex(pattern.into()), Isolated, false).map(PreTokenizer::Split),
        });
        Ok(PreTokenizer::Sequence(Sequence::new(steps.collect::<Result<_, _>>().map_err(damaged)?)))
    }
}
