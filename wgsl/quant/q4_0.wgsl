// A scale, and 16 bytes whose low nibbles are the first 16 weights and whose high nibbles are the rest.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let q = wide(block, 0);
    return Group(bits(q, 0, 15), bits(q, 4, 15), vec2f(lone_half(block)), vec2f(0));
}
