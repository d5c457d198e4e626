#import quant/fp4

// An exponent, and 16 bytes of 4-bit floats in the order of Q4_0. The least exponent, 2^-127, counts as zero.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let q = wide(block, 0);
    return Group(fp4(q), fp4(q >> vec4u(4)), vec2f(bitcast<f32>(lone_byte(block) << 23) / 2), vec2f(0));
}
