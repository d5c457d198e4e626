//! BERT (Devlin et al., 2019), for embeddings: learned positions, attention in both directions, and a layer norm
//! after each block.

use super::layers::{Attend, Stream, blend};
use super::names::{ACTIVATION, HIDDEN, Name};
use super::{Family, Layers, Settings, rope};
use crate::error::Result;
use crate::graph::{Activation, Blend, Graph, GroupNorm, Index, Map, Op, View};

pub(super) const FAMILY: Family = Family {
    gguf: &["bert"],
    transformers: &["bert"],
    defaults: r#"{"hidden_act": "gelu", "layer_norm_eps": 1e-12}"#,
    build,
};

const POSITION_KIND: Name = Name("", "position_embedding_type");
const POSITIONS: Name = Name("position_embd", "~embeddings.position_embeddings");
const SEGMENTS: Name = Name("token_types", "~embeddings.token_type_embeddings");
const DENSE: [Name; 2] = [Name("#ffn_up", "#intermediate.dense"), Name("#ffn_down", "#output.dense")];

fn build(settings: &Settings, mut layers: Layers) -> Result<Graph> {
    settings.refuse(Name("", "is_decoder"), "causal attention")?;
    let absolute = settings.text(POSITION_KIND)?.is_none_or(|kind| kind == "absolute");
    settings.allow(absolute, POSITION_KIND, "relative positions")?;
    layers.stack.1 = "~encoder.layer.";
    let (hidden, activation) = (settings.width(HIDDEN)?, settings.activation(ACTIVATION, Activation::Gelu)?);
    let rope = rope::none();
    let attend = Attend { causal: false, ..Attend::new(settings.heads()?, &rope) };

    let mut x = layers.embed(1.0)?;
    add_table(&mut layers, x, POSITIONS, settings.context()?, Index::Position)?;
    if layers.has(SEGMENTS, ".weight") || !settings.is_gguf() {
        let rows = layers.rows(SEGMENTS)?.max(1);
        add_table(&mut layers, x, SEGMENTS, rows, Index::First)?;
    }
    layer_norm(&mut layers, &mut x, Name("token_embd_norm", "~embeddings.LayerNorm"))?;
    for layer in 0..settings.layers()? {
        layers.layer = layer;
        let branch = layers.attention(x.raw(), attend)?;
        layers.add(x, branch);
        layer_norm(&mut layers, &mut x, Name("#attn_output_norm", "#attention.output.LayerNorm"))?;
        let branch = layers.ungated(x.raw(), DENSE, hidden, activation)?;
        layers.add(x, branch);
        layer_norm(&mut layers, &mut x, Name("#layer_output_norm", "#output.LayerNorm"))?;
    }
    layers.headless(x)
}

fn add_table(layers: &mut Layers, x: Stream, name: Name, rows: usize, index: Index) -> Result<()> {
    let table = layers.tensor(name, ".weight", rows, x.width)?.into();
    let table = layers.graph.matrix(View { sensitive: true, may_be_zero: index == Index::First, ..table });
    layers.graph.push(Op::Embed { table, index, scale: 1.0, residual: true, output: x.value });
    Ok(())
}

fn layer_norm(layers: &mut Layers, x: &mut Stream, name: Name) -> Result<()> {
    // The first checkpoints name the two vectors as the paper does.
    let module = name.of(layers.settings.layout());
    let (weight, bias) = (format!("{module}.weight|{module}.gamma"), format!("{module}.bias|{module}.beta"));
    let weight = layers.vector(Name(&weight, &weight), x.width, Map::Same)?;
    let bias = Some(layers.offset_vector(Name(&bias, &bias), x.width, Map::Same)?);
    let norm = Some(GroupNorm { size: x.width, weight, bias, epsilon: layers.epsilon });
    let input = layers.graph.whole(x.value);
    x.value = layers.graph.value(x.width);
    layers.graph.push(Op::Blend(Blend { norm, ..blend(input, x.value) }));
    Ok(())
}
