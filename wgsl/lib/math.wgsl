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
