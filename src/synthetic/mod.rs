//! Models of real shapes with random weights, for benchmarks and tests that download nothing.
//!
//! ```
//! use snugfit::synthetic::{Mix, Shape, Synthetic};
//!
//! let named: Synthetic = "llama-7b:Q4_0".parse()?;
//! assert_eq!(named.shape.layers, 32);
//!
//! let mut gguf = Vec::new();
//! Synthetic::new(Shape { heads: 7, kv_heads: 1, ..Shape::TINY }, Mix::Q4_K_M).write(&mut gguf)?;
//! # Ok::<(), snugfit::Error>(())
//! ```

mod shape;
mod tensors;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::io::Write;
use std::str::FromStr;

pub use shape::{Hybrid, Mix, Scaling, Shape};
use tensors::{Fill, Filled};

use crate::error::{Bytes, Error, Result};
use crate::file::gguf::{ALIGNMENT, write_header};
use crate::file::{Entry, Header, Metadata, Value};
use crate::graph::TAPS;
use crate::model::Model;
use crate::models;
use crate::quant;

/// Bytes of a matrix that are made at a time: few enough to stay in the cache.
const PIECE: usize = 256 << 10;

/// A recipe for a model. The same recipe gives the same bytes on every platform.
///
/// The weights keep activations near unit size, so that a fault in any layer moves the logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Synthetic {
    /// Its sizes.
    pub shape: Shape,
    /// The formats of its matrices.
    pub mix: Mix,
    /// Picks the weights.
    pub seed: u64,
}

impl Synthetic {
    /// A recipe with seed 0.
    pub fn new(shape: Shape, mix: Mix) -> Self {
        Self { shape, mix, seed: 0 }
    }

    /// Streams the model as a GGUF file, which llama.cpp loads too.
    ///
    /// # Errors
    /// If the shape is not one that snugfit runs, or writing fails.
    pub fn write(&self, mut out: impl Write) -> Result<()> {
        let (header, tensors) = self.contents()?;
        self.stream(&header, &tensors, &mut out).map_err(Error::io("cannot write the synthetic model"))
    }

    /// Makes the model in memory.
    ///
    /// # Errors
    /// If the shape is not one that snugfit runs, or there is no room for it.
    pub fn model(&self) -> Result<Model> {
        let (header, tensors) = self.contents()?;
        let size = header.len() as u64 + tensors.iter().map(Filled::padded_size).sum::<u64>();
        let mut bytes = Vec::new();
        (bytes.try_reserve_exact(size.try_into().unwrap_or(usize::MAX)).map_err(std::io::Error::from))
            .and_then(|()| self.stream(&header, &tensors, &mut bytes))
            .map_err(Error::io(format!("cannot hold a synthetic model of {}", Bytes(size))))?;
        // Reading from memory never waits.
        pollster::block_on(Model::from_bytes(bytes))
    }

    /// The file's header and its tensors, once they are known to make a sound graph.
    fn contents(&self) -> Result<(Vec<u8>, Vec<Filled>)> {
        let Shape { layers, embed, ff, heads, kv_heads, head_size, vocabulary, rope_size, hybrid, .. } = self.shape;
        let widths = [embed, ff, heads.saturating_mul(head_size), kv_heads.saturating_mul(head_size), vocabulary];
        let counts = hybrid.map_or([0; 4], |each| [each.key_heads, each.value_heads, each.experts, each.used]);
        if counts.into_iter().chain([layers]).any(|count| count > 1 << 10)
            || widths.into_iter().chain(rope_size).any(|width| width > 1 << 20)
        {
            return Err(Error::Invalid(
                "this synthetic shape is too large\n  keep to 1,024 layers, experts or delta-net heads, and to \
                 1,048,576 for other sizes"
                    .into(),
            ));
        }
        let (header, filled) = self.header();
        models::graph(&header)?;
        let tensors: Vec<_> = filled.iter().map(|each| (&each.tensor, each.stack)).collect();
        Ok((write_header(&header.metadata, &tensors), filled))
    }

    pub(crate) fn header(&self) -> (Header, Vec<Filled>) {
        let filled = tensors::list(&self.shape, self.mix);
        let entries = filled.iter().map(|Filled { tensor, .. }| (tensor.name.clone(), Entry::Known(tensor.clone())));
        let header = Header { metadata: self.metadata(), tensors: entries.collect(), ..Header::default() };
        (header, filled)
    }

    fn metadata(&self) -> Metadata {
        let shape = &self.shape;
        let name = Shape::NAMED.iter().find(|(_, named)| named == shape).map_or("synthetic", |(name, _)| name);
        let (count, text) = (|count: usize| Value::Integer(count as i64), |text: &str| Value::Text(text.into()));
        let mut family = "llama";
        let mut keys = vec![
            ("block_count", count(shape.layers)),
            ("context_length", count(shape.context)),
            ("embedding_length", count(shape.embed)),
            ("feed_forward_length", count(shape.ff)),
            ("attention.head_count", count(shape.heads)),
            ("attention.head_count_kv", count(shape.kv_heads)),
            ("attention.key_length", count(shape.head_size)),
            ("attention.value_length", count(shape.head_size)),
            ("attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
            ("rope.freq_base", Value::Float(shape.rope_base.into())),
            ("rope.dimension_count", count(shape.rope_size.unwrap_or(shape.head_size))),
        ];
        if let Scaling::Linear { factor } | Scaling::Yarn { factor, .. } = shape.rope_scaling {
            keys.push(("rope.scaling.factor", Value::Float(factor.into())));
        }
        if let Scaling::Yarn { original, .. } = shape.rope_scaling {
            keys.push(("rope.scaling.type", text("yarn")));
            keys.push(("rope.scaling.original_context_length", count(original)));
        }
        if let Some(Hybrid { key_heads, value_heads, experts, used }) = shape.hybrid {
            family = if experts > 0 { "qwen35moe" } else { "qwen35" };
            // The pairs that turn with time, height and width. For text all three are the position.
            let pairs = shape.rope_size.unwrap_or(shape.head_size) as i64 / 2;
            keys.extend([
                ("rope.dimension_sections", Value::Integers(vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0])),
                ("full_attention_interval", count(Hybrid::PERIOD)),
                ("ssm.conv_kernel", count(TAPS)),
                ("ssm.state_size", count(Hybrid::HEAD_SIZE)),
                ("ssm.group_count", count(key_heads)),
                ("ssm.time_step_rank", count(value_heads)),
                ("ssm.inner_size", count(value_heads * Hybrid::HEAD_SIZE)),
            ]);
            if experts > 0 {
                keys.extend([
                    ("expert_count", count(experts)),
                    ("expert_used_count", count(used)),
                    ("expert_feed_forward_length", count(shape.ff)),
                    ("expert_shared_feed_forward_length", count(shape.ff)),
                ]);
            }
        }
        let general = [
            ("general.architecture", text(family)),
            ("general.name", text(&format!("{name}:{}", self.mix))),
            ("general.file_type", count(self.mix.file_type())),
        ];
        let common = general.into_iter().chain(vocabulary::keys(shape.vocabulary));
        let own = keys.into_iter().map(|(key, value)| (format!("{family}.{key}"), value));
        common.map(|(key, value)| (key.into(), value)).chain(own).collect()
    }

    fn stream(&self, header: &[u8], tensors: &[Filled], out: &mut impl Write) -> std::io::Result<()> {
        out.write_all(header)?;
        let (mut rng, mut piece) = (fastrand::Rng::with_seed(self.seed), Vec::new());
        for filled @ Filled { tensor, fill, .. } in tensors {
            let row_bytes = tensor.row_bytes() as usize;
            let step = PIECE.div_ceil(row_bytes);
            for first in (0..tensor.rows).step_by(step) {
                piece.resize(step.min(tensor.rows - first) * row_bytes, 0);
                match *fill {
                    Fill::Matrix(deviation) => quant::randomize(tensor.format, deviation, &mut rng, &mut piece),
                    Fill::Vector(mean, deviation) => {
                        let values: Vec<f32> = (0..tensor.cols).map(|_| mean + deviation * noise(&mut rng)).collect();
                        quant::encode(tensor.format, &values, &mut piece);
                    }
                    Fill::Exactly(ref values) => quant::encode(tensor.format, values, &mut piece),
                }
                out.write_all(&piece)?;
            }
            let padding = filled.padded_size() - tensor.rows as u64 * tensor.row_bytes();
            out.write_all(&[0; ALIGNMENT as usize][..padding as usize])?;
        }
        out.flush()
    }
}

impl FromStr for Synthetic {
    type Err = Error;

    /// Reads `SHAPE:MIX`, such as `llama-7b:Q4_0`. A shape alone is in Q4_K_M.
    fn from_str(text: &str) -> Result<Self> {
        let (shape, mix) = text.split_once(':').unwrap_or((text, "Q4_K_M"));
        Ok(Self::new(shape.parse()?, mix.parse()?))
    }
}

/// Uniform, with mean 0 and deviation 1, by arithmetic that is exact on every platform.
fn noise(rng: &mut fastrand::Rng) -> f32 {
    f32::from(rng.u64(..) as i16) * (3f32.sqrt() / 32_768.0)
}
