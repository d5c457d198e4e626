//! `snugfit doctor`: checks every kernel on a device, and writes a report.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use snugfit::doctor::{Case, cases};
use snugfit::{Device, Error, Kind, Result};

use crate::options::DeviceChoice;
use crate::progress::Bar;
use crate::{devices, output};

/// Compiling shaders takes most of the time, and scales with cores; but each case also opens the device.
const MAX_THREADS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// gpu (the best adapter, even a software one), or a number from `snugfit devices`
    #[arg(long, default_value = "gpu")]
    device: DeviceChoice,
    /// Run only the cases whose name contains this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

/// For a case that passed, the share of its tolerance that it used. For one that failed, why.
type Finding = Result<f32, String>;

pub async fn main(args: Args) -> Result<()> {
    let system = sysinfo::System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.into());
    output::line(format_args!("snugfit {} on {system}, {}\n", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH))?;
    let adapters = devices::adapters().await;
    output::line(devices::describe(&adapters))?;
    if adapters.is_empty() {
        return Err(Error::Device(devices::none_found()));
    }
    // The CPU is what kernels are checked against.
    let device = if args.device == DeviceChoice::Auto { DeviceChoice::Gpu } else { args.device }.find().await?;
    if device.profile().kind == Kind::Cpu {
        return Err(Error::Invalid("doctor checks a GPU against the CPU\n  leave out --device cpu".into()));
    }

    let mut cases = cases(&device);
    let only = args.only.unwrap_or_default();
    cases.retain(|case| case.name().to_lowercase().contains(&only.to_lowercase()));
    if cases.is_empty() {
        return Err(Error::Invalid(format!(
            "no case has {only:?} in its name\n  try a kernel or a format, such as Q4_K"
        )));
    }
    output::line(format_args!("\nChecking {} cases on {}.\n", cases.len(), device.profile().name))?;
    let started = Instant::now();
    let findings = run_all(&cases, &device)?;
    output::line(summary(&cases, &findings))?;

    let (total, failed) = (cases.len(), findings.iter().filter(|finding| finding.is_err()).count());
    output::line(format_args!("\n{} of {total} cases passed in {:.1?}.", total - failed, started.elapsed()))?;
    if failed > 0 {
        return Err(Error::Device(format!(
            "{failed} of {total} cases failed\n  update the driver, or use --device cpu; please report this with the output above"
        )));
    }
    Ok(())
}

/// Failures are printed as they come, so that a driver that crashes later does not take them along.
fn run_all(cases: &[Case], device: &Device) -> Result<Vec<Finding>> {
    let (next, bar) = (&AtomicUsize::new(0), Bar::new("checking"));
    let mut findings = vec![Ok(0.0); cases.len()];
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) {
            let sender = sender.clone();
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let work = indices.map_while(|index| Some((index, run(cases.get(index)?, device))));
            scope.spawn(move || { work }.try_for_each(|finding| sender.send(finding)));
        }
        drop(sender);
        for (done, (index, finding)) in (1..).zip(receiver) {
            if let Err(why) = &finding {
                bar.suspend(|| output::line(format_args!("FAILED {}: {why}", cases[index].name())))?;
            }
            findings[index] = finding;
            bar.show(done, cases.len());
        }
        Ok(findings)
    })
}

fn run(case: &Case, device: &Device) -> Finding {
    match catch_unwind(AssertUnwindSafe(|| pollster::block_on(case.run(device)))) {
        Ok(Ok(verdict)) if verdict.passed() => Ok(verdict.error / verdict.tolerance.max(f32::MIN_POSITIVE)),
        Ok(Ok(verdict)) => {
            Err(format!("the relative error is {:.2e}, and {:.2e} is allowed", verdict.error, verdict.tolerance))
        }
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err("it panicked, with the message on stderr".into()),
    }
}

/// A row for each variant of each kernel, which are the first two words of a case's name.
fn summary(cases: &[Case], findings: &[Finding]) -> String {
    let mut kernels = BTreeMap::<String, Vec<&Finding>>::new();
    for (case, finding) in cases.iter().zip(findings) {
        let words: Vec<&str> = case.name().split([' ', ',']).take(2).collect();
        kernels.entry(words.join(" ")).or_default().push(finding);
    }
    let rows = kernels.into_iter().map(|(kernel, findings)| {
        let shares: Vec<f32> = findings.iter().copied().flatten().copied().collect();
        let worst =
            shares.iter().copied().reduce(f32::max).map_or("-".into(), |share| format!("{:.0}%", share * 100.0));
        [kernel, shares.len().to_string(), (findings.len() - shares.len()).to_string(), worst]
    });
    output::table(["kernel", "passed", "failed", "most of the tolerance used"], 1, rows)
}
