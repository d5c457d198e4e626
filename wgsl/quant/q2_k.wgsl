#import quant/k_scales

// 16 bytes, each a 4-bit scale and a 4-bit minimum; two planes of 32 bytes with four groups' 2-bit weights each;
// and two f16 factors.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let plane = 1 + 2 * span;
    let shift = 2 * member;
    let pair = byte_pair(wide(block, 0), span, member);
    let factors = unpack2x16float(word(block, 0));
    let scale = factors.x * vec2f(vec2i(pair & vec2u(15)));
    let offset = -factors.y * vec2f(vec2i(pair >> vec2u(4)));
    return Group(bits(wide(block, plane), shift, 3), bits(wide(block, plane + 1), shift, 3), scale, offset);
}
