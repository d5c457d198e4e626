//! Draws egui's text and shapes. It stands in for the `egui-wgpu` crate, which is on an older wgpu than snugfit.

use std::error::Error;
use std::sync::Arc;

use egui::epaint::{ImageData, ImageDelta, Primitive, Vertex};
use egui_winit::winit::window::Window;
use snugfit::wgpu::{self, util::DeviceExt};

pub struct Painter {
    pub adapter: wgpu::Adapter,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    surface: wgpu::Surface<'static>,
    configuration: wgpu::SurfaceConfiguration,
    pipeline: wgpu::RenderPipeline,
    /// The glyphs, which are the only texture that this app has.
    atlas: Option<(wgpu::Texture, wgpu::BindGroup)>,
}

impl Painter {
    pub async fn new(window: Arc<Window>) -> Result<Self, Box<dyn Error>> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let surface = instance.create_surface(window)?;
        let options = wgpu::RequestAdapterOptions { compatible_surface: Some(&surface), ..Default::default() };
        let adapter = instance.request_adapter(&options).await?;
        // snugfit runs on any default device, and faster with subgroups and the adapter's own limits.
        let (required_features, required_limits) = (adapter.features() & wgpu::Features::SUBGROUP, adapter.limits());
        let descriptor = wgpu::DeviceDescriptor { required_features, required_limits, ..Default::default() };
        let (device, queue) = adapter.request_device(&descriptor).await?;

        let mut configuration =
            surface.get_default_config(&adapter, 1, 1).ok_or("the GPU cannot draw to the window")?;
        configuration.format = configuration.format.remove_srgb_suffix();
        let module = &device.create_shader_module(wgpu::include_wgsl!("painter.wgsl"));
        let attributes = &wgpu::vertex_attr_array![0 => Float32x2, 1 => Float32x2, 2 => Unorm8x4];
        let (array_stride, step_mode) = (size_of::<Vertex>() as u64, wgpu::VertexStepMode::Vertex);
        let buffers = &[Some(wgpu::VertexBufferLayout { array_stride, step_mode, attributes })];
        let blend = Some(wgpu::BlendState::PREMULTIPLIED_ALPHA_BLENDING);
        let targets = &[Some(wgpu::ColorTargetState { blend, ..configuration.format.into() })];
        let options = wgpu::PipelineCompilationOptions::default;
        let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: Some("egui"),
            layout: None,
            vertex: wgpu::VertexState { module, entry_point: None, compilation_options: options(), buffers },
            fragment: Some(wgpu::FragmentState { module, entry_point: None, compilation_options: options(), targets }),
            primitive: Default::default(),
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        });
        Ok(Self { adapter, device, queue, surface, configuration, pipeline, atlas: None })
    }

    fn update_atlas(&mut self, ImageDelta { image: ImageData::Color(image), pos, .. }: &ImageDelta) {
        let [width, height] = image.resolution().map(|side| side as u32);
        let size = wgpu::Extent3d { width, height, depth_or_array_layers: 1 };
        if pos.is_none() {
            let texture = self.device.create_texture(&wgpu::TextureDescriptor {
                label: Some("glyphs"),
                size,
                mip_level_count: 1,
                sample_count: 1,
                dimension: wgpu::TextureDimension::D2,
                format: wgpu::TextureFormat::Rgba8Unorm,
                usage: wgpu::TextureUsages::TEXTURE_BINDING | wgpu::TextureUsages::COPY_DST,
                view_formats: &[],
                texture_binding_view_dimension: None,
            });
            let (view, sampler) =
                (texture.create_view(&Default::default()), self.device.create_sampler(&Default::default()));
            let entries = &[
                wgpu::BindGroupEntry { binding: 0, resource: wgpu::BindingResource::TextureView(&view) },
                wgpu::BindGroupEntry { binding: 1, resource: wgpu::BindingResource::Sampler(&sampler) },
            ];
            let layout = &self.pipeline.get_bind_group_layout(0);
            let group = self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries });
            self.atlas = Some((texture, group));
        }
        let Some((texture, _)) = &self.atlas else { return };
        let [x, y] = pos.unwrap_or_default().map(|side| side as u32);
        let place = wgpu::TexelCopyTextureInfo { origin: wgpu::Origin3d { x, y, z: 0 }, ..texture.as_image_copy() };
        let layout = wgpu::TexelCopyBufferLayout { bytes_per_row: Some(4 * width), ..Default::default() };
        self.queue.write_texture(place, bytemuck::cast_slice(image.pixels()), layout, size);
    }

    /// Draws a frame of `[width, height]` pixels, with `scale` of them to a point.
    pub fn paint(
        &mut self,
        size: [u32; 2],
        scale: f32,
        textures: &mut egui::TexturesDelta,
        all: &[egui::ClippedPrimitive],
    ) {
        textures.set.values().flatten().for_each(|delta| self.update_atlas(delta));
        textures.clear();
        (self.configuration.width, self.configuration.height) = (size[0].max(1), size[1].max(1));
        if self.surface.get_configuration().as_ref() != Some(&self.configuration) {
            self.surface.configure(&self.device, &self.configuration);
        }
        let (wgpu::CurrentSurfaceTexture::Success(frame) | wgpu::CurrentSurfaceTexture::Suboptimal(frame)) =
            self.surface.get_current_texture()
        else {
            return;
        };

        let (view, mut encoder) =
            (&frame.texture.create_view(&Default::default()), self.device.create_command_encoder(&Default::default()));
        let target =
            wgpu::RenderPassColorAttachment { view, depth_slice: None, resolve_target: None, ops: Default::default() };
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(target)],
            ..Default::default()
        });
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, self.atlas.as_ref().map(|atlas| &atlas.1), &[]);
        let pixels = egui::vec2(size[0] as f32, size[1] as f32);
        for egui::ClippedPrimitive { clip_rect, primitive } in all {
            let clip = (*clip_rect * scale).intersect(egui::Rect::from_min_size(egui::Pos2::ZERO, pixels));
            let Primitive::Mesh(mesh) = primitive else { continue };
            if mesh.is_empty() || !clip.is_positive() {
                continue;
            }
            let place =
                |at: egui::Pos2| egui::pos2(2.0 * scale * at.x / pixels.x - 1.0, 1.0 - 2.0 * scale * at.y / pixels.y);
            let vertices = Vec::from_iter(mesh.vertices.iter().map(|each| Vertex { pos: place(each.pos), ..*each }));
            let buffer = |contents, usage| {
                self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor { label: None, contents, usage })
            };
            pass.set_scissor_rect(clip.min.x as u32, clip.min.y as u32, clip.width() as u32, clip.height() as u32);
            pass.set_vertex_buffer(0, buffer(bytemuck::cast_slice(&vertices), wgpu::BufferUsages::VERTEX).slice(..));
            let indices = buffer(bytemuck::cast_slice(&mesh.indices), wgpu::BufferUsages::INDEX);
            pass.set_index_buffer(indices.slice(..), wgpu::IndexFormat::Uint32);
            pass.draw_indexed(0..mesh.indices.len() as u32, 0, 0..1);
        }
        drop(pass);
        self.queue.submit([encoder.finish()]);
        self.queue.present(frame);
    }
}
