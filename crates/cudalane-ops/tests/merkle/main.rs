//! The conformance suite of Poseidon2 and of Merkle trees.
//!
//! `cudalane-plonky3` compares both, and the default round constants, with Plonky3 itself.

mod behaviour;
mod permutations;
mod reference;
mod trees;

use std::process::ExitCode;

fn main() -> ExitCode {
    let mut suite = testkit::Suite::new();
    permutations::add(&mut suite);
    trees::add(&mut suite);
    behaviour::add(&mut suite);
    suite.run()
}
