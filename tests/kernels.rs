//! The doctor's cases on this machine's best adapter.
//!
//! Plain runs take every fifth case; `SNUGFIT_FULL=1` takes all, and `SNUGFIT_CASES=A,B` those named so.

use pollster::block_on;
use snugfit::{Device, doctor};

fn check(variant: &str) {
    let device = block_on(Device::gpu()).expect("the tests need an adapter: tests/run installs one");
    let filter = std::env::var("SNUGFIT_CASES").ok();
    let stride = if filter.is_some() || std::env::var_os("SNUGFIT_FULL").is_some() { 1 } else { 5 };
    let cases = doctor::cases(&device);
    assert!(cases.len() > 40);
    let is_floor = variant == "floor";
    let chosen = cases.iter().step_by(stride).filter(|case| case.name().starts_with("floor") == is_floor);
    let mut failures = Vec::new();
    for case in chosen
        .filter(|case| filter.as_ref().is_none_or(|texts| texts.split(',').any(|text| case.name().contains(text))))
    {
        let verdict = block_on(case.run(&device));
        println!("{}: {verdict:?}", case.name());
        if !verdict.is_ok_and(|verdict| verdict.passed()) {
            failures.push(case.name());
        }
    }
    assert_eq!(failures, Vec::<&str>::new());
}

#[test]
fn floor_variants_match_the_cpu() {
    check("floor");
}

#[test]
fn better_variants_match_the_cpu() {
    check("better");
}
