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
// One block of all 8 rows, in units of 16 bytes.
const BLOCK_STRIDE = 8 * WIDES + 2 * WORDS + HALFS;

struct Block {
    base: u32,
    lane: u32,
}

fn block_at(row: u32, span: u32) -> Block {
    return Block((row / 8 * (GROUPS / BLOCK_GROUPS) + span / BLOCK_SPANS) * BLOCK_STRIDE, row % 8);
}

fn wide(block: Block, index: u32) -> vec4u {
    return weights[block.base + 8 * index + block.lane];
}

fn word(block: Block, index: u32) -> u32 {
    return weights[block.base + 8 * WIDES + 2 * index + block.lane / 4][block.lane % 4];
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
