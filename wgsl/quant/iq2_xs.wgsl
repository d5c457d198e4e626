#import quant/grids

// An f16 factor; 32 times a 9-bit grid index and 7 signs; and sixteen 4-bit scales.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let both = wide(block, span);
    let codes = select(both.xxyy, both.zzww, member == 1) >> vec4u(0, 16, 0, 16);
    let scales = fields(word(block, span / 2) >> (16 * (span % 2) + 8 * member), 4, 15).xy;
    return iq2_group(codes & vec4u(511), even_signs((codes >> vec4u(9)) & vec4u(127)), lone_half(block) * odd(scales));
}
