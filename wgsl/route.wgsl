// Picks a token's experts, a workgroup a token. Each expert counts those that beat it, so nothing is sorted.

#import lib/step
#import lib/reduce
#import lib/math

const ROUTE = (2 * USED + 3) / 4 * 4;

#if PREFERENCE
@group(0) @binding(3) var<storage> preference: array<f32>;
#end
@group(0) @binding(4) var<storage> logits: array<f32>;
#if SCALES
@group(0) @binding(5) var<storage> scales: array<f32>;
#end
@group(0) @binding(6) var<storage, read_write> routes: array<f32>;

// Integers that order like the choice. Even NaN has its place, so every rank is taken once.
var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> chosen: array<u32, USED>;

fn logit(token: u32, expert: u32) -> f32 {
    return logits[token * part.stride + part.input_at + expert];
}

// A softmax's scores are left undivided here.
fn score(token: u32, expert: u32, peak: f32) -> f32 {
    return select(exp(logit(token, expert) - peak), sigmoid(logit(token, expert)), SIGMOID == 1);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3u) {
    var peak = LOWEST;
    var total = 1.0;
#if SIGMOID
#else
    for (var expert = thread.index; expert < EXPERTS; expert += THREADS) {
        peak = max(peak, logit(id.x, expert));
    }
    peak = workgroup_max(thread, vec4f(peak)).x;
    var own = 0.0;
    for (var expert = thread.index; expert < EXPERTS; expert += THREADS) {
        own += score(id.x, expert, peak);
    }
    total = workgroup_sum(thread, vec4f(own)).x;
#end

    for (var expert = thread.index; expert < EXPERTS; expert += THREADS) {
#if PREFERENCE
        let bits = bitcast<u32>(score(id.x, expert, peak) / total + preference[expert]);
#else
        let bits = bitcast<u32>(logit(id.x, expert));
#end
        keys[expert] = select(bits | 0x80000000, ~bits, bits >= 0x80000000);
    }
    workgroupBarrier();
    for (var expert = thread.index; expert < EXPERTS; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var first = 0u; first < EXPERTS && rank < USED; first += STRIDE) {
#unroll i in STRIDE
            rank += u32(keys[first + i] > key || (keys[first + i] == key && first + i < expert));
#end
        }
        if rank < USED {
            chosen[rank] = expert;
        }
    }
    workgroupBarrier();

    if thread.index < USED {
#if NORMALISE
        total = 1e-20;
#unroll k in USED
        total += score(id.x, chosen[k], peak);
#end
#end
        let expert = chosen[thread.index];
        var weight = score(id.x, expert, peak) / total * part.scalar;
#if SCALES
        weight *= scales[expert];
#end
        routes[id.x * ROUTE + thread.index] = f32(expert);
        routes[id.x * ROUTE + USED + thread.index] = weight;
    }
}
