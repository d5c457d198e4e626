//! What the kernel cases check, and how each is set up.

use std::fmt;

use super::graphs::Bench;
use crate::graph::{Activation, Graph, Head, Heads, Memories, Pairs};
use crate::plan::Options;
use crate::plan::program::Stage;
use crate::quant::Format;
use crate::step::{PAGE, Role, Step, WIDTH};

pub(super) const BATCH: usize = 150;
const FAR: usize = 1_000_000;

#[derive(Clone, Copy, Debug)]
pub(super) enum Ending {
    /// A norm before, and a bias after.
    Normed,
    Residual,
    Activated(Activation),
    /// The gate's format is the product's own. Both matrices have biases.
    Gated {
        activation: Activation,
        up: Format,
    },
}

/// The blends that families use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Recipe {
    LayerNorm,
    PostNorm,
    NormThenGate,
    GateThenNorm,
    OneGate,
}

/// A layer of experts. `gate` is the format of their gates, if they have any.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mixture {
    pub count: usize,
    pub used: usize,
    pub gate: Option<Format>,
    pub format: Format,
    pub activation: Activation,
    pub width: usize,
    pub hidden: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Subject {
    Embed {
        format: Format,
        cols: usize,
    },
    /// `size` is the magnitude of the inputs.
    Product {
        format: Format,
        rows: usize,
        cols: usize,
        ending: Ending,
        size: f32,
    },
    Head {
        rows: usize,
    },
    /// With `split`, under a binding limit that cuts the cache by head and by page.
    Attention {
        heads: Heads,
        pairs: Pairs,
        depth: usize,
        split: bool,
        extras: bool,
    },
    /// A few tokens that attend to `depth` others.
    Deep {
        heads: Heads,
        depth: usize,
    },
    Encoder,
    Blend(Recipe),
    /// The last field of these two is a binding limit.
    Recurrence {
        shape: Memories,
        delta: bool,
        limit: Option<u64>,
    },
    Experts(Mixture, Option<u64>),
    FarRope,
    Sample {
        vocabulary: usize,
    },
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Embed { format, .. } => write!(f, "embed {format}"),
            Self::Product { format, rows, cols, ending, size } => {
                write!(f, "linear {format} {rows}x{cols}, ")?;
                match ending {
                    Ending::Normed => write!(f, "normed"),
                    Ending::Residual => write!(f, "residual"),
                    Ending::Activated(activation) => write!(f, "{activation:?}"),
                    Ending::Gated { activation, up } => write!(f, "{activation:?} gate on {up}"),
                }?;
                if size > 1.0 { write!(f, ", inputs near {size}") } else { Ok(()) }
            }
            Self::Head { rows } => write!(f, "head of {rows} rows"),
            Self::Attention {
                heads: Heads { heads, kv_heads, size, window, format }, depth, split, extras, ..
            } => {
                write!(f, "attention {heads} on {kv_heads} heads of {size}, depth {depth}, {format}")?;
                let notes = [(window.is_some(), "window"), (split, "split cache"), (extras, "norms, cap and sinks")];
                notes.iter().filter(|note| note.0).try_for_each(|note| write!(f, ", {}", note.1))
            }
            Self::Deep { heads, depth } => {
                write!(f, "attention at depth {depth}, heads of {}, {}", heads.size, heads.format)
            }
            Self::Encoder => write!(f, "attention in both directions"),
            Self::Blend(recipe) => write!(f, "blend {recipe:?}"),
            Self::Recurrence { shape: Memories { heads, key_size, value_size, .. }, delta, .. } => {
                write!(f, "{} of {heads} heads of {key_size}x{value_size}", if delta { "delta-net" } else { "Mamba-2" })
            }
            Self::Experts(Mixture { count, used, format, activation, .. }, _) => {
                write!(f, "experts {format}, {used} of {count}, {activation:?}")
            }
            Self::FarRope => write!(f, "rope at position {FAR}"),
            Self::Sample { vocabulary } => write!(f, "sample from {vocabulary}"),
        }
    }
}

/// What is compared after each step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Look {
    /// The last op's output.
    Value,
    Logits,
    Draws,
}

impl Look {
    /// Whether this is the stage whose result is compared.
    pub(super) fn checks(self, stage: Stage) -> bool {
        matches!(
            (self, stage),
            (Self::Value, Stage::Body(_)) | (Self::Logits, Stage::Head) | (Self::Draws, Stage::Sample)
        )
    }

    pub(super) fn needs(self, stage: Stage) -> bool {
        match stage {
            Stage::Body(role) => role == Role::Decode || self == Self::Value,
            Stage::Streamed => false,
            Stage::Head => self != Self::Value,
            Stage::Sample => self == Self::Draws,
        }
    }
}

pub(crate) struct Setup {
    pub graph: Graph,
    pub(super) bench: Bench,
    pub options: Options,
    pub steps: Vec<Step>,
    pub look: Look,
}

impl Subject {
    pub(super) fn set_up(self) -> Setup {
        let mut bench = Bench::new(211);
        let mut options = Options { context: Some(3 * PAGE), batch: BATCH, parallel: WIDTH, ..Options::default() };
        let (mut look, mut head) = (Look::Value, (Format::F32, 4));
        let (input, cols, steps) = match self {
            Self::Embed { format, cols } => (bench.input(format, cols, 1.0), cols, bench.widening_steps(true)),
            Self::Product { format, rows, cols, ending, size } => {
                (bench.product(format, rows, cols, ending, size), rows, bench.widening_steps(true))
            }
            Self::Head { rows } => {
                (look, head) = (Look::Logits, (Format::Q4_0, rows));
                (bench.input(Format::F32, 32, 1.0), 32, bench.widening_steps(false))
            }
            Self::Attention { heads, pairs, depth, split, extras } => {
                (options.context, options.kv) = (Some(depth), heads.format);
                if split {
                    (options.batch, options.max_binding) =
                        (20, Some((16 * PAGE * heads.size * heads.format.code_bits().max(8) / 16) as u64));
                }
                let output = bench.attention(heads, pairs, extras, true);
                (output, heads.heads * heads.size, bench.attention_steps(depth, options.batch))
            }
            Self::Deep { heads, depth } => {
                (options.context, options.kv) = (Some(depth + PAGE), heads.format);
                (bench.attention(heads, Pairs::Halves, false, true), heads.heads * heads.size, bench.deep_steps(depth))
            }
            Self::Encoder => {
                let output = bench.attention(Heads::new(3, 3, 32), Pairs::Halves, false, false);
                (output, 96, vec![bench.step(Role::Prefill, &[(0..5, &[3]), (0..130, &[2, 0, 1])])])
            }
            Self::Blend(recipe) => (bench.blend(recipe, 1440), 1440, bench.widening_steps(true)),
            Self::Recurrence { shape, delta, limit } => {
                options.max_binding = limit;
                let output = bench.recurrence(shape, delta);
                (
                    output,
                    shape.heads * shape.value_size,
                    bench.attention_steps(200, if limit.is_some() { 30 } else { BATCH }),
                )
            }
            Self::Experts(mixture, limit) => {
                options.max_binding = limit;
                (bench.experts(mixture), mixture.width, bench.widening_steps(true))
            }
            Self::FarRope => {
                options.context = Some(FAR + PAGE);
                let (qkv, _) = bench.rope_store(Heads::new(1, 1, 8), Pairs::Adjacent, false);
                (qkv, 24, vec![bench.step(Role::Decode, &[(FAR..FAR + 5, &vec![0; FAR / PAGE + 1])])])
            }
            Self::Sample { vocabulary } => {
                (look, head, options.max_binding) =
                    (Look::Draws, (Format::F32, vocabulary), Some(600_000.max(12 * vocabulary as u64)));
                let (cols, steps) = if vocabulary > 100_000 { (8, 6) } else { (32, 24) };
                (bench.input(Format::F32, cols, 3.0), cols, bench.sampling_steps(vocabulary, steps, WIDTH))
            }
        };
        let matrix = bench.matrix(head.0, head.1, cols, false);
        let cap = matches!(self, Self::Head { rows: 7 }).then_some(1.0);
        let graph = std::mem::take(&mut bench.builder).finish(Head { input, norm: None, matrix, cap });
        Setup { graph, bench, options, steps, look }
    }
}
