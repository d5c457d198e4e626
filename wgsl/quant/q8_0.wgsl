// A scale and 32 signed bytes.
fn decode(block: Block, span: u32, member: u32) -> Group {
    return Group(wide(block, 0), wide(block, 1), vec2f(lone_half(block)), vec2f(0));
}
