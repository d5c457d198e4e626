// Gated delta-net and Mamba-2, TOKENS tokens at a time, with the state in registers for the whole run.
//
// The columns of a head's memory S are independent. LANES threads hold one, and a workgroup holds COLUMNS.
// All the tokens of a chunk meet the memory as it stood before the chunk, at once. What they owe to each other then
// follows from their dot products alone. With D(t, j) the decay from token j to t, and w the value that is written:
//
//     w(t)      = strength(t) * (v(t) - D(t, start) k(t) · S - Σ{j < t} D(t, j) k(t) · k(j) w(j))
//     output(t) = D(t, start) q(t) · S + Σ{j <= t} D(t, j) q(t) · k(j) w(j)
//     S         = D(end, start) S + Σ D(end, j) k(j) ⊗ w(j)
//
// Mamba-2 writes strength * v, with nothing taken off. Delta-net's norms of q and k are scalars, applied last.
// With one token this is the plain recurrent step.

#import lib/step
#import lib/math

// [slot, head, key quad, column]
@group(0) @binding(3) var<storage, read_write> state: array<vec4f>;
@group(0) @binding(4) var<storage> input: array<vec4f>;
@group(0) @binding(5) var<storage> rates: array<f32>;
@group(0) @binding(6) var<storage, read_write> output: array<f32>;
@group(0) @binding(7) var<storage> rate_bias: array<f32>;
@group(0) @binding(8) var<storage> decays: array<f32>;
#if DELTA
#else
@group(0) @binding(9) var<storage> skip: array<f32>;
#end

const THREADS = COLUMNS * LANES;
// Pairs of tokens t and j <= t, numbered t (t + 1) / 2 + j.
const COUPLES = TOKENS * (TOKENS + 1) / 2;

struct Factors {
    decay: f32,
    strength: f32,
    query_norm: f32,
    key_norm: f32,
}

// Each lane's part of q(t) · S and k(t) · S: [token, thread]; and of q(t) · k(j), k(t) · k(j) and q(t) · q(t).
var<workgroup> reads: array<vec2f, TOKENS * THREADS>;
var<workgroup> dots: array<vec4f, COUPLES * LANES>;
// Each token's log of its decay, and its strength.
var<workgroup> gates: array<vec2f, TOKENS>;
// D q · k, D k · k and D.
var<workgroup> links: array<vec4f, COUPLES>;
var<workgroup> factors: array<Factors, TOKENS>;
var<workgroup> written: array<f32, TOKENS * THREADS>;

// The tokens of a couple.
fn couple_at(index: u32) -> vec2u {
    let t = u32((sqrt(f32(8 * index + 2)) - 1) / 2);
    return vec2u(t, index - t * (t + 1) / 2);
}

fn gates_of(token: u32, head: u32) -> vec2f {
    let x = rates[token * RATES_STRIDE + RATES_AT + head] + rate_bias[head];
    let dt = max(x, 0) + log_one_plus(exp(-abs(x)));
#if DELTA
    return vec2f(dt * decays[head], sigmoid(rates[token * RATES_STRIDE + BETAS_AT + head]));
#else
    return vec2f(dt * decays[head], dt);
#end
}

fn link(index: u32) {
    let couple = couple_at(index);
    var sum = vec4f(0);
#unroll lane in LANES
    sum += dots[index * LANES + lane];
#end
    var between = 0.0;
    var since_start = 0.0;
#unroll i in TOKENS
    between += select(0, gates[i].x, couple.y < i && i <= couple.x);
    since_start += select(0, gates[i].x, i <= couple.x);
#end
    links[index] = exp(between) * vec4f(sum.xy, 1, 0);
    if couple.x == couple.y {
        let norms = vec2f(inverse_root(sum.z, part.scalar) * inverseSqrt(f32(KEY)), inverse_root(sum.y, part.scalar));
        let own = select(vec2f(1), norms, DELTA == 1);
        factors[couple.x] = Factors(exp(since_start), gates[couple.x].y, own.x, own.y);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let run = run_at(id.z);
    let position = token_at(run.first).position;
    let head = part.first + id.y;
    let key_head = select(head / (HEADS / KEY_HEADS), head % KEY_HEADS, TILED == 1);
    let lane = select(thread / COLUMNS, 0, LANES == 1);
    let wanted = id.x * COLUMNS + thread % COLUMNS;
    let column = min(wanted, VALUE - 1);
    let q_at = (QUERIES_AT + key_head * KEY) / 4 + lane * OWN;
    let k_at = (KEYS_AT + key_head * KEY) / 4 + lane * OWN;
    let v_at = VALUES_AT + head * VALUE + column;
    const ROW = INPUT_STRIDE / 4;
    let home = (id.y * KEY / 4 + lane * OWN) * VALUE + column;
    let slot_size = part.count * KEY / 4 * VALUE;

    var memory: array<vec4f, OWN>;
    if position != 0 {
#unroll i in OWN
        memory[i] = state[run.source * slot_size + home + i * VALUE];
#end
    }

    // Chunks end at multiples of TOKENS in the sequence, wherever the run starts.
    var count = 0u;
    for (var done = 0u; done < run.count; done += count) {
        count = min(TOKENS - (position + done) % TOKENS, run.count - done);
        let first = run.first + done;
        workgroupBarrier();
        if thread < TOKENS {
            gates[thread] = select(vec2f(0), gates_of(first + min(thread, count - 1), head), thread < count);
        }
        for (var index = thread % COLUMNS; index < COUPLES; index += COLUMNS) {
            let rows = (first + min(couple_at(index), vec2u(count - 1))) * ROW;
            var sum = vec4f(0);
#unroll i in OWN
            let q = input[rows.x + q_at + i];
            let earlier = input[rows.y + k_at + i];
            sum.x = add_dot(sum.x, q, earlier);
#if DELTA
            sum.y = add_dot(sum.y, input[rows.x + k_at + i], earlier);
            sum.z = add_dot(sum.z, q, q);
#end
#end
            dots[index * LANES + lane] = sum;
        }
        for (var t = 0u; t < count; t++) {
            var by_query = vec4f(0);
            var by_key = vec4f(0);
#unroll i in OWN
            by_query = fma(input[(first + t) * ROW + q_at + i], memory[i], by_query);
#if DELTA
            by_key = fma(input[(first + t) * ROW + k_at + i], memory[i], by_key);
#end
#end
            reads[t * THREADS + thread] = vec2f(add_dot(0, by_query, vec4f(1)), add_dot(0, by_key, vec4f(1)));
        }
        workgroupBarrier();
        for (var index = thread; index < COUPLES; index += THREADS) {
            link(index);
        }
        workgroupBarrier();

#unroll i in OWN
        memory[i] *= factors[TOKENS - 1].decay;
#end
        for (var t = 0u; t < count; t++) {
            let own = factors[t];
            let links_at = t * (t + 1) / 2;
            var seen = vec2f(0);
#unroll other in LANES
            seen += reads[t * THREADS + other * COLUMNS + thread % COLUMNS];
#end
            seen *= own.decay;
            for (var j = 0u; j < t; j++) {
                seen = fma(links[links_at + j].xy, vec2f(written[j * THREADS + thread]), seen);
            }
            let v = input[(first + t) * ROW + v_at / 4][v_at % 4];
            let w = own.strength * own.key_norm * (v - own.key_norm * seen.y);
            written[t * THREADS + thread] = w;
            var out = own.query_norm * fma(links[links_at + t].x, w, seen.x);
#if DELTA
#else
            out = fma(skip[head], v, out);
#end
            if lane == 0 && wanted < VALUE {
                output[((first + t) * HEADS + head) * VALUE + column] = out;
            }
            let lasting = vec4f(w * links[COUPLES - TOKENS + t].z);
#unroll i in OWN
            memory[i] = fma(input[(first + t) * ROW + k_at + i], lasting, memory[i]);
#end
        }
    }

    // The thread that a spare one stands in for may share its place, so all must have read first.
    storageBarrier();
    if wanted < VALUE {
#unroll i in OWN
        state[run.destination * slot_size + home + i * VALUE] = memory[i];
#end
    }
}
