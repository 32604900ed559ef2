//! Poseidon2 Merkle trees over one matrix, beside SP1's.

use std::fmt;

use anyhow::{Result, ensure};
use cudalane_ops::field::Field;
use cudalane_ops::merkle::{DIGEST_LEN, Matrix, Merkle};
use cudalane_ops::poseidon2::Poseidon2;
use fastrand::Rng;

use super::Bench;
use super::data::repeat;

/// The input repeats with this period, which is prime so that rows differ.
const PERIOD: usize = 1_000_003;
/// The leaves that are checked in each case.
const SAMPLES: usize = 4;

/// Compression always has width 16.
#[derive(Clone, Copy)]
struct Case {
    is_koala_bear: bool,
    /// The leaves' permutation's.
    width: usize,
    log_rows: u32,
    columns: usize,
    is_row_major: bool,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let field = if self.is_koala_bear { "koalabear" } else { "babybear" };
        let major = if self.is_row_major { "row" } else { "column" };
        write!(f, "{field} {} 2^{} × {} {major}-major", self.width, self.log_rows, self.columns)
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let (tall, wide) = if bench.is_gpu() { (23, 17) } else { (12, 6) };
    let usual =
        Case { is_koala_bear: true, width: 16, log_rows: tall, columns: 64, is_row_major: false };
    let baby_bear = Case { is_koala_bear: false, ..usual };
    let keccak = Case { width: 24, log_rows: wide, columns: 2633, ..baby_bear };
    let mut cases =
        vec![usual, baby_bear, Case { width: 24, ..usual }, Case { width: 24, ..baby_bear }];
    cases.extend([
        Case { is_row_major: true, ..usual },
        keccak,
        Case { is_row_major: true, ..keccak },
    ]);
    // The layers of FRI.
    let layers = [20, 16, 12, 8].into_iter().filter(|&log_rows| log_rows < tall);
    cases.extend(layers.map(|log_rows| Case { log_rows, columns: 8, is_row_major: true, ..usual }));

    let (mut timings, mut requests) = (Vec::new(), Vec::new());
    for case in cases {
        let label = case.to_string();
        if !bench.begin(&label) {
            continue;
        }
        // SP1 has this one permutation. Its matrices are always column-major.
        if case.is_koala_bear && case.width == 16 {
            requests.push(format!("{}:{}:{label}", case.log_rows, case.columns));
        }
        timings.push((measure(bench, case)?, label));
    }
    bench.record_beside("sp1/bin/merkle", requests, timings)
}

/// Checks a case on samples, and returns its time in milliseconds.
fn measure(bench: &mut Bench, case: Case) -> Result<f64> {
    let field = if case.is_koala_bear { Field::koala_bear() } else { Field::baby_bear() };
    let (leaves, compression) = (Poseidon2::new(&field, case.width)?, Poseidon2::new(&field, 16)?);
    let (stream, rows, mut rng) = (bench.stream.clone(), 1 << case.log_rows, Rng::with_seed(1));
    let pattern: Vec<_> = (0..PERIOD).map(|_| rng.u32(..field.modulus())).collect();
    let data = repeat(&stream, &pattern, rows * case.columns)?;
    let (row_stride, column_stride) = if case.is_row_major { (case.columns, 1) } else { (1, rows) };
    let matrices = [Matrix::strided(&data, rows, case.columns, row_stride, column_stride)?];

    let merkle = Merkle::new(&leaves, &compression)?;
    let tree = merkle.commit(&stream, &matrices)?;
    let (root, mut path) = (stream.download(tree.cap())?, stream.zeros(tree.opening_len(&[]))?);
    for index in (0..SAMPLES).map(|_| rng.usize(..rows)) {
        let element = |column| pattern[(index * row_stride + column * column_stride) % PERIOD];
        let (row, mut state) =
            (Vec::from_iter((0..case.columns).map(element)), vec![0; case.width]);
        for part in row.chunks(case.width - DIGEST_LEN) {
            state[..part.len()].copy_from_slice(part);
            leaves.permute_on_host(&mut state)?;
        }
        tree.open(&stream, &[], &stream.upload(&[index as u32])?, &mut path)?;
        for (layer, sibling) in stream.download(&path)?.chunks(DIGEST_LEN).enumerate() {
            state = [&state[..DIGEST_LEN], sibling].concat();
            state.rotate_left((index >> layer) % 2 * DIGEST_LEN);
            compression.permute_on_host(&mut state)?;
        }
        ensure!(state[..DIGEST_LEN] == root, "{case}: row {index} does not lead to the root");
    }
    bench.time(|stream| merkle.commit(stream, &matrices).map(drop))
}
