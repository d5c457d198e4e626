#import quant/grids

// An f16 factor; 32 grid indices; 32 bytes of signs; two more bits of each index; and sixteen 4-bit scales.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let last = wide(block, 4);
    let rest = select(last.xz, last.yw, span == 1) >> vec2u(8 * member);
    let index = fields(wide(block, span)[member], 8, 0xff) | (fields(rest.x, 2, 3) << vec4u(8));
    return iq2_group(index, wide(block, 2 + span)[member], lone_half(block) * odd(fields(rest.y, 4, 15).xy));
}
