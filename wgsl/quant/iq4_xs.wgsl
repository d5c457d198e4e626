#import quant/codebook

// An f16 factor; the top two bits of eight scales; their low nibbles; and 16 bytes a group as in IQ4_NL.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let group = SPAN * span + member;
    let header = word(block, 0);
    let scale = ((word(block, 1) >> (4 * group)) & 15) | (((header >> (16 + 2 * group)) & 3) << 4);
    let q = wide(block, group);
    return Group(look_up(q, 0), look_up(q, 4), vec2f(unpack2x16float(header).x * f32(i32(scale) - 32)), vec2f(0));
}
