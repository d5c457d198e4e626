//! llguidance as a wasm module of its own; `src/grammar.ts` is the only caller. It has no imports and no glue, so an
//! instance that has trapped can simply be replaced.
//!
//! One buffer holds each call's input, and then its output. A call returns the output's length, or, if that is the
//! text of an error, the length's complement.
#![cfg(target_family = "wasm")]

#[path = "../../src/text/guide/matcher.rs"]
mod matcher;

use std::cell::RefCell;
use std::collections::BTreeMap;

use self::matcher::Vocabulary;

type Result<T> = std::result::Result<T, String>;
type Matcher = Box<dyn FnMut(Option<u32>) -> Result<Vec<u32>>>;

#[derive(Default)]
struct State {
    buffer: Vec<u8>,
    vocabulary: Option<Vocabulary>,
    matchers: BTreeMap<u32, Matcher>,
}

thread_local!(static STATE: RefCell<State> = RefCell::default());

impl State {
    fn input<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.buffer).map_err(|cause| cause.to_string())
    }
}

fn call(work: impl FnOnce(&mut State) -> Result<Vec<u8>>) -> i32 {
    STATE.with_borrow_mut(|state| {
        let result = work(state);
        let flip = -i32::from(result.is_err());
        state.buffer = result.unwrap_or_else(String::into_bytes);
        state.buffer.len() as i32 ^ flip
    })
}

/// Gives the buffer this length, and returns its address.
#[unsafe(no_mangle)]
extern "C" fn buffer(length: usize) -> *mut u8 {
    STATE.with_borrow_mut(|state| {
        state.buffer.resize(length, 0);
        state.buffer.as_mut_ptr()
    })
}

/// Takes the tokens' bytes and the ids that end a reply, as JSON.
#[unsafe(no_mangle)]
extern "C" fn learn() -> i32 {
    call(|state| {
        let (words, stops): (Vec<_>, Vec<_>) = state.input()?;
        state.vocabulary = Some(Vocabulary::new(&words, &stops)?);
        Ok(Vec::new())
    })
}

/// Takes a grammar, and keeps its matcher under `number`.
#[unsafe(no_mangle)]
extern "C" fn compile(number: u32) -> i32 {
    call(|state| {
        let matcher = state.vocabulary.as_ref().ok_or("there is no vocabulary")?.compile(&state.input()?)?;
        state.matchers.insert(number, Box::new(matcher));
        Ok(Vec::new())
    })
}

/// Gives the mask that follows `token`, which is negative at the start.
#[unsafe(no_mangle)]
extern "C" fn advance(number: u32, token: i32) -> i32 {
    call(|state| {
        let matcher = state.matchers.get_mut(&number).ok_or("its compiler failed on another request")?;
        Ok(bytemuck::cast_slice(&matcher(token.try_into().ok())?).to_vec())
    })
}

#[unsafe(no_mangle)]
extern "C" fn forget(number: u32) {
    STATE.with_borrow_mut(|state| state.matchers.remove(&number));
}

/// llguidance's clock, which only feeds its statistics.
#[unsafe(no_mangle)]
extern "C" fn now() -> f64 {
    0.0
}
