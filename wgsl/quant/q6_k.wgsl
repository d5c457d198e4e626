#import quant/k_scales

// Four planes of nibbles and two of top bits, 32 bytes each; 16 signed scales; and an f16 factor.
// Four groups share two planes of nibbles and one of top bits.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let plane = 4 * span + 2 * (member % 2);
    let shift = 2 * (member & 2);
    let tops = 8 + 2 * span;
    let top_shift = 2 * member;
    let low = bits(wide(block, plane), shift, 15) | (bits(wide(block, tops), top_shift, 3) << vec4u(4));
    let high = bits(wide(block, plane + 1), shift, 15) | (bits(wide(block, tops + 1), top_shift, 3) << vec4u(4));
    let scales = bitcast<vec2i>(byte_pair(wide(block, 12), span, member) << vec2u(24)) >> vec2u(24);
    return Group(low, high, lone_half(block) * vec2f(scales), vec2f(0));
}
