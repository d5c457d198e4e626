#import quant/k_scales

// A header, then four planes of 32 bytes with two groups' nibbles each.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let plane = 1 + 2 * span;
    let shift = 4 * member;
    let factors = scale_and_offset(wide(block, 0), span, member);
    return Group(bits(wide(block, plane), shift, 15), bits(wide(block, plane + 1), shift, 15), factors.xx, factors.yy);
}
