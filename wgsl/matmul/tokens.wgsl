// Which tokens a workgroup's tile holds: consecutive ones, or the pairs that `experts_group` gave one expert.

#import lib/output

var<private> tile_start: u32;
var<private> tile_count: u32;

#if USED
@group(0) @binding(8) var<storage> tiles: array<u32>;

var<private> first_rank: u32;

// False past the last tile of the shard's experts.
fn find_tile(index: u32) -> bool {
    let tile = tiles[part.first_expert] + part.first_tile + index;
    if tile >= tiles[part.first_expert + part.experts] {
        return false;
    }
    tile_start = STARTS + tile * (TILE_TOKENS + 2) + 2;
    let header = tiles[tile_start - 2];
    first_rank = tiles[tile_start - 1] % part.ring;
    tile_count = header & 0xffff;
    expert_row = min((header >> 16) - part.first_expert, part.experts - 1) * stored_rows();
    return true;
}

// Hidden rows lie in a ring, by their pair's rank, so that any slice of the tiles needs only a little room.
fn hidden_row(index: u32) -> u32 {
    let rank = first_rank + index;
    return select(rank, rank - part.ring, rank >= part.ring);
}

fn output_row(index: u32) -> u32 {
    return select(hidden_row(index), tiles[tile_start + index], DOWN == 1);
}

fn source_row(index: u32) -> u32 {
    return select(tiles[tile_start + index] / FAN, hidden_row(index), DOWN == 1);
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

fn source_row(index: u32) -> u32 {
    return output_row(index);
}
#end

// Past the tile's end, its last token stands in.
fn input_row(index: u32) -> u32 {
    return source_row(min(index, tile_count - 1));
}
