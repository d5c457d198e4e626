// Sorts a step's pairs into tiles of one expert each, for the matmul, in one workgroup and with no readback.
// A tile is a word of `expert << 16 | count`, then room for TILE pairs. A pair's place never affects its result.

#import lib/step
#import lib/routes

@group(0) @binding(6) var<storage, read_write> tiles: array<u32>;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
// Each expert's next free place, counted in pairs over all tiles.
var<workgroup> places: array<atomic<u32>, EXPERTS>;
// Tiles that the experts of each thread take.
var<workgroup> spans: array<u32, THREADS>;

const OWN = (EXPERTS + THREADS - 1) / THREADS;

// During load this kernel runs once on routes that nothing has written.
fn safe_expert_of(pair: u32) -> u32 {
    return min(expert_of(pair), EXPERTS - 1);
}

fn tiles_of(expert: u32) -> u32 {
    return (atomicLoad(&counts[expert]) + TILE - 1) / TILE;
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
    var span = 0u;
    for (var expert = first; expert < end; expert++) {
        span += tiles_of(expert);
    }
    spans[thread] = span;
    workgroupBarrier();

    var tile = 0u;
    var used_tiles = 0u;
    for (var other = 0u; other < THREADS; other++) {
        tile += select(0, spans[other], other < thread);
        used_tiles += spans[other];
    }
    for (var expert = first; expert < end; expert++) {
        atomicStore(&places[expert], tile * TILE);
        let count = atomicLoad(&counts[expert]);
        for (var done = 0u; done < count; done += TILE) {
            tiles[tile * (TILE + 1)] = (expert << 16) | min(count - done, TILE);
            tile++;
        }
    }
    // The matmul's grid covers the most tiles that there could be.
    for (var spare = used_tiles + thread; spare < pairs / TILE + min(pairs, EXPERTS); spare += THREADS) {
        tiles[spare * (TILE + 1)] = 0;
    }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        let place = atomicAdd(&places[safe_expert_of(pair)], 1u);
        tiles[place / TILE * (TILE + 1) + 1 + place % TILE] = pair;
    }
}
