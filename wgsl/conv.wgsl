// A causal convolution over four tokens, then SiLU. A thread takes four channels of TOKENS tokens of a run.
// Only a run's first threads touch its state, so that they can replace it as soon as they have read it.

#import lib/step
#import lib/math

// [slot, 3, channel], the oldest input first
@group(0) @binding(3) var<storage, read_write> state: array<vec4f>;
@group(0) @binding(4) var<storage> input: array<vec4f>;
@group(0) @binding(5) var<storage> taps: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> output: array<vec4f>;
#if BIAS
@group(0) @binding(7) var<storage> bias: array<vec4f>;
#end

// The input at `index` in the run, counted from three tokens before its start.
fn input_at(run: Run, index: u32, own: u32) -> vec4f {
    if index >= 3 {
        return input[((run.first + index - 3) * INPUT_STRIDE + part.input_at + part.first) / 4 + own];
    }
    if token_at(run.first).position == 0 {
        return vec4f(0);
    }
    return state[(3 * run.source + index) * (part.count / 4) + own];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let run = run_at(id.z);
    let first = id.y * TOKENS;
    if id.x >= part.count / 4 || first >= run.count {
        return;
    }
    let quad = part.first / 4 + id.x;
    let w = transpose(mat4x4f(taps[4 * quad], taps[4 * quad + 1], taps[4 * quad + 2], taps[4 * quad + 3]));
    var start = vec4f(0);
#if BIAS
    start = bias[quad];
#end
    var a = input_at(run, first, id.x);
    var b = input_at(run, first + 1, id.x);
    var c = input_at(run, first + 2, id.x);
    for (var t = first; t < min(first + TOKENS, run.count); t++) {
        let d = input_at(run, t + 3, id.x);
        let x = fma(w[3], d, fma(w[2], c, fma(w[1], b, fma(w[0], a, start))));
        output[(run.first + t) * (part.stride / 4) + quad] = x * vec4f(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w));
        a = b;
        b = c;
        c = d;
    }
    if first == 0 {
        // Each is read before anything overwrites it, since a run has at least one token.
#unroll j in 3
        state[(3 * run.destination + j) * (part.count / 4) + id.x] = input_at(run, run.count + j, id.x);
#end
    }
}
