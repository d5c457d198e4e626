//! RoPE's frequencies, and the ways of stretching them over a longer context: as llama.cpp reads them from GGUF,
//! and as transformers reads them from `config.json`.

use std::f64::consts::TAU;

use super::names::{self, Name};
use super::settings::invalid;
use super::{Layers, Settings};
use crate::error::Result;
use crate::file::Layout;
use crate::graph::{Pairs, Rope};

const DEFAULT_BASE: f64 = 10_000.0;
const OTHER_SCALING: &str = "a RoPE scaling other than linear, llama3 or yarn";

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

pub(super) fn read(settings: &Settings, layers: &mut Layers, head_size: usize, pairs: Pairs) -> Result<Rope> {
    let (spectrum, magnitude) = match settings.layout() {
        Layout::Gguf => from_gguf(settings, head_size)?,
        Layout::Transformers => from_config(settings, head_size)?,
    };
    let Spectrum { base, rotated, .. } = spectrum;
    if !(2..=head_size).contains(&rotated) || !rotated.is_multiple_of(2) {
        return Err(invalid(format_args!("RoPE cannot rotate {rotated} elements of a head of {head_size}")));
    }
    if base <= 1.0 {
        return Err(invalid(format_args!("RoPE's base is {base}, and must be above 1")));
    }
    let frequencies = spectrum.pairs().map(|(frequency, scale)| frequency * scale).collect();
    let divisors = layers.optional_vector(names::ROPE_DIVISORS, "weight", rotated / 2)?;
    Ok(Rope { frequencies, divisors, magnitude: magnitude as f32, pairs, beyond: None })
}

fn from_gguf(settings: &Settings, head_size: usize) -> Result<(Spectrum, f64)> {
    const KIND: Name = Name("*.rope.scaling.type", "");
    let number = |key| settings.nonzero(Name(key, ""));
    let factor = number("*.rope.scaling.factor")?.or(number("*.rope.scale_linear")?).unwrap_or(1.0);
    let (factor, blend, magnitude) = match settings.text(KIND)? {
        Some("none") => (1.0, Blend::Linear, 1.0),
        Some("linear") | None => (factor, Blend::Linear, 1.0),
        Some("yarn") => {
            let original = number("*.rope.scaling.original_context_length")?.unwrap_or(settings.context()? as f64);
            (factor, Blend::Yarn { original, slow: 1.0, fast: 32.0, truncate: true }, yarn_magnitude(factor, 1.0))
        }
        Some(_) => return Err(settings.unsupported(KIND, OTHER_SCALING)),
    };
    let base = settings.positive(Name("*.rope.freq_base", ""))?.unwrap_or(DEFAULT_BASE);
    let rotated = settings.size(Name("*.rope.dimension_count", ""))?.unwrap_or(head_size);
    Ok((Spectrum { base, rotated, factor, blend }, magnitude * number("*.rope.scaling.attn_factor")?.unwrap_or(1.0)))
}

fn from_config(settings: &Settings, head_size: usize) -> Result<(Spectrum, f64)> {
    /// A parameter's name: under its older key, its newer one, or at the top level, whichever the model has first.
    macro_rules! parameter {
        ($($key:literal),+) => {{
            let places = [$(concat!("rope_scaling.", $key),)+ $(concat!("rope_parameters.", $key),)+ $($key),+];
            let places = places.map(|place| Name("", place));
            places.into_iter().find(|&place| settings.get(place).is_some()).unwrap_or(places[0])
        }};
    }
    let required = |name| settings.required(name, Settings::positive);
    let original = || match settings.positive(parameter!("original_max_position_embeddings"))? {
        Some(original) => Ok(original),
        None => settings.context().map(|context| context as f64),
    };
    let (kind, factor) = (parameter!("rope_type", "type"), parameter!("factor"));
    let (factor, blend, magnitude) = match settings.text(kind)? {
        Some("default") | None => (1.0, Blend::Linear, 1.0),
        Some("linear") => (required(factor)?, Blend::Linear, 1.0),
        Some("llama3") => {
            let (slow, fast) = (required(parameter!("low_freq_factor"))?, required(parameter!("high_freq_factor"))?);
            (required(factor)?, Blend::Llama3 { original: original()?, slow, fast }, 1.0)
        }
        Some("yarn") => {
            let original = original()?;
            let factor = settings.positive(factor)?.unwrap_or(settings.context()? as f64 / original);
            let slow = settings.nonzero(parameter!("beta_slow"))?.unwrap_or(1.0);
            let fast = settings.nonzero(parameter!("beta_fast"))?.unwrap_or(32.0);
            let truncate = settings.flag(parameter!("truncate"))?.unwrap_or(true);
            let strengths =
                settings.nonzero(parameter!("mscale"))?.zip(settings.nonzero(parameter!("mscale_all_dim"))?);
            let (above, below) = strengths.unwrap_or((1.0, 0.0));
            let suggested = yarn_magnitude(factor, above) / yarn_magnitude(factor, below);
            let magnitude = settings.positive(parameter!("attention_factor"))?.unwrap_or(suggested);
            (factor, Blend::Yarn { original, slow, fast, truncate }, magnitude)
        }
        Some(_) => return Err(settings.unsupported(kind, OTHER_SCALING)),
    };
    let base = settings.positive(parameter!("rope_theta"))?.unwrap_or(DEFAULT_BASE);
    let share = settings.positive(parameter!("partial_rotary_factor"))?.unwrap_or(1.0);
    Ok((Spectrum { base, rotated: (head_size as f64 * share) as usize, factor, blend }, magnitude))
}
