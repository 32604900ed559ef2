//! One limb of a negacyclic transform: its constants, and its CPU body.
//!
//! The transform is the cyclic one on the coset of ψ, with ω = ψ². One that stops at residues of d
//! coefficients is d shorter ones, interleaved.

use cudalane::Result;

use super::cpu::Transform;
use super::ring::Word;
use super::task::Task;
use super::twiddles::{Roots, Shifts};
use crate::field::{Modulus, Pointwise, vectorised};

/// Arrays of two go forward, then inverse.
pub(super) struct Limb<E: Word> {
    pub(super) modulus: Modulus<E>,
    /// ψ, in Montgomery form.
    pub(super) root: E,
    pub(super) roots: [Roots<E>; 2],
    pub(super) shifts: [Shifts<E>; 2],
}

impl<E: Word> Limb<E> {
    /// `root` has the order 2^(`stages` + 1), and is in Montgomery form.
    pub(super) fn new(modulus: Modulus<E>, root: E, stages: u32) -> Result<Self> {
        let omega = modulus.product(root, root);
        let roots = |omega| Roots::new(&modulus, omega, stages);
        Ok(Self {
            modulus,
            root,
            roots: [roots(omega)?, roots(modulus.inverse(omega))?],
            shifts: [Shifts::forward, Shifts::inverse].map(|make| make(&modulus, root, stages)),
        })
    }

    /// Does one member of `task`.
    pub(super) fn transform(&self, task: &Task, input: Option<&[E]>, output: &mut [E]) {
        let task = Task {
            log_len: task.stages(),
            batch: 1 << task.log_residue,
            interleaved: task.log_residue > 0,
            inverse: task.inverse,
            ..Task::ONE
        };
        let direction = usize::from(task.inverse);
        let (roots, shifts) = (&self.roots[direction], &self.shifts[direction]);
        Transform { task, modulus: &self.modulus, roots, shifts }.run(input, output);
    }

    /// Combines `b` into `a`. Each is the whole limb.
    pub(super) fn pointwise(&self, operation: Pointwise, log_residue: u32, a: &mut [E], b: &[E]) {
        let modulus = &{ self.modulus };
        vectorised(
            #[inline(always)]
            || {
                let pairs = a.iter_mut().zip(b);
                match (operation, log_residue) {
                    (Pointwise::Add, _) => pairs.for_each(|(a, &b)| *a = a.add(b, modulus)),
                    (Pointwise::Sub, _) => pairs.for_each(|(a, &b)| *a = a.sub(b, modulus)),
                    (_, 0) => pairs.for_each(|(a, &b)| *a = modulus.product(*a, modulus.encode(b))),
                    (_, 1) => self.multiply_residues::<2>(a, b),
                    (_, 2) => self.multiply_residues::<4>(a, b),
                    _ => self.multiply_residues::<8>(a, b),
                }
            },
        );
    }

    fn multiply_residues<const LEN: usize>(&self, a: &mut [E], b: &[E]) {
        let modulus = &self.modulus;
        for (i, (a, b)) in a.as_chunks_mut::<LEN>().0.iter_mut().zip(b.as_chunks().0).enumerate() {
            // The last stage's block has left residues modulo X^LEN − w and X^LEN + w.
            let w = self.roots[0].times(self.root, i / 2, modulus);
            let gamma = if i % 2 == 0 { w } else { E::small(0).sub(w, modulus) };
            *a = modulus.binomial_product(*a, b.map(|x| modulus.encode(x)), gamma);
        }
    }
}
