//! What each setting and tensor is called, in GGUF and in transformers.

use crate::file::Layout;

/// A name in both layouts. It is empty in one that has no such thing, and `|` parts alternatives.
///
/// In a GGUF key `*` stands for the architecture. In a tensor's name `~` stands for whatever the names of the text
/// model start with, such as `model.`, and `#` for what those of the current layer do, such as `blk.3.`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Name<'a>(pub &'a str, pub &'a str);

impl<'a> Name<'a> {
    pub(super) fn of(self, layout: Layout) -> &'a str {
        match layout {
            Layout::Gguf => self.0,
            Layout::Transformers => self.1,
        }
    }

    /// The first alternative that exists once it is spelled out, or else the first.
    pub(super) fn choose(
        self,
        layout: Layout,
        spell: impl Fn(&str) -> String,
        exists: impl Fn(&str) -> bool,
    ) -> String {
        let mut names = self.of(layout).split('|').map(spell);
        let first = names.next().unwrap_or_default();
        if exists(&first) { first } else { names.find(|name| exists(name)).unwrap_or(first) }
    }
}

pub(super) const ARCHITECTURE: Name = Name("general.architecture", "model_type");
pub(super) const PACKING: Name = Name("", "quantization_config.quant_method");
pub(super) const ADAPTER: Name = Name("adapter.type", "");
pub(super) const CONTEXT: Name = Name("*.context_length", "max_position_embeddings");
pub(super) const LAYERS: Name = Name("*.block_count", "num_hidden_layers");
pub(super) const SPARE_LAYERS: Name = Name("*.nextn_predict_layers", "");
pub(super) const WIDTH: Name = Name("*.embedding_length", "hidden_size");
pub(super) const HIDDEN: Name = Name("*.feed_forward_length", "intermediate_size");
pub(super) const ACTIVATION: Name = Name("", "hidden_activation|mlp_hidden_act|hidden_act");
pub(super) const EXPERTS: Name = Name("*.expert_count", "num_experts|num_local_experts|n_routed_experts");
pub(super) const EPSILON: Name = Name(
    "*.attention.layer_norm_rms_epsilon|*.attention.layer_norm_epsilon",
    "layer_norm_epsilon|layer_norm_eps|rms_norm_eps",
);
pub(super) const HEADS: Name = Name("*.attention.head_count", "num_attention_heads");
pub(super) const KV_HEADS: Name = Name("*.attention.head_count_kv", "num_key_value_heads");
pub(super) const KEY_SIZE: Name = Name("*.attention.key_length", "head_dim");
pub(super) const VALUE_SIZE: Name = Name("*.attention.value_length", "v_head_dim");
pub(super) const CAUSAL: Name = Name("*.attention.causal", "is_causal");
pub(super) const WINDOW: Name = Name("*.attention.sliding_window", "sliding_window");
pub(super) const TIED: Name = Name("", "tie_word_embeddings");
pub(super) const WINDOW_PATTERN: Name =
    Name("*.attention.sliding_window_pattern", "layer_types|sliding_window_pattern");
pub(super) const LOGIT_CAP: Name = Name("*.final_logit_softcapping", "final_logit_softcapping");

pub(super) const EMBEDDING: Name = Name("token_embd", "~embed_tokens|~embeddings|~embeddings.word_embeddings");
pub(super) const ATTENTION_NORM: Name = Name("#attn_norm", "#input_layernorm|#norm");
pub(super) const FEED_FORWARD_NORM: Name = Name("#ffn_norm|#post_attention_norm", "#post_attention_layernorm");
pub(super) const OUTPUT_NORM: Name = Name("output_norm", "~norm|~norm_f");
pub(super) const OUTPUT: Name = Name("output", "lm_head|language_model.lm_head");
