//! The test harness.
//!
//! A test says what it needs, and is reported as ignored where that is missing.
//! `CUDALANE_REQUIRE=gpu,nvrtc` (or `cublas`, `nccl`) turns that into a failure.

mod numbers;
pub mod sim;
mod suite;

pub use anyhow::{self, Context, bail, ensure};
pub use fastrand::Rng;
pub use numbers::{gaussian, relative_error};
pub use suite::{Need, Suite};

/// What a test returns. A test may also panic.
pub type Outcome = anyhow::Result<()>;

/// Panics unless `result` is an error of `kind` whose message holds each of `words`.
#[track_caller]
pub fn assert_error<T>(result: cudalane::Result<T>, kind: cudalane::ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("expected a {kind:?} error, but the call succeeded") };
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "`{word}` is not in: {error}");
    }
}
