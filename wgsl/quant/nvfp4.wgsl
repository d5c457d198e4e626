#import quant/fp4

// Four unsigned E4M3 scales, whose NaN counts as zero, and for each 8 bytes of 4-bit floats, low nibbles first.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let q = wide(block, member);
    let bytes = fields(word(block, 0) >> (16 * member), 8, 0x7f).xy;
    let normal = bitcast<vec2f>((bytes << vec2u(20)) + (120u << 23));
    let scale = select(select(normal, vec2f(0), bytes == vec2u(0x7f)), vec2f(vec2i(bytes)) / 512, bytes < vec2u(8));
    return Group(fp4(q.xyxy >> vec4u(0, 0, 4, 4)), fp4(q.zwzw >> vec4u(0, 0, 4, 4)), scale / 2, vec2f(0));
}
