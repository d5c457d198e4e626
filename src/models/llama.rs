//! Llama (Touvron et al., 2023) and its descendants: Llama 2 and 3, SmolLM2, TinyLlama, and older Mistrals in GGUF.

use super::layers::{Attend, FEED_FORWARD, FeedForward};
use super::names::{ACTIVATION, ARCHITECTURE, ATTENTION_NORM, EXPERTS, FEED_FORWARD_NORM, HIDDEN};
use super::rope::{self, Scope};
use super::{Family, Layers, Settings};
use crate::error::Result;
use crate::graph::{Activation, Graph, Pairs, Rope};

pub(super) const FAMILY: Family = Family { gguf: &["llama"], transformers: &["llama"], defaults: "{}", build };

fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    let heads = settings.heads()?;
    let rope = rope(&mut layers, heads.size)?;
    decoder(settings, layers, Attend::new(heads, &rope), FEED_FORWARD)
}

pub(super) fn rope(layers: &mut Layers, head_size: usize) -> Result<Rope> {
    // Conversion to GGUF reorders the rows of queries and keys, so that the elements of a pair become neighbours.
    let gguf = layers.settings.is_gguf();
    let rope = rope::read(layers, Scope::All, head_size, if gguf { Pairs::Adjacent } else { Pairs::Halves })?;
    // transformers ignores this factor for Llama, and other engines obey it, so what the model wants is unknown.
    layers.settings.allow(gguf || 2 * rope.frequencies.len() == head_size, ARCHITECTURE, "a partial_rotary_factor")?;
    Ok(rope)
}

/// Layers that are all alike: attention and a gated feed-forward block, each after a norm.
pub(super) fn decoder(settings: &Settings, mut layers: Layers, attend: Attend, names: FeedForward) -> Result<Graph> {
    settings.refuse(EXPERTS, "experts")?;
    let (hidden, activation) = (settings.width(HIDDEN)?, settings.activation(ACTIVATION, Activation::Silu)?);

    let x = layers.embed(1.0)?;
    for layer in 0..settings.layers()? {
        layers.layer = layer;
        let input = layers.normed(x, ATTENTION_NORM)?;
        let branch = layers.attention(input, attend)?;
        layers.add(x, branch);
        let input = layers.normed(x, FEED_FORWARD_NORM)?;
        let branch = layers.gated(input, names, hidden, activation)?;
        layers.add(x, branch);
    }
    layers.head(x, None)
}
