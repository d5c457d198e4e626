// Reads a buffer once, as plainly as possible: the speed that decoding is measured against.

#import lib/results

@group(0) @binding(3) var<storage> data: array<vec4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    var seen = vec4u(0);
#unroll i in LOADS
    seen ^= data[(id.x * LOADS + i) * THREADS + thread];
#end
    // All but never true, and yet the compiler must keep the loads.
    if all(seen == vec4u(0x9e3779b9)) {
        results.cells[31] = 0;
    }
}
