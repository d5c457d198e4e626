// Sorts a step's pairs into tiles of one expert each, for the matmul, in one workgroup and with no readback.
// First come STARTS words: each expert's first tile, and the end of the last one's. A tile is a word of
// `expert << 16 | count`, the number of pairs in all earlier tiles, and room for TILE pairs.
// A pair's place never affects its result.

#import lib/step
#import lib/routes

@group(0) @binding(6) var<storage, read_write> tiles: array<u32>;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
// Each expert's next free place, counted in pairs over all tiles.
var<workgroup> places: array<atomic<u32>, EXPERTS>;
// The tiles and the pairs of each thread's experts.
var<workgroup> spans: array<vec2u, THREADS>;

const OWN = (EXPERTS + THREADS - 1) / THREADS;

// During load this kernel runs once on routes that nothing has written.
fn safe_expert_of(pair: u32) -> u32 {
    return min(expert_of(pair), EXPERTS - 1);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let pairs = batch.token_count * USED;
    let first = thread * OWN;
    let end = min(first + OWN, EXPERTS);
    for (var expert = first; expert < end; expert++) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        atomicAdd(&counts[safe_expert_of(pair)], 1u);
    }
    workgroupBarrier();
    var span = vec2u(0);
    for (var expert = first; expert < end; expert++) {
        let count = atomicLoad(&counts[expert]);
        span += vec2u((count + TILE - 1) / TILE, count);
    }
    spans[thread] = span;
    workgroupBarrier();

    var before = vec2u(0);
    for (var other = 0u; other < thread; other++) {
        before += spans[other];
    }
    var tile = before.x;
    var rank = before.y;
    for (var expert = first; expert < end; expert++) {
        tiles[expert] = tile;
        atomicStore(&places[expert], tile * TILE);
        let count = atomicLoad(&counts[expert]);
        for (var done = 0u; done < count; done += TILE) {
            tiles[STARTS + tile * (TILE + 2)] = (expert << 16) | min(count - done, TILE);
            tiles[STARTS + tile * (TILE + 2) + 1] = rank + done;
            tile++;
        }
        rank += count;
    }
    if thread == THREADS - 1 {
        tiles[EXPERTS] = tile;
    }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        let place = atomicAdd(&places[safe_expert_of(pair)], 1u);
        tiles[STARTS + place / TILE * (TILE + 2) + 2 + place % TILE] = pair;
    }
}
