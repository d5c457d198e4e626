//! The graphs and steps of the kernel cases. An F32 embedding table supplies each op's random input.

use std::fmt;
use std::ops::Range;

use crate::file::Tensor;
use crate::graph::{Activation, Builder, Graph, Head, Heads, Matrix, Norm, Op, Pairs, Rope, ValueId, WeightId};
use crate::plan::Options;
use crate::plan::program::Stage;
use crate::quant::{self, Format};
use crate::step::{Draw, PAGE, Role, Sampling, Step, Token, WIDTH};
use crate::weights::Weights;

/// Rows in the tables of inputs.
const INPUTS: usize = 211;
const BATCH: usize = 150;
const FAR: usize = 1_000_000;

#[derive(Clone, Copy, Debug)]
pub(super) enum Ending {
    /// A norm before, and a bias after.
    Normed,
    Residual,
    /// The gate's format is the product's own. Both matrices have biases.
    Gated {
        activation: Activation,
        up: Format,
    },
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
    },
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
                    Ending::Gated { activation, up } => write!(f, "{activation:?} gate on {up}"),
                }?;
                if size > 1.0 { write!(f, ", inputs near {size}") } else { Ok(()) }
            }
            Self::Head { rows } => write!(f, "head of {rows} rows"),
            Self::Attention { heads: Heads { heads, kv_heads, size, .. }, depth, split, .. } => {
                let split = if split { ", split cache" } else { "" };
                write!(f, "attention {heads} on {kv_heads} heads of {size}, depth {depth}{split}")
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
    pub(super) fn needs(self, stage: Stage) -> bool {
        match stage {
            Stage::Body(role) => role == Role::Decode || self == Self::Value,
            Stage::Head => self != Self::Value,
            Stage::Sample => self == Self::Draws,
        }
    }
}

pub(crate) struct Setup {
    pub graph: Graph,
    pub weights: Weights,
    pub options: Options,
    pub steps: Vec<Step>,
    pub look: Look,
}

/// A graph under construction, with the bytes of its random weights.
struct Bench {
    builder: Builder,
    bytes: Vec<u8>,
    rng: fastrand::Rng,
}

impl Bench {
    fn tensor(&mut self, format: Format, rows: usize, cols: usize, deviation: f32) -> Tensor {
        let offset = self.bytes.len();
        self.bytes.resize(offset + format.bytes((rows * cols) as u64) as usize, 0);
        quant::randomize(format, deviation, &mut self.rng, &mut self.bytes[offset..]);
        Tensor { name: "a test tensor".into(), format, rows, cols, file: 0, offset: offset as u64 }
    }

    fn vector(&mut self, cols: usize) -> WeightId {
        let tensor = self.tensor(Format::F32, 1, cols, 1.0);
        self.builder.vector(tensor)
    }

    fn matrix(&mut self, format: Format, rows: usize, cols: usize, biased: bool) -> Matrix {
        let tensor = self.tensor(format, rows, cols, (cols as f32).sqrt().recip());
        Matrix { weight: self.builder.matrix(tensor), bias: biased.then(|| self.vector(rows)) }
    }

    fn input(&mut self, format: Format, cols: usize, size: f32) -> ValueId {
        let tensor = self.tensor(format, INPUTS, cols, size);
        let table = self.builder.matrix(tensor);
        self.builder.embed(table)
    }

    fn product(&mut self, format: Format, rows: usize, cols: usize, ending: Ending, size: f32) -> ValueId {
        let input = self.input(Format::F32, cols, size);
        let matrix = self.matrix(format, rows, cols, !matches!(ending, Ending::Residual));
        match ending {
            Ending::Normed => {
                let norm = Norm { weight: self.vector(cols), epsilon: 1e-5 };
                self.builder.linear(input, Some(norm), &[matrix])
            }
            Ending::Residual => {
                let residual = self.input(Format::F32, rows, size);
                self.builder.add_linear(residual, input, matrix);
                residual
            }
            Ending::Gated { activation, up } => {
                let up = self.matrix(up, rows, cols, true);
                self.builder.gated_linear(input, None, [matrix, up], activation)
            }
        }
    }

    /// Returns the input and the output. Heads of 96 leave part of themselves unrotated.
    fn attention(&mut self, heads: Heads, pairs: Pairs) -> (ValueId, ValueId) {
        let qkv = self.input(Format::F32, (heads.heads + 2 * heads.kv_heads) * heads.size, 1.5);
        let count = if heads.size == 96 { 18 } else { heads.size / 2 };
        let frequencies = (0..count).map(|pair| 10_000f64.powf(-(pair as f64) / count as f64)).collect();
        let rope = Rope { frequencies, divisors: None, magnitude: 1.1, pairs, beyond: None };
        (qkv, self.builder.attention(qkv, heads, rope, (heads.size as f32).sqrt().recip()))
    }

    /// A step of random tokens at these positions, of sequences with these pages.
    fn step(&mut self, role: Role, runs: &[(Range<usize>, &[u32])]) -> Step {
        let mut step = Step { role, ..Step::default() };
        for (positions, pages) in runs {
            let tokens = positions.clone().map(|_| Token::Known(self.rng.u32(..INPUTS as u32)));
            step.push_run(tokens, positions.start, pages);
        }
        step
    }

    /// Steps that reach every width of the matvec, and with `prefill` both tiles of the matmul.
    fn widening_steps(&mut self, prefill: bool) -> Vec<Step> {
        let decodes = [1, 2, 3, 7].map(|count| (Role::Decode, count));
        let prefills = [8, 13, BATCH - 11].map(|count| (Role::Prefill, count));
        let sizes = decodes.into_iter().chain(prefills.into_iter().filter(|_| prefill));
        sizes.map(|(role, count)| self.step(role, &[(0..count, &[0, 1, 2])])).collect()
    }

    /// Two sequences whose pages are shuffled together, read in ragged batches and then continued.
    fn attention_steps(&mut self, depth: usize, batch: usize) -> Vec<Step> {
        let mut pages: Vec<u32> = (0..depth.div_ceil(PAGE) as u32 + 2).collect();
        self.rng.shuffle(&mut pages);
        let (short, long) = pages.split_at(2);
        let mut steps = vec![
            self.step(Role::Decode, &[(0..1, long)]),
            self.step(Role::Prefill, &[(0..3, short), (1..6, long)]),
            self.step(Role::Prefill, &[(6..13, long), (3..batch.min(70), short)][..if batch > 80 { 2 } else { 1 }]),
        ];
        let short_end = if batch > 80 { 70 } else { 3 };
        for positions in crate::plan::pieces(13..depth - 6, batch - 3) {
            steps.push(self.step(Role::Prefill, &[(positions, long)]));
        }
        steps.push(self.step(Role::Decode, &[(depth - 6..depth - 5, long)]));
        steps.push(self.step(Role::Decode, &[(short_end..short_end + 2, short), (depth - 5..depth, long)]));
        steps
    }

    /// Draws under every kind of filter. Some tokens, and some recent ones, are the previous step's draws.
    fn sampling_steps(&mut self, vocabulary: usize) -> Vec<Step> {
        let steps = (0..24).map(|index| {
            let mut step = self.step(Role::Decode, &[(0..WIDTH - index % 3, &[0])]);
            let (cells, earlier) = ((index % 2 * WIDTH) as u32, ((index + 1) % 2 * WIDTH) as u32);
            for row in 0..step.tokens.len() {
                let rng = &mut self.rng;
                let sampling = Sampling {
                    temperature: [0.0, 0.5, 0.8, 1.0, 3.0][rng.usize(..5)],
                    top_k: [0, 0, 1, 5, 40, 40, 190, 2000][rng.usize(..8)],
                    top_p: [1.0, 0.95, 0.5, 0.0][rng.usize(..4)],
                    min_p: [0.0, 0.05, 0.001][rng.usize(..3)],
                    repeat_penalty: [1.0, 2.5][rng.usize(..2)],
                };
                let first = step.recent.len();
                if sampling.repeat_penalty != 1.0 {
                    step.recent.extend((0..rng.usize(1..60)).map(|_| Token::Known(rng.u32(..300))));
                    step.recent.extend((index > 0).then_some(Token::Drawn(earlier)));
                }
                let (limit, noise) = ((vocabulary - 9 * (row % 2)) as u32, rng.u32(..));
                let recent = first..step.recent.len();
                step.draws.push(Draw { row, cell: cells + row as u32, sampling, limit, noise, recent });
            }
            step
        });
        steps.collect()
    }
}

impl Subject {
    pub(super) fn set_up(self) -> Setup {
        let mut bench = Bench { builder: Builder::default(), bytes: Vec::new(), rng: fastrand::Rng::with_seed(7) };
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
            Self::Attention { heads, pairs, depth, split } => {
                options.context = Some(depth);
                if split {
                    (options.batch, options.max_binding) = (20, Some(4 * (4 * PAGE * heads.size) as u64));
                }
                (bench.attention(heads, pairs).1, heads.heads * heads.size, bench.attention_steps(depth, options.batch))
            }
            Self::FarRope => {
                options.context = Some(FAR + PAGE);
                let (qkv, _) = bench.attention(Heads { heads: 1, kv_heads: 1, size: 8, window: None }, Pairs::Adjacent);
                (qkv, 24, vec![bench.step(Role::Decode, &[(FAR..FAR + 5, &vec![0; FAR / PAGE + 1])])])
            }
            Self::Sample { vocabulary } => {
                (look, head, options.max_binding) = (Look::Draws, (Format::F32, vocabulary), Some(600_000));
                (bench.input(Format::F32, 32, 3.0), 32, bench.sampling_steps(vocabulary))
            }
        };
        let matrix = bench.matrix(head.0, head.1, cols, false);
        let mut graph = bench.builder.finish(Head { input, norm: None, matrix, cap: None });
        if matches!(self, Self::FarRope) {
            graph.ops.retain(|op| !matches!(op, Op::Attention { .. }));
            graph.widths.pop();
        }
        Setup { graph, weights: Weights::from_bytes(bench.bytes), options, steps, look }
    }
}
