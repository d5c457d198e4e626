#import quant/grids

// An f16 factor; 64 grid indices; 8 bytes of their ninth bits; 32 bytes of signs; and eight 4-bit scales.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let ninths = any_word(block, 16 + span / 2) >> (16 * (span % 2) + 8 * member);
    let low = fields(wide(block, span)[2 * member], 8, 0xff) | (fields(ninths, 1, 1) << vec4u(8));
    let high = fields(wide(block, span)[2 * member + 1], 8, 0xff) | (fields(ninths >> 4, 1, 1) << vec4u(8));
    let scale = lone_half(block) * odd(vec2u((word(block, 2) >> (8 * span + 4 * member)) & 15));
    return signed_group(points(low), points(high), any_word(block, 18 + 2 * span + member), scale);
}
