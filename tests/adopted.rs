//! An engine on a device that the app opened, and goes on using.

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pollster::block_on;
use snugfit::synthetic::{Shape, Synthetic};
use snugfit::{Device, Engine, Error, Model, Options, Plan, Sharing, wgpu};
use support::{On, load, logits, random_ids, row_errors};

fn open(required_limits: wgpu::Limits) -> (wgpu::Adapter, wgpu::Device, wgpu::Queue) {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let adapter = block_on(instance.request_adapter(&Default::default())).expect("tests/run installs an adapter");
    let (device, queue) =
        block_on(adapter.request_device(&wgpu::DeviceDescriptor { required_limits, ..Default::default() })).unwrap();
    (adapter, device, queue)
}

fn model() -> Model {
    Synthetic::new(Shape::TINY, "F16".parse().unwrap()).model().unwrap()
}

fn load_on(model: &Model, device: &Device) -> snugfit::Result<Engine> {
    let plan = Plan::new(model, device.profile(), &Options { context: Some(128), ..Options::default() })?;
    block_on(Engine::load(model, device.clone(), plan, |_| {}))
}

#[test]
fn an_engine_keeps_to_its_share_of_an_apps_device_and_leaves_it_as_it_was() {
    let (model, ids, (adapter, device, queue)) = (model(), random_ids(100, 512, 1), open(wgpu::Limits::default()));
    let heard = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&heard);
    device.on_uncaptured_error(Arc::new(move |_| _ = counter.fetch_add(1, Ordering::Relaxed)));
    let taken = || {
        // wgpu keeps buffers, one of its own among them, until the next submission is done.
        queue.submit([]);
        device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        device.get_internal_counters().hal.buffers.read()
    };
    let before = taken();

    let shared = Device::from_wgpu(&adapter, &device, &queue, Sharing::new(256 << 20).work(5_000_000)).unwrap();
    let mut engine = load_on(&model, &shared).unwrap();
    // The gate and up matrices, the largest product, have 262,144 weights together.
    assert_eq!((engine.report().device.budget, engine.report().batch), (Some(256 << 20), 19));
    let expected = logits(&mut load(&model, On::Cpu, &Options::default()), &ids);
    assert!(row_errors(&logits(&mut engine, &ids), &expected).1 < 4e-3);

    // The app's mistake is the app's to hear of, and is nothing to the engine.
    _ = device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 4,
        usage: wgpu::BufferUsages::empty(),
        mapped_at_creation: false,
    });
    assert_eq!(heard.load(Ordering::Relaxed), 1);
    assert!(row_errors(&logits(&mut engine, &ids), &expected).1 < 4e-3);
    drop(engine);
    assert_eq!(taken(), before);
}

#[test]
fn an_apps_device_that_is_too_small_or_lost_gives_errors_and_no_panic() {
    let (adapter, device, queue) = open(wgpu::Limits::downlevel_defaults());
    let refusal = Device::from_wgpu(&adapter, &device, &queue, Sharing::new(1 << 30)).unwrap_err().to_string();
    assert!(refusal.contains("Limits::default()"), "{refusal}");

    let (model, (adapter, device, queue)) = (model(), open(wgpu::Limits::default()));
    let shared = Device::from_wgpu(&adapter, &device, &queue, Sharing::new(1 << 30)).unwrap();
    let mut engine = load_on(&model, &shared).unwrap();
    device.destroy();
    for _ in 0..2 {
        assert!(matches!(block_on(engine.logits(&[1, 2], 0, |_| panic!("no logits are due"))), Err(Error::Device(_))));
    }
    assert!(matches!(load_on(&model, &shared), Err(Error::Device(_))));
}
