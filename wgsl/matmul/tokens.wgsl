// Which tokens a workgroup's tile holds: consecutive ones, or the pairs that `experts_group` gave one expert.

#import lib/output

var<private> tile_start: u32;
var<private> tile_count: u32;

#if USED
@group(0) @binding(8) var<storage> tiles: array<u32>;

// False if the tile is empty, or its expert is in another shard.
fn find_tile(tile: u32) -> bool {
    let header = tiles[tile * (TILE_TOKENS + 1)];
    let expert = (header >> 16) - part.first_expert;
    tile_start = tile * (TILE_TOKENS + 1) + 1;
    tile_count = header & 0xffff;
    expert_row = expert * stored_rows();
    return (header & 0xffff) != 0 && expert < part.experts;
}

fn output_row(index: u32) -> u32 {
    return tiles[tile_start + index];
}
#else
fn find_tile(tile: u32) -> bool {
    tile_start = tile * TILE_TOKENS;
    tile_count = batch.token_count - tile_start;
    return true;
}

fn output_row(index: u32) -> u32 {
    return tile_start + index;
}
#end

// Past the tile's end, its last token stands in.
fn input_row(index: u32) -> u32 {
    return output_row(min(index, tile_count - 1)) / FAN;
}
