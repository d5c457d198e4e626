//! The graph's meaning in plain f64, to hold the executor against.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2};

use half::f16;

use super::draft::Model;
use crate::graph::{
    Activation, Attention, Blend, Columns, Conv, Experts, Graph, Heads, Index, Matrix, Memories, Norm, Op, Pairs,
    Recur, Rope, RopeStore, Route, Rule, State, TAPS, Then, View, WeightId,
};
use crate::quant::{self, Format};

type Row = Vec<f64>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn scaled(row: &[f64], factor: f64) -> Row {
    row.iter().map(|x| x * factor).collect()
}

fn add(sums: &mut [f64], terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

fn unit_rms(row: &[f64], epsilon: f32) -> Row {
    scaled(row, (dot(row, row) / row.len() as f64 + f64::from(epsilon)).sqrt().recip())
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softmax(scores: &[f64]) -> Row {
    let top = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Row = scores.iter().map(|score| (score - top).exp()).collect();
    scaled(&weights, weights.iter().sum::<f64>().recip())
}

fn capped(x: f64, cap: Option<f32>) -> f64 {
    cap.map(f64::from).map_or(x, |cap| cap * (x / cap).tanh())
}

/// By the midpoint rule.
fn erf(x: f64) -> f64 {
    let width = x.clamp(-6.0, 6.0) / 4000.0;
    (0..4000).map(|i| (-((f64::from(i) + 0.5) * width).powi(2)).exp()).sum::<f64>() * width * FRAC_2_SQRT_PI
}

fn gated(activation: Activation, x: f64, up: f64) -> f64 {
    match activation {
        Activation::Silu => x * sigmoid(x) * up,
        Activation::Gelu => x / 2.0 * (1.0 + (FRAC_2_SQRT_PI / SQRT_2 * (x + 0.044715 * x.powi(3))).tanh()) * up,
        Activation::GeluErf => x / 2.0 * (1.0 + erf(x / SQRT_2)) * up,
        Activation::Sigmoid => sigmoid(x) * up,
        Activation::ReluSquared => x.max(0.0).powi(2) * up,
        Activation::ClampedSilu => x.min(7.0) * sigmoid(1.702 * x.min(7.0)) * (up.clamp(-7.0, 7.0) + 1.0),
    }
}

/// Each `order` elements times Sylvester's matrix, made orthonormal.
fn hadamard(head: &[f64], order: usize) -> Row {
    let entry = |i: usize, j: usize| (-1f64).powi((i & j).count_ones() as i32) / (order as f64).sqrt();
    (0..head.len()).map(|i| (0..order).map(|j| entry(i % order, j) * head[i / order * order + j]).sum()).collect()
}

/// A key or a value as it comes back from the cache.
fn cached(format: Format, head: &[f64]) -> Row {
    if format == Format::F16 {
        return head.iter().map(|x| f16::from_f64(x.clamp(-65504.0, 65504.0)).to_f64()).collect();
    }
    let zero = if format == Format::Q8_0 { 128.0 } else { 8.0 };
    let block = |block: &[f64]| {
        let (scale, codes) = quant::round_block(format, &Vec::from_iter(block.iter().map(|&x| x as f32)));
        codes.into_iter().take(block.len()).map(move |code| scale.to_f64() * (f64::from(code) - zero))
    };
    head.chunks(32).flat_map(block).collect()
}

/// One sequence, taken through the whole graph.
pub(super) struct Reference<'a> {
    graph: &'a Graph,
    weights: Vec<Row>,
    /// For each layer, token and KV head, the key and the value.
    caches: Vec<Vec<Vec<[Row; 2]>>>,
    /// For each value, each token's row.
    pub values: Vec<Vec<Row>>,
}

impl<'a> Reference<'a> {
    /// The first of `tokens` stands at `position`, with nothing before it.
    pub(super) fn new(Model { graph, bytes }: &'a Model, tokens: &[u32], position: usize) -> Self {
        let decode = |tensor: &View| {
            let mut values = vec![0.0; tensor.rows * tensor.cols];
            let len = tensor.format.bytes(values.len() as u64) as usize;
            quant::decode(tensor.format, &bytes[tensor.regions()[0].offset as usize..][..len], &mut values);
            values.into_iter().map(f64::from).collect()
        };
        let mut this = Self {
            graph,
            weights: graph.weights.iter().map(|weight| decode(&weight.tensor)).collect(),
            caches: vec![Vec::new(); graph.caches.len()],
            values: vec![vec![Vec::new(); tokens.len()]; graph.widths.len()],
        };
        for op in &graph.ops {
            let (output, mut memories) = (op.values().1.0, Vec::new());
            for (t, &token) in tokens.iter().enumerate() {
                let mut row = this.apply(op, t, (token as usize, position + t), &mut memories);
                row.resize(graph.widths[output], 0.0);
                this.values[output][t] = row;
            }
        }
        this
    }

    /// `[tokens, vocabulary]`.
    pub(super) fn logits(&self) -> Row {
        let head = &self.graph.head;
        let rows = self.values[head.input.0].iter().map(|row| self.product(&self.normed(row, head.norm), head.matrix));
        rows.flatten().map(|logit| capped(logit, head.cap)).collect()
    }

    fn apply(&mut self, op: &Op, t: usize, (token, position): (usize, usize), memories: &mut Vec<Row>) -> Row {
        let (mut row, residual) = match *op {
            Op::Embed { table, index, scale, residual, output } => {
                let row = match index {
                    Index::Token => token,
                    Index::Position => position,
                    Index::First => 0,
                };
                let mut rows = self.weights[table.0].chunks(self.graph.widths[output.0]);
                (scaled(rows.nth(row).unwrap(), scale.into()), residual)
            }
            Op::Linear { input, norm, ref matrices, then, .. } => {
                let x = self.normed(&self.values[input.0][t], norm);
                let finish = |x| if let Then::Activate(activation) = then { gated(activation, x, 1.0) } else { x };
                (matrices.iter().flat_map(|&matrix| self.product(&x, matrix)).map(finish).collect(), then == Then::Add)
            }
            Op::GatedLinear { input, norm, gate, up, activation, .. } => {
                let x = self.normed(&self.values[input.0][t], norm);
                let pairs = self.product(&x, gate).into_iter().zip(self.product(&x, up));
                (pairs.map(|(gate, up)| gated(activation, gate, up)).collect(), false)
            }
            Op::RopeStore(ref op) => (self.rope_store(op, t, position), false),
            Op::Attention(op) => (self.attention(op, t), false),
            Op::Blend(op) => (self.blend(op, t), false),
            Op::Conv(op) => (self.conv(op, t), false),
            Op::Recur(op) => (self.recur(op, t, memories), false),
            Op::Route(op) => (self.route(op, t), false),
            Op::Experts(op) => (self.experts(op, t), op.residual),
        };
        if residual {
            add(&mut row, &self.values[op.values().1.0][t]);
        }
        row
    }

    fn part(&self, columns: Columns, t: usize) -> &[f64] {
        &self.values[columns.value.0][t][columns.first..][..columns.count]
    }

    fn element(&self, vector: Option<WeightId>, at: usize) -> Option<f64> {
        vector.map(|vector| self.weights[vector.0][at])
    }

    fn normed(&self, row: &[f64], norm: Option<Norm>) -> Row {
        let Some(Norm { weight, epsilon }) = norm else { return row.to_vec() };
        unit_rms(row, epsilon).iter().zip(&self.weights[weight.0]).map(|(x, weight)| x * weight).collect()
    }

    fn product(&self, x: &[f64], matrix: Matrix) -> Row {
        self.share_of_product(x, matrix, 0, 1)
    }

    fn share_of_product(&self, x: &[f64], Matrix { weight, scale, bias }: Matrix, share: usize, shares: usize) -> Row {
        let count = self.graph.weight(weight).tensor.rows / shares;
        let rows = self.weights[weight.0].chunks(x.len()).enumerate().skip(share * count).take(count);
        rows.map(|(row, weights)| {
            dot(weights, x) * self.element(scale, row).unwrap_or(1.0) + self.element(bias, row).unwrap_or(0.0)
        })
        .collect()
    }

    fn rotated(&self, rope: &Rope, position: usize, mut head: Row) -> Row {
        for (i, frequency) in rope.frequencies.iter().enumerate() {
            let divisor = self.element(rope.divisors, i).unwrap_or(1.0);
            let (sine, cosine) = (position as f64 * frequency / divisor).sin_cos();
            let (a, b) =
                if rope.pairs == Pairs::Adjacent { (2 * i, 2 * i + 1) } else { (i, i + rope.frequencies.len()) };
            let (x, y) = (head[a] * f64::from(rope.magnitude), head[b] * f64::from(rope.magnitude));
            (head[a], head[b]) = (x * cosine - y * sine, x * sine + y * cosine);
        }
        head
    }

    fn rope_store(&mut self, op: &RopeStore, t: usize, position: usize) -> Row {
        let (Heads { heads, kv_heads, size, format, .. }, row) =
            (self.graph.caches[op.cache.0], &self.values[op.qkv.0][t]);
        let order = if format == Format::F16 { 1 } else { 1 << size.trailing_zeros() };
        let turned = |head: &[f64], norm| hadamard(&self.rotated(&op.rope, position, self.normed(head, norm)), order);
        let warmth =
            op.warmth.map_or(1.0, |(beta, period)| 1.0 + f64::from(beta) * (1.0 + (position / period) as f64).ln());
        let queries = row.chunks(size).take(heads).flat_map(|query| scaled(&turned(query, op.query_norm), warmth));
        let out = queries.chain(row[heads * size..].iter().copied()).collect();
        if let Some([keys, values]) = op.stored {
            let store = |(key, value): (&[f64], &[f64])| {
                let value = op.value_norm.map_or(value.to_vec(), |epsilon| unit_rms(value, epsilon));
                [turned(key, op.key_norm), value].map(|head| cached(format, &head))
            };
            let cell = row[keys..].chunks(size).zip(row[values..].chunks(size)).take(kv_heads).map(store).collect();
            self.caches[op.cache.0].push(cell);
        }
        out
    }

    fn attention(&self, op: Attention, t: usize) -> Row {
        let (Heads { heads, kv_heads, size, window, .. }, cells) =
            (self.graph.caches[op.cache.0], &self.caches[op.cache.0]);
        let sees = |key: &usize| !op.causal || (*key <= t && window.is_none_or(|window| t - key < window));
        let attend = |(head, query): (usize, &[f64])| {
            let seen = (0..cells.len()).filter(sees).map(|key| &cells[key][head / (heads / kv_heads)]);
            let scores = seen.clone().map(|[key, _]| capped(dot(query, key) * f64::from(op.scale), op.cap));
            let (weights, mut out) =
                (softmax(&Row::from_iter(scores.chain(self.element(op.sinks, head)))), vec![0.0; size]);
            seen.zip(weights).for_each(|([_, value], weight)| add(&mut out, &scaled(value, weight)));
            out
        };
        self.values[op.qkv.0][t].chunks(size).take(heads).enumerate().flat_map(attend).collect()
    }

    fn blend(&self, op: Blend, t: usize) -> Row {
        let gate = |row: Row, before_norm: bool| {
            let Some(gate) = op.gate.filter(|gate| gate.before_norm == before_norm) else { return row };
            let gates = self.part(gate.columns, t).iter().cycle();
            row.iter().zip(gates).map(|(&x, &by)| gated(gate.activation, by, x)).collect()
        };
        let mut row = gate(self.part(op.input, t).to_vec(), true);
        if let Some(norm) = op.norm {
            let standard = |group: &[f64]| {
                let mean = norm.bias.map_or(0.0, |_| group.iter().sum::<f64>() / norm.size as f64);
                unit_rms(&Row::from_iter(group.iter().map(|x| x - mean)), norm.epsilon)
            };
            let weights = self.weights[norm.weight.0].iter().enumerate().cycle();
            let pairs = row.chunks(norm.size).flat_map(standard).zip(weights);
            row = pairs.map(|(x, (at, weight))| x * weight + self.element(norm.bias, at).unwrap_or(0.0)).collect();
        }
        row = gate(row, false);
        if op.residual {
            add(&mut row, &self.values[op.output.0][t]);
        }
        scaled(&row, f64::from(op.scale) * self.element(op.factor, 0).unwrap_or(1.0))
    }

    fn conv(&self, op: Conv, t: usize) -> Row {
        let filter = |(channel, taps): (usize, &[f64])| {
            let input = |j: usize| (t + j).checked_sub(TAPS - 1).map_or(0.0, |t| self.part(op.input, t)[channel]);
            let sum = dot(taps, &Row::from_iter((0..TAPS).map(input))) + self.element(op.bias, channel).unwrap_or(0.0);
            sum * sigmoid(sum)
        };
        self.weights[op.taps.0].chunks(TAPS).enumerate().map(filter).collect()
    }

    /// `memories` has a column of `key_size` for each element of the output.
    fn recur(&self, op: Recur, t: usize, memories: &mut Vec<Row>) -> Row {
        let State::Memories(Memories { heads, key_heads, tiled, key_size, value_size }) = self.graph.states[op.state.0]
        else {
            panic!("{op:?} has no memories")
        };
        memories.resize(heads * value_size, vec![0.0; key_size]);
        let (row, mut out) = (&self.values[op.input.0][t], Vec::new());
        for (head, columns) in memories.chunks_mut(value_size).enumerate() {
            let key_head = if tiled { head % key_heads } else { head * key_heads / heads };
            let [mut q, mut k] = [0, 1].map(|part| row[op.starts[part] + key_head * key_size..][..key_size].to_vec());
            if let Rule::Delta { epsilon, .. } = op.rule {
                q = scaled(&q, ((dot(&q, &q) + f64::from(epsilon)) * key_size as f64).sqrt().recip());
                k = scaled(&k, (dot(&k, &k) + f64::from(epsilon)).sqrt().recip());
            }
            let rate = self.part(op.rates, t)[head] + self.weights[op.rate_bias.0][head];
            let dt = if rate > 50.0 { rate } else { rate.exp().ln_1p() };
            for (column, &v) in columns.iter_mut().zip(&row[op.starts[2] + head * value_size..]) {
                *column = scaled(column, (dt * self.weights[op.decay.0][head]).exp());
                let (u, skipped) = match op.rule {
                    Rule::Delta { beta_at, .. } => {
                        (sigmoid(self.values[op.rates.value.0][t][beta_at + head]) * (v - dot(&k, column)), 0.0)
                    }
                    Rule::Mamba { skip } => (dt * v, self.weights[skip.0][head] * v),
                };
                add(column, &scaled(&k, u));
                out.push(dot(&q, column) + skipped);
            }
        }
        out
    }

    fn route(&self, op: Route, t: usize) -> Row {
        let logits = self.part(op.logits, t);
        let scores = if op.sigmoid { logits.iter().copied().map(sigmoid).collect() } else { softmax(logits) };
        let key = |expert: usize| scores[expert] + self.element(op.preference, expert).unwrap_or(0.0);
        let mut chosen = Vec::from_iter(0..scores.len());
        chosen.sort_by(|&a, &b| key(b).total_cmp(&key(a)));
        chosen.truncate(op.used);
        let total = if op.normalise { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
        let weight = |&expert: &usize| {
            scores[expert] / total * f64::from(op.scale) * self.element(op.scales, expert).unwrap_or(1.0)
        };
        chosen.iter().map(|&expert| expert as f64).chain(chosen.iter().map(weight)).collect()
    }

    fn experts(&self, op: Experts, t: usize) -> Row {
        let (x, routes) = (self.normed(&self.values[op.input.0][t], op.norm), &self.values[op.routes.0][t]);
        let mut out = vec![0.0; self.graph.widths[op.output.0]];
        for (&expert, &weight) in routes[..op.used].iter().zip(&routes[op.used..]) {
            let product = |x: &[f64], matrix| self.share_of_product(x, matrix, expert as usize, op.count);
            let ups = product(&x, op.up).into_iter();
            let hidden: Row = match op.gate {
                Some(gate) => ups.zip(product(&x, gate)).map(|(up, gate)| gated(op.activation, gate, up)).collect(),
                None => ups.map(|up| gated(op.activation, up, 1.0)).collect(),
            };
            add(&mut out, &scaled(&product(&hidden, op.down), weight));
        }
        out
    }
}
