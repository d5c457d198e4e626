// 16 bytes of nibbles in the order of Q4_0. The grid has a byte's two values, in bytes 0 and 2.
fn iq4_group(q: vec4u, scale: f32) -> Group {
    const BYTE = vec4u(0xff);
    let early = points(q & BYTE) | (points((q >> vec4u(8)) & BYTE) << vec4u(8));
    let late = points((q >> vec4u(16)) & BYTE) | (points(q >> vec4u(24)) << vec4u(8));
    let low = (early & vec4u(0xffff)) | (late << vec4u(16));
    return Group(low, (early >> vec4u(16)) | (late & vec4u(0xffff0000)), vec2f(scale), vec2f(0));
}
