// Copies each token's row out of a shard of the embedding table, a thread a group.

#import lib/step
#import lib/results
#import lib/weights

@group(0) @binding(6) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    prepare_decoder(id.x % THREADS);
    // An id below the shard wraps around, and so is out of range too.
    let token = token_at(id.y);
    let row = vec3u(resolve(token.id), token.position, 0)[INDEX] - part.first;
    if row >= part.count || id.x >= GROUPS {
        return;
    }
    let group = load_group(row, id.x);
#unroll i in 8
    if 8 * id.x + i < COLS / 4 {
        let at = id.y * (COLS / 4) + 8 * id.x + i;
#if RESIDUAL
        output[at] += part.scale * weight_quad(group, i);
#else
        output[at] = part.scale * weight_quad(group, i);
#end
    }
#end
}
