//! Hub ids, against a server of our own.

#![cfg(feature = "hub")]

mod server;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pollster::block_on;
use server::{COMMIT, Server, sha256};
use snugfit::synthetic::Synthetic;
use snugfit::{Model, Result};

const FILE: &str = "m-Q4_K_M.gguf";

/// A server with one model, an empty cache, and the environment that points at both.
struct Hub {
    server: Server,
    home: tempfile::TempDir,
    model: Vec<u8>,
    _environment: MutexGuard<'static, ()>,
}

impl Hub {
    fn new() -> Self {
        static ENVIRONMENT: Mutex<()> = Mutex::new(());
        let _environment = ENVIRONMENT.lock().unwrap_or_else(PoisonError::into_inner);
        let mut model = Vec::new();
        "tiny:Q4_K_M".parse::<Synthetic>().unwrap().write(&mut model).unwrap();
        let hub = Self { server: Server::start(), home: tempfile::tempdir().unwrap(), model, _environment };
        hub.add(FILE, hub.model.clone());
        for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"] {
            hub.set(name, "");
        }
        hub.set("NO_PROXY", "127.0.0.1");
        hub.set("HF_HOME", hub.home.path());
        hub.set("HF_ENDPOINT", &hub.server.endpoint);
        hub
    }

    fn set(&self, name: &str, value: impl AsRef<OsStr>) {
        // SAFETY: tests take turns under the lock, and the servers' threads never read the environment.
        unsafe { std::env::set_var(name, value) }
    }

    fn add(&self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.server.state().files.insert(name.into(), bytes.into());
    }

    fn cache(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--acme--model").join(path)
    }

    fn cached(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.cache(&format!("snapshots/{COMMIT}/{name}"))).ok()
    }

    #[track_caller]
    fn assert_whole(&self) {
        assert!(self.cached(FILE).is_some_and(|bytes| bytes == self.model));
    }
}

fn recorded(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/files").join(name)).unwrap()
}

/// Opens and downloads, and returns what was reported as progress.
fn fetch(id: &str) -> Result<Vec<(u64, u64)>> {
    let mut progress = Vec::new();
    block_on(block_on(Model::open(id))?.download(|done, total| progress.push((done, total))))?;
    Ok(progress)
}

#[track_caller]
fn assert_refused(id: &str, expected: &str) {
    let message = fetch(id).unwrap_err().to_string();
    assert!(message.contains(expected) && message.contains("\n  "), "{message:?} lacks {expected:?} or a remedy");
}

#[test]
fn opening_reads_the_header_and_downloading_fills_the_standard_cache() {
    let hub = Hub::new();
    let model = block_on(Model::open("acme/model")).unwrap();
    assert_eq!(model.name(), "acme/model");
    assert!(hub.server.take_sent() < hub.model.len() / 3 && hub.cached(FILE).is_none());

    let (mut progress, size) = (Vec::new(), hub.model.len() as u64);
    block_on(model.download(|done, total| progress.push((done, total)))).unwrap();
    assert!(progress.is_sorted() && progress[0] == (0, size) && progress.ends_with(&[(size, size)]), "{progress:?}");
    block_on(model.download(|_, _| panic!("it is here already"))).unwrap();
    hub.assert_whole();
    assert_eq!(fs::read_to_string(hub.cache("refs/main")).unwrap(), COMMIT);
    assert!(cfg!(windows) || hub.cache("blobs").join(sha256(&hub.model)).is_file());
}

#[test]
fn a_cached_model_needs_no_request() {
    let hub = Hub::new();
    fetch("acme/model").unwrap();
    hub.server.take_sent();
    assert_eq!(fetch("acme/model").unwrap(), []);
    // Older clients keep no listing.
    fs::remove_dir_all(hub.cache("trees")).unwrap();
    assert_eq!(fetch("hf.co/acme/model:q4_k_m").unwrap(), []);
    assert!(hub.server.state().log.is_empty());
}

#[test]
fn offline_there_is_only_the_cache() {
    let hub = Hub::new();
    hub.add("m v2-Q8_0.gguf", hub.model.clone().into_iter().chain([0]).collect::<Vec<_>>());
    fetch("acme/model:Q8_0").unwrap();
    hub.server.take_sent();
    hub.set("HF_HUB_OFFLINE", "1");
    assert_refused("acme/model:Q4_K_M", "HF_HUB_OFFLINE");
    assert_eq!(fetch("acme/model").unwrap(), []);
    assert!(hub.server.state().log.is_empty());

    hub.set("HF_HUB_OFFLINE", "0");
    hub.server.state().down = true;
    assert_eq!(fetch("acme/model").unwrap(), []);
    assert_refused("acme/model:Q4_K_M", "cannot fetch acme/model");
    hub.server.state().down = false;
    fetch("acme/model").unwrap();
    hub.assert_whole();
}

#[test]
fn a_cut_download_never_counts_as_whole_and_resumes() {
    let hub = Hub::new();
    let model = block_on(Model::open("acme/model")).unwrap();
    hub.server.state().budget = Some(500_000);
    assert!(block_on(model.download(|_, _| {})).unwrap_err().to_string().contains("resumes"));
    assert!(hub.cached(FILE).is_none());

    hub.server.take_sent();
    hub.server.state().budget = None;
    hub.server.state().per_connection = Some(90_000);
    block_on(model.download(|done, _| assert!(done >= 500_000))).unwrap();
    assert_eq!(hub.server.take_sent(), hub.model.len() - 500_000);
    hub.assert_whole();
}

#[test]
fn wrong_bytes_are_never_kept() {
    let hub = Hub::new();
    hub.server.state().corrupt = true;
    assert_refused("acme/model", "wrong SHA-256");
    assert_eq!(hub.cache("blobs").read_dir().unwrap().count(), 0);

    hub.server.state().corrupt = false;
    hub.server.state().ignore_ranges = true;
    fs::write(hub.cache(&format!("blobs/{}.incomplete", sha256(&hub.model))), [0; 1000]).unwrap();
    fetch("acme/model").unwrap();
    hub.assert_whole();

    fs::write(hub.cache(&format!("snapshots/{COMMIT}/{FILE}")), "cut short").unwrap();
    fetch("acme/model").unwrap();
    hub.assert_whole();
}

#[test]
fn downloads_at_the_same_time_fetch_once() {
    let hub = Hub::new();
    let models = [(); 3].map(|()| block_on(Model::open("acme/model")).unwrap());
    hub.server.take_sent();
    std::thread::scope(|scope| {
        for model in &models {
            scope.spawn(|| block_on(model.download(|_, _| {})).unwrap());
        }
    });
    assert_eq!(hub.server.take_sent(), hub.model.len());
    hub.assert_whole();
}

#[test]
fn the_token_goes_to_the_endpoint_alone() {
    let hub = Hub::new();
    fs::write(hub.home.path().join("token"), "from-file\r\n").unwrap();
    for (variable, expected) in [("", "from-file"), ("from-variable", "from-variable")] {
        hub.set("HF_TOKEN", variable);
        block_on(Model::open("acme/model")).unwrap();
        let log = std::mem::take(&mut hub.server.state().log);
        assert!(log.iter().any(|request| request.to_storage));
        assert!(log.iter().all(|request| request.token.as_deref() == (!request.to_storage).then_some(expected)));
    }
}

#[test]
fn names_that_lead_out_of_the_cache_are_ignored() {
    let hub = Hub::new();
    hub.server.state().files.clear();
    let absolute = hub.home.path().join(FILE).display().to_string();
    for name in
        ["../../../../m-Q4_K_M.gguf", "a/../../m-Q4_K_M.gguf", "..\\m-Q4_K_M.gguf", "C:m-Q4_K_M.gguf", &absolute]
    {
        hub.add(name, hub.model.clone());
    }
    assert_refused("acme/model", "has no GGUF file");
}

#[test]
fn shards_and_safetensors_open_without_their_weights() {
    let hub = Hub::new();
    hub.server.state().files.clear();
    for shard in ["00001", "00002", "00003"] {
        hub.add(&format!("Q8_0/m-{shard}-of-00003.gguf"), recorded(&format!("split-{shard}-of-00003.gguf")));
    }
    hub.add("model.safetensors", recorded("model.safetensors"));
    hub.add("config.json", recorded("config.json"));
    hub.add("generation_config.json", r#"{"temperature": 0.5}"#);
    assert_eq!(block_on(Model::open("acme/model")).unwrap().recommended_sampling().temperature, 0.5);
    assert_eq!(hub.cached("config.json"), Some(recorded("config.json")));
    // Both open, and neither is worth downloading.
    assert_refused("acme/model", "architecture \"test\"");
    assert_refused("acme/model:Q8_0", "architecture \"test\"");
    assert!(hub.cached("model.safetensors").is_none());
    hub.server.state().files.remove("Q8_0/m-00003-of-00003.gguf");
    assert_refused("acme/model:Q8_0", "acme/model/Q8_0/m-00003-of-00003.gguf is missing");
}

#[test]
fn refusals_say_what_to_do() {
    let hub = Hub::new();
    assert_refused("acme/modle", "no file or folder here, and no model at");
    assert_refused("acme/model:Q5_K_M", "one of these: m-Q4_K_M");
    hub.server.state().gated = true;
    assert_refused("acme/model", "set HF_TOKEN");
    hub.server.state().gated = false;
    fs::write(hub.home.path().join("file"), "").unwrap();
    hub.set("HF_HUB_CACHE", hub.home.path().join("file"));
    assert_refused("acme/model", "cannot write to");
}
