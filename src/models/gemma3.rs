//! Gemma 3 (Gemma Team, 2025): norms before and after each block, and a sliding window in five layers of six.

use super::layers::{Attend, FEED_FORWARD, Stream};
use super::names::{ACTIVATION, ATTENTION_NORM, HIDDEN, LOGIT_CAP, Name, WIDTH, WINDOW, WINDOW_PATTERN};
use super::rope::{self, Scope};
use super::{Family, Layers, Settings};
use crate::error::Result;
use crate::graph::{Activation, Graph, Heads, Pairs};

pub(super) const FAMILY: Family = Family {
    gguf: &["gemma3"],
    transformers: &["gemma3", "gemma3_text"],
    defaults: r#"{
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "max_position_embeddings": 131072,
        "sliding_window": 4096, "rope_theta": 1e6, "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh"
    }"#,
    build,
};

pub(super) const BIDIRECTIONAL: Name = Name("", "use_bidirectional_attention");
const AFTER_ATTENTION: Name = Name("#post_attention_norm", "#post_attention_layernorm");
pub(super) const BEFORE_FEED_FORWARD: Name = Name("#ffn_norm", "#pre_feedforward_layernorm");
pub(super) const AFTER_FEED_FORWARD: Name = Name("#post_ffw_norm", "#post_feedforward_layernorm");
/// GGUF has no key for the scale of scores, so the one model with another is known by its layers.
const LAYERS_OF_27B: usize = 62;

fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    settings.refuse(BIDIRECTIONAL, "attention that is not causal")?;
    settings.refuse(Name("", "attn_logit_softcapping"), "a cap on attention scores")?;
    layers.centred = true;
    let (heads, width, count) = (settings.heads()?, settings.width(WIDTH)?, settings.layers()?);
    let (hidden, activation) = (settings.width(HIDDEN)?, settings.activation(ACTIVATION, Activation::Gelu)?);
    let usual = if count == LAYERS_OF_27B { (width / heads.heads).max(1) } else { heads.size };
    let scale = settings.positive(Name("", "query_pre_attn_scalar"))?.unwrap_or(usual as f64).sqrt().recip() as f32;
    let full_rope = rope::read(&mut layers, Scope::Full, heads.size, Pairs::Halves)?;
    let sliding_rope = rope::read(&mut layers, Scope::Sliding, heads.size, Pairs::Halves)?;
    let full = Attend { scale, head_norms: true, ..Attend::new(heads, &full_rope) };
    let sliding = Attend { heads: Heads { window: settings.window()?, ..heads }, rope: &sliding_rope, ..full };

    let x = layers.embed((width as f32).sqrt())?;
    for layer in 0..count {
        layers.layer = layer;
        let is_full =
            settings.count(WINDOW)?.is_none() || settings.is_full(layer, WINDOW_PATTERN, "sliding_attention", 6)?;
        attention(&mut layers, x, if is_full { full } else { sliding })?;
        let input = layers.normed(x, BEFORE_FEED_FORWARD)?;
        let branch = layers.gated(input, FEED_FORWARD, hidden, activation)?;
        let value = layers.project(branch);
        layers.add_normed(x, value, AFTER_FEED_FORWARD, None)?;
    }
    layers.head(x, settings.nonzero(LOGIT_CAP)?.map(|cap| cap as f32))
}

/// `x += norm(attention(norm(x)))`.
pub(super) fn attention(layers: &mut Layers, x: Stream, attend: Attend) -> Result<()> {
    let input = layers.normed(x, ATTENTION_NORM)?;
    let branch = layers.attention(input, attend)?;
    let value = layers.project(branch);
    layers.add_normed(x, value, AFTER_ATTENTION, None)
}
