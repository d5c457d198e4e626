use std::cell::Cell;

use pollster::block_on;

use crate::synthetic::{Shape, Synthetic};
use crate::{Device, Engine, Error, Event, Options, Plan, Request, Sampling};

thread_local! {
    /// Submissions that go through before one is lost; negative once it has been.
    static UNTIL_LOSS: Cell<i64> = const { Cell::new(-1) };
}

pub(super) fn drops_this_submission() -> bool {
    UNTIL_LOSS.replace(UNTIL_LOSS.get() - 1) == 0
}

#[test]
fn a_submission_that_is_lost_gives_an_error_and_never_a_wrong_answer() {
    let shape = Shape { layers: 4, embed: 64, ff: 64, heads: 1, kv_heads: 1, ..Shape::TINY };
    let model = Synthetic::new(shape, "F32".parse().unwrap()).model().unwrap();
    let device = block_on(Device::gpu()).expect("the tests need an adapter: tests/run installs one");
    let plan =
        Plan::new(&model, device.profile(), &Options { context: Some(64), batch: 4, ..Options::default() }).unwrap();
    let answer = |text: &mut String| {
        let mut engine = block_on(Engine::load(&model, device.clone(), plan.clone(), |_| {}))?;
        block_on(engine.logits(&[5, 6], 0, |row| text.push_str(&format!("{:?}", &row[..4]))))?;
        engine.submit(Request::tokens([5, 6, 7, 8, 9]).sampling(Sampling::GREEDY).max_tokens(3))?;
        while let Some(event) = block_on(engine.next())? {
            if let Event::Text { text: piece, .. } = event {
                text.push_str(&piece);
            }
        }
        Ok::<(), Error>(())
    };

    let mut right = String::new();
    UNTIL_LOSS.set(-1);
    answer(&mut right).unwrap();
    let submissions = -1 - UNTIL_LOSS.get();
    assert!(submissions > 10);
    for lost in 0..submissions {
        UNTIL_LOSS.set(lost);
        let mut text = String::new();
        assert!(matches!(answer(&mut text), Err(Error::Device(_))), "submission {lost} went unmissed");
        assert!(right.starts_with(&text), "submission {lost} changed the answer");
    }
}
