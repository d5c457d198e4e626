// Flash attention over a run of prompt tokens: no scores are stored, and no mask. Bound by arithmetic.
//
// The queries of one KV head, token by token, form the rows, so that heads which share keys share their loads too.
// A team of LANES threads owns four rows. For each tile of keys a thread scores KEYS of them against all four;
// the team trades the weights through workgroup memory; and each thread sums its own units of the values.

#import lib/attend

#if SINKS
@group(0) @binding(8) var<storage> sinks: array<f32>;
#end

const THREADS = LANES * TEAMS;
const TILE = LANES * KEYS;

var<workgroup> traded: array<vec4f, THREADS>;
// [key, team]
var<workgroup> weights: array<vec4f, TILE * TEAMS>;

fn meet() {
    if LANES > 1 {
        workgroupBarrier();
    }
}

// The maximum or the sum over a team.
fn across_team(thread: u32, value: vec4f, maximum: bool) -> vec4f {
    if LANES == 1 {
        return value;
    }
    traded[thread] = value;
    workgroupBarrier();
    var result = select(vec4f(0), value, maximum);
#unroll lane in LANES
    let other = traded[thread / LANES * LANES + lane];
    result = select(result + other, max(result, other), maximum);
#end
    return result;
}

// Where a thread's k-th key is in the tile. Its keys come in runs of HELD, which one pack holds.
fn own_key(lane: u32, k: u32) -> u32 {
    return (k / HELD * LANES + lane) * HELD + k % HELD;
}

// The score that a head starts with.
fn first_peak(head: u32) -> f32 {
#if SINKS
    return sinks[head];
#else
    return LOWEST;
#end
}

// One quad of four queries, turned so that each column holds one element of all four.
fn query_columns(at: vec4u) -> mat4x4f {
    return transpose(mat4x4f(qkv[at.x], qkv[at.y], qkv[at.z], qkv[at.w]));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let run = run_at(id.z);
    let row_count = run.count * GROUP;
    let first_row = id.x * 4 * TEAMS;
    if first_row >= row_count {
        return;
    }
    let start = token_at(run.first);
    let last_row = select(row_count, min(first_row + 4 * TEAMS, row_count), CAUSAL == 1) - 1;
    let begin = max(horizon(start.position + first_row / GROUP) / TILE * TILE, part.first_key);
    let end = min(start.position + last_row / GROUP + 1, part.end_key);

    let lane = select(thread % LANES, 0, LANES == 1);
    let team = thread / LANES;
    let wanted = first_row + 4 * team + vec4u(0, 1, 2, 3);
    let rows = min(wanted, vec4u(row_count - 1));
    // The last key that each row sees.
    let positions = start.position + select(vec4u(last_row), rows, CAUSAL == 1) / GROUP;
    let tokens = run.first + rows / GROUP;
    let heads = (part.first + id.y) * GROUP + rows % GROUP;
    let queries = (tokens * QKV + heads * SIZE) / 4;
    let places = tokens * HEADS + heads;

    var peak = vec4f(first_peak(heads.x), first_peak(heads.y), first_peak(heads.z), first_peak(heads.w));
    var total = vec4f(f32(SINKS == 1 && lane == 0));
    // [this thread's unit, row]
    var sums: array<array<mat2x4f, 4>, OWN_UNITS>;
    if part.resume != 0 {
        total = vec4f(f32(lane == 0));
#unroll r in 4
        peak[r] = log_weights[places[r]];
#unroll u in OWN_UNITS
        let at = 2 * (places[r] * UNITS + min(u * LANES + lane, UNITS - 1));
        sums[u][r] = mat2x4f(means[at], means[at + 1]);
#end
#end
    }
    storageBarrier();

    for (var first = begin; first < end; first += TILE) {
        let page = page_of(start, first);
        if page >= part.pages {
            continue;
        }
        let base = page_base(page, id.y);
        let first_slot = first % PAGE;
        let last = min(end - first, TILE) - 1;

        var scores: array<vec4f, KEYS>;
#unroll k in KEYS
        scores[k] = vec4f(0);
#end
        for (var unit = 0u; unit < UNITS; unit++) {
            let low = query_columns(queries + 2 * unit);
            let high = query_columns(queries + 2 * unit + 1);
#unroll p in KEY_PACKS
            let pack = load_keys(base, (first_slot + min(own_key(lane, p * HELD), last)) / HELD * HELD, unit);
#unroll t in HELD
            let key = widen(pack, t);
            scores[p * HELD + t] = add_product(add_product(scores[p * HELD + t], low, key[0]), high, key[1]);
#end
#end
        }

        let before = peak;
#unroll k in KEYS
        // A later key wraps around, and so is out of reach too.
        let seen = positions - (first + own_key(lane, k)) < vec4u(select(WINDOW, 0x80000000, WINDOW == 0));
        scores[k] = select(vec4f(LOWEST), capped(scores[k] * part.scalar), seen);
        peak = max(peak, scores[k]);
#end
        peak = across_team(thread, peak, true);
        let kept = decay(before, peak);
        total *= kept;
#unroll k in KEYS
        let own = weight(scores[k], peak);
        weights[own_key(lane, k) * TEAMS + team] = own;
        total += own;
#end
        meet();

#unroll u in OWN_UNITS
#unroll r in 4
        sums[u][r] *= kept[r];
#end
#end
        // Keys past the last have no weight, so they may stand in for it.
        for (var first_key = 0u; first_key <= last; first_key += LOADS * PACK) {
#unroll i in LOADS
            let slot = (first_slot + min(first_key + i * PACK, last)) / PACK * PACK;
#unroll u in OWN_UNITS
            let pack = load_values(base, slot, min(u * LANES + lane, UNITS - 1), first_slot + last);
#unroll t in PACK
            let value = widen(pack, t);
            let w = weights[(first_key + i * PACK + t) * TEAMS + team];
#unroll r in 4
            sums[u][r] = add_value(sums[u][r], value, w[r]);
#end
#end
#end
#end
        }
    }

    total = across_team(thread, total, false);
#unroll r in 4
    if wanted[r] < row_count {
        if lane == 0 {
            log_weights[places[r]] = log_weight(peak[r], total[r]);
        }
#unroll u in OWN_UNITS
        let unit = u * LANES + lane;
        if unit < UNITS {
            means[2 * (places[r] * UNITS + unit)] = sums[u][r][0] * inverse(total[r]);
            means[2 * (places[r] * UNITS + unit) + 1] = sums[u][r][1] * inverse(total[r]);
        }
#end
    }
#end
}
