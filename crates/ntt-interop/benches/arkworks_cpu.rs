//! The CPU body beside arkworks with its parallel feature, on BN254 in natural order, in place.

use std::time::{Duration, Instant};

use ark_bn254::Fr;
use ark_ff::Field as _;
use ark_poly::{EvaluationDomain, Radix2EvaluationDomain};
use cudalane::Device;
use cudalane_ops::ntt::{Field, Ntt};
use testkit::{Context, Outcome, ensure};

const LEN: usize = 1 << 20;
const RUNS: usize = 11;

fn main() -> Outcome {
    let next = |x: &Fr| Some(x.square() + Fr::ONE);
    let mut values: Vec<Fr> = std::iter::successors(Some(Fr::ONE), next).take(LEN).collect();
    let limbs = |values: &[Fr]| values.iter().map(|x| x.0.0).collect::<Vec<_>>();
    let domain = Radix2EvaluationDomain::<Fr>::new(LEN).context("no such domain")?;
    let stream = Device::cpu().stream()?;
    let ntt = Ntt::new(&stream, &Field::bn254(), LEN)?;
    let mut data = stream.upload(&limbs(&values))?;

    // The two take turns, so that they meet the same load from other programs.
    let mut times: [Vec<Duration>; 2] = Default::default();
    for _ in 0..RUNS {
        let start = Instant::now();
        ntt.forward_in_place(&stream, &mut data)?;
        times[0].push(start.elapsed());
        let start = Instant::now();
        domain.fft_in_place(&mut values);
        times[1].push(start.elapsed());
    }
    ensure!(stream.download(&data)? == limbs(&values), "the results differ");
    let [ours, theirs] = times.map(|mut times| *times.select_nth_unstable(RUNS / 2).1);
    let ratio = theirs.div_duration_f64(ours);
    println!("BN254 2^20: cudalane {ours:.1?}, arkworks {theirs:.1?}; ours is {ratio:.2}× as fast");
    Ok(())
}
