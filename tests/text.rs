//! A model folder's text side, as a user of the library meets it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use snugfit::{Message, Model};

#[test]
fn a_folder_makes_the_prompts_that_transformers_does_on_any_thread() {
    let record: Value = serde_json::from_str(include_str!("data/text.json")).unwrap();
    let case = &record["folders"]["metaspace"];
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors"] {
        let original = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/files").join(name);
        fs::copy(original, folder.path().join(name)).unwrap();
    }
    for (name, text) in [
        ("tokenizer.json", case["tokenizer"].to_string()),
        ("tokenizer_config.json", json!({ "chat_template": "the file beside this one wins" }).to_string()),
        ("chat_template.jinja", record["templates"]["turns"].as_str().unwrap().into()),
        ("special_tokens_map.json", json!({ "bos_token": "<s>", "eos_token": "</s>" }).to_string()),
        ("generation_config.json", json!({ "eos_token_id": [300, 301] }).to_string()),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }

    let tokenizer = pollster::block_on(Model::open(folder.path())).unwrap().tokenizer().unwrap();
    let stops: Vec<u32> = (0..tokenizer.len() as u32).filter(|&id| tokenizer.is_stop(id)).collect();
    assert_eq!(stops, [2, 4, 300, 301]);
    std::thread::scope(|scope| {
        for chat in case["chats"].as_array().unwrap() {
            scope.spawn(|| {
                let messages: Vec<Message> = serde_json::from_value(chat["messages"].clone()).unwrap();
                assert_eq!(json!(tokenizer.encode_chat(&messages).unwrap().tokens), chat["ids"]);
            });
        }
    });
}
