//! Layers that carry a state in place of a cache: gated delta-net and Mamba-2.

use super::{Branch, Input, Layers, Projection, blend};
use crate::error::Result;
use crate::graph::{
    Activation, Blend, Columns, Conv, Gate, GroupNorm, Map, Matrix, Memories, Op, Recur, Rule, State, TAPS, ValueId,
    View,
};
use crate::models::names::Name;
use crate::models::settings::{MAX_SIZE, Settings, invalid};

const MAX_KEY_SIZE: usize = 256;

const HEADS: Name = Name("*.ssm.time_step_rank", "linear_num_value_heads|mamba_num_heads");
const KEY_HEADS: Name = Name("*.ssm.group_count", "linear_num_key_heads|mamba_n_groups|n_groups");
const KEY_SIZE: Name = Name("*.ssm.state_size", "linear_key_head_dim|ssm_state_size");
/// Of all heads together in GGUF, and of one in transformers.
const VALUES: Name = Name("*.ssm.inner_size", "linear_value_head_dim|mamba_head_dim");
const KERNEL: Name = Name("*.ssm.conv_kernel", "linear_conv_kernel_dim|mamba_d_conv|conv_kernel");

const QKV: Name = Name("#attn_qkv", "#linear_attn.in_proj_qkv");
const GATE: Name = Name("#attn_gate", "#linear_attn.in_proj_z");
const BETA: Name = Name("#ssm_beta", "#linear_attn.in_proj_b");
const RATE: Name = Name("#ssm_alpha", "#linear_attn.in_proj_a");
/// The same four as two, one after the other.
const QKV_GATE: Name = Name("#attn_qkv_gate", "");
const BETA_RATE: Name = Name("#ssm_beta_alpha", "");
/// Qwen3-Next's: the same four as two, with their rows grouped by key head.
const GROUPED_QKV_GATE: Name = Name("#ssm_in", "#linear_attn.in_proj_qkvz");
const GROUPED_BETA_RATE: Name = Name("#ssm_ba", "#linear_attn.in_proj_ba");
const MAMBA_INPUT: Name = Name("#ssm_in", "#mixer.in_proj");
const SKIP: Name = Name("#ssm_d", "#mixer.D");
const CONV: Name = Name("#ssm_conv1d", "#linear_attn.conv1d|#mixer.conv1d");
const RATE_BIAS: Name = Name("#ssm_dt.bias", "#linear_attn.dt_bias|#mixer.dt_bias");
const DECAY: Name = Name("#ssm_a", "#linear_attn.A_log|#mixer.A_log");
const NORM: Name = Name("#ssm_norm.weight", "#linear_attn.norm.weight|#mixer.norm.weight");
const OUTPUT: Name = Name("#ssm_out", "#linear_attn.out_proj|#mixer.out_proj");

fn memories(settings: &Settings, tiled: bool) -> Result<Memories> {
    let size = |name| settings.required(name, Settings::size);
    let (heads, key_heads, key_size, values) = (size(HEADS)?, size(KEY_HEADS)?, size(KEY_SIZE)?, size(VALUES)?);
    let values = if settings.is_gguf() { values } else { values.saturating_mul(heads) };
    if !heads.is_multiple_of(key_heads) {
        return Err(invalid(format_args!("the model's {heads} recurrent heads cannot share {key_heads} keys evenly")));
    }
    let feature = format!("a state size that is no multiple of 16 up to {MAX_KEY_SIZE}");
    settings.allow(key_size <= MAX_KEY_SIZE && key_size.is_multiple_of(16), KEY_SIZE, &feature)?;
    let feature = format!("recurrent heads whose size is no multiple of 4, or is over {MAX_SIZE} in all");
    settings.allow(values <= MAX_SIZE && values.is_multiple_of(4 * heads), VALUES, &feature)?;
    settings.expect(KERNEL, TAPS as f64, &format!("a convolution over other than {TAPS} tokens"))?;
    Ok(Memories { heads, key_heads, tiled, key_size, value_size: values / heads })
}

impl Layers<'_> {
    /// `output · (norm(recur(conv(qkv · n))) * silu(gate · n))`, for the input `n`. `tiled` is as in [`Memories`].
    pub(in crate::models) fn delta_net(&mut self, input: Input, tiled: bool) -> Result<Branch> {
        let shape = memories(&self.settings, tiled)?;
        let (keys, values) = (shape.key_heads * shape.key_size, shape.heads * shape.value_size);
        let channels = 2 * keys + values;
        let matrices = self.delta_projections(input.width, shape)?;
        let value = self.linear(input, &matrices);
        let columns = |first, count| Columns { value, first, count };

        let convolved = self.convolve(columns(0, channels))?;
        let beta_at = channels + values;
        let rule = Rule::Delta { beta_at, epsilon: if self.settings.is_gguf() { self.epsilon } else { 1e-6 } };
        let mixed =
            self.recur(convolved, [0, keys, 2 * keys], columns(beta_at + shape.heads, shape.heads), shape, rule)?;
        let gate = Gate { columns: columns(channels, values), activation: Activation::Silu, before_norm: false };
        self.gated_norm(mixed, gate, [shape.value_size; 2], input.width)
    }

    /// The matrices of queries, keys, values, gates, betas and rates, in that order.
    fn delta_projections(&mut self, width: usize, shape: Memories) -> Result<Vec<Matrix>> {
        let Memories { heads, key_heads, key_size, value_size, .. } = shape;
        let (keys, values, share) = (key_heads * key_size, heads * value_size, heads / key_heads);
        let mut parts = if self.has(GROUPED_QKV_GATE, ".weight") {
            let all = self.projection(GROUPED_QKV_GATE, 2 * (keys + values), width)?;
            all.split([key_size, key_size, share * value_size, share * value_size]).to_vec()
        } else if self.has(QKV_GATE, ".weight") {
            vec![self.projection(QKV_GATE, 2 * (keys + values), width)?]
        } else {
            vec![self.projection(QKV, 2 * keys + values, width)?, self.projection(GATE, values, width)?]
        };
        let small = if self.has(GROUPED_BETA_RATE, ".weight") {
            self.projection(GROUPED_BETA_RATE, 2 * heads, width)?.split([share; 2])
        } else if self.has(BETA_RATE, ".weight") {
            self.projection(BETA_RATE, 2 * heads, width)?.split([heads; 2])
        } else {
            [self.projection(BETA, heads, width)?, self.projection(RATE, heads, width)?]
        };
        parts.extend(small.map(Projection::sensitive));
        Ok(parts.into_iter().map(|part| self.place(part)).collect())
    }

    /// `output · norm(recur(conv(xbc)) * silu(z))`, where one matrix makes `z`, `xbc` and the rates of the input.
    pub(in crate::models) fn mamba(&mut self, input: Input) -> Result<Branch> {
        let shape = memories(&self.settings, false)?;
        let (keys, values) = (shape.key_heads * shape.key_size, shape.heads * shape.value_size);
        let channels = values + 2 * keys;
        let matrix = self.matrix(MAMBA_INPUT, values + channels + shape.heads, input.width)?;
        let value = self.linear(input, &[matrix]);
        let columns = |first, count| Columns { value, first, count };

        let convolved = self.convolve(columns(values, channels))?;
        let rule = Rule::Mamba { skip: self.offset_vector(SKIP, shape.heads, Map::Same)? };
        let rates = columns(values + channels, shape.heads);
        let mixed = self.recur(convolved, [values + keys, values, 0], rates, shape, rule)?;
        let gate = Gate { columns: columns(0, values), activation: Activation::Silu, before_norm: true };
        self.gated_norm(mixed, gate, [values / shape.key_heads, values], input.width)
    }

    fn convolve(&mut self, input: Columns) -> Result<ValueId> {
        let taps = View::from(self.tensor(CONV, ".weight", input.count, TAPS)?);
        let (taps, bias) = (self.graph.vector(taps.vector(Map::Same)), self.bias(CONV, input.count)?);
        let (state, output) = (self.graph.state(State::Inputs(input.count)), self.graph.value(input.count));
        self.graph.push(Op::Conv(Conv { input, taps, bias, state, output }));
        Ok(output)
    }

    fn recur(
        &mut self,
        input: ValueId,
        starts: [usize; 3],
        rates: Columns,
        shape: Memories,
        rule: Rule,
    ) -> Result<ValueId> {
        let rate_bias = self.offset_vector(RATE_BIAS, shape.heads, Map::Same)?;
        let decay = match self.settings.is_gguf() {
            true => self.vector(DECAY, shape.heads, Map::Same)?,
            false => self.offset_vector(DECAY, shape.heads, Map::NegatedExp)?,
        };
        let (state, output) =
            (self.graph.state(State::Memories(shape)), self.graph.value(shape.heads * shape.value_size));
        self.graph.push(Op::Recur(Recur { input, starts, rates, rate_bias, decay, rule, state, output }));
        Ok(output)
    }

    /// The norm is over groups of `size`, and has `weights` weights, which are never centred.
    fn gated_norm(&mut self, mixed: ValueId, gate: Gate, [size, weights]: [usize; 2], width: usize) -> Result<Branch> {
        let weight = self.vector(NORM, weights, Map::Same)?;
        let epsilon = self.settings.nonzero(Name("*.ssm.norm_epsilon", ""))?.map_or(self.epsilon, |own| own as f32);
        let (norm, input) = (Some(GroupNorm { size, weight, bias: None, epsilon }), self.graph.whole(mixed));
        let output = self.graph.value(input.count);
        self.graph.push(Op::Blend(Blend { norm, gate: Some(gate), ..blend(input, output) }));
        Ok(Branch { input: output, matrix: self.matrix(OUTPUT, width, input.count)? })
    }
}
