#import quant/grids

// An f16 factor; 64 grid indices; and for each group a word of 28 signs and a 4-bit scale.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let low = points(fields(wide(block, span)[2 * member], 8, 0xff));
    let high = points(fields(wide(block, span)[2 * member + 1], 8, 0xff));
    let rest = any_word(block, 16 + 2 * span + member);
    return signed_group(low, high, even_signs(fields(rest, 7, 127)), lone_half(block) / 4 * odd(vec2u(rest >> 28)));
}
