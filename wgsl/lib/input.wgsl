// The f32 input of a linear op, [tokens, COLS], and the weights of the RMS norm before it.
// The norm's divisor is one number a token, so it is applied last, to whatever was computed from the row.

#import lib/step
#import lib/math

@group(0) @binding(4) var<storage> input: array<vec4f>;
#if NORM
@group(0) @binding(5) var<storage> norm: array<vec4f>;
#end

const QUADS = COLS / 4;

// Four inputs, or zeros where they are not `inside` the row.
fn raw_quad(row: u32, quad: u32, inside: bool) -> vec4f {
    return select(vec4f(0), input[row * QUADS + select(0, quad, inside)], inside);
}

fn weighted(raw: vec4f, quad: u32, inside: bool) -> vec4f {
#if NORM
    return raw * norm[select(0, quad, inside)];
#else
    return raw;
#end
}

// Four inputs of one of the row's groups, times their norm weights.
fn input_quad(row: u32, quad: u32) -> vec4f {
    let inside = COLS % 32 == 0 || quad < QUADS;
    return weighted(raw_quad(row, quad, inside), quad, inside);
}

// One thread's share of the row's sum of squares, with four loads in flight.
fn squares(row: u32, thread: u32) -> f32 {
    var sum = 0.0;
    for (var first = thread; first < QUADS; first += 4 * THREADS) {
#unroll i in 4
        let quad = first + i * THREADS;
        let x = raw_quad(row, quad, QUADS % (4 * THREADS) == 0 || quad < QUADS);
        sum = add_dot(sum, x, x);
#end
    }
    return sum;
}

fn inverse_rms(sum: f32) -> f32 {
    return inverse_root(sum / f32(COLS), part.scalar);
}
