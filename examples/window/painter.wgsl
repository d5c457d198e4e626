// egui's meshes: premultiplied colours in gamma space, times one texture.

struct Fragment {
    @builtin(position) position: vec4f,
    @location(0) uv: vec2f,
    @location(1) colour: vec4f,
}

@group(0) @binding(0) var atlas: texture_2d<f32>;
@group(0) @binding(1) var smoothly: sampler;

@vertex
fn place(@location(0) position: vec2f, @location(1) uv: vec2f, @location(2) colour: vec4f) -> Fragment {
    return Fragment(vec4f(position, 0, 1), uv, colour);
}

@fragment
fn shade(fragment: Fragment) -> @location(0) vec4f {
    return fragment.colour * textureSample(atlas, smoothly, fragment.uv);
}
