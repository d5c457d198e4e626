//! RoPE's frequencies, and the ways of stretching them over a longer context: as llama.cpp reads them from GGUF,
//! and as transformers reads them from `config.json`.

use std::f64::consts::TAU;

use super::names::Name;
use super::settings::invalid;
use super::{Layers, Settings};
use crate::error::{Error, Result};
use crate::file::Layout;
use crate::graph::{Map, Pairs, Rope};

const DEFAULT_BASE: f64 = 10_000.0;
const OTHER_SCALING: &str = "a RoPE scaling other than linear, llama3, yarn, longrope or proportional";
const DIVISORS: Name = Name("rope_freqs.weight", "");
const SHORT_DIVISORS: Name = Name("rope_factors_short.weight", "");
const LONG_DIVISORS: Name = Name("rope_factors_long.weight", "");
/// The context that the model had before it was stretched.
pub(super) const ORIGINAL: Name = Name(
    "*.rope.scaling.original_context_length",
    "original_max_position_embeddings|rope_scaling.original_max_position_embeddings|\
     rope_parameters.original_max_position_embeddings",
);

/// Which layers a rope is for, in a family that gives those with a sliding window their own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    All,
    Full,
    Sliding,
}

/// How frequencies are lowered: each becomes a blend of itself and of itself divided by a factor.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Blend {
    /// All are divided.
    Linear,
    /// Pairs that turn fewer than `slow` times in the `original` context are divided, and those that turn more than
    /// `fast` times are kept. Between them the blend is linear in the turns.
    Llama3 { original: f64, slow: f64, fast: f64 },
    /// The same, but linear in the pair's index (Peng et al., 2023); `truncate` rounds the two ends outwards.
    Yarn { original: f64, slow: f64, fast: f64, truncate: bool },
}

/// Everything that decides the frequencies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spectrum {
    pub base: f64,
    /// Elements of a head that rotate.
    pub rotated: usize,
    pub factor: f64,
    pub blend: Blend,
}

impl Spectrum {
    /// Each pair's unscaled frequency, and what scaling multiplies it by.
    pub(crate) fn pairs(self) -> impl Iterator<Item = (f64, f64)> {
        let size = self.rotated as f64;
        (0..self.rotated / 2).map(move |pair| {
            let frequency = self.base.powf(-2.0 * pair as f64 / size);
            let divided = match self.blend {
                Blend::Linear => 1.0,
                Blend::Llama3 { original, slow, fast } => ramp(-frequency * original / TAU, -fast, -slow),
                Blend::Yarn { original, slow, fast, truncate } => {
                    let [low, high] = [fast, slow].map(|turns| size / 2.0 * (original / (turns * TAU)).log(self.base));
                    let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                    ramp(pair as f64, low.max(0.0), high.min(size - 1.0))
                }
            };
            (frequency, 1.0 - divided + divided / self.factor)
        })
    }
}

/// Rises from 0 at `low` to 1 at `high`.
fn ramp(at: f64, low: f64, high: f64) -> f64 {
    ((at - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
}

/// What YaRN multiplies queries and keys by.
fn yarn_magnitude(factor: f64, strength: f64) -> f64 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}

/// For attention that knows no positions.
pub(super) fn none() -> Rope {
    Rope { frequencies: Vec::new(), divisors: None, magnitude: 1.0, pairs: Pairs::Halves, beyond: None }
}

pub(super) fn read(layers: &mut Layers, scope: Scope, head_size: usize, pairs: Pairs) -> Result<Rope> {
    let rope = match layers.settings.layout() {
        Layout::Gguf => from_gguf(layers, scope, head_size)?,
        Layout::Transformers => from_config(&layers.settings, scope, head_size)?,
    };
    let beyond = rope.beyond.map(|(short, long)| (short, Box::new(Rope { pairs, ..*long })));
    Ok(Rope { pairs, beyond, ..rope })
}

fn rope(spectrum: Spectrum, magnitude: f64, head_size: usize) -> Result<Rope> {
    let Spectrum { base, rotated, .. } = spectrum;
    if !(2..=head_size).contains(&rotated) || !rotated.is_multiple_of(2) {
        return Err(invalid(format_args!("RoPE cannot rotate {rotated} elements of a head of {head_size}")));
    }
    if base <= 1.0 {
        return Err(invalid(format_args!("RoPE's base is {base}, and must be above 1")));
    }
    let frequencies = spectrum.pairs().map(|(frequency, scale)| frequency * scale).collect();
    Ok(Rope { frequencies, magnitude: magnitude as f32, ..none() })
}

pub(super) fn original_context(settings: &Settings, name: Name) -> Result<f64> {
    settings.nonzero(name)?.map_or_else(|| Ok(settings.context()? as f64), Ok)
}

/// The sections of a multi-section RoPE need no reading: in text they all have the same position.
fn from_gguf(layers: &mut Layers, scope: Scope, head_size: usize) -> Result<Rope> {
    const KIND: Name = Name("*.rope.scaling.type", "");
    let settings = layers.settings;
    let number = |key| settings.nonzero(Name(key, ""));
    let factor = number("*.rope.scaling.factor")?.or(number("*.rope.scale_linear")?).unwrap_or(1.0);
    let (factor, blend, magnitude) = match settings.text(KIND)? {
        Some("none") => (1.0, Blend::Linear, 1.0),
        Some("linear") | None if scope == Scope::Sliding => (1.0, Blend::Linear, 1.0),
        Some("linear") | None => (factor, Blend::Linear, 1.0),
        Some("longrope") if layers.has(LONG_DIVISORS, "") => (factor, Blend::Linear, 1.0),
        Some("yarn") if scope == Scope::All => {
            // llama.cpp reads these for one architecture only.
            let tuned = |key| if settings.architecture == "mistral3" { number(key) } else { Ok(None) };
            let slow = tuned("*.rope.scaling.yarn_beta_slow")?.unwrap_or(1.0);
            let fast = tuned("*.rope.scaling.yarn_beta_fast")?.unwrap_or(32.0);
            let below = yarn_magnitude(factor, tuned("*.rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0));
            let original = original_context(&settings, ORIGINAL)?;
            (factor, Blend::Yarn { original, slow, fast, truncate: true }, yarn_magnitude(factor, 1.0) / below)
        }
        Some(_) => return Err(settings.unsupported(KIND, "a RoPE scaling that does not go with its other settings")),
    };
    let (base, rotated) = match scope {
        Scope::Sliding => ("*.rope.freq_base_swa", "*.rope.dimension_count_swa|*.rope.dimension_count"),
        Scope::All | Scope::Full => ("*.rope.freq_base", "*.rope.dimension_count"),
    };
    let base = settings.positive(Name(base, ""))?.unwrap_or(DEFAULT_BASE);
    let rotated = settings.size(Name(rotated, ""))?.unwrap_or(head_size);
    let magnitude = magnitude * number("*.rope.scaling.attn_factor")?.unwrap_or(1.0);
    let plain = rope(Spectrum { base, rotated, factor, blend }, magnitude, head_size)?;
    let (long, divided) = (layers.has(LONG_DIVISORS, ""), layers.has(DIVISORS, ""));
    let mut divide = |name| Ok(Rope { divisors: Some(layers.vector(name, rotated / 2, Map::Same)?), ..plain.clone() });
    match scope {
        Scope::All if long => {
            let beyond = Some((original_context(&settings, ORIGINAL)? as usize, Box::new(divide(LONG_DIVISORS)?)));
            Ok(Rope { beyond, ..divide(SHORT_DIVISORS)? })
        }
        Scope::All | Scope::Full if divided => divide(DIVISORS),
        _ => Ok(plain),
    }
}

fn from_config(settings: &Settings, scope: Scope, head_size: usize) -> Result<Rope> {
    // Where a parameter may be: under its older key, its newer one, or at the top level.
    let places = |key: &str| match (scope, key) {
        (Scope::All, _) => format!("rope_scaling.{key}|rope_parameters.{key}|{key}"),
        (Scope::Full, _) => format!("rope_scaling.{key}|rope_parameters.full_attention.{key}|{key}"),
        (Scope::Sliding, "rope_theta") => format!("rope_parameters.sliding_attention.{key}|rope_local_base_freq"),
        (Scope::Sliding, _) => format!("rope_parameters.sliding_attention.{key}"),
    };
    let optional = |key| settings.positive(Name("", &places(key)));
    let nonzero = |key| settings.nonzero(Name("", &places(key)));
    let required = |key| settings.required(Name("", &places(key)), Settings::positive);
    let original = || {
        original_context(settings, Name("", &format!("{}|{}", ORIGINAL.1, places("original_max_position_embeddings"))))
    };
    let stretch = || Ok::<_, Error>(optional("factor")?.unwrap_or(settings.context()? as f64 / original()?));

    let (base, share) =
        (optional("rope_theta")?.unwrap_or(DEFAULT_BASE), optional("partial_rotary_factor")?.unwrap_or(1.0));
    let plain = Spectrum { base, rotated: (head_size as f64 * share) as usize, factor: 1.0, blend: Blend::Linear };
    let kind = format!("{}|{}", places("rope_type"), places("type"));
    match (settings.text(Name("", &kind))?, settings.architecture) {
        (Some("default") | None, _) => rope(plain, 1.0, head_size),
        (Some("linear"), _) => rope(Spectrum { factor: required("factor")?, ..plain }, 1.0, head_size),
        (Some("llama3"), _) => {
            let (slow, fast) = (required("low_freq_factor")?, required("high_freq_factor")?);
            let blend = Blend::Llama3 { original: original()?, slow, fast };
            rope(Spectrum { factor: required("factor")?, blend, ..plain }, 1.0, head_size)
        }
        // The first Phi-3 checkpoints call LongRoPE by other names.
        (Some("longrope"), _) | (Some("su" | "yarn"), "phi3") => {
            let suggested = (1.0 + stretch()?.max(1.0).log(original()?.max(2.0))).sqrt();
            let plain = rope(plain, optional("attention_factor")?.unwrap_or(suggested), head_size)?;
            let [short, long] = ["short_factor", "long_factor"].map(|key| divided(settings, &plain, &places(key)));
            Ok(Rope { beyond: Some((original()? as usize, Box::new(long?))), ..short? })
        }
        (Some("yarn"), _) => {
            let (slow, fast) = (nonzero("beta_slow")?.unwrap_or(1.0), nonzero("beta_fast")?.unwrap_or(32.0));
            let truncate = settings.flag(Name("", &places("truncate")))?.unwrap_or(true);
            let (factor, blend) = (stretch()?, Blend::Yarn { original: original()?, slow, fast, truncate });
            let (above, below) = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?).unwrap_or((1.0, 0.0));
            let suggested = yarn_magnitude(factor, above) / yarn_magnitude(factor, below);
            rope(Spectrum { factor, blend, ..plain }, optional("attention_factor")?.unwrap_or(suggested), head_size)
        }
        // The spectrum is that of a whole head, and its slower pairs stand still.
        (Some("proportional"), _) => {
            let whole = Spectrum { rotated: head_size, factor: optional("factor")?.unwrap_or(1.0), ..plain };
            let mut rope = rope(whole, 1.0, head_size)?;
            rope.frequencies.iter_mut().skip(plain.rotated / 2).for_each(|frequency| *frequency = 0.0);
            Ok(rope)
        }
        (Some(_), _) => Err(settings.unsupported(Name("", &kind), OTHER_SCALING)),
    }
}

/// The rope with its frequencies divided by a list among the settings.
fn divided(settings: &Settings, rope: &Rope, key: &str) -> Result<Rope> {
    let (divisors, pairs) = (settings.required(Name("", key), Settings::numbers)?, rope.frequencies.len());
    let sound = divisors.len() == pairs && divisors.iter().all(|&divisor| divisor > 0.0);
    settings.allow(sound, Name("", key), &format!("RoPE factors other than {pairs} numbers above 0"))?;
    let frequencies = rope.frequencies.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect();
    Ok(Rope { frequencies, ..rope.clone() })
}
