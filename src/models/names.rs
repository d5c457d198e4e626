//! What each setting and tensor is called, in GGUF and in transformers.

use crate::file::Layout;

/// A name in both layouts. It is empty in one that has no such thing. In a GGUF key `*` stands for the
/// architecture, and in a tensor's name `#` stands for the layer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Name(pub &'static str, pub &'static str);

impl Name {
    pub(super) fn of(self, layout: Layout) -> &'static str {
        match layout {
            Layout::Gguf => self.0,
            Layout::Transformers => self.1,
        }
    }
}

pub(super) const ARCHITECTURE: Name = Name("general.architecture", "model_type");
pub(super) const PACKING: Name = Name("", "quantization_config.quant_method");
pub(super) const ADAPTER: Name = Name("adapter.type", "");
pub(super) const CONTEXT: Name = Name("*.context_length", "max_position_embeddings");
pub(super) const LAYERS: Name = Name("*.block_count", "num_hidden_layers");
pub(super) const WIDTH: Name = Name("*.embedding_length", "hidden_size");
pub(super) const HIDDEN: Name = Name("*.feed_forward_length", "intermediate_size");
pub(super) const ACTIVATION: Name = Name("", "hidden_act");
pub(super) const EXPERTS: Name = Name("*.expert_count", "num_local_experts");
pub(super) const EPSILON: Name = Name("*.attention.layer_norm_rms_epsilon", "rms_norm_eps");
pub(super) const HEADS: Name = Name("*.attention.head_count", "num_attention_heads");
pub(super) const KV_HEADS: Name = Name("*.attention.head_count_kv", "num_key_value_heads");
pub(super) const KEY_SIZE: Name = Name("*.attention.key_length", "head_dim");
pub(super) const VALUE_SIZE: Name = Name("*.attention.value_length", "v_head_dim");
pub(super) const CAUSAL: Name = Name("*.attention.causal", "is_causal");
pub(super) const WINDOW: Name = Name("*.attention.sliding_window", "sliding_window");
pub(super) const TIED: Name = Name("", "tie_word_embeddings");

/// What the names of all layers' tensors start with.
pub(super) const LAYER: Name = Name("blk.", "model.layers.");
pub(super) const EMBEDDING: Name = Name("token_embd", "model.embed_tokens");
pub(super) const ROPE_DIVISORS: Name = Name("rope_freqs", "");
pub(super) const ATTENTION_NORM: Name = Name("blk.#.attn_norm", "model.layers.#.input_layernorm");
pub(super) const QUERY: Name = Name("blk.#.attn_q", "model.layers.#.self_attn.q_proj");
pub(super) const KEY: Name = Name("blk.#.attn_k", "model.layers.#.self_attn.k_proj");
pub(super) const VALUE: Name = Name("blk.#.attn_v", "model.layers.#.self_attn.v_proj");
pub(super) const ATTENTION_OUTPUT: Name = Name("blk.#.attn_output", "model.layers.#.self_attn.o_proj");
pub(super) const FEED_FORWARD_NORM: Name = Name("blk.#.ffn_norm", "model.layers.#.post_attention_layernorm");
pub(super) const GATE: Name = Name("blk.#.ffn_gate", "model.layers.#.mlp.gate_proj");
pub(super) const UP: Name = Name("blk.#.ffn_up", "model.layers.#.mlp.up_proj");
pub(super) const DOWN: Name = Name("blk.#.ffn_down", "model.layers.#.mlp.down_proj");
pub(super) const OUTPUT_NORM: Name = Name("output_norm", "model.norm");
pub(super) const OUTPUT: Name = Name("output", "lm_head");
