//! Qwen2 and Qwen2.5, and Qwen3 (Yang et al., 2025), which norms its heads and may have experts.

use super::layers::{Attend, FEED_FORWARD, ROUTER, Stream, Sum};
use super::names::{ACTIVATION, ATTENTION_NORM, FEED_FORWARD_NORM, HIDDEN, Name};
use super::rope::{self, Scope};
use super::{Family, Layers, Settings};
use crate::error::Result;
use crate::graph::{Activation, Graph, Pairs};

pub(super) const FAMILY: Family = Family {
    gguf: &["qwen2", "qwen3", "qwen3moe"],
    transformers: &["qwen2", "qwen3", "qwen3_moe"],
    defaults: r#"{"norm_topk_prob": false}"#,
    build,
};

pub(super) const NORMALISE: Name = Name("", "norm_topk_prob");

fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    settings.refuse(Name("", "use_sliding_window"), "a sliding window")?;
    let heads = settings.heads()?;
    let rope = rope::read(&mut layers, Scope::All, heads.size, Pairs::Halves)?;
    let attend = Attend { head_norms: settings.architecture != "qwen2", ..Attend::new(heads, &rope) };
    let sum = Sum { normalise: settings.flag(NORMALISE)?.unwrap_or(true), shared: false };

    let x = layers.embed(1.0)?;
    for layer in 0..settings.layers()? {
        layers.layer = layer;
        let input = layers.normed(x, ATTENTION_NORM)?;
        let branch = layers.attention(input, attend)?;
        layers.add(x, branch);
        feed_forward(settings, &mut layers, x, sum)?;
    }
    layers.head(x, None)
}

/// The second half of a layer: experts if it has a router, as a model may keep some layers dense.
pub(super) fn feed_forward(settings: &Settings, layers: &mut Layers, x: Stream, sum: Sum) -> Result<()> {
    let activation = settings.activation(ACTIVATION, Activation::Silu)?;
    let input = layers.normed(x, FEED_FORWARD_NORM)?;
    if layers.has(ROUTER, ".weight") {
        return layers.mixture(x, input, activation, sum);
    }
    let branch = layers.gated(input, FEED_FORWARD, settings.width(HIDDEN)?, activation)?;
    layers.add(x, branch);
    Ok(())
}
