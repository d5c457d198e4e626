#import quant/k_scales

// A header, then four planes of 32 bytes with two groups' nibbles each.
fn decode(block: Block, group: u32) -> Group {
    let plane = 1 + 2 * (group / 2);
    let shift = 4 * (group % 2);
    let factors = scale_and_offset(wide(block, 0), group);
    return Group(bits(wide(block, plane), shift, 15), bits(wide(block, plane + 1), shift, 15), factors.xx, factors.yy);
}
