//! Runs one history for each seed, and shrinks the first that fails.

use std::time::{Duration, Instant};

use cloud_mocks::inspect::Inspect;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use super::history::{self, Flavour};
use super::{Scenario, Target};

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}

/// Checks the histories of the seeds from `SEARCH_SEED` on: `count` of them, or `SEARCH_HISTORIES`,
/// or as many as fit into `SEARCH_SECONDS`. It panics with the seed of the first that breaks an
/// invariant, and with that history shrunk in up to `SEARCH_SHRINKS` attempts.
pub fn histories<C: Inspect>(target: Target<C>, flavour: Flavour, count: u64) {
    for_each_seed(count, checker(Scenario::on(target), flavour));
}

/// Like [`histories`], starting from a scenario's initial state and with its layout.
pub fn histories_of<C: Inspect>(start: Scenario<C>, flavour: Flavour, count: u64) {
    for_each_seed(count, checker(start, flavour));
}

/// Checks the histories of seeds that once found a bug.
pub fn replay<C: Inspect>(target: Target<C>, flavour: Flavour, seeds: &[u64]) {
    seeds.iter().copied().for_each(checker(Scenario::on(target), flavour));
}

fn checker<C: Inspect>(start: Scenario<C>, flavour: Flavour) -> impl FnMut(u64) {
    let start = start.given(|world| {
        world.keep_routes();
        world.keep_tag(true);
        world.check_liveness();
    });
    let start = start.settled();
    move |seed| {
        let mut runner = TestRunner::new(Config {
            cases: 1,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            max_shrink_iters: number("SEARCH_SHRINKS").map_or(60, |tries| tries as u32),
            ..Config::default()
        });
        let outcome = runner.run(&history::histories(), |history| {
            let checked = history::check(&start, flavour, &history);
            checked.map_err(|violation| TestCaseError::fail(violation.to_string()))
        });
        match outcome {
            Ok(()) => {}
            Err(TestError::Fail(reason, history)) => {
                panic!("{reason}\n{history:?}\nTo repeat: SEARCH_SEED={seed} SEARCH_HISTORIES=1")
            }
            Err(error) => panic!("{error}"),
        }
    }
}

/// Runs `check` for the seeds from `SEARCH_SEED` on: `count` of them, or `SEARCH_HISTORIES`, or as
/// many as fit into `SEARCH_SECONDS`.
pub(super) fn for_each_seed(count: u64, mut check: impl FnMut(u64)) {
    let deadline = number("SEARCH_SECONDS").map(|s| Instant::now() + Duration::from_secs(s));
    let count = number("SEARCH_HISTORIES").unwrap_or(deadline.map_or(count, |_| u64::MAX));
    let first = number("SEARCH_SEED").unwrap_or(0);
    let mut searched = 0;
    while searched < count && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        check(first + searched);
        searched += 1;
    }
    println!("searched {searched} histories from seed {first}");
}
