//! Mistral (Jiang et al., 2023), which is Llama with a sliding window, and Ministral 3, whose queries grow with
//! their position.

use super::layers::{Attend, FEED_FORWARD};
use super::names::Name;
use super::{Family, Layers, Settings, llama, rope};
use crate::error::Result;
use crate::graph::{Graph, Heads};

pub(super) const FAMILY: Family =
    Family { gguf: &["mistral3"], transformers: &["mistral", "mistral3", "ministral3"], defaults: "{}", build };

const WARMTH: Name =
    Name("*.attention.temperature_scale", "rope_scaling.llama_4_scaling_beta|rope_parameters.llama_4_scaling_beta");

fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    settings.refuse(Name("", "layer_types"), "layers of several kinds")?;
    // llama.cpp gives this family no window.
    let window = if settings.is_gguf() { None } else { settings.window()? };
    let heads = Heads { window, ..settings.heads()? };
    let rope = llama::rope(&mut layers, heads.size)?;
    let period = (rope::original_context(settings, rope::ORIGINAL)? as usize).clamp(1, 1 << 31);
    let warmth = settings.nonzero(WARMTH)?.filter(|_| settings.architecture != "mistral");
    let warmth = warmth.map(|beta| (beta as f32, period));
    llama::decoder(settings, layers, Attend { warmth, ..Attend::new(heads, &rope) }, FEED_FORWARD)
}
