// The matvec's inner loop in integer dot products: a fifth of the arithmetic of the f32 one.
// Each workgroup turns CHUNK groups of activations at a time into bytes for itself, which saves a dispatch.

#import lib/bytes

// For each 16 activations: their bytes, and their scale and sum.
var<workgroup> staged_bytes: array<vec4u, TOKENS * CHUNK * 2>;
var<workgroup> staged_factors: array<vec2f, TOKENS * CHUNK * 2>;

// A thread loads four activations, which keeps the loads contiguous, and finishes the 16 with its three neighbours.
fn stage(token: u32, row: u32, first_group: u32, quad: u32) {
    let x = input_quad(row, min(8 * first_group + quad, QUADS - 1));
    var top = peak_bits(x);
    top = max(top, subgroupShuffleXor(top, 1u));
    top = max(top, subgroupShuffleXor(top, 2u));
    let peak = bitcast<f32>(top);
    let own = to_bytes(x, peak);
    let next = subgroupShuffleXor(own, 1u);
    let bytes = vec4u(own, next, subgroupShuffleXor(own, 2u), subgroupShuffleXor(next, 2u));
    if quad % 4 == 0 && quad < 8 * CHUNK {
        let at = token * CHUNK * 2 + quad / 4;
        staged_bytes[at] = bytes;
        staged_factors[at] = peak / 127 * vec2f(1, f32(dot16(bytes, vec4u(0x01010101))));
    }
}

fn multiply(thread: u32, share: Share) -> Sums {
    var sums: Sums;
    for (var first = 0u; first < GROUPS; first += CHUNK) {
        workgroupBarrier();
#unroll t in TOKENS
#unroll round in STAGE_ROUNDS
        stage(t, share.inputs[t], first, round * THREADS + thread);
#end
#end
        workgroupBarrier();
        for (var span = share.slice; span < min(CHUNK, GROUPS - first) / SPAN; span += SLICES) {
#unroll s in SPAN
            var w: array<Group, ROWS>;
#unroll r in ROWS
            w[r] = load_group(share.rows[r], (first / SPAN + span) * SPAN + s);
#end
#unroll t in TOKENS
#unroll h in 2
            let at = (t * CHUNK + span * SPAN + s) * 2 + h;
            let x = staged_bytes[at];
            let factors = staged_factors[at];
#unroll r in ROWS
            let product = factors.x * f32(dot16(select(w[r].low, w[r].high, h == 1), x));
            sums[t][r] = fma(w[r].scale[h], product, fma(intercept(w[r])[h], factors.y, sums[t][r]));
#end
#end
#end
#end
        }
    }
    return sums;
}
