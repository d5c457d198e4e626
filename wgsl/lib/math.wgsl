// Chains of multiply-adds, spelled out so that every variant of a kernel rounds alike.

// Below every score or logit. Chrome refuses a constant infinity.
const LOWEST = -3.0e38;

fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// sum + m * v
fn add_product(sum: vec4f, m: mat4x4f, v: vec4f) -> vec4f {
    return fma(m[3], v.wwww, fma(m[2], v.zzzz, fma(m[1], v.yyyy, fma(m[0], v.xxxx, sum))));
}

// The bound keeps exp finite, which WGSL does not promise otherwise.
fn sigmoid(x: f32) -> f32 {
    return 1 / (1 + exp(min(-x, 80)));
}

// cap * tanh(x / cap). A GPU's own tanh overflows, and may turn NaN into a number.
fn soft_cap(x: f32, cap: f32) -> f32 {
    return select(cap * (2 * sigmoid(2 * x / cap) - 1), x, !is_finite(x));
}

fn is_finite(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7f800000) != 0x7f800000;
}

// log(1 + x). Near 1 a GPU's log has an absolute error larger than its result, so a series stands in there.
fn log_one_plus(x: f32) -> f32 {
    return select(log(1 + x), x * fma(x, fma(x, fma(x, -0.25, 1.0 / 3), -0.5), 1), abs(x) < 0.03);
}

// An overflowed sum would scale a row to zeros, which look like an answer, so it gives NaN instead.
fn inverse_root(mean_square: f32, epsilon: f32) -> f32 {
    let inverse = inverseSqrt(mean_square + epsilon);
    return bitcast<f32>(bitcast<u32>(inverse) | select(0x7fc00000u, 0, is_finite(mean_square)));
}
