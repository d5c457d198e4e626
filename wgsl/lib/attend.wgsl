// What both attention kernels share: their bindings, and an online softmax over four queries at once.
//
// A dispatch sees only some keys. It leaves the weighted mean of their values and the logarithm of their total
// weight, which is all that another needs to carry on.

#import lib/cache
#import lib/math

@group(0) @binding(3) var<storage> pool: array<vec4u>;
@group(0) @binding(4) var<storage> qkv: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> means: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> log_weights: array<f32>;

fn capped(scores: vec4f) -> vec4f {
#if CAP
    let cap = part.cap;
    return vec4f(soft_cap(scores.x, cap), soft_cap(scores.y, cap), soft_cap(scores.z, cap), soft_cap(scores.w, cap));
#else
    return scores;
#end
}

// exp(score - peak) for scores up to the peak, and zero for a masked one. A NaN score stays NaN.
fn weight(score: vec4f, peak: vec4f) -> vec4f {
    return select(exp(score - peak), vec4f(0), score == vec4f(LOWEST));
}

// How much of the sums so far is left when the peak rises.
fn decay(before: vec4f, peak: vec4f) -> vec4f {
    return select(weight(before, peak), vec4f(1), before == peak);
}

fn inverse(total: f32) -> f32 {
    return select(1 / total, 0, total == 0);
}

fn log_weight(peak: f32, total: f32) -> f32 {
    return select(peak + log(total), LOWEST, total == 0);
}
