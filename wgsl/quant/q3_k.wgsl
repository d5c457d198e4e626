#import quant/k_scales

// 32 bytes of third bits, one bit a group; 2-bit weights as in Q2_K; sixteen 6-bit scales, as 8 bytes of nibbles
// and 4 bytes of top bits; and an f16 factor.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let plane = 2 + 2 * span;
    let shift = 2 * member;
    let low = bits(wide(block, plane), shift, 3) | (bits(wide(block, 0), 4 * span + member, 1) << vec4u(2));
    let high = bits(wide(block, plane + 1), shift, 3) | (bits(wide(block, 1), 4 * span + member, 1) << vec4u(2));
    let nibbles = vec2u(word(block, 0), word(block, 1));
    let tops = vec4u(word(block, 2)) >> vec4u(0, 2, 4, 6);
    let scales = bits(vec4u(nibbles, nibbles >> vec2u(4)), 0, 15) | (bits(tops, 0, 3) << vec4u(4));
    return Group(low, high, lone_half(block) * vec2f(vec2i(byte_pair(scales, span, member)) - 32), vec2f(0));
}
