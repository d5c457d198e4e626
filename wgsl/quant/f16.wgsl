fn floats(block: Block, quad: u32) -> vec4f {
    let eight = wide(block, quad / 2);
    let four = select(eight.xy, eight.zw, quad % 2 == 1);
    return vec4f(unpack2x16float(four.x), unpack2x16float(four.y));
}
