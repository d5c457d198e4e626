//! Phi-3 (Abdin et al., 2024) and Phi-4: Llama with fused matrices and LongRoPE.

use super::layers::{Attend, FEED_FORWARD, FeedForward};
use super::names::Name;
use super::rope::{self, Scope};
use super::{Family, Layers, Settings, llama};
use crate::error::Result;
use crate::graph::{Graph, Heads, Pairs};

pub(super) const FAMILY: Family =
    Family { gguf: &["phi3"], transformers: &["phi3"], defaults: r#"{"rms_norm_eps": 1e-5}"#, build };

const FUSED: FeedForward = FeedForward { gate: None, up: Name("#ffn_up", "#mlp.gate_up_proj"), ..FEED_FORWARD };

fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    // llama.cpp ignores the window, because converters have written wrong ones.
    let window = if settings.is_gguf() { None } else { settings.window()? };
    let heads = Heads { window, ..settings.heads()? };
    let rope = rope::read(&mut layers, Scope::All, heads.size, Pairs::Halves)?;
    llama::decoder(settings, layers, Attend::new(heads, &rope), FUSED)
}
