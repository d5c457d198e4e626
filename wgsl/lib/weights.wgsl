// A shard of a matrix with COLS columns, in tiles of 8 interleaved rows (`quant/tile.rs`), and the accessors
// through which a format's decoder reads it.
//
// A block format supplies `decode(block, span, member) -> Group`, for each 32 weights of a block. A span is SPAN
// consecutive groups that share their loads; a kernel that takes all its members loads those bytes once.
// A float format supplies `floats(block, quad) -> vec4f`, for each 4 weights of 32.

#import quant/$FORMAT

@group(0) @binding(3) var<storage> weights: array<vec4u>;

const GROUPS = (COLS + 31) / 32;
const BLOCK_SPANS = BLOCK_GROUPS / SPAN;
const BLOCK_BYTES = 16 * WIDES + 4 * WORDS + LONE;
// In units of 16 bytes, of which one block of all 8 rows takes BLOCK_BYTES / 2.
const TILE_STRIDE = (GROUPS / BLOCK_GROUPS * BLOCK_BYTES + 1) / 2;

#if GRID
var<workgroup> grid: array<u32, GRID>;
#end

// Every thread of a workgroup calls this before any loads a group.
fn prepare_decoder(thread: u32) {
#if GRID
    for (var i = thread; i < GRID; i += THREADS) {
        grid[i] = TABLE[i];
    }
    workgroupBarrier();
#end
}

struct Block {
    base: u32,
    lane: u32,
    // 1 if the lone bytes come before the base.
    odd: u32,
}

fn block_at(row: u32, span: u32) -> Block {
    let index = span / BLOCK_SPANS;
    let start = index * (BLOCK_BYTES / 2) + BLOCK_BYTES % 2 * ((index + 1) / 2);
    return Block(row / 8 * TILE_STRIDE + start, row % 8, BLOCK_BYTES % 2 * (index % 2));
}

fn wide(block: Block, index: u32) -> vec4u {
    return weights[block.base + 8 * index + block.lane];
}

fn word(block: Block, index: u32) -> u32 {
    return weights[block.base + 8 * WIDES + 2 * index + block.lane / 4][block.lane % 4];
}

// One of the words of the wide runs, counted on into the words that follow them.
fn any_word(block: Block, index: u32) -> u32 {
    let inside = WORDS == 0 || index < 4 * WIDES;
    let at = select(8 * index + block.lane, index / 4 * 32 + 4 * block.lane + index % 4, inside);
    return weights[block.base + at / 4][at % 4];
}

fn lone_byte(block: Block) -> u32 {
    let at = select(block.base + 8 * WIDES + 2 * WORDS, block.base - 1, block.odd == 1);
    return (weights[at][2 * block.odd + block.lane / 4] >> (8 * (block.lane % 4))) & 0xff;
}

fn lone_half(block: Block) -> f32 {
    let pair = weights[block.base + 8 * WIDES + 2 * WORDS][block.lane / 2];
    return unpack2x16float(pair >> (16 * (block.lane % 2))).x;
}

fn load_group(row: u32, group: u32) -> Group {
    return load_member(row, group / SPAN, group % SPAN);
}

#if FLOAT
alias Group = Block;

fn load_member(row: u32, span: u32, member: u32) -> Group {
    return block_at(row, span);
}

fn weight_quad(group: Group, quad: u32) -> vec4f {
    return floats(group, quad);
}
#else
// weight = scale * (q - ZERO) + offset, with q packed four to a word, and a scale and an offset for each 16.
struct Group {
    low: vec4u,
    high: vec4u,
    scale: vec2f,
    offset: vec2f,
}

fn load_member(row: u32, span: u32, member: u32) -> Group {
    return decode(block_at(row, span), span % BLOCK_SPANS, member);
}

// `mask` picks the same bits of every byte, after a shift.
fn bits(packed: vec4u, shift: u32, mask: u32) -> vec4u {
    return (packed >> vec4u(shift)) & vec4u(mask * 0x01010101);
}

// Four numbers that lie `step` bits apart in a word.
fn fields(packed: u32, step: u32, mask: u32) -> vec4u {
    return (vec4u(packed) >> (vec4u(0, 1, 2, 3) * step)) & vec4u(mask);
}

// Four of the group's q, unscaled.
fn integer_quad(group: Group, quad: u32) -> vec4f {
    let packed = select(group.low, group.high, quad >= 4)[quad % 4];
#if SIGNED
    return vec4f(bitcast<vec4i>(vec4u(packed) << vec4u(24, 16, 8, 0)) >> vec4u(24));
#else
    return vec4f(vec4i((vec4u(packed) >> vec4u(0, 8, 16, 24)) & vec4u(0xff)));
#end
}

// The offsets with ZERO folded in: weight = scale * q + intercept.
fn intercept(group: Group) -> vec2f {
    return group.offset - f32(ZERO) * group.scale;
}

fn weight_quad(group: Group, quad: u32) -> vec4f {
    return fma(integer_quad(group, quad), vec4f(group.scale[quad / 4]), vec4f(intercept(group)[quad / 4]));
}
#end
