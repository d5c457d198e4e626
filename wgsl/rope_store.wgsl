// Norms and rotates a head, a workgroup each: a query in place, or a key, which goes into a KV pool with its value.

#import lib/cache
#import lib/reduce
#import lib/math

@group(0) @binding(4) var<storage, read_write> qkv: array<f32>;
// Each pair's turns a position, as a 64-bit fraction: low word, high word.
@group(0) @binding(5) var<storage> turns: array<vec2u>;
#if QUERY_NORM
@group(0) @binding(6) var<storage> query_norm: array<f32>;
#end
#if KEY_NORM
@group(0) @binding(7) var<storage> key_norm: array<f32>;
#end

// The query or the key, then the value.
var<workgroup> head: array<f32, 2 * SIZE>;

// Cosine and sine. Whole turns fall off the top of the integer product, so the angle is as exact at position
// 1,000,000 as at 1. The series are spelled out because a GPU's own sine need only be good to 11 bits.
fn rotation(position: u32, pair: u32) -> vec2f {
    let rate = turns[pair];
    let phase = position * rate.y + u32(f32(position) * (f32(rate.x) * 0x1p-32f));
    let quarter = (phase + 0x20000000) >> 30;
    let x = f32(bitcast<i32>(phase - (quarter << 30))) * (6.283185307179586 * 0x1p-32);
    let s = x * x;
    let sine = x * fma(s, fma(s, fma(s, fma(s, 1.0 / 362880, -1.0 / 5040), 1.0 / 120), -1.0 / 6), 1);
    let cosine = fma(s, fma(s, fma(s, fma(s, 1.0 / 40320, -1.0 / 720), 1.0 / 24), -0.5), 1);
    let turned = select(vec2f(cosine, sine), vec2f(-sine, cosine), (quarter & 1) != 0);
    return select(turned, -turned, (quarter & 2) != 0) * part.scalar;
}

// The places of a pair's two elements. Pairs from PAIRS on cover the part that is not rotated.
fn elements(pair: u32) -> vec2u {
    return select(vec2u(pair, pair + PAIRS), vec2u(2 * pair, 2 * pair + 1), ADJACENT == 1 || pair >= PAIRS);
}

fn norm_weight(element: u32, is_query: bool) -> f32 {
    var weights = vec2f(1);
#if QUERY_NORM
    weights.x = query_norm[element];
#end
#if KEY_NORM
    weights.y = key_norm[element];
#end
    return select(weights.y, weights.x, is_query);
}

// The Walsh-Hadamard transform of each SPREAD elements of the query or key, which have been scaled for it.
fn spread(thread: u32) {
    for (var step = 1u; step < SPREAD; step *= 2) {
        for (var pair = thread; pair < SIZE / 2; pair += THREADS) {
            let at = 2 * pair - (pair & (step - 1));
            let x = vec2f(head[at], head[at + step]);
            head[at] = x.x + x.y;
            head[at + step] = x.x - x.y;
        }
        workgroupBarrier();
    }
}

#if STORES
#if BLOCKS
@group(0) @binding(3) var<storage, read_write> pool: array<u32>;

#import lib/round
#else
@group(0) @binding(3) var<storage, read_write> pool: array<vec4u>;

// Saturates; but what is not finite stays so, which a clamp would not see to.
fn narrow(pair: vec2f) -> u32 {
    let broken = select(0x7e007e00u, 0, is_finite(pair.x) && is_finite(pair.y));
    return pack2x16float(clamp(pair, vec2f(-65504), vec2f(65504))) | broken;
}

fn store(thread: u32, base: u32, slot: u32) {
    for (var unit = thread; unit < UNITS; unit += THREADS) {
        var key: vec4u;
        var value: vec4u;
#unroll i in 4
        let element = 8 * unit + 2 * i;
        key[i] = narrow(vec2f(head[element], head[element + 1]));
        value[i] = narrow(vec2f(head[SIZE + element], head[SIZE + element + 1]));
#end
        pool[key_at(base, slot, unit)] = key;
        pool[value_at(base, slot, unit)] = value;
    }
}
#end
#end

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3u) {
    let token = token_at(id.y);
    let page = page_of(token, token.position);
    // The pool's KV heads come first, and then their queries, which only the first pool of those heads turns.
    let is_query = id.x >= STORES * part.count;
    if select(page >= part.pages, part.resume != 0, is_query) {
        return;
    }
    let query_at = (part.first * GROUP + id.x - STORES * part.count) * SIZE;
    let at = id.y * QKV + select(KEYS_AT + (part.first + id.x) * SIZE, query_at, is_query);
    let value_start = select(id.y * QKV + VALUES_AT + (part.first + id.x) * SIZE, at, is_query);

    // For the query or key, and for the value.
    var scales = vec2f(1);
    if QUERY_NORM + KEY_NORM + VALUE_NORM != 0 {
        var squares = vec2f(0);
        for (var i = thread.index; i < SIZE; i += THREADS) {
            let x = vec2f(qkv[at + i], qkv[value_start + i]);
            squares = fma(x, x, squares);
        }
        let means = workgroup_sum(thread, vec4f(squares, 0, 0)).xy / f32(SIZE);
        let epsilon = bitcast<f32>(select(KEY_EPSILON, QUERY_EPSILON, is_query));
        scales.x = select(1, inverse_root(means.x, epsilon), select(KEY_NORM, QUERY_NORM, is_query) == 1);
        scales.y = select(1, inverse_root(means.y, bitcast<f32>(VALUE_EPSILON)), VALUE_NORM == 1);
    }
    scales.x *= inverseSqrt(f32(SPREAD));
#if PERIOD
    scales.x *= select(1, fma(part.scale, log(f32(1 + token.position / PERIOD)), 1), is_query);
#end

    for (var pair = thread.index; pair < SIZE / 2; pair += THREADS) {
        let e = elements(pair);
        var x = scales.x * vec2f(qkv[at + e.x], qkv[at + e.y]) * vec2f(norm_weight(e.x, is_query), norm_weight(e.y, is_query));
        if pair < PAIRS {
            let turn = rotation(token.position, pair);
            x = x.x * turn + x.y * vec2f(-turn.y, turn.x);
        }
        head[e.x] = x.x;
        head[e.y] = x.y;
        head[SIZE + e.x] = scales.y * qkv[value_start + e.x];
        head[SIZE + e.y] = scales.y * qkv[value_start + e.y];
    }
    storageBarrier();
    workgroupBarrier();
    spread(thread.index);
    if is_query {
        for (var i = thread.index; i < SIZE; i += THREADS) {
            qkv[at + i] = head[i];
        }
        return;
    }
#if STORES
    store(thread.index, page_base(page, id.x), token.position % PAGE);
#end
}
