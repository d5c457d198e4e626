//! `snugfit devices`: what `--device` can choose from.

use snugfit::{Bytes, Device, Kind, Result};

use crate::output;

/// Where a GPU driver comes from on this system.
const DRIVER_ADVICE: &str = if cfg!(windows) {
    "install your GPU maker's current driver, which brings DX12 and Vulkan"
} else if cfg!(target_vendor = "apple") {
    "Metal comes with the system, but some virtual machines lack it"
} else {
    "install the Vulkan loader (libvulkan1) and a driver: NVIDIA's own, or mesa-vulkan-drivers for AMD, Intel and software"
};

#[derive(clap::Args)]
pub struct Args {
    /// Print the adapters as a JSON list of profiles, which `plan --profile` reads
    #[arg(long)]
    json: bool,
}

pub async fn main(args: Args) -> Result<()> {
    let adapters = adapters().await;
    if args.json {
        output::json(&Vec::from_iter(adapters.iter().map(Device::profile)))?;
    } else {
        output::line(describe(&adapters))?;
    }
    if adapters.is_empty() {
        output::note(none_found());
    }
    Ok(())
}

/// The GPUs, best first. `--device N` is an index into this.
pub async fn adapters() -> Vec<Device> {
    Device::all().await.into_iter().filter(|device| device.profile().kind != Kind::Cpu).collect()
}

pub fn none_found() -> String {
    format!("no GPU adapter was found, so models run on the CPU\n  {DRIVER_ADVICE}")
}

/// A paragraph for each adapter and one for the CPU, headed by what `--device` calls them.
pub fn describe(adapters: &[Device]) -> String {
    let numbered = adapters.iter().enumerate().map(|(index, device)| paragraph(&index.to_string(), device));
    numbered.chain([paragraph("cpu", &Device::cpu())]).collect::<Vec<_>>().join("\n")
}

fn paragraph(choice: &str, device: &Device) -> String {
    let profile = device.profile();
    let memory = profile.memory.map_or("free memory unknown".into(), |bytes| format!("{} free", Bytes(bytes)));
    if profile.kind == Kind::Cpu {
        return format!("{choice:<5}{}: {}, {memory}", profile.name, device.driver());
    }
    let features = [("subgroups", profile.subgroups), ("integer dot product", profile.integer_dot)];
    let features = features.map(|(name, has)| format!("{name}: {}", if has { "yes" } else { "no" }));
    let limits = [profile.max_buffer, profile.max_binding, profile.workgroup_memory.into()].map(Bytes);
    let lines = [
        format!("{choice:<5}{}: {}, {memory}", profile.name, profile.kind),
        format!("driver: {}", device.driver()),
        format!("limits: {} a buffer, {} a binding, {} a workgroup", limits[0], limits[1], limits[2]),
        features.join(", "),
    ];
    lines.join("\n     ")
}
