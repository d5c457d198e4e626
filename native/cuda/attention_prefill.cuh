// `attention_prefill.wgsl` on tensor cores, over an f16 cache.
//
// A warp owns 16 rows, and a thread a quarter of two of them. Scores become the next product's A without leaving
// their registers. The order of a head's elements is free, so it is chosen to make each 16 bytes of the cache one
// thread's share of B: there is no shared memory and no barrier.

constexpr u32 KEYS = 32;
// A thread loads every fourth unit of a key, and every eighth of a value.
constexpr u32 KEY_LOADS = (UNITS_ + 3) / 4, VALUE_LOADS = (UNITS_ + 7) / 8;
static_assert(PACK_ == 1 && BLOCK_THREADS / 2 == 4 * TEAMS_, "the cache holds halves, and warps fill the tile");

constexpr f32 LOWEST = -3.0e38f;
// Weights and sums are this much too large, which keeps the faint weights of a long context above the least half.
constexpr f32 LIFT = 4096.0f;

INLINE f32 row_max(f32 x) {
    x = Max(x, shuffle_xor(x, 1));
    return Max(x, shuffle_xor(x, 2));
}

INLINE f32 row_sum(f32 x) {
    x += shuffle_xor(x, 1);
    return x + shuffle_xor(x, 2);
}

// The same element of two packs, as a pair of halves.
INLINE u32 pair(vec<u32, 4> a, vec<u32, 4> b, u32 element) {
    const u32 x = a.v[element / 2], y = b.v[element / 2];
    return element % 2 ? x >> 16 | (y & 0xffff0000u) : (x & 0xffffu) | y << 16;
}

INLINE void native(Shader& shader) {
    const Part_& part = *shader.part_;
    const Run_ run = shader.run_at_(blockIdx.z);
    const u32 row_count = run.count_ * GROUP_, first_row = blockIdx.x * 4 * TEAMS_ + threadIdx.x / 32 * 16;
    if (first_row >= row_count) return;
    const Token_ start = shader.token_at_(run.first_);
    const u32 last_row = (CAUSAL_ ? Min(first_row + 16, row_count) : row_count) - 1;
    const u32 begin = Max(shader.horizon_(start.position_ + first_row / GROUP_) / KEYS * KEYS, part.first_key_);
    const u32 end = Min(start.position_ + last_row / GROUP_ + 1, part.end_key_);
    const u32 line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;

    u32 positions[2], places[2], queries[2 * KEY_LOADS][4];
    // Peaks and totals are as in the WGSL. A sum is [load, element, 2 * row + which of the thread's two units].
    f32 factors[2], peaks[2], totals[2], sums[VALUE_LOADS][8][4] = {};
#pragma unroll
    for (u32 r = 0; r < 2; r++) {
        const u32 row = Min(first_row + line + 8 * r, row_count - 1);
        const u32 token = run.first_ + row / GROUP_, head = (part.first_ + blockIdx.y) * GROUP_ + row % GROUP_;
        positions[r] = start.position_ + (CAUSAL_ ? row : last_row) / GROUP_;
        places[r] = token * HEADS_ + head;

        vec<f32, 4> query[2 * KEY_LOADS] = {};
        f32 largest = 1e-20f;
#pragma unroll
        for (u32 i = 0; i < 2 * KEY_LOADS; i++) {
            const u32 unit = i / 2 * 4 + quarter;
            if (unit < UNITS_) query[i] = shader.qkv_[(token * QKV_ + head * SIZE_) / 4 + 2 * unit + i % 2];
#pragma unroll
            for (u32 j = 0; j < 4; j++) largest = Max(largest, Abs(query[i].v[j]));
        }
        // Divided by a power of two, a query of any size fits in halves.
        const f32 size = as_f32(as_u32(row_max(largest)) & 0x7f800000u), shrink = 1.0f / size;
        factors[r] = size * part.scalar_;
#pragma unroll
        for (u32 i = 0; i < 2 * KEY_LOADS; i++) {
            queries[i][r] = to_halves(query[i].v[0] * shrink, query[i].v[1] * shrink);
            queries[i][2 + r] = to_halves(query[i].v[2] * shrink, query[i].v[3] * shrink);
        }

        peaks[r] = shader.first_peak_(head);
        totals[r] = (SINKS_ || part.resume_) && quarter == 0;
        if (part.resume_) {
            peaks[r] = shader.log_weights_[places[r]];
#pragma unroll
            for (u32 i = 0; i < 4 * VALUE_LOADS; i++) {
                const u32 unit = Min(i / 4 * 8 + 2 * quarter + i / 2 % 2, UNITS_ - 1);
                const vec<f32, 4> mean = shader.means_[2 * (places[r] * UNITS_ + unit) + i % 2];
#pragma unroll
                for (u32 j = 0; j < 4; j++) sums[i / 4][i % 2 * 4 + j][2 * r + i / 2 % 2] = LIFT * mean.v[j];
            }
        }
    }

    for (u32 first = begin; first < end; first += KEYS) {
        const u32 page = shader.page_of_(start, first);
        if (page >= part.pages_) continue;
        // Keys past the last have no weight, so it may stand in for them.
        const u32 base = shader.page_base_(page, blockIdx.y), slot = first % PAGE_, last = Min(end - first, KEYS) - 1;

        f32 scores[KEYS / 8][4] = {};
#pragma unroll
        for (u32 i = 0; i < KEY_LOADS; i++) {
#pragma unroll
            for (u32 k = 0; k < KEYS / 8; k++) {
                const u32 unit = Min(4 * i + quarter, UNITS_ - 1);
                const vec<u32, 4> key = shader.pool_[shader.key_at_(base, slot + Min(8 * k + line, last), unit)];
                mma_halves(scores[k], queries[2 * i], key.v[0], key.v[1]);
                mma_halves(scores[k], queries[2 * i + 1], key.v[2], key.v[3]);
            }
        }

        u32 weights[KEYS / 16][4];
#pragma unroll
        for (u32 r = 0; r < 2; r++) {
            f32 own[KEYS / 4], peak = peaks[r];
#pragma unroll
            for (u32 i = 0; i < KEYS / 4; i++) {
                // A later key wraps around, and so is out of reach too.
                const u32 distance = positions[r] - (first + i / 2 * 8 + 2 * quarter + i % 2);
                const f32 score = shader.capped_(splat<4>(scores[i / 2][2 * r + i % 2] * factors[r])).v[0];
                own[i] = distance < (WINDOW_ ? WINDOW_ : 1u << 31) ? score : LOWEST;
                peak = Max(peak, own[i]);
            }
            peak = row_max(peak);
            const f32 kept = shader.decay_(splat<4>(peaks[r]), splat<4>(peak)).v[0];
            peaks[r] = peak;
            totals[r] *= kept;
#pragma unroll
            for (u32 k = 0; k < KEYS / 8; k++) {
                const vec<f32, 4> weight = shader.weight_({{own[2 * k], own[2 * k + 1], peak, peak}}, splat<4>(peak));
                weights[k / 2][k % 2 * 2 + r] = to_halves(LIFT * weight.v[0], LIFT * weight.v[1]);
                totals[r] += weight.v[0] + weight.v[1];
            }
#pragma unroll
            for (u32 i = 0; i < 16 * VALUE_LOADS; i++) sums[i / 16][i / 2 % 8][2 * r + i % 2] *= kept;
        }

#pragma unroll
        for (u32 k = 0; k < KEYS / 16; k++) {
#pragma unroll
            for (u32 i = 0; i < VALUE_LOADS; i++) {
                vec<u32, 4> values[4];
#pragma unroll
                for (u32 j = 0; j < 4; j++) {
                    const u32 key = Min(16 * k + j / 2 * 8 + 2 * quarter + j % 2, last);
                    values[j] = shader.pool_[shader.value_at_(base, slot + key, Min(8 * i + line, UNITS_ - 1))];
                }
#pragma unroll
                for (u32 e = 0; e < 8; e++) {
                    mma_halves(sums[i][e], weights[k], pair(values[0], values[1], e), pair(values[2], values[3], e));
                }
            }
        }
    }

    // No thread stores before all have read what they resume from.
    __syncwarp();
    const f32 whole[2] = {row_sum(totals[0]), row_sum(totals[1])};
#pragma unroll
    for (u32 r = 0; r < 2; r++) {
        if (first_row + line + 8 * r >= row_count) continue;
        if (quarter == 0) shader.log_weights_[places[r]] = shader.log_weight_(peaks[r], whole[r]);
        const f32 inverse = shader.inverse_(whole[r]) / LIFT;
#pragma unroll
        for (u32 i = 0; i < 4 * VALUE_LOADS; i++) {
            const u32 unit = i / 4 * 8 + 2 * quarter + i / 2 % 2;
            vec<f32, 4> mean;
#pragma unroll
            for (u32 j = 0; j < 4; j++) mean.v[j] = sums[i / 4][i % 2 * 4 + j][2 * r + i / 2 % 2] * inverse;
            if (unit < UNITS_) shader.means_[2 * (places[r] * UNITS_ + unit) + i % 2] = mean;
        }
    }
}
