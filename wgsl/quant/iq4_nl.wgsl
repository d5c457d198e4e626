#import quant/codebook

// Q4_0 with nibbles that index a codebook.
fn decode(block: Block, span: u32, member: u32) -> Group {
    return iq4_group(wide(block, 0), lone_half(block));
}
