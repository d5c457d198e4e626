//! Mixtures of experts: the choice among them, and the ways that files store their matrices.

use super::{FeedForward, Input, Layers, Projection, Stream, blend};
use crate::error::Result;
use crate::graph::{Activation, Blend, Columns, Experts, Gate, Op, Route, ValueId, View};
use crate::models::names::{EXPERTS, Name};
use crate::models::settings::{Settings, invalid};

const MAX_EXPERTS: usize = 1024;
const MAX_USED: usize = 32;

const USED: Name = Name("*.expert_used_count", "num_experts_per_tok|top_k_experts");
const HIDDEN: Name =
    Name("*.expert_feed_forward_length", "moe_intermediate_size|expert_intermediate_size|intermediate_size");
const SCALE: Name = Name("*.expert_weights_scale", "routed_scaling_factor");
const SHARED_HIDDEN: Name =
    Name("*.expert_shared_feed_forward_length|*.feed_forward_length", "shared_expert_intermediate_size");

pub(in crate::models) const ROUTER: Name = Name("#ffn_gate_inp", "#mlp.gate|#mlp.router|#mixer.gate|#router.proj");
const SHARED_GATE: Name = Name("#ffn_gate_inp_shexp", "#mlp.shared_expert_gate");
const SHARED: FeedForward = FeedForward {
    gate: Some(Name("#ffn_gate_shexp", "#mlp.shared_expert.gate_proj")),
    up: Name("#ffn_up_shexp", "#mlp.shared_expert.up_proj"),
    down: Name("#ffn_down_shexp", "#mlp.shared_expert.down_proj"),
};

/// The shape of one layer's experts.
#[derive(Clone, Copy)]
pub(in crate::models) struct Mixture {
    pub count: usize,
    pub used: usize,
    pub hidden: usize,
    pub activation: Activation,
    /// Multiplies the chosen experts' weights.
    scale: f32,
}

impl Mixture {
    pub(in crate::models) fn read(settings: &Settings, activation: Activation) -> Result<Self> {
        let (count, used) = (settings.required(EXPERTS, Settings::size)?, settings.required(USED, Settings::size)?);
        settings.allow(count <= MAX_EXPERTS, EXPERTS, &format!("more than {MAX_EXPERTS} experts"))?;
        let most = count.min(MAX_USED);
        settings.allow(used <= most, USED, &format!("more than {most} experts for each token"))?;
        settings.expect(Name("", "n_group"), 1.0, "experts in groups")?;
        let groups = Name("*.expert_group_count", "");
        settings.allow(settings.count(groups)?.is_none_or(|groups| groups == 1), groups, "experts in groups")?;
        let (hidden, scale) = (settings.width(HIDDEN)?, settings.nonzero(SCALE)?.unwrap_or(1.0) as f32);
        Ok(Self { count, used, hidden, activation, scale })
    }
}

/// What goes into a mixture's sum.
#[derive(Clone, Copy)]
pub(in crate::models) struct Sum {
    /// Whether the chosen experts' weights add up to one.
    pub normalise: bool,
    /// Whether there is an expert that every token uses.
    pub shared: bool,
}

/// All the experts' matrices.
pub(in crate::models) struct Bank {
    pub gate: Option<Projection>,
    pub up: Projection,
    pub down: Projection,
}

impl Layers<'_> {
    /// The usual choice, to be adjusted and pushed: a softmax over the first of `logits`, normalised.
    pub(in crate::models) fn route(&mut self, logits: ValueId, mixture: Mixture) -> Route {
        let Mixture { count, used, scale, .. } = mixture;
        let (logits, output) = (Columns { value: logits, first: 0, count }, self.graph.value(2 * used));
        Route { logits, used, sigmoid: false, preference: None, normalise: true, scale, scales: None, output }
    }

    /// Finds the experts, which transformers keeps in `module`.
    pub(in crate::models) fn bank(
        &mut self,
        module: &str,
        mixture: Mixture,
        width: usize,
        gated: bool,
    ) -> Result<Bank> {
        let Mixture { count, hidden, .. } = mixture;
        let fused = format!("{module}.gate_up_proj");
        let (gate, up) = if !gated {
            (None, self.stacked(module, "up", [count, hidden, width])?)
        } else if self.has(Name("#ffn_gate_up_exps.weight", &fused), "") {
            let [gate, up] = self.stacked(module, "gate_up", [count, 2 * hidden, width])?.split([hidden; 2]);
            (Some(gate), up)
        } else {
            let shape = [count, hidden, width];
            (Some(self.stacked(module, "gate", shape)?), self.stacked(module, "up", shape)?)
        };
        Ok(Bank { gate, up, down: self.stacked(module, "down", [count, width, hidden])? })
    }

    /// One matrix of every expert: from one tensor, or from a tensor each.
    fn stacked(&mut self, module: &str, part: &str, [count, rows, cols]: [usize; 3]) -> Result<Projection> {
        let (gguf, whole) = (format!("#ffn_{part}_exps"), format!("{module}.{part}_proj"));
        let name = Name(&gguf, &whole);
        if self.settings.is_gguf() {
            return self.stacked_projection(name, [count, rows, cols]);
        }
        if self.has(name, "") {
            return Ok(Projection {
                weight: self.tensor(name, "", count * rows, cols)?.into(),
                scale: None,
                bias: None,
            });
        }
        let each = |at| self.tensor(Name("", &format!("{module}.{at}.{part}_proj")), ".weight", rows, cols);
        let parts = (0..count).map(each).map(|part| part.map(View::from)).collect::<Result<Vec<_>>>()?;
        match parts.iter().find(|part| part.format != parts[0].format) {
            Some(odd) => Err(invalid(format_args!("tensor {} is {}, unlike the first expert's", odd.name, odd.format))),
            None => Ok(Projection { weight: View::stack(parts), scale: None, bias: None }),
        }
    }

    /// Routes, and runs the experts. Their sum is added to `residual`, or else is a new value.
    pub(in crate::models) fn experts(
        &mut self,
        input: Input,
        route: Route,
        (bank, mixture): (Bank, Mixture),
        residual: Option<Stream>,
    ) -> Result<ValueId> {
        let Mixture { count, used, hidden, activation, .. } = mixture;
        let feature = format!("experts of {} by {hidden}, which are not both multiples of 8", input.width);
        self.settings.allow(hidden.is_multiple_of(8) && input.width.is_multiple_of(8), HIDDEN, &feature)?;
        let (gate, up, down) = (bank.gate.map(|gate| self.place(gate)), self.place(bank.up), self.place(bank.down));
        let output = residual.map_or_else(|| self.graph.value(input.width), |x| x.value);
        let (Input { value: input, norm, .. }, routes, residual) = (input, route.output, residual.is_some());
        self.graph.push(Op::Route(route));
        let experts = Experts { input, norm, routes, count, used, gate, up, down, activation, residual, output };
        self.graph.push(Op::Experts(experts));
        Ok(output)
    }

    /// `x += Σ weight * expert(n)`, and with a shared expert `sigmoid(gate · n) * shared(n)` too, for the input `n`.
    pub(in crate::models) fn mixture(
        &mut self,
        x: Stream,
        input: Input,
        activation: Activation,
        sum: Sum,
    ) -> Result<()> {
        let Sum { normalise, shared: has_shared } = sum;
        let mixture = Mixture::read(&self.settings, activation)?;
        let (mut matrices, mut shared) = (vec![self.sensitive(ROUTER, mixture.count, x.width)?], None);
        if has_shared {
            matrices.push(self.sensitive(SHARED_GATE, 1, x.width)?);
            let branch = self.gated(input, SHARED, self.settings.width(SHARED_HIDDEN)?, activation)?;
            shared = Some(self.project(branch));
        }
        let logits = self.linear(input, &matrices);
        let route = Route { normalise, ..self.route(logits, mixture) };
        let bank = self.bank("#mlp.experts", mixture, x.width, true)?;
        self.experts(input, route, (bank, mixture), Some(x))?;
        if let Some(shared) = shared {
            let columns = Columns { value: logits, first: mixture.count, count: 1 };
            let gate = Some(Gate { columns, activation: Activation::Sigmoid, before_norm: false });
            self.graph.push(Op::Blend(Blend { gate, residual: true, ..blend(self.graph.whole(shared), x.value) }));
        }
        Ok(())
    }
}
