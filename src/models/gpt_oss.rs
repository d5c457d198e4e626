//! gpt-oss (OpenAI, 2025): attention with sinks, a sliding window in every other layer, and experts with biases.

use super::layers::{Attend, Bank, Mixture, Projection, ROUTER};
use super::names::{ATTENTION_NORM, FEED_FORWARD_NORM, Name, WINDOW_PATTERN};
use super::rope::{self, Scope};
use super::{Family, Layers, Settings};
use crate::error::Result;
use crate::graph::{Activation, Graph, Heads, Pairs, View};
use crate::quant::GROUP;

pub(super) const FAMILY: Family = Family {
    gguf: &["gpt-oss"],
    transformers: &["gpt_oss"],
    defaults: r#"{"head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000}"#,
    build,
};

fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    settings.expect(Name("", "swiglu_limit"), 7.0, "another limit to its gates than 7")?;
    settings.expect(Name("", "swiglu_alpha"), 1.702, "another slope to its gates than 1.702")?;
    if let Some(base) = settings.positive(Name("*.rope.freq_base", ""))? {
        settings.expect(Name("*.rope.freq_base_swa", ""), base, "another RoPE in its sliding layers")?;
    }
    let (heads, mixture) = (settings.heads()?, Mixture::read(settings, Activation::ClampedSilu)?);
    let rope = rope::read(&mut layers, Scope::All, heads.size, Pairs::Halves)?;

    let x = layers.embed(1.0)?;
    for layer in 0..settings.layers()? {
        layers.layer = layer;
        let full = settings.is_full(layer, WINDOW_PATTERN, "sliding_attention", 2)?;
        let heads = Heads { window: settings.window()?.filter(|_| !full), ..heads };
        let input = layers.normed(x, ATTENTION_NORM)?;
        let branch = layers.attention(input, Attend { sinks: true, ..Attend::new(heads, &rope) })?;
        layers.add(x, branch);

        let input = layers.normed(x, FEED_FORWARD_NORM)?;
        let router = layers.sensitive(ROUTER, mixture.count, x.width)?;
        let logits = layers.linear(input, &[router]);
        let (route, bank) = (layers.route(logits, mixture), bank(&mut layers, mixture, x.width)?);
        layers.experts(input, route, (bank, mixture), Some(x))?;
    }
    layers.head(x, None)
}

/// In transformers, the rows of `gate` and `up` take turns.
fn bank(layers: &mut Layers, mixture: Mixture, width: usize) -> Result<Bank> {
    if layers.settings.is_gguf() {
        return layers.bank("", mixture, width, true);
    }
    let Mixture { count, hidden, .. } = mixture;
    let [gate, up] = stacked(layers, Name("", "#mlp.experts.gate_up_proj"), [count, 2 * hidden, width])?.split([1, 1]);
    Ok(Bank {
        gate: Some(gate),
        up,
        down: stacked(layers, Name("", "#mlp.experts.down_proj"), [count, width, hidden])?,
    })
}

/// One matrix of every expert: in MXFP4, or else as floats and transposed.
fn stacked(layers: &mut Layers, name: Name, [count, rows, cols]: [usize; 3]) -> Result<Projection> {
    let weight = if layers.has(name, "_blocks") && cols.is_multiple_of(GROUP) {
        let pairs = layers.bytes(name, "_blocks", count * rows, cols as u64 / 2)?;
        View::mxfp4(pairs, layers.bytes(name, "_scales", count * rows, (cols / GROUP) as u64)?)
    } else {
        View::transposed(layers.tensor(name, "", count * cols, rows)?, count)
    };
    Ok(Projection { weight, scale: None, bias: Some(layers.offsets(name, "_bias", count * rows)?) })
}
