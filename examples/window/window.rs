//! An app that draws its window and generates text on one wgpu device:
//!
//!     cargo run --release -p snugfit-window --example window -- model.gguf "What is the capital of France?"
//!
//! With `--close` after the question it prints the reply, and closes the window.

mod painter;

use std::error::Error;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use egui_winit::winit::application::ApplicationHandler;
use egui_winit::winit::dpi::LogicalSize;
use egui_winit::winit::event::WindowEvent;
use egui_winit::winit::event_loop::{ActiveEventLoop, EventLoop};
use egui_winit::winit::window::{Window, WindowId};
use painter::Painter;
use snugfit::{Device, Engine, Event, Message, Model, Options, Plan, Request, Sampling, Sharing};

/// What the engine's thread tells the window.
enum News {
    Status(String),
    Text(String),
    Done,
    Failed(String),
}

/// The engine has a thread of its own, because its futures block while they wait for the device.
async fn serve(
    model: &str,
    device: Device,
    questions: mpsc::Receiver<String>,
    tell: impl Fn(News),
) -> snugfit::Result<()> {
    let model = Model::open(model).await?;
    let plan = Plan::new(&model, device.profile(), &Options { context: Some(2048), ..Options::default() })?;
    let mut engine = Engine::load(&model, device, plan, |_| {}).await?;
    tell(News::Status(engine.report().summary()));
    for question in questions {
        engine.submit(Request::chat(&[Message::user(question)]).sampling(Sampling::GREEDY).max_tokens(512))?;
        while let Some(event) = engine.next().await? {
            if let Event::Text { text, .. } = event {
                tell(News::Text(text));
            }
        }
        tell(News::Done);
    }
    Ok(())
}

/// The window, once the system has given it.
struct Running {
    window: Arc<Window>,
    input: egui_winit::State,
    painter: Painter,
    ask: mpsc::Sender<String>,
    news: mpsc::Receiver<News>,
    is_busy: bool,
    status: String,
    reply: String,
    /// When the last frame began; and since the reply began, the frames and the longest of them.
    last_frame: Instant,
    frames: u32,
    slowest: Duration,
}

struct App {
    model: String,
    question: String,
    closes: bool,
    running: Option<Running>,
    failure: Option<Box<dyn Error>>,
}

impl App {
    fn start(&self, events: &ActiveEventLoop) -> Result<Running, Box<dyn Error>> {
        let attributes = Window::default_attributes().with_title("snugfit").with_inner_size(LogicalSize::new(720, 400));
        let window = Arc::new(events.create_window(attributes)?);
        let painter = pollster::block_on(Painter::new(Arc::clone(&window)))?;

        // The model gets 2 GiB of the window's own device, and works in slices that frames fit between.
        let sharing = Sharing::new(2 << 30).work(1_000_000_000);
        let device = Device::from_wgpu(&painter.adapter, &painter.device, &painter.queue, sharing)?;
        let ((ask, questions), (sender, news), model) = (mpsc::channel(), mpsc::channel(), self.model.clone());
        std::thread::spawn(move || {
            let tell = |news| _ = sender.send(news);
            if let Err(error) = pollster::block_on(serve(&model, device, questions, tell)) {
                tell(News::Failed(error.to_string()));
            }
        });
        ask.send(self.question.clone())?;
        Ok(Running {
            input: egui_winit::State::new(egui::Context::default(), egui::ViewportId::ROOT, &window, None, None, None),
            window,
            painter,
            ask,
            news,
            is_busy: true,
            status: "loading".into(),
            reply: String::new(),
            last_frame: Instant::now(),
            frames: 0,
            slowest: Duration::ZERO,
        })
    }
}

impl Running {
    fn frame(&mut self, question: &mut String) -> Result<(), Box<dyn Error>> {
        let took = std::mem::replace(&mut self.last_frame, Instant::now()).elapsed();
        if self.is_busy && !self.reply.is_empty() {
            (self.frames, self.slowest) = (self.frames + 1, self.slowest.max(took));
        }
        for news in self.news.try_iter() {
            match news {
                News::Status(status) => self.status = status,
                News::Text(text) => self.reply += &text,
                News::Done => self.is_busy = false,
                News::Failed(error) => return Err(error.into()),
            }
        }

        let (context, input) = (self.input.egui_ctx().clone(), self.input.take_egui_input(&self.window));
        let mut output = context.run_ui(input, |ui| {
            egui::CentralPanel::default().show(ui, |ui| self.show(ui, question));
        });
        self.input.handle_platform_output(&self.window, output.platform_output);
        let meshes = context.tessellate(output.shapes, output.pixels_per_point);
        self.painter.paint(
            self.window.inner_size().into(),
            output.pixels_per_point,
            &mut output.textures_delta,
            &meshes,
        );
        self.window.request_redraw();
        Ok(())
    }

    fn show(&mut self, ui: &mut egui::Ui, question: &mut String) {
        ui.weak(&self.status);
        ui.horizontal(|ui| {
            ui.add(egui::TextEdit::singleline(question).desired_width(ui.available_width() - 80.0));
            if ui.add_enabled(!self.is_busy, egui::Button::new("Ask")).clicked() {
                self.is_busy = self.ask.send(question.clone()).is_ok();
                (self.reply, self.frames, self.slowest) = Default::default();
            }
            if self.is_busy {
                ui.spinner();
            }
        });
        ui.weak(self.pace());
        ui.separator();
        egui::ScrollArea::vertical().stick_to_bottom(true).show(ui, |ui| ui.heading(&self.reply));
    }

    fn pace(&self) -> String {
        format!("{} frames during the reply, the slowest in {} ms", self.frames, self.slowest.as_millis())
    }
}

impl ApplicationHandler for App {
    fn resumed(&mut self, events: &ActiveEventLoop) {
        if self.running.is_none() {
            self.running = self.start(events).map_err(|error| self.failure = Some(error)).ok();
        }
        if self.failure.is_some() {
            events.exit();
        }
    }

    fn window_event(&mut self, events: &ActiveEventLoop, _: WindowId, event: WindowEvent) {
        let Some(running) = self.running.as_mut().filter(|_| !events.exiting()) else { return };
        _ = running.input.on_window_event(&running.window, &event);
        if event == WindowEvent::RedrawRequested {
            self.failure = running.frame(&mut self.question).err();
        }
        let is_done = self.closes && !running.is_busy;
        if is_done {
            println!("{}\n{}", running.reply, running.pace());
        }
        if is_done || self.failure.is_some() || event == WindowEvent::CloseRequested {
            events.exit();
        }
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (model, question) = arguments.next().zip(arguments.next()).ok_or("usage: window MODEL QUESTION [--close]")?;
    let mut app =
        App { model, question, closes: arguments.any(|each| each == "--close"), running: None, failure: None };
    EventLoop::new()?.run_app(&mut app)?;
    app.failure.map_or(Ok(()), Err)
}

fn main() -> std::process::ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(1.into(), |()| 0.into())
}
