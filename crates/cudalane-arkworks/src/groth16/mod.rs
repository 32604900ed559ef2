//! The Groth16 prover.
//!
//! For the key's queries a, b, l and q, an assignment z and the quotient h = (Az·Bz − Cz)/(Xⁿ − 1),
//! a proof is
//! - A = α + ⟨z, a⟩ + rδ, in G1;
//! - B = β + ⟨z, b⟩ + sδ, in G2, and likewise B₁ in G1;
//! - C = ⟨witness, l⟩ + ⟨h, q⟩ + sA + rB₁ − rsδ, in G1.

mod quotient;
mod stages;
mod synthesis;

use std::fmt;

use ark_ec::CurveGroup;
use ark_ec::pairing::Pairing;
use ark_ff::{Field, UniformRand};
use ark_groth16::{Groth16, PreparedVerifyingKey, Proof, ProvingKey, prepare_verifying_key};
use ark_relations::gr1cs::{ConstraintSynthesizer, Matrix};
use ark_std::rand::Rng;
use cudalane::{Error, Result, Stream};
pub use stages::Stage;

use self::quotient::{Quotient, evaluate};
use self::stages::Stages;
use crate::layout::limbs;
use crate::{Bases, Curve, ScalarField};

/// A pairing that the prover serves: `ark_bn254::Bn254` or `ark_bls12_381::Bls12_381`.
pub trait Engine: Pairing<G1Affine: Curve, G2Affine: Curve, ScalarField: ScalarField> {}

impl<E: Pairing<G1Affine: Curve, G2Affine: Curve, ScalarField: ScalarField>> Engine for E {}

/// A stock `ProvingKey`, kept on a device.
///
/// With the same randomness, its proofs equal those of `Groth16<E>`, whose reduction is libsnark's.
/// Each is verified before it is returned.
pub struct Prover<E: Engine> {
    stream: Stream,
    verifying_key: PreparedVerifyingKey<E>,
    beta_g1: E::G1Affine,
    delta_g1: E::G1Affine,
    a: Bases<E::G1Affine>,
    b_g1: Bases<E::G1Affine>,
    b_g2: Bases<E::G2Affine>,
    h: Bases<E::G1Affine>,
    l: Bases<E::G1Affine>,
    quotient: Quotient,
}

impl<E: Engine> Prover<E> {
    /// Uploads `key`.
    ///
    /// # Errors
    /// If the key's parts have lengths that no circuit gives, or the device has no room for it.
    pub fn new(stream: &Stream, key: &ProvingKey<E>) -> Result<Self> {
        Self::with_budget(stream, key, 0)
    }

    /// [`new`](Self::new), with up to `budget` bytes of multiples of the key's points, which make
    /// proofs faster. At most 15 times the key's size is used.
    ///
    /// # Errors
    /// As `new`.
    pub fn with_budget(stream: &Stream, key: &ProvingKey<E>, budget: usize) -> Result<Self> {
        let ProvingKey {
            a_query: a,
            b_g1_query: b_g1,
            b_g2_query: b_g2,
            h_query: h,
            l_query: l,
            ..
        } = key;
        let (inputs, size) = (key.vk.gamma_abc_g1.len(), h.len() + 1);
        if inputs == 0
            || !size.is_power_of_two()
            || [b_g1.len(), b_g2.len(), inputs + l.len()] != [a.len(); 3]
        {
            let [a, b_g1, b_g2, h, l] = [a.len(), b_g1.len(), b_g2.len(), h.len(), l.len()];
            return Err(invalid(format!(
                "the key is malformed: it has {inputs} inputs, and queries of {a} (a), {b_g1} and \
                 {b_g2} (b), {h} (h) and {l} (l) points"
            )));
        }
        // Every point gets the same number of multiples. One of G2 is as large as two of G1.
        let share = budget / (4 * a.len() + h.len() + l.len());
        let on_g1 = |query: &[E::G1Affine]| Bases::with_budget(stream, query, share * query.len());
        Ok(Self {
            stream: stream.clone(),
            verifying_key: prepare_verifying_key(&key.vk),
            beta_g1: key.beta_g1,
            delta_g1: key.delta_g1,
            quotient: Quotient::new::<E::ScalarField>(stream, size)?,
            a: on_g1(a)?,
            b_g1: on_g1(b_g1)?,
            b_g2: Bases::with_budget(stream, b_g2, 2 * share * b_g2.len())?,
            h: on_g1(h)?,
            l: on_g1(l)?,
        })
    }

    /// Synthesises `circuit` and proves it, drawing r and then s from `rng` as `Groth16::prove` does.
    ///
    /// # Errors
    /// If synthesis fails, or as [`prove_assignment`](Self::prove_assignment).
    pub fn prove(
        &self,
        circuit: impl ConstraintSynthesizer<E::ScalarField>,
        rng: &mut impl Rng,
    ) -> Result<Proof<E>> {
        Ok(self.prove_circuit(circuit, rng, Stages::untimed())?.0)
    }

    /// [`prove`](Self::prove), with the time of each stage. It is slower, as it waits after each.
    ///
    /// # Errors
    /// As `prove`.
    pub fn prove_timed(
        &self,
        circuit: impl ConstraintSynthesizer<E::ScalarField>,
        rng: &mut impl Rng,
    ) -> Result<(Proof<E>, Vec<Stage>)> {
        self.prove_circuit(circuit, rng, Stages::timed(&self.stream)?)
    }

    /// Proves a ready assignment, as `Groth16::create_proof_with_reduction_and_matrices` does.
    ///
    /// `matrices` are A, B and C. `assignment` is 1, then the public inputs, then the witness. For
    /// zero knowledge, `r` and `s` must be fresh, uniform and secret.
    ///
    /// # Errors
    /// If the assignment does not satisfy a constraint, the key is not this circuit's, or the device
    /// fails.
    pub fn prove_assignment(
        &self,
        matrices: &[Matrix<E::ScalarField>],
        assignment: &[E::ScalarField],
        r: E::ScalarField,
        s: E::ScalarField,
    ) -> Result<Proof<E>> {
        self.run(matrices, assignment, [r, s], &mut Stages::untimed())
    }

    fn inputs(&self) -> usize {
        self.a.len() - self.l.len()
    }

    fn prove_circuit(
        &self,
        circuit: impl ConstraintSynthesizer<E::ScalarField>,
        rng: &mut impl Rng,
        mut stages: Stages,
    ) -> Result<(Proof<E>, Vec<Stage>)> {
        let blinds = [(); 2].map(|()| E::ScalarField::rand(rng));
        let system = synthesis::run(circuit)?;
        same_count("public inputs", system.inputs - 1, self.inputs() - 1)?;
        stages.end("synthesis")?;
        let proof = self.run(&system.matrices, &system.assignment, blinds, &mut stages)?;
        Ok((proof, stages.into_list()))
    }

    /// Returns A, B and C.
    fn check<'a>(
        &self,
        matrices: &'a [Matrix<E::ScalarField>],
        assignment: &[E::ScalarField],
    ) -> Result<&'a [Matrix<E::ScalarField>; 3]> {
        let rows = Vec::from_iter(matrices.iter().map(Vec::len));
        let three = matrices.try_into().ok().filter(|_| rows.iter().all(|&len| len == rows[0]));
        let Some(matrices) = three else {
            return Err(invalid(format!(
                "the matrices have {rows:?} rows, but must be three of one height"
            )));
        };
        same_count("variables", assignment.len(), self.a.len())?;
        same_count(
            "points in its domain",
            (rows[0] + self.inputs()).next_power_of_two(),
            self.h.len() + 1,
        )?;
        if assignment[0] != E::ScalarField::ONE {
            return Err(invalid("the assignment does not start with 1".into()));
        }
        Ok(matrices)
    }

    fn run(
        &self,
        matrices: &[Matrix<E::ScalarField>],
        assignment: &[E::ScalarField],
        [r, s]: [E::ScalarField; 2],
        stages: &mut Stages,
    ) -> Result<Proof<E>> {
        let (matrices, stream, inputs) =
            (self.check(matrices, assignment)?, &self.stream, self.inputs());
        let z = stream.upload(limbs(assignment))?;
        stages.end("upload")?;
        let (a, b_g1) = (self.a.queue(z.view())?, self.b_g1.queue(z.view())?);
        let l = self.l.queue(z.slice(inputs..)?)?;
        stages.end("MSMs of A, B and L in G1")?;
        let b_g2 = self.b_g2.queue(z.view())?;
        stages.end("MSM of B in G2")?;

        // Meanwhile, on the host.
        let products = evaluate(matrices, assignment)?;
        stages.end("Az, Bz and Cz")?;
        let products = products.each_ref().map(|product| limbs(product));
        let h = self.quotient.run(stream, products, z.slice(..inputs)?)?;
        stages.end("quotient")?;
        let h = self.h.queue(h.slice(..self.h.len())?)?;
        stages.end("MSM of H in G1")?;

        let key = &self.verifying_key.vk;
        let a = a.wait(stream)? + key.alpha_g1 + self.delta_g1 * r;
        let b = b_g2.wait(stream)? + key.beta_g2 + key.delta_g2 * s;
        // The rsδ in rB₁ cancels.
        let c = l.wait(stream)? + h.wait(stream)? + a * s + (b_g1.wait(stream)? + self.beta_g1) * r;
        let proof = Proof { a: a.into_affine(), b: b.into_affine(), c: c.into_affine() };
        let verdict =
            Groth16::<E>::verify_proof(&self.verifying_key, &proof, &assignment[1..inputs]);
        stages.end("blinding and verification")?;
        match verdict {
            Ok(true) => Ok(proof),
            _ => Err(invalid(
                "the key does not match the circuit: its sizes do, but the proof does not verify"
                    .into(),
            )),
        }
    }
}

impl<E: Engine> fmt::Debug for Prover<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prover")
            .field("device", self.stream.device())
            .field("variables", &self.a.len())
            .field("domain", &(self.h.len() + 1))
            .finish_non_exhaustive()
    }
}

fn same_count(what: &str, in_circuit: usize, in_key: usize) -> Result<()> {
    if in_circuit != in_key {
        return Err(invalid(format!(
            "the key does not match the circuit, which has {in_circuit} {what}, not {in_key}"
        )));
    }
    Ok(())
}

fn invalid(message: String) -> Error {
    crate::invalid("groth16", message)
}
