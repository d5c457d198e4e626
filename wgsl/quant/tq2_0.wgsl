// 2-bit weights as in Q2_K, and an f16 factor.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let low = bits(wide(block, 2 * span), 2 * member, 3);
    return Group(low, bits(wide(block, 2 * span + 1), 2 * member, 3), vec2f(lone_half(block)), vec2f(0));
}
