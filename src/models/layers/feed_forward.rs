//! Feed-forward blocks, with a gate and without.

use super::{Branch, Input, Layers};
use crate::error::Result;
use crate::graph::{Activation, Op, Then};
use crate::models::names::Name;

/// The names of a block's matrices. Without a name for `gate`, `up` holds the gate's rows and then its own.
#[derive(Clone, Copy)]
pub(in crate::models) struct FeedForward {
    pub gate: Option<Name<'static>>,
    pub up: Name<'static>,
    pub down: Name<'static>,
}

pub(in crate::models) const FEED_FORWARD: FeedForward = FeedForward {
    gate: Some(Name("#ffn_gate", "#mlp.gate_proj")),
    up: Name("#ffn_up", "#mlp.up_proj"),
    down: Name("#ffn_down", "#mlp.down_proj"),
};

impl Layers<'_> {
    /// `down · (activation(gate · n) * (up · n))`, for the input `n`.
    pub(in crate::models) fn gated(
        &mut self,
        input: Input,
        names: FeedForward,
        hidden: usize,
        activation: Activation,
    ) -> Result<Branch> {
        let matrices = match names.gate {
            Some(gate) => [self.matrix(gate, hidden, input.width)?, self.matrix(names.up, hidden, input.width)?],
            None => self.projection(names.up, 2 * hidden, input.width)?.split([hidden; 2]).map(|part| self.place(part)),
        };
        let gated = self.graph.gated_linear(input.value, input.norm, matrices, activation);
        Ok(Branch { input: gated, matrix: self.matrix(names.down, input.width, hidden)? })
    }

    /// `down · activation(up · n)`, for the input `n`.
    pub(in crate::models) fn ungated(
        &mut self,
        input: Input,
        [up, down]: [Name; 2],
        hidden: usize,
        activation: Activation,
    ) -> Result<Branch> {
        let matrices = vec![self.matrix(up, hidden, input.width)?];
        let (then, output) = (Then::Activate(activation), self.graph.value(hidden));
        self.graph.push(Op::Linear { input: input.value, norm: input.norm, matrices, then, output });
        Ok(Branch { input: output, matrix: self.matrix(down, input.width, hidden)? })
    }
}
