//! A stand-in for the hub on a loopback port, which sends large files from a second port as the real one does from
//! another host.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
pub struct State {
    /// The files of `acme/model`.
    pub files: BTreeMap<String, Vec<u8>>,
    pub log: Vec<Request>,
    /// Bytes of large files that a connection carries before it breaks.
    pub per_connection: Option<usize>,
    /// Bytes of large files that are sent before every connection breaks.
    pub budget: Option<usize>,
    pub ignore_ranges: bool,
    pub corrupt: bool,
    pub gated: bool,
    pub down: bool,
}

pub struct Request {
    pub to_storage: bool,
    pub token: Option<String>,
    /// Bytes of a large file that it was answered with.
    pub sent: usize,
}

pub struct Server {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

pub fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Server {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let origins = listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let state = Arc::<Mutex<State>>::default();
        for (listener, to_storage) in listeners.into_iter().zip([false, true]) {
            let (state, origins) = (state.clone(), origins.clone());
            std::thread::spawn(move || {
                listener.incoming().flatten().for_each(|stream| serve(stream, &state, &origins, to_storage));
            });
        }
        Self { endpoint: origins[0].clone(), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Bytes of large files sent since the last call.
    pub fn take_sent(&self) -> usize {
        self.state().log.drain(..).map(|request| request.sent).sum()
    }
}

fn is_large(name: &str) -> bool {
    !name.ends_with(".json")
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, [hub, storage]: &[String; 2], to_storage: bool) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let path = lines[0].split(' ').nth(1).unwrap().replace("%20", " ");
    let mut state = state.lock().unwrap();
    state.log.push(Request { to_storage, token: header("authorization: Bearer ").map(String::from), sent: 0 });
    let page = path.strip_prefix(&format!("/api/models/acme/model/tree/{COMMIT}?"));
    let name =
        path.strip_prefix(&format!("/acme/model/resolve/{COMMIT}/")).filter(|&name| state.files.contains_key(name));
    let mut carried = usize::MAX;
    let (head, body): (String, Vec<u8>) = match (page, name) {
        _ if state.down => return,
        _ if path == "/api/models/acme/model/revision/main" => {
            ("200 OK".into(), json!({"sha": COMMIT}).to_string().into())
        }
        // The first page has only a folder.
        (Some("page=2"), _) => ("200 OK".into(), listing(&state).into()),
        (Some(_), _) => (
            format!("200 OK\r\nlink: <{hub}/api/models/acme/model/tree/{COMMIT}?page=2>; rel=\"next\""),
            json!([{"type": "directory", "path": "m-Q4_K_M.gguf", "oid": "ab", "size": 0}]).to_string().into(),
        ),
        (_, Some(name)) if is_large(name) && !to_storage => {
            (format!("302 Found\r\nlocation: {storage}{}", path.replace(' ', "%20")), Vec::new())
        }
        (_, Some(name)) => {
            let mut bytes = state.files[name].clone();
            *bytes.last_mut().unwrap() ^= u8::from(state.corrupt);
            let range =
                header("range: bytes=").filter(|_| !state.ignore_ranges).and_then(|range| range.split_once('-'));
            let (head, body) = match range.map(|(first, last)| (first.parse().unwrap(), last.parse().unwrap())) {
                Some::<(usize, usize)>((first, last)) => (
                    format!("206 Partial\r\ncontent-range: bytes {first}-{last}/{}", bytes.len()),
                    bytes[first..=last].into(),
                ),
                None => ("200 OK".into(), bytes),
            };
            if to_storage {
                carried = [state.per_connection, state.budget].into_iter().flatten().fold(body.len(), usize::min);
                state.budget = state.budget.map(|budget| budget - carried);
                state.log.last_mut().unwrap().sent = carried;
            }
            (head, body)
        }
        _ => ("401 Unauthorized".into(), Vec::new()),
    };
    drop(state);
    let head = format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
    // The client may leave once it has what it wants.
    _ = stream.write_all(&[head.as_bytes(), &body[..carried.min(body.len())]].concat());
}

fn listing(state: &State) -> String {
    let items = state.files.iter().map(|(name, bytes)| {
        let hash = sha256(bytes);
        let lfs = is_large(name).then(|| json!({"oid": if state.gated { "*".repeat(64) } else { hash.clone() }}));
        json!({"type": "file", "path": name, "oid": hash[..40], "size": bytes.len(), "lfs": lfs})
    });
    serde_json::Value::from_iter(items).to_string()
}
