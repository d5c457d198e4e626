//! Takes a step through the graph's ops.

use std::ops::Range;

use super::attention::Layer;
use super::rope::{place, tabulate};
use super::{Context, Executor, resolve};
use crate::error::{Error, Result};
use crate::graph::{Index, Op};
use crate::step::Step;

impl Executor {
    pub(super) fn forward(&mut self, step: &Step, ops: Range<usize>) -> Result<()> {
        let Self { graph, core, caches, states, registers, router, turns, interim, cells, .. } = self;
        let (graph, tokens, level) = (&*graph, step.tokens.len(), core.level);
        let mut tabulated = None;
        for op in &graph.ops[ops] {
            let (context, pool) = (Context { level, graph, weights: &core.weights, step }, &mut core.pool);
            match op {
                &Op::Embed { table, index, scale, residual, output } => {
                    let row = |token: usize| match index {
                        Index::Token => resolve(cells, step.tokens[token]) as usize,
                        Index::Position => place(step, token).0,
                        Index::First => 0,
                    };
                    let rows = graph.weight(table).tensor.rows;
                    if let Some(row) = (0..tokens).map(row).find(|&row| row >= rows) {
                        return Err(missing_row(index, row, rows));
                    }
                    context.embed(pool, (table, row), (scale, residual), registers.write(output, tokens));
                }
                Op::Linear { input, norm, matrices, then, output } => {
                    let rows = |token| registers.read(*input).row(token);
                    let (linear, pool) = core.linear((graph, step.role), tokens, rows, *norm, matrices);
                    linear.plain(pool, matrices, *then, registers.write(*output, tokens));
                }
                Op::GatedLinear { input, norm, gate, up, activation, output } => {
                    let rows = |token| registers.read(*input).row(token);
                    let (linear, pool) = core.linear((graph, step.role), tokens, rows, *norm, &[*gate, *up]);
                    linear.gated(pool, [gate, up], *activation, registers.write(*output, tokens));
                }
                Op::RopeStore(op) => {
                    if !op.rope.frequencies.is_empty() && tabulated.replace(&op.rope) != Some(&op.rope) {
                        tabulate(pool, step, &op.rope, turns.view_mut());
                    }
                    let qkv = registers.write(op.qkv, tokens);
                    context.rope_store(pool, op, turns.view(), qkv, caches.part_mut(op.cache.0));
                }
                Op::Attention(op) => {
                    let ([qkv], out) = registers.split([op.qkv], op.output, tokens);
                    let (heads, cache) = (graph.caches[op.cache.0], caches.part(op.cache.0));
                    let sinks = op.sinks.map(|sinks| context.vector(sinks));
                    Layer { level, heads, op, sinks, qkv, cache }.run(pool, step, interim.view_mut(), out);
                }
                Op::Blend(op) => {
                    let gates = op.gate.map_or(op.input, |gate| gate.columns);
                    let (inputs, out) = registers.split([op.input.value, gates.value], op.output, tokens);
                    context.blend(pool, op, inputs, out);
                }
                Op::Conv(op) => {
                    let ([input], out) = registers.split([op.input.value], op.output, tokens);
                    context.conv(pool, op, input, states.part_mut(op.state.0), out);
                }
                Op::Recur(op) => {
                    let (inputs, out) = registers.split([op.input, op.rates.value], op.output, tokens);
                    context.recur(pool, op, inputs, [states.part_mut(op.state.0), interim.view_mut()], out);
                }
                Op::Route(op) => {
                    let ([logits], out) = registers.split([op.logits.value], op.output, tokens);
                    context.route(pool, op, logits, out);
                }
                Op::Experts(op) => core.experts((graph, step), op, registers, router, interim.view_mut()),
            }
        }
        Ok(())
    }
}

fn missing_row(index: Index, row: usize, rows: usize) -> Error {
    Error::Invalid(match index {
        Index::Position => format!("position {row} is past the model's {rows} positions\n  shorten the input"),
        Index::Token | Index::First => {
            format!("token {row} is not among the model's {rows} tokens\n  use the model's own tokenizer")
        }
    })
}
