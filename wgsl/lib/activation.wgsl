// The function that ACTIVATION names, in the order of `graph::Activation`.

#import lib/math

const SILU = 0u;
const GELU = 1u;
const GELU_ERF = 2u;
const SIGMOID = 3u;
const RELU_SQUARED = 4u;
const CLAMPED_SILU = 5u;

// The normal distribution's upper tail, to 1e-7 (Abramowitz and Stegun, 7.1.26).
fn normal_tail(x: f32) -> f32 {
    let t = 1 / fma(0.2316418883, x, 1);
    let series = fma(t, fma(t, fma(t, fma(t, 1.061405429, -1.453152027), 1.421413741), -0.284496736), 0.254829592);
    return 0.5 * t * series * exp(-0.5 * min(x * x, 170));
}

fn activate(x: f32) -> f32 {
    switch ACTIVATION {
        case GELU: { return x * sigmoid(1.5957691216 * x * fma(0.044715 * x, x, 1)); }
        case GELU_ERF: { return x * select(normal_tail(abs(x)), 1 - normal_tail(abs(x)), x > 0); }
        case SIGMOID: { return sigmoid(x); }
        case RELU_SQUARED: { return x * select(0, x, x > 0); }
        case CLAMPED_SILU: { return min(x, 7) * sigmoid(1.702 * min(x, 7)); }
        default: { return x * sigmoid(x); }
    }
}

fn gated(gate: f32, up: f32) -> f32 {
    return activate(gate) * select(up, clamp(up, -7, 7) + 1, ACTIVATION == CLAMPED_SILU);
}
