//! Creates exactly what a layout lists: buffers, pipelines and bind groups.

use std::collections::HashMap;

use wgpu::BufferUsages as Usage;

use super::context::Context;
use super::link::Command;
use crate::error::Result;
use crate::kernel::Kernel;
use crate::plan::program::{Access, Binding, Buffer, Extent, Layout, Purpose, Slice};

pub(super) struct Resources {
    buffers: Vec<wgpu::Buffer>,
    /// One for each kernel.
    pipelines: Vec<wgpu::ComputePipeline>,
    /// One for each dispatch.
    bind_groups: Vec<wgpu::BindGroup>,
}

impl Resources {
    pub(super) fn create(context: &Context, layout: &Layout) -> Result<Self> {
        let buffers: Vec<_> =
            layout.buffers.iter().map(|buffer| create_buffer(context, buffer)).collect::<Result<_>>()?;

        // A kernel binds the same things in every dispatch.
        let mut bindings = vec![&[][..]; layout.kernels.len()];
        layout.dispatches.iter().for_each(|dispatch| bindings[dispatch.kernel] = &dispatch.bindings);
        let jobs: Vec<_> = layout.kernels.iter().zip(bindings).collect();
        let compiled =
            map_in_parallel(&jobs, |&(kernel, bindings)| context.create(|device| compile(device, kernel, bindings)));
        let (groups, pipelines): (Vec<_>, _) = compiled.into_iter().collect::<Result<_>>()?;

        let mut known = HashMap::new();
        let bind_groups = layout.dispatches.iter().map(|dispatch| {
            let create = || bind(&context.device, &groups[dispatch.kernel], &buffers, &dispatch.bindings);
            known.entry(&dispatch.bindings).or_insert_with(create).clone()
        });
        let bind_groups = context.create(|_| bind_groups.collect())?;
        Ok(Self { buffers, pipelines, bind_groups })
    }

    pub(super) fn buffer(&self, slice: Slice) -> &wgpu::Buffer {
        &self.buffers[slice.buffer]
    }

    pub(super) fn encode(&self, encoder: &mut wgpu::CommandEncoder, layout: &Layout, command: &Command) {
        match *command {
            Command::Copy(from, to) => {
                encoder.copy_buffer_to_buffer(self.buffer(from), from.offset, self.buffer(to), to.offset, from.size);
            }
            Command::Clear(buffer) => encoder.clear_buffer(&self.buffers[buffer], 0, None),
            Command::Pass(ref dispatches, ref extent) => {
                let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
                dispatches.iter().for_each(|&index| self.dispatch(&mut pass, layout, index, extent));
            }
        }
    }

    pub(super) fn dispatch(&self, pass: &mut wgpu::ComputePass, layout: &Layout, index: usize, extent: &Extent) {
        let dispatch = &layout.dispatches[index];
        let [x, y, z] = dispatch.grid.map(|axis| axis.workgroups(extent) as u32);
        pass.set_pipeline(&self.pipelines[dispatch.kernel]);
        pass.set_bind_group(0, &self.bind_groups[index], &[]);
        pass.dispatch_workgroups(x, y, z);
    }
}

fn create_buffer(context: &Context, buffer: &Buffer) -> Result<wgpu::Buffer> {
    #[cfg(test)]
    super::tests::allocate(context, buffer.size)?;
    let usage = match buffer.purpose {
        Purpose::Weights | Purpose::Window => Usage::STORAGE | Usage::UNIFORM | Usage::COPY_DST,
        Purpose::Cache | Purpose::State | Purpose::Scratch => Usage::STORAGE | Usage::COPY_DST | Usage::COPY_SRC,
        Purpose::Exchange => Usage::STORAGE | Usage::COPY_DST | Usage::COPY_SRC | Usage::QUERY_RESOLVE,
        Purpose::Upload => Usage::MAP_WRITE | Usage::COPY_SRC,
        Purpose::Readback => Usage::MAP_READ | Usage::COPY_DST,
    };
    let (label, mapped_at_creation) = (Some(buffer.label.as_str()), buffer.purpose == Purpose::Upload);
    let descriptor = wgpu::BufferDescriptor { label, size: buffer.size, usage, mapped_at_creation };
    context.create(|device| device.create_buffer(&descriptor))
}

fn compile(
    device: &wgpu::Device,
    kernel: &Kernel,
    bindings: &[Binding],
) -> (wgpu::BindGroupLayout, wgpu::ComputePipeline) {
    let label = kernel.label();
    let label = Some(label.as_str());
    let entries = bindings.iter().map(|&Binding(binding, access, _)| {
        let ty = match access {
            Access::Uniform => wgpu::BufferBindingType::Uniform,
            _ => wgpu::BufferBindingType::Storage { read_only: access == Access::Read },
        };
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    });
    let entries: Vec<_> = entries.collect();
    let group = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let layout = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&group)], immediate_size: 0 };

    let source = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(kernel.wgsl().into()) };
    let checks = if cfg!(debug_assertions) {
        wgpu::ShaderRuntimeChecks::checked()
    } else {
        wgpu::ShaderRuntimeChecks::unchecked()
    };
    // SAFETY: the kernels' loops are bounded, and their indices come from a checked plan and from steps whose
    // tokens and pages the engine has checked. Threads past an edge clamp their index.
    let module = unsafe { device.create_shader_module_trusted(source, checks) };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&device.create_pipeline_layout(&layout)),
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    (group, pipeline)
}

fn bind(
    device: &wgpu::Device,
    layout: &wgpu::BindGroupLayout,
    buffers: &[wgpu::Buffer],
    bindings: &[Binding],
) -> wgpu::BindGroup {
    let entries = bindings.iter().map(|&Binding(binding, _, Slice { buffer, offset, size })| {
        let range = wgpu::BufferBinding { buffer: &buffers[buffer], offset, size: size.try_into().ok() };
        wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
    });
    device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries.collect::<Vec<_>>() })
}

#[cfg(not(target_family = "wasm"))]
fn map_in_parallel<T: Sync, U: Send>(items: &[T], map: impl Fn(&T) -> U + Sync + Send) -> Vec<U> {
    use rayon::prelude::*;
    items.par_iter().with_max_len(1).map(map).collect()
}

#[cfg(target_family = "wasm")]
fn map_in_parallel<T, U>(items: &[T], map: impl Fn(&T) -> U) -> Vec<U> {
    items.iter().map(map).collect()
}
