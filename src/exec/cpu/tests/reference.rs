//! Random weights, and the graph's meaning in plain f64 to hold the executor against.

use fastrand::Rng;
use half::f16;

use crate::file::Tensor;
use crate::graph::{Activation, Builder, Graph, Head, Heads, Matrix, Norm, Op, Pairs, Rope, ValueId, WeightId};
use crate::quant::{self, Format};

/// A graph under construction, with its tensors' bytes.
pub(super) struct Draft {
    pub builder: Builder,
    pub rng: Rng,
    bytes: Vec<u8>,
}

pub(super) struct Model {
    pub graph: Graph,
    pub bytes: Vec<u8>,
}

impl Draft {
    pub(super) fn new(seed: u64) -> Self {
        Self { builder: Builder::default(), rng: Rng::with_seed(seed), bytes: Vec::new() }
    }

    fn tensor(&mut self, format: Format, [rows, cols]: [usize; 2], fill: impl FnOnce(&mut Rng, &mut [u8])) -> Tensor {
        let offset = self.bytes.len();
        self.bytes.resize(offset + format.bytes((rows * cols) as u64) as usize, 0);
        fill(&mut self.rng, &mut self.bytes[offset..]);
        Tensor { name: format!("at {offset}"), format, rows, cols, file: 0, offset: offset as u64 }
    }

    pub(super) fn random(&mut self, format: Format, shape: [usize; 2], deviation: f32) -> WeightId {
        let tensor = self.tensor(format, shape, |rng, out| quant::randomize(format, deviation, rng, out));
        self.builder.matrix(tensor)
    }

    pub(super) fn table(&mut self, cols: usize, values: &[f32]) -> WeightId {
        let shape = [values.len() / cols, cols];
        let tensor = self.tensor(Format::F32, shape, |_, out| quant::encode(Format::F32, values, out));
        self.builder.matrix(tensor)
    }

    /// Values from 0.5 to 1.5.
    pub(super) fn vector(&mut self, len: usize) -> WeightId {
        let values: Vec<f32> = (0..len).map(|_| self.rng.f32() + 0.5).collect();
        let tensor = self.tensor(Format::F32, [1, len], |_, out| quant::encode(Format::F32, &values, out));
        self.builder.vector(tensor)
    }

    pub(super) fn matrix(&mut self, format: Format, [rows, cols]: [usize; 2], bias: bool) -> Matrix {
        let weight = self.random(format, [rows, cols], (cols as f32).sqrt().recip());
        Matrix { weight, bias: bias.then(|| self.vector(rows)) }
    }

    pub(super) fn norm(&mut self, width: usize) -> Option<Norm> {
        Some(Norm { weight: self.vector(width), epsilon: 1e-5 })
    }

    /// Ends the graph with a head that keeps `value`, of `width` elements, alive.
    pub(super) fn finish(mut self, value: ValueId, width: usize) -> Model {
        let matrix = self.matrix(Format::F32, [3, width], false);
        self.finish_with(Head { input: value, norm: None, matrix, cap: None })
    }

    pub(super) fn finish_with(self, head: Head) -> Model {
        Model { graph: self.builder.finish(head), bytes: self.bytes }
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// One sequence.
pub(super) struct Reference<'a> {
    graph: &'a Graph,
    weights: Vec<Vec<f64>>,
    /// Each layer's rows of keys and values.
    caches: Vec<Vec<Vec<f64>>>,
    /// The latest token's values.
    pub values: Vec<Vec<f64>>,
}

impl<'a> Reference<'a> {
    pub(super) fn new(Model { graph, bytes }: &'a Model) -> Self {
        let decode = |tensor: &Tensor| {
            let mut values = vec![0.0; tensor.rows * tensor.cols];
            let len = tensor.format.bytes(values.len() as u64) as usize;
            quant::decode(tensor.format, &bytes[tensor.offset as usize..][..len], &mut values);
            values.into_iter().map(f64::from).collect()
        };
        let weights = graph.weights.iter().map(|weight| decode(&weight.tensor)).collect();
        Self {
            graph,
            weights,
            caches: vec![Vec::new(); graph.caches.len()],
            values: vec![Vec::new(); graph.widths.len()],
        }
    }

    /// Takes the next token, and returns its logits.
    pub(super) fn push(&mut self, token: u32, position: usize) -> Vec<f64> {
        for op in &self.graph.ops {
            self.values[op.values().1.0] = match op {
                Op::Embed { table, output, .. } => {
                    self.weights[table.0].chunks(self.graph.widths[output.0]).nth(token as usize).unwrap().to_vec()
                }
                Op::Linear { input, norm, matrices, then, output } => {
                    let residual = &(*then == crate::graph::Then::Add);
                    let products = matrices.iter().flat_map(|matrix| self.product(*input, *norm, matrix));
                    let before = |index: usize| if *residual { self.values[output.0][index] } else { 0.0 };
                    products.enumerate().map(|(index, product)| product + before(index)).collect()
                }
                Op::GatedLinear { input, norm, gate, up, activation, .. } => {
                    let activate = |x: f64| match activation {
                        Activation::Silu => x / (1.0 + (-x).exp()),
                        _ => {
                            x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
                        }
                    };
                    let [gates, ups] = [gate, up].map(|matrix| self.product(*input, *norm, matrix));
                    gates.into_iter().zip(ups).map(|(gate, up)| activate(gate) * up).collect()
                }
                crate::graph::Op::RopeStore(crate::graph::RopeStore { qkv, rope, cache, .. }) => {
                    let (Heads { heads, kv_heads, size, .. }, mut qkv) =
                        (self.graph.caches[cache.0], self.values[qkv.0].clone());
                    qkv.chunks_mut(size).take(heads + kv_heads).for_each(|head| self.rotate(rope, position, head));
                    let narrow = |value: &f64| f16::from_f64(value.clamp(-65504.0, 65504.0)).to_f64();
                    self.caches[cache.0].push(qkv[heads * size..].iter().map(narrow).collect());
                    qkv
                }
                Op::Blend(_) | Op::Conv(_) | Op::Recur(_) | Op::Route(_) | Op::Experts(_) => todo!(),
                Op::Attention(crate::graph::Attention { qkv, cache, scale, .. }) => {
                    let (Heads { heads, kv_heads, size, .. }, rows) =
                        (self.graph.caches[cache.0], &self.caches[cache.0]);
                    let attend = |(head, query): (usize, &[f64])| {
                        let key = head / (heads / kv_heads) * size;
                        let scores: Vec<f64> =
                            rows.iter().map(|row| dot(query, &row[key..]) * f64::from(*scale)).collect();
                        let top = scores.iter().copied().fold(f64::MIN, f64::max);
                        let weights: Vec<f64> = scores.iter().map(|score| (score - top).exp()).collect();
                        let (total, value) = (weights.iter().sum::<f64>(), kv_heads * size + key);
                        (value..value + size)
                            .map(move |at| rows.iter().zip(&weights).map(|(row, w)| row[at] * w).sum::<f64>() / total)
                    };
                    self.values[qkv.0].chunks(size).take(heads).enumerate().flat_map(attend).collect()
                }
            };
        }
        let head = &self.graph.head;
        self.product(head.input, head.norm, &head.matrix)
    }

    fn product(&self, input: ValueId, norm: Option<Norm>, matrix: &Matrix) -> Vec<f64> {
        let mut x = self.values[input.0].clone();
        if let Some(Norm { weight, epsilon }) = norm {
            let rms = (dot(&x, &x) / x.len() as f64 + f64::from(epsilon)).sqrt();
            x.iter_mut().zip(&self.weights[weight.0]).for_each(|(x, weight)| *x *= weight / rms);
        }
        let bias = |row: usize| matrix.bias.map_or(0.0, |bias| self.weights[bias.0][row]);
        self.weights[matrix.weight.0]
            .chunks(x.len())
            .enumerate()
            .map(|(row, weights)| dot(weights, &x) + bias(row))
            .collect()
    }

    fn rotate(&self, rope: &Rope, position: usize, head: &mut [f64]) {
        for (i, frequency) in rope.frequencies.iter().enumerate() {
            let divisor = rope.divisors.map_or(1.0, |divisors| self.weights[divisors.0][i]);
            let (sine, cosine) = (position as f64 * frequency / divisor).sin_cos();
            let (a, b) =
                if rope.pairs == Pairs::Adjacent { (2 * i, 2 * i + 1) } else { (i, i + rope.frequencies.len()) };
            let (x, y) = (head[a] * f64::from(rope.magnitude), head[b] * f64::from(rope.magnitude));
            (head[a], head[b]) = (x * cosine - y * sine, x * sine + y * cosine);
        }
    }
}
