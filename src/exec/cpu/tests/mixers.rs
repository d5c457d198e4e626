//! Recurrences and mixtures of experts.

use super::*;
use crate::graph::{Activation, Columns, Conv, Experts, Memories, Recur, Route, Rule, State, TAPS};
use crate::quant::Format;

fn conv(draft: &mut Draft, input: Columns, bias: bool) -> ValueId {
    let (taps, bias) = (draft.between(TAPS * input.count, -1.0, 1.0), bias.then(|| draft.vector(input.count)));
    let (state, output) = (draft.builder.state(State::Inputs(input.count)), draft.builder.value(input.count));
    draft.builder.push(Op::Conv(Conv { input, taps, bias, state, output }));
    output
}

/// A convolution of values, keys and queries, and then a recurrence.
pub(super) fn recurrence(draft: &mut Draft, [input, rates]: [ValueId; 2], shape: Memories, delta: bool) -> ValueId {
    let (keys, values, heads) = (shape.key_heads * shape.key_size, shape.heads * shape.value_size, shape.heads);
    let op = Recur {
        input: conv(draft, Columns { value: input, first: 4, count: values + 2 * keys }, !delta),
        starts: [values + keys, values, 0],
        rates: Columns { value: rates, first: 1, count: heads },
        rate_bias: draft.between(heads, -3.0, 1.0),
        decay: draft.between(heads, -0.5, -0.01),
        rule: if delta {
            Rule::Delta { beta_at: 1 + heads, epsilon: 1e-6 }
        } else {
            Rule::Mamba { skip: draft.vector(heads) }
        },
        state: draft.builder.state(State::Memories(shape)),
        output: draft.builder.value(values),
    };
    draft.builder.push(Op::Recur(op));
    op.output
}

fn route(draft: &mut Draft, logits: ValueId, [count, used]: [usize; 2]) -> Route {
    let (logits, output) = (Columns { value: logits, first: 1, count }, draft.builder.value(2 * used));
    Route { logits, used, sigmoid: false, preference: None, normalise: true, scale: 1.0, scales: None, output }
}

/// Routes, and returns experts that add to their own input.
pub(super) fn experts(
    draft: &mut Draft,
    format: Format,
    [input, logits]: [ValueId; 2],
    [count, used]: [usize; 2],
    [width, inner]: [usize; 2],
    gated: bool,
) -> Experts {
    let route = route(draft, logits, [count, used]);
    draft.builder.push(Op::Route(route));
    Experts {
        input,
        norm: draft.norm(width),
        routes: route.output,
        count,
        used,
        gate: gated.then(|| draft.matrix(format, [count * inner, width], true)),
        up: draft.matrix(format, [count * inner, width], gated),
        down: draft.matrix(format, [count * width, inner], gated),
        activation: if gated { Activation::ClampedSilu } else { Activation::ReluSquared },
        residual: true,
        output: input,
    }
}

#[test]
fn a_convolution_reaches_across_steps() {
    for (count, tokens, deviation) in [(4, 4, 1.0), (276, 23, 1.0), (512, 9, 1e4)] {
        let mut draft = Draft::new(10);
        let value = draft.input([tokens, count + 8], deviation);
        let output = conv(&mut draft, Columns { value, first: 8, count }, count != 4);
        check(&draft.finish(output, count), tokens, 1e-5, &format!("{count} channels"));
    }
}

#[test]
fn both_rules_take_any_shape_and_any_rate() {
    let shapes = [(4, 4, 16, 4), (6, 2, 32, 20), (4, 2, 128, 64), (3, 3, 48, 44), (2, 1, 256, 128)];
    for (heads, key_heads, key_size, value_size) in shapes {
        for (delta, tiled, deviation) in
            [(true, true, 1.0), (true, false, 1e4), (false, false, 1.0), (false, true, 1e4)]
        {
            let (mut draft, shape) = (Draft::new(11), Memories { heads, key_heads, tiled, key_size, value_size });
            let input = draft.input([41, 4 + heads * value_size + 2 * key_heads * key_size], 1.0);
            let rates = draft.input([41, 16], deviation);
            let output = recurrence(&mut draft, [input, rates], shape, delta);
            check(&draft.finish(output, heads * value_size), 41, 3e-5, &format!("{shape:?}, delta: {delta}"));
        }
    }
}

#[test]
fn routes_take_any_of_their_options() {
    for options in 0..16 {
        for (count, used) in [(1, 1), (7, 7), (30, 3), (1024, 32)] {
            let (mut draft, has) = (Draft::new(options), |bit: u64| options >> bit & 1 == 1);
            // Few distinct logits, so that many tie.
            let width = usize::next_multiple_of(count + 1, 4);
            let logits: Vec<f32> = (0..9 * width).map(|_| f32::from(draft.rng.i8(-8..8)) / 2.0).collect();
            let table = draft.table(width, &logits);
            let logits = draft.builder.embed(table);
            let (preference, scales) =
                (has(0).then(|| draft.between(count, -0.2, 0.2)), has(1).then(|| draft.vector(count)));
            let plain = route(&mut draft, logits, [count, used]);
            let op = Route { sigmoid: has(2), normalise: has(3), scale: 2.5, preference, scales, ..plain };
            draft.builder.push(Op::Route(op));
            let model = draft.finish(op.output, (2 * used).next_multiple_of(4));
            let expected = &Reference::new(&model, &Vec::from_iter(0..9), 0).values[op.output.0];
            let mut executor = load(Level::best(), &model, sizes(9));
            executor.run(&step(Role::Prefill, &Vec::from_iter(0..9), 0, &[0])).unwrap();
            for (row, expected) in executor.value(op.output, 9).chunks(expected[0].len()).zip(expected) {
                assert_eq!(error(&row[..used], &expected[..used]), 0.0, "{op:?}");
                assert!(error(&row[used..], &expected[used..]) < 1e-5, "{op:?}");
            }
        }
    }
}

#[test]
fn experts_start_anywhere_in_a_strip_and_take_any_share_of_the_tokens() {
    let cases = [
        (Format::F32, [5, 2], [40, 24], 30, 1e-5),
        (Format::F16, [2, 2], [72, 56], 300, 1e-5),
        (Format::BF16, [60, 8], [8, 8], 4, 1e-5),
        (Format::Q4_0, [6, 3], [288, 96], 30, 2e-2),
        (Format::Q4_K, [3, 1], [256, 512], 9, 3e-2),
    ];
    for (format, choice, shape, tokens, tolerance) in cases {
        for gated in [true, false] {
            let mut draft = Draft::new(12);
            let inputs = [shape[0], 64].map(|width| draft.input([tokens, width], 1.0));
            let mut op = experts(&mut draft, format, inputs, choice, shape, gated);
            if !gated {
                (op.residual, op.norm, op.output) = (false, None, draft.builder.value(shape[0]));
            }
            draft.builder.push(Op::Experts(op));
            check(&draft.finish(op.output, shape[0]), tokens, tolerance, &format!("{format}, gated: {gated}"));
        }
    }
}

#[test]
fn a_router_logit_that_is_not_a_number_is_an_error() {
    for (sigmoid, damaged) in [(false, 1..9), (true, 1..9), (true, 8..9)] {
        let (mut draft, mut logits) = (Draft::new(13), [0.0; 12]);
        logits[damaged].fill(f32::NAN);
        let table = draft.table(12, &[0.0; 12]);
        let inputs = [draft.input([1, 32], 1.0), draft.builder.embed(table)];
        let op = experts(&mut draft, Format::Q8_0, inputs, [8, 2], [32, 32], true);
        draft.builder.push(Op::Experts(op));
        let mut model = draft.finish(op.output, 32);
        let Op::Route(route) = &mut model.graph.ops[2] else { panic!("the route follows the inputs") };
        route.sigmoid = sigmoid;
        let (level, mut executor) = (Level::best(), load(Level::best(), &model, sizes(1)));
        let cells = executor.core.weights.slab.part_mut::<f32>(table.0).iter_mut().step_by(level.lanes());
        cells.zip(logits).for_each(|(cell, logit)| *cell = logit);
        executor.run(&step(Role::Decode, &[0], 0, &[0])).unwrap();
        assert!(matches!(executor.logits(&[0], &mut [0.0; 3]), Err(Error::NonFinite)));
    }
}
