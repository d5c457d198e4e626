// Rotates queries in place, and stores rotated keys and the values in a KV pool.
// For each KV head, a thread takes one unit of its key and value, or one pair of one of its queries.

#import lib/cache

@group(0) @binding(3) var<storage, read_write> pool: array<vec4u>;
@group(0) @binding(4) var<storage, read_write> qkv: array<f32>;
// Each pair's turns a position, as a 64-bit fraction: low word, high word.
@group(0) @binding(5) var<storage> turns: array<vec2u>;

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

// The places of a pair's two elements within a head.
fn elements(pair: u32) -> vec2u {
    return select(vec2u(pair, pair + PAIRS), vec2u(2 * pair, 2 * pair + 1), ADJACENT == 1);
}

fn rotated(head_at: u32, position: u32, pair: u32) -> vec2f {
    let at = head_at + elements(pair);
    let turn = rotation(position, pair);
    return qkv[at.x] * turn + qkv[at.y] * vec2f(-turn.y, turn.x);
}

fn key_element(head_at: u32, position: u32, element: u32) -> f32 {
    if element >= 2 * PAIRS {
        return qkv[head_at + element];
    }
    let pair = select(element % PAIRS, element / 2, ADJACENT == 1);
    let both = rotated(head_at, position, pair);
    return select(both.y, both.x, element == elements(pair).x);
}

fn narrow(a: f32, b: f32) -> u32 {
    return pack2x16float(clamp(vec2f(a, b), vec2f(-65504), vec2f(65504)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let token = token_at(id.y);
    let units = part.count * UNITS;
    if id.x < units {
        let page = page_of(token, token.position);
        if page >= part.pages {
            return;
        }
        let head = id.x / UNITS;
        let unit = id.x % UNITS;
        let k = id.y * QKV + (HEADS + part.first + head) * SIZE;
        let v = k + KV_HEADS * SIZE + 8 * unit;
        var key: vec4u;
        var value: vec4u;
#unroll i in 4
        let element = 8 * unit + 2 * i;
        key[i] = narrow(key_element(k, token.position, element), key_element(k, token.position, element + 1));
        value[i] = narrow(qkv[v + 2 * i], qkv[v + 2 * i + 1]);
#end
        pool[key_at(page_base(page, head), token.position % PAGE, unit)] = key;
        pool[value_at(page_base(page, head), token.position % PAGE, unit)] = value;
    } else if part.resume == 0 && id.x - units < part.count * GROUP * PAIRS {
        let q = id.y * QKV + (part.first * GROUP + (id.x - units) / PAIRS) * SIZE;
        let pair = (id.x - units) % PAIRS;
        let both = rotated(q, token.position, pair);
        qkv[q + elements(pair).x] = both.x;
        qkv[q + elements(pair).y] = both.y;
    }
}
