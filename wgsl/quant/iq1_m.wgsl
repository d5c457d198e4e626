#import quant/grids
#import quant/k_scales

// 32 grid indices; for each, three more bits and the sign of its shift; and four times four 3-bit scales and a nibble
// of their f16 factor.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let rest = fields(sixteen_bits(wide(block, 2), span, member), 4, 15);
    let words = vec2u(word(block, 0), word(block, 1));
    let nibbles = (words.xxyy >> vec4u(12, 24, 4, 16)) & vec4u(0xf, 0xf0, 0xf00, 0xf000);
    let factor = unpack2x16float(nibbles.x | nibbles.y | nibbles.z | nibbles.w).x;
    let scales = fields(select(words.x, words.y, span == 1) >> (16 * (member / 2) + 6 * (member % 2)), 3, 7).xy;
    return iq1_group(fields(wide(block, span)[member], 8, 0xff), rest, rest >> vec4u(3), factor * odd(scales));
}
