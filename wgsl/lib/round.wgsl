// Rounds the key and the value in `head` into a quantized pool: the twin of `quant/cache.rs`.

// For each block of the key and of the value, and each trial: its squared error, and its scale.
var<workgroup> fits: array<vec2f, 2 * BLOCKS * TRIALS>;

fn head_quad(at: u32) -> vec4f {
    return vec4f(head[at], head[at + 1], head[at + 2], head[at + 3]);
}

fn levels(x: vec4f) -> vec4f {
    return round(clamp(x, vec4f(-ZERO), vec4f(ZERO - 1)));
}

fn inverse_or_zero(x: f32) -> f32 {
    return select(1 / x, 0, abs(x) < 1e-30);
}

// Puts the block's extreme near the lowest level, rounds, and fits a scale by least squares.
fn fit(start: u32, end: u32, trial: u32) -> vec2f {
    // With the sign as their lowest bit, floats order by magnitude, NaN on top.
    var tops = vec4u(0);
    for (var at = start; at < end; at += 4) {
        let bits = bitcast<vec4u>(head_quad(at));
        tops = max(tops, (bits << vec4u(1)) | (bits >> vec4u(31)));
    }
    let top = max(max(tops.x, tops.y), max(tops.z, tops.w));
    let extreme = bitcast<f32>((top >> 1) | (top << 31));
    let stretch = 0.8 - ZERO - 0.25 * f32(trial);
    // Of the residual squared, of the residual times the level, and of the level squared.
    var sums = vec3f(0);
    for (var at = start; at < end; at += 4) {
        let x = head_quad(at) * inverse_or_zero(extreme) * stretch;
        let q = levels(x);
        sums += vec3f(dot(x - q, x - q), dot(x - q, q), dot(q, q));
    }
    let excess = sums.y / max(sums.z, 1);
    let rounded = (bitcast<u32>(extreme / stretch * (1 + excess)) + 0x8000) & 0xffff0000;
    let scale = bitcast<f32>(select(0x7fc00000u, rounded, top < 0xff000000));
    return vec2f((sums.x - excess * sums.y) / (stretch * stretch), scale);
}

fn best_scale(block: u32) -> f32 {
    var best = fits[block * TRIALS];
#unroll trial in TRIALS
    let other = fits[block * TRIALS + trial];
    best = select(best, other, other.x < best.x);
#end
    return best.y;
}

// A word has one token's codes and no other's, since other workgroups write the rest of the pack.
fn store_codes(pack: u32, slot: u32, at: u32, scale: f32) {
    var words: vec2u;
#unroll i in 2
    let q = vec4u(levels(head_quad(at + 4 * i) * inverse_or_zero(scale)) + ZERO) << vec4u(0, 8, 16, 24);
    words[i] = q.x | q.y | q.z | q.w;
#end
    if PACK == 4 {
        pool[4 * pack + slot % 4] = words.x | (words.y << 4);
    } else {
        pool[4 * pack + slot % 2 * 2] = words.x;
        pool[4 * pack + slot % 2 * 2 + 1] = words.y;
    }
}

fn store(thread: u32, base: u32, slot: u32) {
    for (var i = thread; i < 2 * BLOCKS * TRIALS; i += THREADS) {
        let side = i / TRIALS / BLOCKS * SIZE;
        let start = i / TRIALS % BLOCKS * 32;
        fits[i] = fit(side + start, side + min(start + 32, SIZE), i % TRIALS);
    }
    workgroupBarrier();
    for (var unit = thread; unit < UNITS; unit += THREADS) {
        let scales = vec2f(best_scale(unit / 4), best_scale(BLOCKS + unit / 4));
        store_codes(key_at(base, slot, unit), slot, 8 * unit, scales.x);
        store_codes(value_at(base, slot, unit), slot, SIZE + 8 * unit, scales.y);
        if unit % 4 == 0 {
            pool[4 * scales_at(base, slot, unit) + slot % 4] = (bitcast<u32>(scales.x) >> 16) | bitcast<u32>(scales.y);
        }
    }
}
