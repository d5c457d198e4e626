#import quant/codebook

// Q4_0 with nibbles that index a codebook.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let q = wide(block, 0);
    return Group(look_up(q, 0), look_up(q, 4), vec2f(lone_half(block)), vec2f(0));
}
