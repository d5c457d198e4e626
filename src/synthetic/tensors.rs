//! The tensors of a shape, and what each holds.

use super::shape::{Hybrid, Mix, Part, Scaling, Shape};
use crate::file::Tensor;
use crate::file::gguf::ALIGNMENT;
use crate::graph::TAPS;
use crate::models::rope::{Blend, Spectrum};
use crate::quant::Format;

pub(crate) struct Filled {
    pub tensor: Tensor,
    /// The experts whose matrices lie in its rows, or 1.
    pub stack: usize,
    pub fill: Fill,
}

impl Filled {
    pub(super) fn padded_size(&self) -> u64 {
        (self.tensor.rows as u64 * self.tensor.row_bytes()).next_multiple_of(ALIGNMENT)
    }
}

pub(crate) enum Fill {
    /// Random blocks with this deviation.
    Matrix(f32),
    /// Floats with this mean and deviation.
    Vector(f32, f32),
    Exactly(Vec<f32>),
}

/// The tensors in the file's order, with offsets from the start of its data.
pub(super) fn list(shape: &Shape, mix: Mix) -> Vec<Filled> {
    let Shape { layers, embed, vocabulary, tied, .. } = *shape;
    let mut list = List { shape, mix, layer: None, all: Vec::new() };
    list.matrix("token_embd", [1, vocabulary, embed], if tied { Part::Logits } else { Part::Other });
    if let Scaling::Llama3 { factor, original } = shape.rope_scaling {
        let (base, rotated) = (shape.rope_base.into(), shape.rope_size.unwrap_or(shape.head_size));
        let blend = Blend::Llama3 { original: original as f64, slow: 1.0, fast: 4.0 };
        let pairs = Spectrum { base, rotated, factor: factor.into(), blend }.pairs();
        let divisors = pairs.map(|(_, scale)| scale.recip() as f32).collect();
        list.floats("rope_freqs.weight", 1, rotated / 2, Fill::Exactly(divisors));
    }
    for layer in 0..layers {
        list.layer = Some(layer);
        list.norm("attn_norm", embed);
        list.norm(if shape.hybrid.is_some() { "post_attention_norm" } else { "ffn_norm" }, embed);
        let sensitive = Part::Sensitive(layer);
        match shape.hybrid {
            Some(hybrid) if !(layer + 1).is_multiple_of(Hybrid::PERIOD) => list.delta_net(hybrid, sensitive),
            _ => list.attention(sensitive),
        }
        match shape.hybrid {
            Some(Hybrid { experts: experts @ 1.., .. }) => list.experts(experts, sensitive),
            _ => list.feed_forward("", 1, sensitive),
        }
    }
    list.layer = None;
    list.norm("output_norm", embed);
    if !tied {
        list.push("output.weight", mix.format(Part::Logits, layers, embed), [1, vocabulary, embed], spread(3.0, embed));
    }
    list.all
}

/// Rows of `cols` that multiply a vector's size by `gain`.
fn spread(gain: f32, cols: usize) -> Fill {
    Fill::Matrix(gain / (cols as f32).sqrt())
}

struct List<'a> {
    shape: &'a Shape,
    mix: Mix,
    /// The layer that tensors are being added to.
    layer: Option<usize>,
    all: Vec<Filled>,
}

impl List<'_> {
    fn attention(&mut self, sensitive: Part) {
        let Shape { embed, heads, kv_heads, head_size, hybrid, .. } = *self.shape;
        let gates = if hybrid.is_some() { heads } else { 0 };
        self.matrix("attn_q", [1, (heads + gates) * head_size, embed], Part::Other);
        self.matrix("attn_k", [1, kv_heads * head_size, embed], Part::Other);
        self.matrix("attn_v", [1, kv_heads * head_size, embed], sensitive);
        self.matrix("attn_output", [1, embed, heads * head_size], Part::Other);
        if hybrid.is_some() {
            self.norm("attn_q_norm", head_size);
            self.norm("attn_k_norm", head_size);
        }
    }

    fn delta_net(&mut self, Hybrid { key_heads, value_heads, .. }: Hybrid, sensitive: Part) {
        let (embed, values) = (self.shape.embed, value_heads * Hybrid::HEAD_SIZE);
        let channels = 2 * key_heads * Hybrid::HEAD_SIZE + values;
        self.matrix("attn_qkv", [1, channels, embed], sensitive);
        self.matrix("attn_gate", [1, values, embed], Part::Other);
        self.matrix("ssm_alpha", [1, value_heads, embed], Part::Other);
        self.matrix("ssm_beta", [1, value_heads, embed], Part::Other);
        self.floats("ssm_conv1d.weight", channels, TAPS, spread(1.0, TAPS));
        // Memories last from a few tokens to some hundreds.
        self.floats("ssm_dt.bias", 1, value_heads, Fill::Vector(-2.0, 1.0));
        self.floats("ssm_a", 1, value_heads, Fill::Vector(-0.5, 0.25));
        self.norm("ssm_norm", Hybrid::HEAD_SIZE);
        self.matrix("ssm_out", [1, embed, values], Part::Other);
    }

    fn experts(&mut self, count: usize, sensitive: Part) {
        let embed = self.shape.embed;
        self.floats("ffn_gate_inp.weight", count, embed, spread(1.0, embed));
        self.feed_forward("_exps", count, sensitive);
        self.floats("ffn_gate_inp_shexp.weight", 1, embed, spread(1.0, embed));
        self.feed_forward("_shexp", 1, sensitive);
    }

    fn feed_forward(&mut self, suffix: &str, stack: usize, sensitive: Part) {
        let Shape { embed, ff, .. } = *self.shape;
        self.matrix(&format!("ffn_gate{suffix}"), [stack, ff, embed], Part::Other);
        self.matrix(&format!("ffn_up{suffix}"), [stack, ff, embed], Part::Other);
        self.matrix(&format!("ffn_down{suffix}"), [stack, embed, ff], sensitive);
    }

    fn matrix(&mut self, name: &str, sizes @ [_, rows, cols]: [usize; 3], part: Part) {
        let format = self.mix.format(part, self.shape.layers, cols);
        self.push(&format!("{name}.weight"), format, sizes, spread(1.0, cols));
        if self.shape.biases && self.shape.hybrid.is_none() && self.layer.is_some() {
            self.floats(&format!("{name}.bias"), 1, rows, Fill::Vector(0.0, 0.3));
        }
    }

    fn norm(&mut self, name: &str, size: usize) {
        self.floats(&format!("{name}.weight"), 1, size, Fill::Vector(1.0, 0.2));
    }

    fn floats(&mut self, name: &str, rows: usize, cols: usize, fill: Fill) {
        self.push(name, Format::F32, [1, rows, cols], fill);
    }

    fn push(&mut self, name: &str, format: Format, [stack, rows, cols]: [usize; 3], fill: Fill) {
        let name = self.layer.map_or_else(|| name.into(), |layer| format!("blk.{layer}.{name}"));
        let offset = self.all.last().map_or(0, |last| last.tensor.offset + last.padded_size());
        let tensor = Tensor { name, format, rows: stack * rows, cols, file: 0, offset };
        self.all.push(Filled { tensor, stack, fill });
    }
}
