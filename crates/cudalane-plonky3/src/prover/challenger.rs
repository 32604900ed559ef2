//! The user's challenger, with its grinding moved to the device.

use std::cell::OnceCell;

use cudalane::{Error, ErrorKind, Result};
use p3_challenger::{CanObserve, CanSample, CanSampleBits, DuplexChallenger, GrindingChallenger};
use p3_symmetric::CryptographicPermutation;

use super::{Cap, Plan};
use crate::field::{Field, words};

/// A `DuplexChallenger` of any permutation, so that the prover is built once for each field.
pub(crate) trait Sponge<F>: Send + Sync {
    fn absorb(&mut self, value: F);
    fn squeeze(&mut self) -> F;
    fn squeeze_bits(&mut self, bits: usize) -> usize;
    /// What would be permuted to check a witness of zero.
    fn puzzle(&self) -> Puzzle<F>;
    fn duplicate(&self) -> Box<dyn Sponge<F>>;
}

/// A permutation's input, the witness's place in it, and the place in its output of the challenge.
pub(crate) struct Puzzle<F> {
    state: Vec<F>,
    witness: usize,
    challenge: usize,
}

impl<F, P, const WIDTH: usize, const RATE: usize> Sponge<F> for DuplexChallenger<F, P, WIDTH, RATE>
where
    F: Field,
    P: CryptographicPermutation<[F; WIDTH]> + Send + 'static,
{
    fn absorb(&mut self, value: F) {
        self.observe(value)
    }

    fn squeeze(&mut self) -> F {
        self.sample()
    }

    fn squeeze_bits(&mut self, bits: usize) -> usize {
        self.sample_bits(bits)
    }

    fn puzzle(&self) -> Puzzle<F> {
        // Inputs replace the rate, padded with zeros, and their count is added to the capacity.
        let witness = self.input_buffer.len();
        let mut state = self.input_buffer.clone();
        state.resize(RATE, F::ZERO);
        state.extend(&self.sponge_state[RATE..]);
        state[RATE] += F::from_usize(witness + 1);
        Puzzle { state, witness, challenge: RATE - 1 }
    }

    fn duplicate(&self) -> Box<dyn Sponge<F>> {
        Box::new(self.clone())
    }
}

/// The challenger that Plonky3's transcripts drive.
pub(super) struct Challenger<'a, F: Field> {
    plan: &'a Plan<F>,
    sponge: Box<dyn Sponge<F>>,
    /// The proof's first error. A transcript takes none, so it runs on, without grinding.
    failure: &'a OnceCell<Error>,
}

impl<'a, F: Field> Challenger<'a, F> {
    pub fn new(plan: &'a Plan<F>, failure: &'a OnceCell<Error>) -> Self {
        Self { plan, sponge: plan.settings.sponge.duplicate(), failure }
    }

    pub fn failure(&self) -> &'a OnceCell<Error> {
        self.failure
    }

    /// Finds the least witness, and absorbs it.
    fn try_grind(&mut self, bits: usize) -> Result<F> {
        let (stream, permutation) = (&self.plan.stream, &self.plan.settings.permutation);
        let Puzzle { state, witness, challenge } = self.sponge.puzzle();
        let (state, mut found) = (stream.upload(words(&state))?, stream.zeros(1)?);
        permutation.grind(stream, &state, witness, challenge, bits as u32, &mut found)?;
        let witness = F::from_u32(self.plan.download(found.view())?[0]);
        if self.check_witness(bits, witness) || self.plan.is_dry() {
            return Ok(witness);
        }
        let message = format!("no element of the field is a proof of work of {bits} bits here");
        Err(Error::new(ErrorKind::Unsupported, "prove", message))
    }
}

impl<F: Field> CanObserve<F> for Challenger<'_, F> {
    fn observe(&mut self, value: F) {
        self.sponge.absorb(value)
    }
}

impl<F: Field> CanObserve<&Cap<F>> for Challenger<'_, F> {
    fn observe(&mut self, cap: &Cap<F>) {
        self.observe_slice(cap.roots().as_flattened())
    }
}

impl<F: Field> CanSample<F> for Challenger<'_, F> {
    fn sample(&mut self) -> F {
        self.sponge.squeeze()
    }
}

impl<F: Field> CanSampleBits<usize> for Challenger<'_, F> {
    fn sample_bits(&mut self, bits: usize) -> usize {
        self.sponge.squeeze_bits(bits)
    }
}

impl<F: Field> GrindingChallenger for Challenger<'_, F> {
    type Witness = F;

    fn grind(&mut self, bits: usize) -> F {
        if bits == 0 || self.failure.get().is_some() {
            return F::ZERO;
        }
        self.try_grind(bits).unwrap_or_else(|error| {
            self.failure.get_or_init(|| error);
            F::ZERO
        })
    }
}
