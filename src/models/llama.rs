//! Llama (Touvron et al., 2023) and its descendants: Llama 2 and 3, Mistral, SmolLM2, TinyLlama.

use super::names::{ARCHITECTURE, EXPERTS, HIDDEN, LAYERS, TIED, WIDTH, WINDOW};
use super::{Layers, Settings, rope};
use crate::error::Result;
use crate::file::Layout;
use crate::graph::{Activation, Graph, Pairs};

pub(super) fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    settings.refuse(EXPERTS, "experts")?;
    if settings.architecture == "mistral" {
        let context = settings.context()? as f64;
        settings.allow(settings.nonzero(WINDOW)?.is_none_or(|window| window >= context), WINDOW, "a sliding window")?;
    }
    // Conversion to GGUF reorders the rows of queries and keys, so that the elements of a pair become neighbours.
    let (pairs, may_tie) = match settings.layout() {
        Layout::Gguf => (Pairs::Adjacent, true),
        Layout::Transformers => (Pairs::Halves, settings.flag(TIED)?.unwrap_or(false)),
    };
    let heads = settings.heads()?;
    let rope = rope::read(settings, &mut layers, heads.size, pairs)?;
    // transformers ignores this factor for Llama, and other engines obey it, so what the model wants is unknown.
    let agreed = settings.layout() == Layout::Gguf || 2 * rope.frequencies.len() == heads.size;
    settings.allow(agreed, ARCHITECTURE, "a partial_rotary_factor")?;
    let scale = 1.0 / (heads.size as f32).sqrt();
    let hidden = settings.width(HIDDEN)?;
    let activation = settings.activation()?.unwrap_or(Activation::Silu);

    let x = layers.embed(settings.width(WIDTH)?, settings.epsilon()?)?;
    for layer in 0..settings.required(LAYERS, Settings::size)? {
        layers.layer = layer;
        layers.attention(x, heads, &rope, scale)?;
        layers.feed_forward(x, hidden, activation)?;
    }
    layers.head(x, may_tie)
}
