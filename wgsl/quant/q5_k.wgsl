#import quant/k_scales

// Q4_K with 32 bytes of fifth bits, one bit a group, after the header.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let plane = 3 + 2 * span;
    let shift = 4 * member;
    let low = bits(wide(block, plane), shift, 15) | (bits(wide(block, 1), 2 * span + member, 1) << vec4u(4));
    let high = bits(wide(block, plane + 1), shift, 15) | (bits(wide(block, 2), 2 * span + member, 1) << vec4u(4));
    let factors = scale_and_offset(wide(block, 0), span, member);
    return Group(low, high, factors.xx, factors.yy);
}
