// A byte is a fraction of 256. Times a power of three, its next ternary digit is the first.
fn trits(bytes: vec4u, power: vec4u) -> vec4u {
    const EVEN = vec4u(0x00ff00ff);
    let even = (((bytes & EVEN) * power) & EVEN) * 3;
    let odd = ((((bytes >> vec4u(8)) & EVEN) * power) & EVEN) * 3;
    return ((even >> vec4u(8)) & EVEN) | (odd & ~EVEN);
}

// Runs of 32, 16 and 4 bytes, each byte with five ternary digits, or four in the last run; and an f16 factor.
// Weights go through a run once for each digit, so the first five groups are of the first run.
fn decode(block: Block, span: u32, member: u32) -> Group {
    let later = span == 1 && member > 0;
    let early_power = select(vec4u(1, 3, 9, 27)[member], 81, span == 1);
    let power = vec4u(select(early_power, vec4u(0, 1, 9, 81)[member], later));
    let low = trits(select(wide(block, 0), wide(block, 2), later), power);
    let last = select(wide(block, 2), vec4u(word(block, 0)), member == 3);
    let last_power = select(3 * power, vec4u(1, 3, 9, 27), member == 3);
    let high = trits(select(wide(block, 1), last, later), select(power, last_power, later));
    return Group(low, high, vec2f(lone_half(block)), vec2f(0));
}
