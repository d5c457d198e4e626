//! Lowers whatever multiplies by weights: linear ops, experts and the head.

use super::{EACH_TOKEN, Form, Lowering, fixed, onto};
use crate::graph::{Experts, Norm};
use crate::kernel::{Finish, Inputs, Linear, Part, Target};
use crate::plan::place::Product;
use crate::plan::program::Access::{Read, Write};
use crate::plan::program::{Axis, Binding, Cost, Count, Slice};
use crate::plan::shard::Shard;

/// Where a product is read from and written to.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    input: Slice,
    output: Slice,
    /// The column that `output` starts at, and its elements a row.
    first: usize,
    stride: usize,
    inputs: Inputs,
    /// With experts: the routes for a matvec, or their tiles for a matmul.
    routing: Option<Slice>,
}

impl Ends {
    pub(super) fn new(input: Slice, output: Slice, stride: usize) -> Self {
        Self { input, output, first: 0, stride, inputs: Inputs::Tokens, routing: None }
    }
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, shards: &Product, norm: Option<Norm>, form: Form, ends: Ends) {
        // Whether the prepared buffer holds this input, and if so whether as bytes.
        let mut prepared = None;
        for (shard, finish) in shards {
            let integer = self.target.multiplies_bytes(shard.format);
            if matches!(form, Form::Matmul(_)) && (integer || norm.is_some()) {
                if prepared.replace(integer) != Some(integer) {
                    self.prepare(shard.cols, norm, integer, ends);
                }
                self.multiply(shard, *finish, None, form, Ends { input: self.placed.scratch.prepared, ..ends });
            } else {
                self.multiply(shard, *finish, norm, form, ends);
            }
        }
    }

    fn prepare(&mut self, cols: usize, norm: Option<Norm>, integer: bool, ends: Ends) {
        let bindings = [
            Some(Binding(4, Read, ends.input)),
            self.vector(5, norm.map(|norm| norm.weight)),
            Some(Binding(6, Write, self.placed.scratch.prepared)),
        ];
        let part = Part { scalar: norm.map_or(0.0, |norm| norm.epsilon), ..Part::default() };
        let rows = if let Inputs::Pairs { used, fan, .. } = ends.inputs { used / fan } else { 1 };
        let grid = [Axis(Count::Tokens(rows), 1), Axis::ONE, Axis::ONE];
        self.emit(self.target.prepare(cols, norm.is_some(), integer), part, &bindings, grid);
    }

    fn multiply(&mut self, shard: &Shard, finish: Finish, norm: Option<Norm>, form: Form, ends: Ends) {
        let (&Shard { format, cols, stack_rows, scale, bias, .. }, inputs) = (shard, ends.inputs);
        let linear = Linear {
            format,
            rows: stack_rows,
            cols,
            norm: norm.is_some(),
            scale: scale.is_some(),
            bias: bias.is_some(),
            finish,
            inputs,
        };
        let kernel = match form {
            Form::Matvec(tokens) => self.target.matvec(linear, tokens),
            Form::Matmul(tokens) => self.target.matmul(linear, tokens),
        };
        let rows = shard.columns.len().next_multiple_of(8) << usize::from(matches!(finish, Finish::Paired(_)));
        let across = fixed(rows, kernel.constant("LANES") * kernel.constant("ROWS"));
        let tile = kernel.constant("TOKENS") * kernel.constant("TEAMS").max(1);
        let (along, share) = match (inputs, form) {
            (Inputs::Tokens, _) => (Axis(Count::Tokens(1), tile), 1.0),
            (Inputs::Draws, _) => (Axis(Count::Draws, tile), 1.0),
            (Inputs::Pairs { used, experts, .. }, _) => {
                let count = if ends.routing == Some(self.placed.scratch.tiles) {
                    Count::Tiles { used, experts, tile }
                } else {
                    Count::Tokens(used)
                };
                (Axis(count, 1), used as f64 / experts as f64)
            }
        };
        let grid =
            if matches!(form, Form::Matvec(_)) { [across, along, Axis::ONE] } else { [along, across, Axis::ONE] };
        let bindings = [
            Some(Binding(3, Read, shard.weights)),
            Some(Binding(4, Read, ends.input)),
            self.vector(5, norm.map(|norm| norm.weight)),
            Some(Binding(6, onto(matches!(finish, Finish::Residual | Finish::Gate(_))), ends.output)),
            bias.map(|bias| Binding(7, Read, bias)),
            ends.routing.map(|routing| Binding(8, Read, routing)),
            scale.map(|scale| Binding(9, Read, scale)),
        ];
        let part = Part {
            stride: ends.stride as u32,
            first_expert: shard.experts.start as u32,
            experts: shard.experts.len() as u32,
            scalar: norm.map_or(0.0, |norm| norm.epsilon),
            cap: if let Finish::Cap(cap) = finish { cap } else { 0.0 },
            ..Part::over(&(shard.columns.start - ends.first..shard.columns.end - ends.first))
        };
        let [products, bytes] = [(rows * shard.experts.len()) as u64 * cols as u64, shard.weights.size]
            .map(|all| (all as f64 * share) as u64);
        *self.emit(kernel, part, &bindings, grid) = Cost { products, bytes, keys: None };
    }

    pub(super) fn experts(&mut self, op: &Experts, up: &Product, down: &Product, form: Form) {
        let (scratch, values) = (&self.placed.scratch, &self.placed.values);
        let (hidden, width) = (down[0].0.cols, self.graph.widths[op.output.0]);
        let pairs = |fan| Inputs::Pairs { used: op.used, experts: op.count, fan };
        let mut routing = Some(values[op.routes.0]);
        if let Form::Matmul(tokens) = form {
            let kernel = Target::experts_group(op, self.target.tile_tokens(pairs(1), tokens));
            let bindings = [Some(Binding(6, Write, scratch.tiles)), self.value(8, Read, op.routes)];
            self.emit(kernel, Part::default(), &bindings, [Axis::ONE; 3]);
            routing = Some(scratch.tiles);
        }
        let ends = Ends::new(values[op.input.0], scratch.expert_hidden, hidden);
        self.product(up, op.norm, form, Ends { inputs: pairs(op.used), routing, ..ends });
        let ends = Ends::new(scratch.expert_hidden, scratch.expert_outputs, width);
        self.product(down, None, form, Ends { inputs: pairs(1), routing, ..ends });

        let bindings = [
            Some(Binding(4, Read, scratch.expert_outputs)),
            self.value(6, onto(op.residual), op.output),
            self.value(8, Read, op.routes),
        ];
        let grid = [fixed(width / 4, Target::THREADS), EACH_TOKEN, Axis::ONE];
        self.emit(Target::experts_sum(op, width), Part::default(), &bindings, grid);
    }

    pub(super) fn head(&mut self, rows: usize) {
        let (placed, head) = (self.placed, &self.graph.head);
        for (shard, finish) in &placed.head {
            let chunk = &placed.logits[shard.columns.start / placed.logits[0].stride];
            let ends = Ends::new(placed.values[head.input.0], chunk.slice, chunk.stride);
            let ends = Ends { first: chunk.columns.start, inputs: Inputs::Draws, ..ends };
            self.multiply(shard, *finish, head.norm, Form::Matvec(rows), ends);
        }
    }
}
