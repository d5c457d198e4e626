//! Gemma 4: Gemma 3 with wider heads in its full layers, and by variant an embedding for each layer, late layers
//! that read earlier caches, keys that serve as values, and experts beside the dense block.

use std::f32::consts::FRAC_1_SQRT_2;

use super::gemma3::{self, AFTER_FEED_FORWARD, BEFORE_FEED_FORWARD, BIDIRECTIONAL};
use super::layers::{Attend, Branch, FEED_FORWARD, Input, Keys, Mixture, ROUTER, Stream, blend};
use super::names::{ACTIVATION, HIDDEN, KEY_SIZE, KV_HEADS, LOGIT_CAP, Name, VALUE_SIZE, WIDTH, WINDOW_PATTERN};
use super::rope::{self, Scope};
use super::settings::{MAX_SIZE, invalid};
use super::{Family, Layers, Settings};
use crate::error::Result;
use crate::graph::{
    Activation, Blend, CacheId, Columns, Gate, Graph, GroupNorm, Heads, Index, Map, Norm, Op, Pairs, Rope, Route,
    ValueId,
};

pub(super) const FAMILY: Family = Family {
    gguf: &["gemma4"],
    transformers: &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    defaults: r#"{
        "head_dim": 256, "sliding_window": 512, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh"
    }"#,
    build,
};

const SHARING: Name = Name("*.attention.shared_kv_layers", "num_kv_shared_layers");
const EXTRA_WIDTH: Name = Name("*.embedding_length_per_layer_input", "hidden_size_per_layer_input");
const LAYER_SCALE: Name = Name("#layer_output_scale.weight", "#layer_scalar");

fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    settings.allow(settings.text(BIDIRECTIONAL)? != Some("all"), BIDIRECTIONAL, "attention that is not causal")?;
    let (count, activation) = (settings.layers()?, settings.activation(ACTIVATION, Activation::Gelu)?);
    let with_keys = count.saturating_sub(settings.count(SHARING)?.unwrap_or(0));
    let doubled = settings.flag(Name("", "use_double_wide_mlp"))? == Some(true);
    // For sliding and for full layers: the rope, and the latest cache.
    let mut kinds: [Option<(Heads, Rope, CacheId)>; 2] = [None, None];

    let x = layers.embed((settings.width(WIDTH)? as f32).sqrt())?;
    let extras = settings.count(EXTRA_WIDTH)?.map(|_| extra_embeddings(settings, &mut layers, x)).transpose()?;
    for layer in 0..count {
        layers.layer = layer;
        // transformers makes the last layer a full one, whatever its kind.
        let full = settings.is_full(layer, WINDOW_PATTERN, "sliding_attention", 6)?
            || (layer + 1 == count && !settings.is_gguf());
        let (heads, kind, own) = (heads(settings, layer, full)?, &mut kinds[usize::from(full)], layer < with_keys);
        let (rope, cache) = match kind.take() {
            Some((earlier, rope, cache)) if earlier == heads => {
                (rope, if own { layers.graph.cache(heads) } else { cache })
            }
            None if own => {
                let scope = if full { Scope::Full } else { Scope::Sliding };
                (rope::read(&mut layers, scope, heads.size, Pairs::Halves)?, layers.graph.cache(heads))
            }
            _ => return Err(invalid(format_args!("layer {layer} of the model has no earlier one with its heads"))),
        };
        let keys = if own { Keys::Into(cache) } else { Keys::From(cache) };
        let attend = Attend { scale: 1.0, keys, head_norms: true, value_norm: true, ..Attend::new(heads, &rope) };
        gemma3::attention(&mut layers, x, attend)?;
        *kind = Some((heads, rope, cache));

        let hidden = settings.at(layer).width(HIDDEN)? * if doubled && !own { 2 } else { 1 };
        let input = layers.normed(x, BEFORE_FEED_FORWARD)?;
        let branch = layers.gated(input, FEED_FORWARD, hidden, activation)?;
        let mut value = layers.project(branch);
        if layers.has(ROUTER, ".weight") {
            value = with_experts(settings, &mut layers, x, value, activation)?;
        }
        let factor = layers.has(LAYER_SCALE, "").then(|| layers.vector(LAYER_SCALE, 1, Map::Same)).transpose()?;
        layers.add_normed(x, value, AFTER_FEED_FORWARD, factor.filter(|_| extras.is_none()))?;
        if let Some(extras) = extras {
            let value = extra_input(&mut layers, x, Columns { first: layer * extras.count, ..extras }, activation)?;
            layers.add_normed(x, value, Name("#post_norm", "#post_per_layer_input_norm"), factor)?;
        }
    }
    layers.head(x, settings.nonzero(LOGIT_CAP)?.map(|cap| cap as f32))
}

fn heads(settings: &Settings, layer: usize, full: bool) -> Result<Heads> {
    // Newer configurations list what differs in each layer, under numbers that are all of one length.
    let own = |key| (1..=3).map(|digits| format!("per_layer_config.{layer:0digits$}.{key}|")).collect::<String>();
    let fewer = full && settings.flag(Name("", "attention_k_eq_v"))? == Some(true);
    let kv_heads = own(KV_HEADS.1) + if fewer { "num_global_key_value_heads|" } else { "" } + KV_HEADS.1;
    let size = own(KEY_SIZE.1) + if full { "global_head_dim|" } else { "" } + KEY_SIZE.1;
    let (key_size, value_size, window) = match full {
        true => (KEY_SIZE.0, VALUE_SIZE, None),
        false => ("*.attention.key_length_swa", Name("*.attention.value_length_swa", ""), settings.window()?),
    };
    let names = [Name(KV_HEADS.0, &kv_heads), Name(key_size, &size), value_size];
    Ok(Heads { window, ..settings.at(layer).heads_from(names)? })
}

/// `(embedding * √size + norm(projection · x / √width)) / √2` for all layers side by side; the first one's columns.
fn extra_embeddings(settings: &Settings, layers: &mut Layers, x: Stream) -> Result<Columns> {
    let size = settings.width(EXTRA_WIDTH)?;
    let all = size.saturating_mul(settings.layers()?);
    settings.allow(all <= MAX_SIZE, EXTRA_WIDTH, &format!("embeddings for its layers of over {MAX_SIZE} in all"))?;
    let table = layers.tensor(Name("per_layer_token_embd", "~embed_tokens_per_layer"), ".weight", x.vocabulary, all)?;
    let (table, output) = (layers.graph.matrix(table), layers.graph.value(all));
    layers.graph.push(Op::Embed { table, index: Index::Token, scale: (size as f32).sqrt(), residual: false, output });

    let projection = layers.matrix(Name("per_layer_model_proj", "~per_layer_model_projection"), all, x.width)?;
    let projected = layers.linear(x.raw(), &[projection]);
    let norm = layers.group_norm(Name("per_layer_proj_norm", "~per_layer_projection_norm"), size)?;
    // Before a norm, a division changes only what its epsilon weighs.
    let norm = Some(GroupNorm { epsilon: norm.epsilon * x.width as f32, ..norm });
    let copy = blend(layers.graph.whole(projected), output);
    layers.graph.push(Op::Blend(Blend { norm, residual: true, scale: FRAC_1_SQRT_2, ..copy }));
    Ok(Columns { value: output, first: 0, count: size })
}

/// `projection · (activation(gate · x) * extra)`.
fn extra_input(layers: &mut Layers, x: Stream, extra: Columns, activation: Activation) -> Result<ValueId> {
    let gate = layers.matrix(Name("#inp_gate", "#per_layer_input_gate"), extra.count, x.width)?;
    let (gates, input) = (layers.linear(x.raw(), &[gate]), layers.graph.value(extra.count));
    let gate = Some(Gate { columns: layers.graph.whole(gates), activation, before_norm: false });
    layers.graph.push(Op::Blend(Blend { gate, ..blend(extra, input) }));
    let matrix = layers.matrix(Name("#proj", "#per_layer_projection"), x.width, extra.count)?;
    Ok(layers.project(Branch { input, matrix }))
}

/// `norm(dense) + norm(experts(norm(x)))`.
fn with_experts(
    settings: &Settings,
    layers: &mut Layers,
    x: Stream,
    dense: ValueId,
    activation: Activation,
) -> Result<ValueId> {
    let mixture = Mixture::read(settings, activation)?;
    let shrink = Map::Times((x.width as f32).sqrt().recip());
    let weight = layers.vector(Name("#ffn_gate_inp.scale", "#router.scale"), x.width, shrink)?;
    let router = layers.sensitive(ROUTER, mixture.count, x.width)?;
    let logits = layers.linear(Input { norm: Some(Norm { weight, epsilon: layers.epsilon }), ..x.raw() }, &[router]);
    let scales = layers.vector(Name("#ffn_down_exps.scale", "#router.per_expert_scale"), mixture.count, Map::Same)?;
    let route = Route { scales: Some(scales), ..layers.route(logits, mixture) };

    let input = layers.normed(x, Name("#pre_ffw_norm_2", "#pre_feedforward_layernorm_2"))?;
    let bank = layers.bank("#experts", mixture, x.width, true)?;
    let sparse = layers.experts(input, route, (bank, mixture), None)?;
    let sum = layers.graph.value(x.width);
    for (value, name, residual) in [
        (dense, Name("#post_ffw_norm_1", "#post_feedforward_layernorm_1"), false),
        (sparse, Name("#post_ffw_norm_2", "#post_feedforward_layernorm_2"), true),
    ] {
        let norm = Some(layers.group_norm(name, x.width)?);
        layers.graph.push(Op::Blend(Blend { norm, residual, ..blend(layers.graph.whole(value), sum) }));
    }
    Ok(sum)
}
