//! What a user is told about each kind of model file, sound or not.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pollster::block_on;
use snugfit::synthetic::Synthetic;
use snugfit::{Encoding, Error, Message, Model, Sampling};
use tempfile::TempDir;

/// A folder to work in, with copies of the files that the Python packages wrote.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/files").read_dir().unwrap().flatten() {
            fs::copy(entry.path(), folder.0.path().join(entry.file_name())).unwrap();
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }
}

fn tiny() -> Vec<u8> {
    let mut bytes = Vec::new();
    "tiny:Q4_0".parse::<Synthetic>().unwrap().write(&mut bytes).unwrap();
    bytes
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A GGUF file's start, then `rest`.
fn gguf(tensors: u64, keys: u64, rest: &[&[u8]]) -> Vec<u8> {
    [b"GGUF\x03\0\0\0", &tensors.to_le_bytes()[..], &keys.to_le_bytes(), &rest.concat()].concat()
}

fn tensor(name: &str, extents: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let (count, extents) = (extents.len() as u32, extents.iter().flat_map(|extent| extent.to_le_bytes()).collect());
    [text(name), count.to_le_bytes().into(), extents, kind.to_le_bytes().into(), offset.to_le_bytes().into()].concat()
}

#[track_caller]
fn assert_refused(path: impl AsRef<Path>, expected: &str) {
    let message = block_on(Model::open(path)).unwrap_err().to_string();
    assert!(message.contains(expected) && message.contains("\n  "), "{message:?} lacks {expected:?} or a remedy");
}

#[test]
fn a_model_opens_from_a_file_or_from_memory_on_any_thread() {
    fn shared<T: Send + Sync>(value: T) -> T {
        value
    }
    fn sent<T: Send>(value: T) -> T {
        value
    }
    let folder = Folder::new();
    let model = shared(block_on(sent(Model::open(folder.write("mein modell ü.gguf", tiny())))).unwrap());
    assert_eq!((model.name(), model.recommended_sampling()), ("mein modell ü", Sampling::default()));
    block_on(model.download(|_, _| panic!("there is nothing to download"))).unwrap();
    assert_eq!(block_on(Model::from_bytes(tiny())).unwrap().name(), "tiny:Q4_0");
}

#[test]
fn a_file_that_is_no_model_is_called_what_it_is() {
    let folder = Folder::new();
    for (bytes, expected) in [
        (&b""[..], "it is empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"tjgg\x03\0\0\0", "old GGML format"),
        (b"PK\x03\x04", "PyTorch"),
        (b"{\"error\":\"Unauthorized\"}", "JSON"),
        (&[0; 100], "finish the download"),
        (b"hello", "unknown kind"),
    ] {
        assert_refused(folder.write("model.gguf", bytes), expected);
        assert_refused(folder.write("model.safetensors", bytes), expected);
    }
    assert_refused(folder.write("model.gguf", b"GGUF\x01\0\0\0"), "GGUF version 1");
    assert_refused(folder.write("model.gguf", b"GGUF\0\0\0\x03"), "big-endian");
    assert_refused(folder.write("model.safetensors", tiny()), "it is a GGUF file");
}

#[test]
fn a_file_cut_anywhere_is_incomplete() {
    let (folder, whole) = (Folder::new(), tiny());
    for length in (1..200).chain((200..whole.len()).step_by(4099)) {
        let message = block_on(Model::from_bytes(whole[..length].into())).unwrap_err().to_string();
        assert!(message.contains(&format!("incomplete: it has {length} bytes")), "{message}");
    }
    assert_refused(folder.write("model.gguf", &whole[..whole.len() - 1]), &format!("at least {}", whole.len()));
    let whole = fs::read(folder.path("model.safetensors")).unwrap();
    assert_refused(folder.write("model.safetensors", &whole[..20]), "incomplete: it has 20 bytes");
    assert_refused(folder.write("model.safetensors", &whole[..whole.len() - 1]), &format!("at least {}", whole.len()));
}

#[test]
fn absurd_headers_are_refused_at_a_stated_limit() {
    let (folder, key, huge) = (Folder::new(), text("key"), u64::MAX.to_le_bytes());
    let [uint32, string, list] = [4u32, 8, 9].map(u32::to_le_bytes);
    let nested = [&list[..], &1u64.to_le_bytes()].concat().repeat(100_000);
    let one = [&key[..], &uint32, &[0; 4]].concat();
    for (bytes, expected) in [
        (gguf(u64::MAX, 0, &[]), "tensors, and the limit is 65536"),
        (gguf(0, 1 << 40, &[]), "keys, and the limit is 65536"),
        (gguf(0, 1, &[&huge]), "bytes in a key, and the limit is 1024"),
        (gguf(0, 1, &[&key, &string, &huge]), "bytes in a string, and the limit is 134217728"),
        (gguf(0, 1, &[&key, &list, &string, &huge]), "list items, and the limit is 4194304"),
        (gguf(0, 1, &[&key, &list, &nested]), "nested lists, and the limit is 8"),
        (gguf(0, 1, &[&key, &[99, 0, 0, 0]]), "unknown type 99"),
        (gguf(0, 2, &[&one, &one]), "\"key\" twice"),
        (gguf(0, 1, &[&text("general.alignment"), &uint32, &[0; 4]]), "alignment is 0"),
        (gguf(1, 0, &[&tensor("t", &[1; 5], 0, 0)]), "dimensions in a tensor, and the limit is 4"),
        (gguf(1, 0, &[&tensor("t", &[4, 1 << 32, 1 << 32], 0, 0)]), "rows in a tensor"),
        (gguf(1, 0, &[&tensor("t", &[33], 2, 0)]), "not whole Q4_0 blocks"),
        (gguf(1, 0, &[&tensor("t", &[4], 0, u64::MAX)]), "incomplete"),
        (gguf(2, 0, &[&tensor("a", &[16], 0, 0), &tensor("b", &[16], 0, 32)]), "\"b\" overlaps"),
        (gguf(2, 0, &[&tensor("a", &[8], 0, 0), &tensor("a", &[8], 0, 32)]), "two tensors named \"a\""),
    ] {
        assert_refused(folder.write("model.gguf", bytes), expected);
    }
    assert_refused(folder.write("model.safetensors", [&huge[..], b"{}"].concat()), "the limit is 16.0 MiB");
    assert_refused(folder.write("config.json", "{\"a\":".repeat(100_000)), "recursion limit");
}

#[test]
fn a_split_file_needs_all_its_own_shards() {
    let folder = Folder::new();
    let [first, second, third] = [1, 2, 3].map(|at| folder.path(&format!("split-0000{at}-of-00003.gguf")));
    block_on(Model::open(&second)).unwrap();
    fs::rename(&third, folder.path("renamed.gguf")).unwrap();
    assert_refused(&second, "split-00003-of-00003.gguf is missing");
    assert_refused(folder.path("renamed.gguf"), "one of 3 shards");
    fs::copy(&second, &third).unwrap();
    assert_refused(&first, "not shard 3 of 3");
    block_on(Model::open(folder.write("merged-00001-of-00003.gguf", tiny()))).unwrap();
}

#[test]
fn sharded_safetensors_open_by_their_folder_or_by_any_file() {
    let folder = Folder::new();
    let [first, second] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    fs::rename(folder.path("model.safetensors"), folder.path(first)).unwrap();
    let index = |second: &str| format!(r#"{{"weight_map": {{"t0": "{first}", "u": "{second}"}}}}"#);
    folder.write("model.safetensors.index.json", index(second));
    assert_refused(folder.path(""), &format!("{second} is missing"));
    folder.write(second, [text(r#"{"u":{"dtype":"BF16","shape":[1],"data_offsets":[0,2]}}"#), vec![0; 2]].concat());
    for name in ["", first, second, "config.json"] {
        assert_eq!(block_on(Model::open(folder.path(name))).unwrap().name(), folder.0.path().file_name().unwrap());
    }
    folder.write("model.safetensors.index.json", index("../other.safetensors"));
    assert_refused(folder.path(""), "outside its folder");
    fs::remove_file(folder.path("config.json")).unwrap();
    assert_refused(folder.path(first), "config.json is missing");
}

#[test]
fn a_wrong_path_is_a_file_error() {
    let folder = Folder::new();
    for path in ["model.gguf", "models/model.gguf", "./a/b", "tests/no-such-model", "a/b/c"].map(PathBuf::from) {
        let error = block_on(Model::open(&path)).unwrap_err();
        assert!(matches!(&error, Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound), "{error}");
    }
    fs::remove_file(folder.path("model.safetensors")).unwrap();
    assert_refused(folder.path(""), "to run a GGUF file, name it");
}

#[test]
fn recommended_sampling_comes_from_the_model() {
    let folder = Folder::new();
    let recommended = |path| block_on(Model::open(path)).unwrap().recommended_sampling();
    folder.write("generation_config.json", "\u{feff}{\r\n\"temperature\": 0.6, \"top_k\": 20, \"top_p\": 7}\r\n");
    assert_eq!(recommended(folder.path("")), Sampling { temperature: 0.6, top_k: 20, ..Sampling::default() });
    folder.write("generation_config.json", r#"{"do_sample": false, "temperature": 0.6, "repetition_penalty": 1.1}"#);
    assert_eq!(recommended(folder.path("")), Sampling { temperature: 0.0, repeat_penalty: 1.1, ..Sampling::default() });
    let file = gguf(0, 1, &[&text("general.sampling.temp"), &6u32.to_le_bytes(), &0.25f32.to_le_bytes()]);
    assert_eq!(recommended(folder.write("model.gguf", file)), Sampling { temperature: 0.25, ..Sampling::default() });
}

#[test]
fn the_tokenizer_is_built_once_and_needs_no_known_architecture() {
    let mut bytes = tiny();
    let architecture = bytes.windows(5).position(|window| window == b"llama").unwrap();
    bytes[architecture..][..5].copy_from_slice(b"other");
    let model = block_on(Model::from_bytes(bytes)).unwrap();
    let tokenizer = model.tokenizer().unwrap();
    assert!(Arc::ptr_eq(&tokenizer, &model.tokenizer().unwrap()));
    let ids = tokenizer.encode("ab é", Encoding::default()).unwrap();
    assert_eq!(tokenizer.decode(&ids[ids.len() - 4..]).trim_start(), "ab é");
    assert_eq!(tokenizer.render_chat(&[Message::user("hi")]).unwrap(), "<s>user: hi</s>assistant:");
}

#[test]
fn a_folders_tokenizer_may_have_been_saved_on_windows() {
    let folder = Folder::new();
    let tokenizer = || block_on(Model::open(folder.path(""))).unwrap().tokenizer();
    assert!(tokenizer().err().unwrap().to_string().contains("has no tokenizer.json"));
    folder.write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
    assert!(tokenizer().err().unwrap().to_string().contains("Git LFS pointer"));

    let json = r#"{"version": "1.0", "added_tokens": [],
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}}"#;
    folder.write("tokenizer.json", format!("\u{feff}{}", json.replace('\n', "\r\n")));
    folder.write("chat_template.jinja", "\u{feff}a\r\n{{ messages[0].content }}");
    let tokenizer = tokenizer().unwrap();
    assert_eq!(tokenizer.encode("aba", Encoding::default()).unwrap(), [2, 0]);
    assert_eq!(tokenizer.render_chat(&[Message::user("b")]).unwrap(), "a\nb");
}
