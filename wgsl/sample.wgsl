// Draws a token, a workgroup a draw, without sorting and for any top-k.
//
// A token is described by its gap below the largest logit. Each filter comes down to a largest gap, found by radix
// selection, and the Gumbel-max trick then draws among the tokens within it. The k-th highest block peak bounds the
// k-th highest logit, so the few tokens that matter are first gathered into workgroup memory. Counts and masses are
// integers, so the order in which threads arrive never shows in the result.

#import lib/step
#import lib/results
#import lib/reduce
#import lib/math

const THREADS = 256u;
const SHORTLIST = 768u;
const FAR = 0x7f000000u;
// Beyond this gap, 2^96, lie only the tokens that are ruled out.
const REACH = 0x6f800000u;

@group(0) @binding(3) var<storage> peaks: array<u32>;
// Up to four chunks, each [draw, part.stride].
@group(0) @binding(4) var<storage> logits0: array<f32>;
@group(0) @binding(5) var<storage> logits1: array<f32>;
@group(0) @binding(6) var<storage> logits2: array<f32>;
@group(0) @binding(7) var<storage> logits3: array<f32>;

// `gap` holds the bits of a float that is not negative, which order as it does.
struct Candidate {
    id: u32,
    gap: u32,
}

const PEAKS = 0u;
const LISTED = 1u;
const ALL = 2u;

// A set of candidates, of one of the three kinds above.
struct Source {
    kind: u32,
    count: u32,
    draw: u32,
    largest: f32,
}

var<workgroup> shortlist: array<Candidate, SHORTLIST>;
var<workgroup> live_blocks: array<u32, SHORTLIST>;
var<workgroup> listed: atomic<u32>;
var<workgroup> live: atomic<u32>;
var<workgroup> bins: array<atomic<u32>, 256>;
var<workgroup> coarse_bins: array<atomic<u32>, 16>;
var<workgroup> common_count: u32;

fn logit(draw: u32, id: u32) -> f32 {
    let chunk = select(id / part.stride, 0, CHUNKS == 1);
    let at = draw * part.stride + id - chunk * part.stride;
    switch chunk {
        case 0u: { return logits0[at]; }
        case 1u: { return logits1[at]; }
        case 2u: { return logits2[at]; }
        default: { return logits3[at]; }
    }
}

fn gap_to(source: Source, value: f32) -> u32 {
    return bitcast<u32>(source.largest - value) & 0x7fffffff;
}

fn candidate(source: Source, i: u32) -> Candidate {
    switch source.kind {
        case PEAKS: { return Candidate(i, gap_to(source, bitcast<f32>(peaks[source.draw * BLOCKS + i]))); }
        case LISTED: { return shortlist[i]; }
        default: { return Candidate(i, gap_to(source, logit(source.draw, i))); }
    }
}

// A counter's final value, in a form that may steer barriers.
fn agree(thread: u32, count: u32) -> u32 {
    if thread == 0 {
        common_count = count;
    }
    return workgroupUniformLoad(&common_count);
}

// A candidate's probability in units of 1 / `unit` of the likeliest's; or just 1, when `unit` is zero.
fn mass(gap: u32, unit: f32) -> u32 {
    return select(u32(fma(exp(-bitcast<f32>(gap)), unit, 0.5)), 1, unit == 0);
}

// The smallest gap up to which the mass of candidates reaches `amount` plus `share` of all the mass within `bound`.
fn select_gap(thread: u32, source: Source, bound: u32, unit: f32, amount: u32, share: f32) -> u32 {
    var found = 0u;
    var wanted = amount;
    for (var round = 0u; round < 4; round++) {
        let shift = 24 - 8 * round;
        workgroupBarrier();
        atomicStore(&bins[thread], 0u);
        atomicStore(&coarse_bins[thread % 16], 0u);
        workgroupBarrier();
        for (var i = thread; i < source.count; i += THREADS) {
            let gap = candidate(source, i).gap;
            if gap <= bound && ((gap ^ found) >> shift) < 256 {
                atomicAdd(&bins[(gap >> shift) & 255], mass(gap, unit));
            }
        }
        workgroupBarrier();
        atomicAdd(&coarse_bins[thread / 16], atomicLoad(&bins[thread]));
        workgroupBarrier();
        if round == 0 {
            var total = 0u;
            for (var i = 0u; i < 16; i++) {
                total += atomicLoad(&coarse_bins[i]);
            }
            wanted = clamp(amount + u32(ceil(share * f32(total))), 1, max(total, 1));
        }
        var bin = 0u;
        for (; bin < 240 && atomicLoad(&coarse_bins[bin / 16]) < wanted; bin += 16) {
            wanted -= atomicLoad(&coarse_bins[bin / 16]);
        }
        for (; bin < 255 && atomicLoad(&bins[bin]) < wanted; bin++) {
            wanted -= atomicLoad(&bins[bin]);
        }
        found |= bin << shift;
    }
    return min(found, bound);
}

// The tokens within `bound`: listed if they are few enough, or else all tokens.
fn gather(thread: u32, blocks: Source, limit: u32, bound: u32) -> Source {
    let everything = Source(ALL, limit, blocks.draw, blocks.largest);
    for (var block = thread; block < blocks.count; block += THREADS) {
        if candidate(blocks, block).gap <= bound {
            live_blocks[min(atomicAdd(&live, 1u), SHORTLIST - 1)] = block;
        }
    }
    workgroupBarrier();
    let block_count = agree(thread, atomicLoad(&live));
    if block_count > SHORTLIST {
        return everything;
    }
    // Eight threads scan a block, so that many blocks' loads are in flight together.
    for (var i = thread; i < 8 * block_count; i += THREADS) {
        let first = 256 * live_blocks[i / 8] + i % 8;
        for (var start = first; start < first + 256; start += 64) {
            var found: array<Candidate, 8>;
#unroll j in 8
            found[j] = candidate(everything, min(start + 8 * j, limit - 1));
#end
#unroll j in 8
            if found[j].gap <= bound && start + 8 * j < limit {
                shortlist[min(atomicAdd(&listed, 1u), SHORTLIST - 1)] = found[j];
            }
#end
        }
    }
    workgroupBarrier();
    let count = agree(thread, atomicLoad(&listed));
    if count > SHORTLIST {
        return everything;
    }
    return Source(LISTED, count, blocks.draw, blocks.largest);
}

fn mix_bits(start: u32) -> u32 {
    var bits = (start ^ (start >> 16)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16);
}

fn gumbel(noise: u32, id: u32) -> f32 {
    let chance = (f32(mix_bits(noise ^ mix_bits(id)) >> 9) + 0.5) * 0x1p-23f;
    return -log(-select(log(chance), log_one_plus(chance - 1), chance > 0.5));
}

// The first of a source in order of gap and then id, from those after `last`. For LISTED, it is of the live blocks.
fn next_likeliest(thread: Thread, source: Source, limit: u32, last: vec2f) -> vec2f {
    var best = vec2f(-LOWEST);
    for (var i = thread.index; i < source.count; i += THREADS) {
        var id = i;
        var value = bitcast<f32>(peaks[source.draw * BLOCKS + min(i, BLOCKS - 1)]);
        if source.kind == LISTED {
            id = min(256 * live_blocks[i / 256] + i % 256, limit - 1);
            value = logit(source.draw, id);
        }
        let each = vec2f(source.largest - value, f32(id));
        if precedes(last, each) && precedes(each, best) {
            best = each;
        }
    }
    let gap = -workgroup_max(thread, vec4f(-best.x)).x;
    return vec2f(gap, -workgroup_max(thread, vec4f(select(LOWEST, -best.y, best.x == gap))).x);
}

fn precedes(a: vec2f, b: vec2f) -> bool {
    return a.x < b.x || (a.x == b.x && a.y < b.y);
}

// Writes log probabilities. The n likeliest tokens lie in the n highest blocks, so a round finds a block, then a token.
fn score(thread: Thread, index: u32, largest: f32, token: u32) {
    let draw = batch.draws[index];
    var own = 0.0;
    for (var i = thread.index; i < draw.limit; i += THREADS) {
        own += exp(max(logit(index, i) - largest, -100));
    }
    let log_total = log(workgroup_sum(thread, vec4f(own)).x);
    if thread.index == 0 {
        results.scores[index].taken = logit(index, min(token, draw.limit - 1)) - largest - log_total;
    }
    let block_count = (draw.limit + 255) / 256;
    var last_block = vec2f(-1);
    var last_token = vec2f(-1);
    for (var rank = 0u; rank < draw.top; rank++) {
        last_block = next_likeliest(thread, Source(PEAKS, block_count, index, largest), draw.limit, last_block);
        if thread.index == 0 {
            live_blocks[rank] = u32(min(last_block.y, f32(block_count - 1)));
        }
        workgroupBarrier();
        last_token = next_likeliest(thread, Source(LISTED, 256 * (rank + 1), index, largest), draw.limit, last_token);
        if thread.index == 0 {
            results.scores[index].ids[rank] = u32(last_token.y);
            results.scores[index].top[rank] = -last_token.x - log_total;
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3u) {
    let draw = batch.draws[id.x];
    let block_count = (draw.limit + 255) / 256;
    atomicStore(&live, 0u);
    atomicStore(&listed, 0u);
    var top = vec4f(LOWEST, 0, 0, 0);
    for (var block = thread.index; block < block_count; block += THREADS) {
        let peak = peaks[id.x * BLOCKS + block];
        top = max(top, vec4f(bitcast<f32>(select(peak, 0, peak == NOT_FINITE)), f32(peak == NOT_FINITE), 0, 0));
    }
    top = workgroup_max(thread, top);
    let blocks = Source(PEAKS, block_count, id.x, top.x);

    let greedy = draw.temperature == 0 || draw.top_k == 1;
    let by_count = !greedy && draw.top_k != 0 && draw.top_k < draw.limit;
    let by_mass = !greedy && draw.top_p < 1;
    let min_p_gap = select(bitcast<u32>(-log(max(draw.min_p, 1e-37))) & 0x7fffffff, FAR, draw.min_p == 0);
    // Top-p weighs the tokens that min-p goes on to drop, so only without it can min-p narrow the search.
    var bound = select(select(min_p_gap, FAR, by_mass), 0, greedy);
    if by_count && draw.top_k <= block_count {
        bound = min(bound, select_gap(thread.index, blocks, FAR, 0, draw.top_k, 0));
    }
    bound = min(bound, REACH);
    let source = gather(thread.index, blocks, draw.limit, bound);
    if by_count {
        bound = select_gap(thread.index, source, bound, 0, draw.top_k, 0);
    }
    if by_mass {
        // The masses must sum to less than 2^32. A shortlist has no fixed order, so it goes by its length instead.
        var own = 0.0;
        for (var i = thread.index; source.kind == ALL && i < source.count; i += THREADS) {
            own += exp(-bitcast<f32>(candidate(source, i).gap));
        }
        let total = select(f32(SHORTLIST), workgroup_sum(thread, vec4f(own)).x, source.kind == ALL);
        bound = select_gap(thread.index, source, bound, 0x1p31f / total, 0, draw.top_p);
    }
    bound = min(bound, min_p_gap);

    var best = LOWEST;
    var winner = draw.limit;
    for (var i = thread.index; i < source.count; i += THREADS) {
        let each = candidate(source, i);
        if each.gap <= bound {
            let key = select(gumbel(draw.noise, each.id) - bitcast<f32>(each.gap) / draw.temperature, 0, greedy);
            if key > best || (key == best && each.id < winner) {
                best = key;
                winner = each.id;
            }
        }
    }
    let overall = workgroup_max(thread, vec4f(best)).x;
    let lowest_id = -workgroup_max(thread, vec4f(-f32(select(draw.limit, winner, best == overall)))).x;
    let token = select(draw.given, u32(lowest_id), draw.given == NONE);
    if thread.index == 0 {
        results.cells[draw.cell] = select(token, NOT_FINITE, top.y != 0 || u32(lowest_id) >= draw.limit);
    }
    if draw.top != NONE {
        score(thread, id.x, top.x, token);
    }
}
