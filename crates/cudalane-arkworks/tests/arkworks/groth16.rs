//! The prover.

use ark_bls12_381::Bls12_381;
use ark_bn254::{Bn254, Fr};
use ark_ff::{AdditiveGroup, Field};
use ark_groth16::{Groth16, ProvingKey, prepare_verifying_key};
use ark_relations::gr1cs::{
    self, ConstraintSynthesizer, ConstraintSystem, ConstraintSystemRef, R1CS_PREDICATE_LABEL,
    SynthesisError,
};
use ark_std::rand::SeedableRng;
use ark_std::rand::rngs::StdRng;
use cudalane::{Device, DeviceKind, ErrorKind::InvalidInput};
use cudalane_arkworks::{Engine, Prover};
use testkit::{Outcome, Suite, assert_error, ensure};

use crate::circuit::Chain;

pub fn add(suite: &mut Suite) {
    suite.on_devices("groth16::bn254_proofs_equal_arkworks", equal_proofs::<Bn254>);
    suite.on_devices("groth16::bls12_381_proofs_equal_arkworks", equal_proofs::<Bls12_381>);
    suite.on_devices("groth16::assignments_are_proved_or_refused", assignments);
    suite.on_devices("groth16::another_circuits_key_is_an_error", wrong_keys);
}

fn rng() -> StdRng {
    StdRng::seed_from_u64(1)
}

fn chain<F: Field>(rounds: u64) -> Chain<F> {
    Chain { rounds, ..Chain::filling(2) }
}

fn key<E: Engine>(circuit: Chain<E::ScalarField>) -> gr1cs::Result<ProvingKey<E>> {
    Groth16::<E>::generate_random_parameters_with_reduction(circuit, &mut StdRng::seed_from_u64(2))
}

/// The circuits have no constraint and no input, fill their domain, and just overflow one.
fn equal_proofs<E: Engine>(device: &Device) -> Outcome {
    let longest = if device.kind() == DeviceKind::Cpu { 63 } else { (1 << 13) - 1 };
    for (rounds, budget) in [(0, 0), (14, usize::MAX), (longest, 1000 * longest as usize)] {
        let (circuit, key) = (chain(rounds), key::<E>(chain(rounds))?);
        let proof =
            Prover::with_budget(&device.stream()?, &key, budget)?.prove(circuit, &mut rng())?;
        ensure!(
            proof == Groth16::<E>::create_random_proof_with_reduction(circuit, &key, &mut rng())?
        );
        let inputs = Vec::from_iter((rounds > 0).then(|| circuit.input()));
        ensure!(Groth16::<E>::verify_proof(&prepare_verifying_key(&key.vk), &proof, &inputs)?);
    }
    Ok(())
}

fn assignments(device: &Device) -> Outcome {
    let (system, key) = (ConstraintSystem::new_ref(), key::<Bn254>(chain(9))?);
    chain(9).generate_constraints(system.clone())?;
    system.finalize();
    let matrices = &system.to_matrices()?[R1CS_PREDICATE_LABEL];
    let z = [system.instance_assignment()?, system.witness_assignment()?].concat();
    let prover = Prover::new(&device.stream()?, &key)?;
    for [r, s] in [[0, 0], [0, 7], [-1, 3]].map(|pair| pair.map(Fr::from)) {
        let expected = Groth16::<Bn254>::create_proof_with_reduction_and_matrices(
            &key, r, s, matrices, 2, 9, &z,
        )?;
        ensure!(prover.prove_assignment(matrices, &z, r, s)? == expected);
    }

    let refuses = |matrices: &[_], z: &[_], words: &[&str]| {
        assert_error(prover.prove_assignment(matrices, z, Fr::ONE, Fr::ONE), InvalidInput, words)
    };
    let changed = |index: usize| [&z[..index], &[Fr::ZERO], &z[index + 1..]].concat();
    refuses(matrices, &changed(7), &["does not satisfy constraint 4"]);
    refuses(matrices, &changed(0), &["start with 1"]);
    refuses(matrices, &[], &["0 variables, not 11"]);
    refuses(&matrices[..2], &z, &["[9, 9]", "three"]);
    let mut broken = matrices.clone();
    broken[1][5][0].1 = 11;
    refuses(&broken, &z, &["constraint 5", "variable"]);
    broken[2].pop();
    refuses(&broken, &z, &["[9, 9, 8]"]);
    refuses(
        &matrices.iter().map(|rows| rows[..3].to_vec()).collect::<Vec<_>>(),
        &z,
        &["8 points", "16"],
    );
    Ok(())
}

struct Unassigned;

impl ConstraintSynthesizer<Fr> for Unassigned {
    fn generate_constraints(self, system: ConstraintSystemRef<Fr>) -> gr1cs::Result<()> {
        system.new_witness_variable(|| Err(SynthesisError::AssignmentMissing)).map(drop)
    }
}

fn wrong_keys(device: &Device) -> Outcome {
    let (stream, mut key) = (device.stream()?, key::<Bn254>(chain(9))?);
    let prover = Prover::new(&stream, &key)?;
    for (circuit, cause) in [
        (chain(0), "0 public inputs, not 1"),
        (chain(10), "12 variables, not 11"),
        (Chain { offset: Fr::ONE, ..chain(9) }, "does not verify"),
    ] {
        assert_error(prover.prove(circuit, &mut rng()), InvalidInput, &["does not match", cause]);
    }
    assert_error(prover.prove(Unassigned, &mut rng()), InvalidInput, &["synthesis"]);
    key.b_g2_query.pop();
    assert_error(Prover::new(&stream, &key), InvalidInput, &["malformed", "11 and 10"]);
    Ok(())
}
