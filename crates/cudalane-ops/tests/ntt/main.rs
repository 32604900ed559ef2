//! The conformance suite of the number-theoretic transform.

mod behaviour;
mod checks;
#[path = "../common/exact.rs"]
mod exact;
mod fips;
mod large;
mod negacyclic;
mod reference;
mod transforms;

use std::process::ExitCode;

use cudalane::Result;
use cudalane_ops::ntt::Field;

const ONES: u64 = u64::MAX;

/// Primes at the edges of what each kind of 256-bit kernel serves, with their generators.
const EDGE_PRIMES: [(&str, [u64; 4], u64); 5] = [
    ("prime_130_bits", [0xffff_ffff_fff9_0001, ONES, 3, 0], 5),
    ("prime_under_a_third", [0xffff_ffff_ffc6_0001, ONES, ONES, 0x5555_5554_ffff_ffff], 5),
    ("prime_under_a_half", [0xffff_ffff_ff70_0001, ONES, ONES, 0x7fff_fffe_ffff_ffff], 3),
    ("prime_255_bits", [0xffff_ffff_ffd7_0001, ONES, ONES, ONES >> 1], 5),
    ("prime_256_bits", [0xffff_ffff_ffaf_0001, ONES, ONES, ONES], 3),
];

fn pallas() -> Result<Field<[u64; 4]>> {
    Field::new([0x992d_30ed_0000_0001, 0x2246_98fc_094c_f91b, 0, 1 << 62], [5, 0, 0, 0])
}

fn prime_62_bits() -> Result<Field<u64>> {
    Field::new(0x3fff_c000_0000_0001, 7)
}

fn main() -> Result<ExitCode> {
    let mut suite = testkit::Suite::new();
    transforms::add(&mut suite, "baby_bear", Field::baby_bear(), 15);
    transforms::add(&mut suite, "koala_bear", Field::koala_bear(), 11);
    transforms::add(&mut suite, "goldilocks", Field::goldilocks(), 14);
    transforms::add(&mut suite, "bn254", Field::bn254(), 13);
    transforms::add(&mut suite, "bn254_with_7", Field::bn254().with_generator([7, 0, 0, 0])?, 7);
    transforms::add(&mut suite, "bls12_381", Field::bls12_381(), 11);
    transforms::add(&mut suite, "pallas", pallas()?, 11);
    transforms::add(&mut suite, "prime_3", Field::new(3u32, 2)?, 1);
    transforms::add(&mut suite, "prime_62_bits", prime_62_bits()?, 7);
    transforms::add(&mut suite, "prime_64_bits", Field::new(0xffff_fffd_fc80_0001u64, 11)?, 13);
    for (name, modulus, generator) in EDGE_PRIMES {
        transforms::add(&mut suite, name, Field::new(modulus, [generator, 0, 0, 0])?, 9);
    }
    behaviour::add(&mut suite);
    large::add(&mut suite);
    negacyclic::add(&mut suite);
    fips::add(&mut suite);
    Ok(suite.run())
}
