// Makes a matmul's input, a workgroup a token: the norm, and with INTEGER the conversion to bytes.

#import lib/input
#import lib/reduce

#if INTEGER
#import lib/bytes

@group(0) @binding(6) var<storage, read_write> prepared: array<Packed>;

fn store(token: u32, thread: u32, factor: f32) {
    for (var group = thread; group < COLS / 32; group += THREADS) {
        var x: array<vec4f, 8>;
        var top = vec2u(0);
#unroll i in 8
        x[i] = input_quad(token, 8 * group + i);
        top[i / 4] = max(top[i / 4], peak_bits(x[i]));
#end
        let peak = bitcast<vec2f>(top);
        var packed: Packed;
#unroll i in 4
        packed.low[i] = to_bytes(x[i], peak.x);
        packed.high[i] = to_bytes(x[4 + i], peak.y);
#end
        let ones = vec4u(0x01010101);
        packed.scale = factor * peak / 127;
        packed.sums = packed.scale * vec2f(vec2i(dot16(packed.low, ones), dot16(packed.high, ones)));
        prepared[token * (COLS / 32) + group] = packed;
    }
}
#else
@group(0) @binding(6) var<storage, read_write> prepared: array<vec4f>;

fn store(token: u32, thread: u32, factor: f32) {
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        prepared[token * QUADS + quad] = factor * input_quad(token, quad);
    }
}
#end

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) id: vec3u) {
#if NORM
    store(id.x, thread.index, inverse_rms(workgroup_sum(thread, vec4f(squares(id.x, thread.index))).x));
#else
    store(id.x, thread.index, 1);
#end
}
