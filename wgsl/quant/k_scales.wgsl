// The two bytes that belong to a group, out of 16, where spans have four members. Above them are others.
fn sixteen_bits(bytes: vec4u, span: u32, member: u32) -> u32 {
    let eight = select(bytes.xy, bytes.zw, span == 1);
    return select(eight.x, eight.y, member >= 2) >> (16 * (member % 2));
}

fn byte_pair(bytes: vec4u, span: u32, member: u32) -> vec2u {
    return fields(sixteen_bits(bytes, span, member), 8, 0xff).xy;
}

// A group's scale and offset in Q4_K and Q5_K. The header has two f16 factors, then eight 6-bit scales and eight
// 6-bit minimums: the first four of each in bytes of their own, whose top bits extend the nibbles of the last four.
fn scale_and_offset(header: vec4u, span: u32, member: u32) -> vec2f {
    let bytes = header.yzw >> vec3u(16 * (span % 2));
    let early = bytes.xy & vec2u(0x3f3f);
    let late = (vec2u(bytes.z, bytes.z >> 4) & vec2u(0x0f0f)) | ((bytes.xy >> vec2u(2)) & vec2u(0x3030));
    let own = (select(early, late, span >= 2) >> vec2u(8 * member)) & vec2u(0xff);
    return unpack2x16float(header.x) * vec2f(1, -1) * vec2f(vec2i(own));
}
