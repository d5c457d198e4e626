// Each token's USED experts: their numbers, then their weights. A pair is one token with one of its experts.

const ROUTE = (2 * USED + 3) / 4 * 4;

@group(0) @binding(8) var<storage> routes: array<f32>;

fn expert_of(pair: u32) -> u32 {
    return u32(routes[pair / USED * ROUTE + pair % USED]);
}
