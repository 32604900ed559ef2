//! The conformance suite of the fields and their vector operations.

mod behaviour;
#[path = "../common/exact.rs"]
mod exact;
mod formulas;
mod reference;

use std::process::ExitCode;

use cudalane::Result;
use cudalane_ops::field::{Field, Quartic};
use reference::Reference;

fn main() -> Result<ExitCode> {
    let (mut suite, ones) = (testkit::Suite::new(), u64::MAX);
    formulas::add(&mut suite, "baby_bear", Reference::prime(Field::baby_bear()));
    formulas::add(&mut suite, "koala_bear", Reference::prime(Field::koala_bear()));
    formulas::add(&mut suite, "goldilocks", Reference::prime(Field::goldilocks()));
    formulas::add(&mut suite, "bn254", Reference::prime(Field::bn254()));
    formulas::add(&mut suite, "bls12_381", Reference::prime(Field::bls12_381()));
    formulas::add(&mut suite, "baby_bear_4", Reference::quartic(Quartic::baby_bear(), 11));
    formulas::add(&mut suite, "koala_bear_4", Reference::quartic(Quartic::koala_bear(), 3));
    formulas::add(&mut suite, "prime_3", Reference::prime(Field::new(3u32, 2)?));
    let widest = Field::new(0xffff_fffd_fc80_0001u64, 11)?;
    formulas::add(&mut suite, "prime_64_bits", Reference::prime(widest));
    let widest = Field::new([0xffff_ffff_ffaf_0001, ones, ones, ones], [3, 0, 0, 0])?;
    formulas::add(&mut suite, "prime_256_bits", Reference::prime(widest));
    behaviour::add(&mut suite);
    Ok(suite.run())
}
