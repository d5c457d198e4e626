//! What a model computes, as a short list of coarse ops. A graph knows nothing of devices or shards.
//!
//! Activations are f32 and contiguous, `[tokens, width]`, and every width is a multiple of 4.

mod builder;

pub(crate) use builder::Builder;

use crate::file::Tensor;
use crate::quant::{Format, GROUP};

/// An index into [`Graph::weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WeightId(pub usize);

/// An index into [`Graph::widths`]: one activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ValueId(pub usize);

/// An index into [`Graph::caches`]: one layer's keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CacheId(pub usize);

/// A tensor, and the format that it runs in. Vectors have one row and run as F32.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub tensor: Tensor,
    pub format: Format,
}

/// A matrix that maps `cols` inputs to `rows` outputs, with an optional vector added to them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Matrix {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
}

/// `x * weight / sqrt(mean(x²) + epsilon)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Norm {
    pub weight: WeightId,
    pub epsilon: f32,
}

/// The function that a gate passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Activation {
    Silu,
    /// The tanh form.
    Gelu,
}

/// Which two elements of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pairs {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + frequencies.len()`.
    Halves,
}

/// Rotary position embedding of the first `2 * frequencies.len()` elements of each head.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians a position, with every kind of scaling already applied but for `divisors`.
    pub frequencies: Vec<f64>,
    /// A vector that divides the frequencies: GGUF's way to store Llama 3 scaling.
    pub divisors: Option<WeightId>,
    /// Multiplies the rotated elements (YaRN).
    pub magnitude: f32,
    pub pairs: Pairs,
}

/// The shape of one attention layer. Query head `h` reads KV head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Heads {
    pub heads: usize,
    pub kv_heads: usize,
    /// Elements in a head: a multiple of 8.
    pub size: usize,
}

/// One stage of the forward pass.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// `output` = each token's row of `table`.
    Embed { table: WeightId, output: ValueId },
    /// `output` = the products of `matrices` with the normed input, side by side; `+=` when `residual`.
    Linear { input: ValueId, norm: Option<Norm>, matrices: Vec<Matrix>, residual: bool, output: ValueId },
    /// `output = activation(gate · x) * (up · x)`, for the normed input `x`.
    GatedLinear {
        input: ValueId,
        norm: Option<Norm>,
        gate: Matrix,
        up: Matrix,
        activation: Activation,
        output: ValueId,
    },
    /// `qkv` holds all queries, then keys, then values. Rotates the queries in place, and stores the rotated keys
    /// and the values in the cache, as f16 that saturates.
    RopeStore { qkv: ValueId, rope: Rope, cache: CacheId },
    /// Causal `softmax(scale * q · k) · v` over the cache, for the queries at the start of `qkv`.
    Attention { qkv: ValueId, cache: CacheId, scale: f32, output: ValueId },
}

/// Turns chosen rows of `input` into logits.
#[derive(Clone, Debug)]
pub(crate) struct Head {
    pub input: ValueId,
    pub norm: Option<Norm>,
    pub matrix: Matrix,
}

/// A whole model.
#[derive(Clone, Debug)]
pub(crate) struct Graph {
    pub weights: Vec<Weight>,
    /// Elements a token, for each value.
    pub widths: Vec<usize>,
    pub caches: Vec<Heads>,
    pub ops: Vec<Op>,
    pub head: Head,
}

impl Op {
    /// The value that the op reads, and the one that it writes.
    pub(crate) fn values(&self) -> (Option<ValueId>, ValueId) {
        match *self {
            Self::Embed { output, .. } => (None, output),
            Self::Linear { input, output, .. } | Self::GatedLinear { input, output, .. } => (Some(input), output),
            Self::RopeStore { qkv, .. } => (Some(qkv), qkv),
            Self::Attention { qkv, output, .. } => (Some(qkv), output),
        }
    }
}

impl Graph {
    pub(crate) fn weight(&self, id: WeightId) -> &Weight {
        &self.weights[id.0]
    }

    /// Rows of logits, padding included.
    pub(crate) fn vocabulary(&self) -> usize {
        self.weight(self.head.matrix.weight).tensor.rows
    }

    /// Whether both graphs read the same tensors.
    pub(crate) fn is_of(&self, other: &Self) -> bool {
        self.weights.iter().map(|weight| &weight.tensor).eq(other.weights.iter().map(|weight| &weight.tensor))
    }

    /// Runs every float matrix in `format`, where its rows are whole blocks.
    pub(crate) fn quantize(&mut self, format: Format) {
        for Weight { tensor, format: running } in &mut self.weights {
            if tensor.rows > 1 && tensor.format.is_float() && tensor.cols.is_multiple_of(GROUP) {
                *running = format;
            }
        }
    }

    /// Assigns values to a few buffers, like registers: values whose lives overlap never share one.
    /// Returns each value's buffer, and each buffer's width.
    pub(crate) fn registers(&self) -> (Vec<usize>, Vec<usize>) {
        let mut last_use = vec![0; self.widths.len()];
        for (at, (input, output)) in self.ops.iter().map(Op::values).enumerate() {
            input.into_iter().chain([output]).for_each(|value| last_use[value.0] = at);
        }
        last_use[self.head.input.0] = self.ops.len();
        let mut assigned = vec![usize::MAX; self.widths.len()];
        let (mut widths, mut busy_until) = (Vec::<usize>::new(), Vec::new());
        for (at, (_, ValueId(value))) in self.ops.iter().map(Op::values).enumerate() {
            if assigned[value] != usize::MAX {
                continue;
            }
            let free = (0..widths.len()).filter(|&register| busy_until[register] < at);
            let register =
                free.min_by_key(|&register| widths[register].abs_diff(self.widths[value])).unwrap_or_else(|| {
                    widths.push(0);
                    busy_until.push(0);
                    widths.len() - 1
                });
            widths[register] = widths[register].max(self.widths[value]);
            busy_until[register] = last_use[value];
            assigned[value] = register;
        }
        (assigned, widths)
    }
}
