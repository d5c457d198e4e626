//! Compiles the kernels that a desktop GPU gets with RADV, AMD's Vulkan driver in Mesa, which needs no card.
//! Prints each one's registers, spills and loads, and fails if one spills or reads weights in narrow loads.
//!
//!     cargo run --example machine_code -- llama-7b:Q4_K_M [--floor] [--assembly FOLDER]
//!
//! It needs RADV (Debian: `mesa-vulkan-drivers`), among the drivers that the Vulkan loader can see.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, ExitCode, Stdio};

use ash::vk;
use snugfit::synthetic::Synthetic;
use snugfit::{Options, Plan, Profile};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const AMD: u32 = 0x1002;

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if arguments == ["--compile"] {
        return compile().map(|()| ExitCode::SUCCESS);
    }
    let mut synthetic: Synthetic = arguments.first().map_or("llama-7b:Q4_K_M", String::as_str).parse()?;
    // Layers repeat their kernels, and the first takes a mix's every format.
    (synthetic.shape.layers, synthetic.shape.vocabulary) = (4, 32_000);
    let mut profile = Profile::default();
    if !arguments.iter().any(|argument| argument == "--floor") {
        (profile.subgroups, profile.integer_dot, profile.workgroup_memory) = (true, true, 64 << 10);
    }
    let folder = arguments.iter().skip_while(|argument| *argument != "--assembly").nth(1);

    println!("VGPRs  spills  waves  128-bit  narrower  dot4  instructions  kernel");
    let mut sound = true;
    let plan = Plan::new(&synthetic.model()?, &profile, &Options { parallel: 8, ..Options::default() })?;
    for (name, wgsl) in plan.shaders() {
        let listing = listing(&wgsl)?;
        let statistic = |key: &str| -> Result<u32> {
            let line =
                listing.lines().find_map(|line| line.strip_prefix(key)).ok_or(format!("no {key} in\n{listing}"))?;
            Ok(line.trim_start_matches([':', ' ']).parse()?)
        };
        let assembly = listing.rsplit("disasm:").next().unwrap_or_default();
        let count = |opcode: &str| assembly.lines().filter(|line| line.trim_start().starts_with(opcode)).count();
        let (wide, loads) = (count("buffer_load_dwordx4"), count("buffer_load"));
        let spills = statistic("Spilled VGPRs")? + statistic("Scratch size")?;
        let (registers, waves, length) =
            (statistic("VGPRs")?, statistic("Subgroups per SIMD")?, statistic("Instructions")?);
        println!("{registers:5}{spills:8}{waves:7}{wide:9}{:10}{:6}{length:14}  {name}", loads - wide, count("v_dot4"));
        sound &= spills == 0 && (wide > 0 || !name.starts_with("mat"));
        if let Some(folder) = folder {
            std::fs::write(format!("{folder}/{}.s", name.replace(' ', "_")), assembly)?;
        }
    }
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// What RADV prints while it compiles a shader. It prints to standard error, hence the second process.
fn listing(wgsl: &str) -> Result<String> {
    let mut child = Command::new(std::env::current_exe()?)
        .arg("--compile")
        .envs([("RADV_FORCE_FAMILY", "navi21"), ("RADV_DEBUG", "shaders,shaderstats,nocache")])
        .env_remove("VK_DRIVER_FILES")
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    child.stdin.take().ok_or("no pipe")?.write_all(wgsl.as_bytes())?;
    Ok(String::from_utf8_lossy(&child.wait_with_output()?.stderr).into())
}

/// Makes a pipeline of the WGSL on standard input, without checks, as a release build does.
fn compile() -> Result<()> {
    use naga::back::spv;
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    let mut wgsl = String::new();
    std::io::stdin().read_to_string(&mut wgsl)?;
    let module = naga::front::wgsl::parse_str(&wgsl)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module)?;
    let options = spv::Options {
        lang_version: (1, 6),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    let words = spv::write_vec(&module, &info, &options, None)?;
    let bindings = module.global_variables.iter().filter_map(|(_, global)| {
        let uniform = global.space == naga::AddressSpace::Uniform;
        let kind = if uniform { vk::DescriptorType::UNIFORM_BUFFER } else { vk::DescriptorType::STORAGE_BUFFER };
        let binding = vk::DescriptorSetLayoutBinding::default().binding(global.binding?.binding);
        Some(binding.descriptor_type(kind).descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE))
    });
    let bindings: Vec<_> = bindings.collect();

    // SAFETY: each call gets complete descriptions that outlive it, and the process ends right after.
    unsafe {
        let entry = ash::Entry::load()?;
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        let instance =
            entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
        let mut physicals = instance.enumerate_physical_devices()?.into_iter();
        let radv = physicals.find(|&each| instance.get_physical_device_properties(each).vendor_id == AMD);
        let device =
            instance.create_device(radv.ok_or("RADV is not installed")?, &vk::DeviceCreateInfo::default(), None)?;
        let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        let sets = [device.create_descriptor_set_layout(&set, None)?];
        let layout =
            device.create_pipeline_layout(&vk::PipelineLayoutCreateInfo::default().set_layouts(&sets), None)?;
        let shader = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None)?;
        let stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(shader)
            .name(c"main");
        let pipeline = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
        device.create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None).map_err(|(_, error)| error)?;
    }
    Ok(())
}
