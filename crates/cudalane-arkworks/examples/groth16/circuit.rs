//! The circuit of the example, the benchmark and the tests.

use ark_ff::Field;
use ark_relations::gr1cs::{ConstraintSynthesizer, ConstraintSystemRef, Result, Variable};
use ark_relations::lc;

/// Proves knowledge of a seed that `rounds` of x ↦ (x + i)·(x + `offset`) take to the public input.
///
/// Every variable is in A, B and C, and its value is as good as uniform. That is the slowest case.
#[derive(Clone, Copy)]
pub struct Chain<F> {
    pub seed: F,
    pub offset: F,
    pub rounds: u64,
}

impl<F: Field> Chain<F> {
    /// Groth16 adds a constraint for 1 and for the input, which makes 2^`log_constraints` in all.
    pub fn filling(log_constraints: u32) -> Self {
        Self { seed: F::from(3u64), offset: F::from(5u64), rounds: (1 << log_constraints) - 2 }
    }

    fn step(&self, x: F, i: u64) -> F {
        (x + F::from(i)) * (x + self.offset)
    }

    pub fn input(&self) -> F {
        (0..self.rounds).fold(self.seed, |x, i| self.step(x, i))
    }
}

impl<F: Field> ConstraintSynthesizer<F> for Chain<F> {
    fn generate_constraints(self, system: ConstraintSystemRef<F>) -> Result<()> {
        let (mut value, mut x) = (self.seed, system.new_witness_variable(|| Ok(self.seed))?);
        for i in 0..self.rounds {
            value = self.step(value, i);
            let next = match i + 1 == self.rounds {
                true => system.new_input_variable(|| Ok(value))?,
                false => system.new_witness_variable(|| Ok(value))?,
            };
            let plus = |constant| lc!() + (constant, Variable::One) + x;
            system.enforce_r1cs_constraint(
                || plus(F::from(i)),
                || plus(self.offset),
                || lc!() + next,
            )?;
            x = next;
        }
        Ok(())
    }
}
