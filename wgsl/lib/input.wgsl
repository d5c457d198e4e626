// The f32 input of a linear op, [tokens, COLS], and the weights of the RMS norm before it.
// The norm's divisor is one number a token, so it is applied last, to whatever was computed from the row.

#import lib/step

@group(0) @binding(4) var<storage> input: array<vec4f>;
#if NORM
@group(0) @binding(5) var<storage> norm: array<vec4f>;
#end

const QUADS = COLS / 4;

// Four inputs times their norm weights; zeros past the row's end.
fn input_quad(row: u32, quad: u32) -> vec4f {
    let inside = COLS % 32 == 0 || quad < QUADS;
    let at = select(0, quad, inside);
    var x = input[row * QUADS + at];
#if NORM
    x *= norm[at];
#end
    return select(vec4f(0), x, inside);
}

// One thread's share of the row's sum of squares.
fn squares(row: u32, thread: u32) -> vec4f {
    var sum = vec4f(0);
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        let x = input[row * QUADS + quad];
        sum = fma(x, x, sum);
    }
    return sum;
}

// An overflowed sum would scale the row to zeros, which look like an answer; the second term makes that NaN.
fn inverse_rms(sums: vec4f) -> f32 {
    let sum = (sums.x + sums.y) + (sums.z + sums.w);
    let inverse = inverseSqrt(sum / f32(COLS) + part.scalar);
    return bitcast<f32>(bitcast<u32>(inverse) | select(0, 0x7fc00000u, bitcast<u32>(sum) >= 0x7f800000));
}
