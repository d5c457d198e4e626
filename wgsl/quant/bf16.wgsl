// The upper halves of f32 values.
fn floats(block: Block, quad: u32) -> vec4f {
    let eight = wide(block, quad / 2);
    let four = select(eight.xy, eight.zw, quad % 2 == 1);
    return bitcast<vec4f>(vec4u(four.x << 16, four.x & 0xffff0000, four.y << 16, four.y & 0xffff0000));
}
