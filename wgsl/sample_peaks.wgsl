// Sampling's first pass, over one chunk of logits: applies penalties, biases, bans and masks, and finds the peak of
// each block of 256, which lets `sample` pass over nearly all of them.

#import lib/step
#import lib/results
#import lib/reduce
#import lib/math

const THREADS = 64u;
// Far below any logit, and yet with a gap that the sampler can take.
const RULED_OUT = -1e30;

@group(0) @binding(4) var<storage, read_write> logits: array<vec4f>;
// [draw, block]. A block that holds NaN or infinity gets the bits NOT_FINITE.
@group(0) @binding(6) var<storage, read_write> peaks: array<u32>;

var<workgroup> recent: array<u32, THREADS>;

// What the biases and the frequency and presence penalties add to the logits of four consecutive ids.
fn offsets(draw: Draw, ids: vec4u) -> vec4f {
    var first = 0u;
    for (var end = draw.tweak_count; first < end;) {
        let middle = (first + end) / 2;
        if (batch.words[draw.tweaks_at + 2 * middle] >> 10) < ids.x {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    var counts = vec4u(0);
    var biases = vec4f(0);
    for (var i = first; i < min(first + 4, draw.tweak_count); i++) {
        let word = batch.words[draw.tweaks_at + 2 * i];
        let own = ids == vec4u(word >> 10);
        counts = select(counts, vec4u(word & 1023), own);
        biases = select(biases, vec4f(bitcast<f32>(batch.words[draw.tweaks_at + 2 * i + 1])), own);
    }
    for (var i = 0u; i < draw.uncounted_count; i++) {
        counts += vec4u(ids == vec4u(resolve(batch.words[draw.uncounted_at + i])));
    }
    return biases - select(vec4f(0), fma(vec4f(counts), vec4f(draw.frequency), vec4f(draw.presence)), counts > vec4u(0));
}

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
    let tweaked = draw.tweak_count + draw.uncounted_count != 0;
    if tweaked {
        values += offsets(draw, ids);
    }
    if draw.mask_at != NONE && real.x {
        let bits = vec4u(batch.words[draw.mask_at + ids.x / 32]) >> (ids % 32);
        values = select(values, vec4f(RULED_OUT), (bits & vec4u(1)) == vec4u(0));
    }
    for (var i = 0u; i < batch.banned_count; i++) {
        values = select(values, vec4f(RULED_OUT), ids == vec4u(batch.words[batch.banned_at + i]));
    }
    if draw.recent_count + batch.banned_count != 0 || tweaked || draw.mask_at != NONE {
        logits[at] = values;
    }

    values = select(vec4f(LOWEST), values, real);
    let top = workgroup_max(thread, vec4f(max(max(values.x, values.y), max(values.z, values.w)), f32(broken), 0, 0));
    if thread.index == 0 {
        peaks[id.y * BLOCKS + part.first / 256 + id.x] = select(bitcast<u32>(top.x), NOT_FINITE, top.y != 0);
    }
}
