//! Runs a circuit with the settings that ark-groth16 makes its keys with.

use ark_ff::Field;
use ark_relations::gr1cs::{
    ConstraintSynthesizer, ConstraintSystem, Matrix, OptimizationGoal, R1CS_PREDICATE_LABEL,
    SynthesisError, SynthesisMode,
};
use cudalane::Result;

use super::invalid;

pub(super) struct System<F> {
    pub matrices: Vec<Matrix<F>>,
    pub assignment: Vec<F>,
    /// The first of the assignment, with its 1.
    pub inputs: usize,
}

pub(super) fn run<F: Field>(circuit: impl ConstraintSynthesizer<F>) -> Result<System<F>> {
    let failed = |error: SynthesisError| invalid(format!("synthesis failed: {error}"));
    let system = ConstraintSystem::new_ref();
    system.set_optimization_goal(OptimizationGoal::Constraints);
    system.set_mode(SynthesisMode::Prove {
        construct_matrices: true,
        generate_lc_assignments: false,
    });
    circuit.generate_constraints(system.clone()).map_err(failed)?;
    system.finalize();

    let matrices = system.to_matrices().map_err(failed)?.remove(R1CS_PREDICATE_LABEL);
    let is_whole = |matrices: &Vec<Matrix<F>>| {
        matrices.first().map(Vec::len) == Some(system.num_constraints())
    };
    let Some(matrices) = matrices.filter(is_whole) else {
        return Err(invalid("the circuit has constraints that are not R1CS".into()));
    };
    let mut assignment = system.instance_assignment().map_err(failed)?;
    let inputs = assignment.len();
    assignment.extend(system.witness_assignment().map_err(failed)?);
    Ok(System { matrices, assignment, inputs })
}
