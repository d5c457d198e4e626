// Weighs and adds the outputs of each token's experts, always in the order of their ranks.

#import lib/routes

@group(0) @binding(4) var<storage> outputs: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> output: array<vec4f>;

const QUADS = COLS / 4;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= QUADS {
        return;
    }
    var sum = vec4f(0);
#unroll k in USED
    sum = fma(vec4f(routes[id.y * ROUTE + USED + k]), outputs[(id.y * USED + k) * QUADS + id.x], sum);
#end
#if RESIDUAL
    sum += output[id.y * QUADS + id.x];
#end
    output[id.y * QUADS + id.x] = sum;
}
