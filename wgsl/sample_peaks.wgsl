// Sampling's first pass, over one chunk of logits: applies the repeat penalty and the bans, and finds the peak of
// each block of 256, which lets `sample` pass over nearly all of them.

#import lib/step
#import lib/results
#import lib/reduce
#import lib/math

const THREADS = 64u;

@group(0) @binding(4) var<storage, read_write> logits: array<vec4f>;
// [draw, block]. A block that holds NaN or infinity gets the bits NOT_FINITE.
@group(0) @binding(6) var<storage, read_write> peaks: array<u32>;

var<workgroup> recent: array<u32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3u) {
    let draw = batch.draws[id.y];
    let quad = id.x * THREADS + thread.index;
    let ids = part.first + 4 * quad + vec4u(0, 1, 2, 3);
    let at = id.y * (part.stride / 4) + quad;
    let real = ids < vec4u(draw.limit);
    var values = logits[at];
    let broken = any(real & ((bitcast<vec4u>(values) & vec4u(0x7f800000)) == vec4u(0x7f800000)));

    if draw.recent_count != 0 {
        recent[thread.index] = resolve(batch.words[draw.recent_at + min(thread.index, draw.recent_count - 1)]);
        workgroupBarrier();
        var seen = vec4(false);
        for (var i = 0u; i < draw.recent_count; i++) {
            seen |= ids == vec4u(recent[i]);
        }
        let penalised = select(values * draw.repeat_penalty, values / draw.repeat_penalty, values > vec4f(0));
        values = select(values, penalised, seen);
    }
    // Far below any logit, and yet with a gap that the sampler can take.
    for (var i = 0u; i < batch.banned_count; i++) {
        values = select(values, vec4f(-1e30), ids == vec4u(batch.words[batch.banned_at + i]));
    }
    if draw.recent_count + batch.banned_count != 0 {
        logits[at] = values;
    }

    values = select(vec4f(LOWEST), values, real);
    let top = workgroup_max(thread, vec4f(max(max(values.x, values.y), max(values.z, values.w)), f32(broken), 0, 0));
    if thread.index == 0 {
        peaks[id.y * BLOCKS + part.first / 256 + id.x] = select(bitcast<u32>(top.x), NOT_FINITE, top.y != 0);
    }
}
