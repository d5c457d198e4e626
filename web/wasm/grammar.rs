//! Gives the library the grammar engine that `src/grammar.ts` has loaded.

use snugfit::Tokenizer;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    #[derive(Clone)]
    #[wasm_bindgen(typescript_type = "import(\"./grammar.js\").Grammars")]
    pub type Grammars;
    #[wasm_bindgen(method, catch)]
    fn learn(this: &Grammars, vocabulary: &str) -> Result<(), JsValue>;
    #[wasm_bindgen(method, catch)]
    fn compile(this: &Grammars, grammar: &str) -> Result<u32, JsValue>;
    #[wasm_bindgen(method, catch)]
    fn advance(this: &Grammars, matcher: u32, token: Option<u32>) -> Result<Vec<u32>, JsValue>;
    #[wasm_bindgen(method)]
    fn forget(this: &Grammars, matcher: u32);
}

struct Matcher(Grammars, u32);

impl Matcher {
    fn advance(&self, token: Option<u32>) -> Result<Vec<u32>, String> {
        self.0.advance(self.1, token).map_err(cause)
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.0.forget(self.1);
    }
}

fn cause(thrown: JsValue) -> String {
    thrown.as_string().unwrap_or_default()
}

pub fn attach(tokenizer: &Tokenizer, grammars: Grammars) {
    tokenizer.compile_with(|words, stops| {
        grammars.learn(&serde_json::to_string(&(words, stops)).unwrap_or_default()).map_err(cause)?;
        Ok(Box::new(move |grammar| {
            let matcher = Matcher(grammars.clone(), grammars.compile(&grammar.to_string()).map_err(cause)?);
            Ok(Box::new(move |token| matcher.advance(token)))
        }))
    });
}
