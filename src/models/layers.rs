//! The layers that families share, built from tensors whose shapes are checked on the way.

use std::collections::BTreeSet;

use super::names::{self, Name};
use super::settings::invalid;
use crate::error::{Error, Result};
use crate::file::{Entry, Header, Tensor, Value};
use crate::graph::{Activation, Builder, Graph, Head, Heads, Matrix, Norm, Rope, ValueId, WeightId};
use crate::quant::Format;

/// The most rows in an embedding table.
const MAX_VOCABULARY: usize = 1 << 24;

/// A graph under construction, and the header that its tensors come from.
pub(super) struct Layers<'a> {
    header: &'a Header,
    graph: Builder,
    used: BTreeSet<&'a str>,
    /// The layer whose tensors are being looked up.
    pub layer: usize,
}

/// The residual stream, which layers read through a norm and add to.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    value: ValueId,
    width: usize,
    epsilon: f32,
    table: WeightId,
    vocabulary: usize,
}

impl<'a> Layers<'a> {
    pub(super) fn new(header: &'a Header) -> Self {
        Self { header, graph: Builder::default(), used: BTreeSet::new(), layer: 0 }
    }

    /// Starts the stream with each token's embedding. Its norms all use `epsilon`.
    pub(super) fn embed(&mut self, width: usize, epsilon: f32) -> Result<Stream> {
        let vocabulary = self.find(names::EMBEDDING, "weight")?.rows.clamp(1, MAX_VOCABULARY);
        if let Some(Value::Texts(tokens)) = self.header.metadata.get("tokenizer.ggml.tokens")
            && tokens.len() > vocabulary
        {
            return Err(invalid(format_args!(
                "the model has {} tokens, and embeddings for {vocabulary}",
                tokens.len()
            )));
        }
        let table = self.tensor(names::EMBEDDING, "weight", vocabulary, width)?;
        let table = self.graph.matrix(table);
        Ok(Stream { value: self.graph.embed(table), width, epsilon, table, vocabulary })
    }

    /// `x += output · attention(rope(query · n), rope(key · n), value · n)`, for the normed stream `n`.
    pub(super) fn attention(&mut self, x: Stream, heads: Heads, rope: &Rope, scale: f32) -> Result<()> {
        let (queries, keys) = (heads.heads * heads.size, heads.kv_heads * heads.size);
        let norm = self.norm(names::ATTENTION_NORM, x)?;
        let query = self.matrix(names::QUERY, queries, x.width)?;
        let key = self.matrix(names::KEY, keys, x.width)?;
        let value = self.matrix(names::VALUE, keys, x.width)?;
        let output = self.matrix(names::ATTENTION_OUTPUT, x.width, queries)?;
        let qkv = self.graph.linear(x.value, Some(norm), &[query, key, value]);
        let attended = self.graph.attention(qkv, heads, rope.clone(), scale);
        self.graph.add_linear(x.value, attended, output);
        Ok(())
    }

    /// `x += down · (activation(gate · n) * (up · n))`, for the normed stream `n`.
    pub(super) fn feed_forward(&mut self, x: Stream, hidden: usize, activation: Activation) -> Result<()> {
        let norm = self.norm(names::FEED_FORWARD_NORM, x)?;
        let gate = self.matrix(names::GATE, hidden, x.width)?;
        let up = self.matrix(names::UP, hidden, x.width)?;
        let down = self.matrix(names::DOWN, x.width, hidden)?;
        let gated = self.graph.gated_linear(x.value, Some(norm), [gate, up], activation);
        self.graph.add_linear(x.value, gated, down);
        Ok(())
    }

    /// Ends the graph with the logits. If `may_tie`, a model without a matrix for them uses its embeddings.
    pub(super) fn head(mut self, x: Stream, may_tie: bool) -> Result<Graph> {
        let norm = self.norm(names::OUTPUT_NORM, x)?;
        let matrix = if may_tie && !self.has(names::OUTPUT, "weight") {
            Matrix { weight: x.table, bias: self.optional_vector(names::OUTPUT, "bias", x.vocabulary)? }
        } else {
            self.matrix(names::OUTPUT, x.vocabulary, x.width)?
        };
        self.refuse_leftovers()?;
        Ok(self.graph.finish(Head { input: x.value, norm: Some(norm), matrix, cap: None }))
    }

    pub(super) fn optional_vector(&mut self, name: Name, part: &str, length: usize) -> Result<Option<WeightId>> {
        self.has(name, part).then(|| self.vector(name, part, length)).transpose()
    }

    fn vector(&mut self, name: Name, part: &str, length: usize) -> Result<WeightId> {
        let tensor = self.tensor(name, part, 1, length)?;
        Ok(self.graph.vector(tensor))
    }

    fn norm(&mut self, name: Name, x: Stream) -> Result<Norm> {
        Ok(Norm { weight: self.vector(name, "weight", x.width)?, epsilon: x.epsilon })
    }

    fn matrix(&mut self, name: Name, rows: usize, cols: usize) -> Result<Matrix> {
        let tensor = self.tensor(name, "weight", rows, cols)?;
        Ok(Matrix { weight: self.graph.matrix(tensor), bias: self.optional_vector(name, "bias", rows)? })
    }

    fn tensor(&mut self, name: Name, part: &str, rows: usize, cols: usize) -> Result<Tensor> {
        let tensor = self.find(name, part)?;
        if (tensor.rows, tensor.cols) != (rows, cols) {
            return Err(invalid(format_args!(
                "tensor {} has {} rows of {}, and the model's settings call for {rows} rows of {cols}",
                tensor.name, tensor.rows, tensor.cols
            )));
        }
        self.used.insert(&tensor.name);
        Ok(tensor.clone())
    }

    fn full_name(&self, name: Name, part: &str) -> String {
        format!("{}.{part}", name.of(self.header.layout).replace('#', &self.layer.to_string()))
    }

    fn has(&self, name: Name, part: &str) -> bool {
        self.header.tensors.contains_key(&self.full_name(name, part))
    }

    fn find(&self, name: Name, part: &str) -> Result<&'a Tensor> {
        let name = self.full_name(name, part);
        match self.header.tensors.get(&name) {
            Some(Entry::Known(tensor)) => Ok(tensor),
            Some(Entry::Unknown(format)) => {
                let supported: Vec<&str> = Format::ALL.iter().map(|format| format.name()).collect();
                Err(Error::Unsupported(format!(
                    "tensor {name} is stored as {format}, which is not supported\n  \
                     use a Q4_K_M or Q8_0 file of the model, or any whose tensors are among {}",
                    supported.join(", ")
                )))
            }
            None => Err(invalid(format_args!("the model lacks the tensor {name}"))),
        }
    }

    /// A tensor that is part of a layer, of RoPE or of a module in use, and yet was not used, means that the model
    /// computes something else than the graph does. Other tensors, such as a vision tower's, do no harm.
    fn refuse_leftovers(&self) -> Result<()> {
        let matters = |name: &str| {
            let module = name.rsplit_once('.').map_or(name, |(module, _)| module);
            let in_layer = name.starts_with(names::LAYER.of(self.header.layout));
            // Old checkpoints carry RoPE's frequencies, which transformers too computes afresh.
            (in_layer && !name.ends_with("rotary_emb.inv_freq"))
                || name.starts_with("rope_")
                || self.used.contains(&*format!("{module}.weight"))
        };
        match self.header.tensors.keys().find(|name| !self.used.contains(name.as_str()) && matters(name)) {
            None => Ok(()),
            Some(name) => Err(Error::Unsupported(format!(
                "the model has a tensor {name:?} that its architecture does not use, so its answers would be wrong\n  \
                 it is a variant that snugfit does not run: use another model"
            ))),
        }
    }
}
