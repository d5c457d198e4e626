fn floats(block: Block, quad: u32) -> vec4f {
    return bitcast<vec4f>(wide(block, quad));
}
