// Joins the splits of `attention_decode`, a thread for four elements of a head.

#import lib/cache
#import lib/math

@group(0) @binding(4) var<storage> means: array<vec4f>;
@group(0) @binding(5) var<storage> log_weights: array<f32>;
@group(0) @binding(6) var<storage, read_write> output: array<vec4f>;
#if SINKS
@group(0) @binding(8) var<storage> sinks: array<f32>;
#end

const QUADS = SIZE / 4;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= HEADS * QUADS {
        return;
    }
    let last = min(token_at(id.y).position / PAGE, SPLITS - 1);
    let base = (id.y * HEADS + id.x / QUADS) * SPLITS;
#if SINKS
    var peak = sinks[id.x / QUADS];
    var total = 1.0;
#else
    // The split that holds the token itself is never empty.
    var peak = log_weights[base + token_at(id.y).position / PAGE % SPLITS];
    var total = 0.0;
#end
    var sum = vec4f(0);
    // Four splits at a time, so that their loads overlap.
    for (var first = 0u; first <= last; first += 4) {
        let splits = first + vec4u(0, 1, 2, 3);
        let at = base + min(splits, vec4u(last));
        var logs: vec4f;
        var values: mat4x4f;
#unroll i in 4
        logs[i] = log_weights[at[i]];
        values[i] = means[at[i] * QUADS + id.x % QUADS];
#end
        let before = peak;
        peak = max(peak, max(max(logs.x, logs.y), max(logs.z, logs.w)));
        let kept = exp(before - peak);
        let weights = select(vec4f(0), exp(logs - peak), splits <= vec4u(last));
        total = add_dot(total * kept, weights, vec4f(1));
        sum = add_product(sum * kept, values, weights);
    }
    output[id.y * HEADS * QUADS + id.x] = sum / total;
}
