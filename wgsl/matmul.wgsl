// Matrix times many tokens. Bound by arithmetic.
//
// A workgroup computes TILE_ROWS x TILE_TOKENS outputs. It decodes DEPTH groups of each row into workgroup memory,
// once for all its tokens; each thread then keeps ROWS x TOKENS sums in registers. Every output adds its columns
// in order, so all tile sizes give the same bits.

#import lib/step
#import lib/weights
#import lib/output
#import matmul/tokens
#if INTEGER
#import matmul/integer
#else
#import matmul/float
#end

const THREADS = LANES * TEAMS;
const TILE_ROWS = LANES * ROWS;
const TILE_TOKENS = TEAMS * TOKENS;

alias Sums = array<array<f32, ROWS>, TOKENS>;

// A thread's rows come in pairs 8 apart, which puts a gate row and its up row in one thread,
// while 8 neighbouring threads still read 8 neighbouring rows.
fn tile_row(lane: u32, r: u32) -> u32 {
    return r / 2 * 2 * LANES + lane / 8 * 16 + r % 2 * 8 + lane % 8;
}

// Tokens vary fastest over the grid, so that workgroups that share weights run together and find them cached.
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    if !find_tile(id.x) {
        return;
    }
    prepare_decoder(thread);
    let first_row = id.y * TILE_ROWS;
    let lane = thread % LANES;
    let team = select(thread / LANES, 0, TEAMS == 1);

    var sums: Sums;
    for (var group = 0u; group < GROUPS; group += DEPTH) {
        for (var i = thread; i < TILE_ROWS * DEPTH; i += THREADS) {
            stage_weights(i, load_group(shard_row(first_row + i % TILE_ROWS), group + i / TILE_ROWS));
        }
        stage_inputs(thread, group);
        workgroupBarrier();
        multiply(&sums, lane, team);
        workgroupBarrier();
    }

#unroll t in TOKENS
    if team * TOKENS + t < tile_count {
        let token = output_row(team * TOKENS + t);
#unroll r in ROWS
        if PAIRED == 0 || r % 2 == 0 {
            finish(token, first_row + tile_row(lane, r), sums[t][r], sums[t][r | 1]);
        }
#end
    }
#end
}
