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
#[cfg(test)]
mod tests;
mod vocabulary;

use std::io::Write;
use std::str::FromStr;

use shape::Part;
pub use shape::{Mix, Scaling, Shape};

use crate::error::{Bytes, Error, Result};
use crate::file::gguf::{ALIGNMENT, write_header};
use crate::file::{Entry, Header, Metadata, Tensor, Value};
use crate::model::Model;
use crate::models;
use crate::models::rope::{Blend, Spectrum};
use crate::quant::{self, Format};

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

type Filled = (Tensor, Fill);

/// What a tensor holds.
enum Fill {
    /// Random blocks with this deviation.
    Matrix(f32),
    /// Floats with this mean and deviation.
    Vector(f32, f32),
    Exactly(Vec<f32>),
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
        let size = header.len() as u64 + tensors.iter().map(|(tensor, _)| padded_size(tensor)).sum::<u64>();
        let mut bytes = Vec::new();
        (bytes.try_reserve_exact(size.try_into().unwrap_or(usize::MAX)).map_err(std::io::Error::from))
            .and_then(|()| self.stream(&header, &tensors, &mut bytes))
            .map_err(Error::io(format!("cannot hold a synthetic model of {}", Bytes(size))))?;
        // Reading from memory never waits.
        pollster::block_on(Model::from_bytes(bytes))
    }

    /// The file's header and its tensors, once they are known to make a sound graph.
    fn contents(&self) -> Result<(Vec<u8>, Vec<Filled>)> {
        let Shape { layers, embed, ff, heads, kv_heads, head_size, vocabulary, rope_size, .. } = self.shape;
        let widths = [embed, ff, heads.saturating_mul(head_size), kv_heads.saturating_mul(head_size), vocabulary];
        if layers > 1 << 10 || widths.into_iter().chain(rope_size).any(|width| width > 1 << 20) {
            return Err(Error::Invalid(
                "this synthetic shape is too large\n  keep to 1,024 layers, and to 1,048,576 for other sizes".into(),
            ));
        }
        let filled = self.tensors();
        let tensors: Vec<Tensor> = filled.iter().map(|(tensor, _)| tensor.clone()).collect();
        let entries = tensors.iter().map(|tensor| (tensor.name.clone(), Entry::Known(tensor.clone())));
        let header = Header { metadata: self.metadata(), tensors: entries.collect(), ..Header::default() };
        models::graph(&header)?;
        Ok((write_header(&header.metadata, &tensors), filled))
    }

    fn metadata(&self) -> Metadata {
        let shape = &self.shape;
        let name = Shape::NAMED.iter().find(|(_, named)| named == shape).map_or("synthetic", |(name, _)| name);
        let (count, text) = (|count: usize| Value::Integer(count as i64), |text: &str| Value::Text(text.into()));
        let mut keys = vec![
            ("general.architecture", text("llama")),
            ("general.name", text(&format!("{name}:{}", self.mix))),
            ("general.file_type", count(self.mix.file_type())),
            ("llama.block_count", count(shape.layers)),
            ("llama.context_length", count(shape.context)),
            ("llama.embedding_length", count(shape.embed)),
            ("llama.feed_forward_length", count(shape.ff)),
            ("llama.attention.head_count", count(shape.heads)),
            ("llama.attention.head_count_kv", count(shape.kv_heads)),
            ("llama.attention.key_length", count(shape.head_size)),
            ("llama.attention.value_length", count(shape.head_size)),
            ("llama.attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
            ("llama.rope.freq_base", Value::Float(shape.rope_base.into())),
            ("llama.rope.dimension_count", count(shape.rope_size.unwrap_or(shape.head_size))),
        ];
        if let Scaling::Linear { factor } | Scaling::Yarn { factor, .. } = shape.rope_scaling {
            keys.push(("llama.rope.scaling.factor", Value::Float(factor.into())));
        }
        if let Scaling::Yarn { original, .. } = shape.rope_scaling {
            keys.push(("llama.rope.scaling.type", text("yarn")));
            keys.push(("llama.rope.scaling.original_context_length", count(original)));
        }
        keys.into_iter().chain(vocabulary::keys(shape.vocabulary)).map(|(key, value)| (key.into(), value)).collect()
    }

    /// The tensors in the file's order, with offsets from the start of its data.
    fn tensors(&self) -> Vec<Filled> {
        let Shape { layers, embed, ff, heads, kv_heads, head_size, vocabulary, tied, biases, .. } = self.shape;
        let tensor = |name: String, format, rows, cols| Tensor { name, format, rows, cols, file: 0, offset: 0 };
        let vector = |name, cols, fill| (tensor(name, Format::F32, 1, cols), fill);
        let norm = |name: &str| vector(format!("{name}.weight"), embed, Fill::Vector(1.0, 0.2));
        let matrix = |name: &str, rows, cols: usize, part, gain: f32| {
            let format = self.mix.format(part, layers, cols);
            (tensor(format!("{name}.weight"), format, rows, cols), Fill::Matrix(gain / (cols as f32).sqrt()))
        };

        let mut all = vec![matrix("token_embd", vocabulary, embed, if tied { Part::Logits } else { Part::Other }, 1.0)];
        if let Scaling::Llama3 { factor, original } = self.shape.rope_scaling {
            let (base, rotated) = (self.shape.rope_base.into(), self.shape.rope_size.unwrap_or(head_size));
            let blend = Blend::Llama3 { original: original as f64, slow: 1.0, fast: 4.0 };
            let pairs = Spectrum { base, rotated, factor: factor.into(), blend }.pairs();
            let divisors = pairs.map(|(_, scale)| scale.recip() as f32).collect();
            all.push(vector("rope_freqs.weight".into(), rotated / 2, Fill::Exactly(divisors)));
        }
        for layer in 0..layers {
            all.extend(["attn_norm", "ffn_norm"].map(|name| norm(&format!("blk.{layer}.{name}"))));
            for (name, rows, cols, part) in [
                ("attn_q", heads * head_size, embed, Part::Other),
                ("attn_k", kv_heads * head_size, embed, Part::Other),
                ("attn_v", kv_heads * head_size, embed, Part::Sensitive(layer)),
                ("attn_output", embed, heads * head_size, Part::Other),
                ("ffn_gate", ff, embed, Part::Other),
                ("ffn_up", ff, embed, Part::Other),
                ("ffn_down", embed, ff, Part::Sensitive(layer)),
            ] {
                let name = format!("blk.{layer}.{name}");
                all.push(matrix(&name, rows, cols, part, 1.0));
                all.extend(biases.then(|| vector(format!("{name}.bias"), rows, Fill::Vector(0.0, 0.3))));
            }
        }
        all.push(norm("output_norm"));
        all.extend((!tied).then(|| matrix("output", vocabulary, embed, Part::Logits, 3.0)));
        let mut offset = 0;
        for (tensor, _) in &mut all {
            tensor.offset = offset;
            offset += padded_size(tensor);
        }
        all
    }

    fn stream(&self, header: &[u8], tensors: &[Filled], out: &mut impl Write) -> std::io::Result<()> {
        out.write_all(header)?;
        let (mut rng, mut piece) = (fastrand::Rng::with_seed(self.seed), Vec::new());
        for (tensor, fill) in tensors {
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
            let padding = padded_size(tensor) - tensor.rows as u64 * tensor.row_bytes();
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

fn padded_size(tensor: &Tensor) -> u64 {
    (tensor.rows as u64 * tensor.row_bytes()).next_multiple_of(ALIGNMENT)
}

/// Uniform, with mean 0 and deviation 1, by arithmetic that is exact on every platform.
fn noise(rng: &mut fastrand::Rng) -> f32 {
    f32::from(rng.u64(..) as i16) * (3f32.sqrt() / 32_768.0)
}
