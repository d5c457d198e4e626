// Q4_0 with a minimum beside its scale.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let q = wide(block, 0);
    let factors = unpack2x16float(word(block, 0));
    return Group(bits(q, 0, 15), bits(q, 4, 15), factors.xx, factors.yy);
}
