// The matvec's inner loop in integer dot products: a fifth of the arithmetic of the f32 one.
//
// Each workgroup turns activations into bytes for itself, a chunk at a time, which saves a dispatch. A thread asks
// for all its DEPTH groups of the chunk's weights first, so that memory stays busy meanwhile.

#import lib/bytes

const CHUNK = SLICES * DEPTH;

// A word for each four activations. Of the four factors of 16 activations, the first two are their scale and sum.
var<workgroup> staged_bytes: array<u32, TOKENS * CHUNK * 8>;
var<workgroup> staged_factors: array<f32, TOKENS * CHUNK * 8>;

// A thread brings four activations, which keeps the loads contiguous, and finishes the 16 with its three neighbours.
// All four store, because a branch here would make compilers issue the loads one by one.
fn stage(at: u32, x: vec4f) {
    var top = peak_bits(x);
    top = max(top, subgroupShuffleXor(top, 1u));
    top = max(top, subgroupShuffleXor(top, 2u));
    let peak = bitcast<f32>(top);
    let bytes = to_bytes(x, peak);
    var sum = dot4I8Packed(bytes, 0x01010101u);
    sum += subgroupShuffleXor(sum, 1u);
    sum += subgroupShuffleXor(sum, 2u);
    staged_bytes[at] = bytes;
    staged_factors[at] = peak / 127 * select(f32(sum), 1, at % 4 == 0);
}

// Which span of the chunk a thread's d-th group is in.
fn span_in_chunk(slice: u32, d: u32) -> u32 {
    return d / SPAN * SLICES + slice;
}

// With LANES of 8, the workgroup stages a chunk in DEPTH rounds.
fn multiply(thread: u32, share: Share) -> Products {
    var out: Products;
    for (var first = 0u; first < GROUPS; first += CHUNK) {
        // Past the row's end the activations are zeros, and the last weights stand in.
        var x: array<array<vec4f, DEPTH>, TOKENS>;
        var w: array<array<Group, ROWS>, DEPTH>;
#unroll d in DEPTH
        let quad = 8 * first + d * THREADS + thread;
        let inside = GROUPS % CHUNK == 0 || quad < QUADS;
#unroll t in TOKENS
        let raw = raw_quad(share.inputs[t], quad, inside);
        out.squares[t] = add_dot(out.squares[t], raw, raw);
        x[t][d] = weighted(raw, quad, inside);
#end
#end
#unroll d in DEPTH
        let span = min(first / SPAN + span_in_chunk(share.slice, d), GROUPS / SPAN - 1);
#unroll r in ROWS
        w[d][r] = load_member(share.rows[r], span, d % SPAN);
#end
#end
        if GROUPS > CHUNK {
            workgroupBarrier();
        }
#unroll t in TOKENS
#unroll d in DEPTH
        stage((t * DEPTH + d) * THREADS + thread, x[t][d]);
#end
#end
        workgroupBarrier();

#unroll d in DEPTH
#unroll t in TOKENS
#unroll h in 2
        let at = 8 * SPAN * share.slice + 8 * (t * CHUNK + span_in_chunk(0, d) * SPAN + d % SPAN) + 4 * h;
        let bytes = vec4u(staged_bytes[at], staged_bytes[at + 1], staged_bytes[at + 2], staged_bytes[at + 3]);
        let factors = vec2f(staged_factors[at], staged_factors[at + 1]);
#unroll r in ROWS
        let group = w[d][r];
        let product = factors.x * f32(dot16(select(group.low, group.high, h == 1), bytes));
        out.sums[t][r] = fma(group.scale[h], product, fma(intercept(group)[h], factors.y, out.sums[t][r]));
#end
#end
#end
#end
    }
    return out;
}
