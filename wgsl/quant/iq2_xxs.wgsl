#import quant/grids

// An f16 factor, and for each group four grid indices, then a word of 28 signs and a 4-bit scale.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let both = wide(block, span);
    let own = select(both.xy, both.zw, member == 1);
    let scale = lone_half(block) * odd(vec2u(own.y >> 28));
    return iq2_group(fields(own.x, 8, 0xff), even_signs(fields(own.y, 7, 127)), scale);
}
