#import quant/grids
#import quant/k_scales

// An f16 factor; 32 grid indices; and for each group three more bits of each, a 3-bit scale and the sign of its shift.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let rest = sixteen_bits(wide(block, 2), span, member);
    let scale = lone_half(block) * odd(vec2u((rest >> 12) & 7));
    return iq1_group(fields(wide(block, span)[member], 8, 0xff), fields(rest, 3, 7), vec4u((rest >> 15) & 1), scale);
}
