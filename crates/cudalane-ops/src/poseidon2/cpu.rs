//! The permutation on the host, for several states at once so that the compiler can use vectors.

use std::array::from_fn;

use rayon::prelude::*;

use super::parameters::{Instance, MOST_WIDTH};
use crate::field::{Modulus, Residue, vectorised};

/// The states that share a vector.
pub(crate) const LANES: usize = 8;

/// `N` states, word by word. Words past the width are unused.
pub(crate) type States<const N: usize = LANES> = [[u32; N]; MOST_WIDTH];

/// One permutation's constants, in Montgomery form.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Rounds {
    pub instance: &'static Instance,
    pub(super) modulus: Modulus<u32>,
    pub(super) diagonal: Vec<u32>,
    /// Before the partial rounds, and after them.
    pub(super) full: [Vec<u32>; 2],
    pub(super) partial: Vec<u32>,
}

/// Arithmetic in each of `N` lanes.
#[derive(Clone, Copy)]
struct Lanes<const N: usize>(Modulus<u32>);

impl<const N: usize> Lanes<N> {
    #[inline(always)]
    fn add(self, mut a: [u32; N], b: [u32; N]) -> [u32; N] {
        for lane in 0..N {
            a[lane] = a[lane].add(b[lane], &self.0);
        }
        a
    }

    #[inline(always)]
    fn mul(self, mut a: [u32; N], b: [u32; N]) -> [u32; N] {
        for lane in 0..N {
            a[lane] = self.0.product(a[lane], b[lane]);
        }
        a
    }

    #[inline(always)]
    fn s_box(self, x: [u32; N], constant: u32, degree: u32) -> [u32; N] {
        let x = self.add(x, [constant; N]);
        let square = self.mul(x, x);
        let cube = self.mul(square, x);
        if degree == 3 { cube } else { self.mul(cube, self.mul(square, square)) }
    }

    #[inline(always)]
    fn external_layer(self, words: &mut [[u32; N]]) {
        let mut sums = [[0; N]; 4];
        for four in words.as_chunks_mut::<4>().0 {
            let x = *four;
            let all = self.add(self.add(x[0], x[1]), self.add(x[2], x[3]));
            for i in 0..4 {
                let next = x[(i + 1) % 4];
                four[i] = self.add(self.add(all, x[i]), self.add(next, next));
                sums[i] = self.add(sums[i], four[i]);
            }
        }
        for (i, word) in words.iter_mut().enumerate() {
            *word = self.add(*word, sums[i % 4]);
        }
    }
}

impl Rounds {
    pub fn permute<const N: usize>(&self, states: &mut States<N>) {
        vectorised(
            #[inline(always)]
            || {
                let (lanes, words) = (Lanes(self.modulus), &mut states[..self.instance.width]);
                lanes.external_layer(words);
                self.full_rounds(words, &self.full[0]);
                self.partial_rounds(words);
                self.full_rounds(words, &self.full[1]);
            },
        );
    }

    #[inline(always)]
    fn full_rounds<const N: usize>(&self, words: &mut [[u32; N]], constants: &[u32]) {
        let lanes = Lanes(self.modulus);
        for round in constants.chunks_exact(words.len()) {
            for (word, &constant) in words.iter_mut().zip(round) {
                *word = lanes.s_box(*word, constant, self.instance.degree);
            }
            lanes.external_layer(words);
        }
    }

    #[inline(always)]
    fn partial_rounds<const N: usize>(&self, words: &mut [[u32; N]]) {
        let lanes = Lanes(self.modulus);
        for &constant in &self.partial {
            words[0] = lanes.s_box(words[0], constant, self.instance.degree);
            let mut sum = [0; N];
            for &word in words.iter().rev() {
                sum = lanes.add(sum, word);
            }
            for (word, &entry) in words.iter_mut().zip(&self.diagonal) {
                *word = lanes.add(sum, lanes.mul(*word, [entry; N]));
            }
        }
    }

    /// Permutes at most `N` whole states that follow each other.
    pub(super) fn permute_few<const N: usize>(&self, data: &mut [u32]) {
        let (width, mut states) = (self.instance.width, [[0; N]; MOST_WIDTH]);
        for (lane, state) in data.chunks_exact(width).enumerate() {
            states.iter_mut().zip(state).for_each(|(words, &word)| words[lane] = word);
        }
        self.permute(&mut states);
        for (lane, state) in data.chunks_exact_mut(width).enumerate() {
            states.iter().zip(state).for_each(|(words, word)| *word = words[lane]);
        }
    }

    pub(super) fn permute_all(&self, data: &mut [u32]) {
        let groups = data.par_chunks_mut(LANES * self.instance.width);
        groups.for_each(|group| self.permute_few::<LANES>(group));
    }

    /// The least witness, or `u32::MAX`.
    pub(super) fn grind(&self, state: &[u32], input: usize, output: usize, mask: u32) -> u32 {
        let Modulus { p, .. } = self.modulus;
        let search = |group: u32| {
            let candidates: [u32; LANES] = from_fn(|lane| group * LANES as u32 + lane as u32);
            let mut states = from_fn(|i| [state.get(i).copied().unwrap_or(0); LANES]);
            states[input] = candidates.map(|candidate| self.modulus.encode(candidate));
            self.permute(&mut states);
            let mut tried = candidates.into_iter().zip(states[output]);
            tried.find(|&(candidate, word)| candidate < p && self.modulus.decode(word) & mask == 0)
        };
        let groups = (0..p.div_ceil(LANES as u32)).into_par_iter().by_exponential_blocks();
        groups.find_map_first(search).map_or(u32::MAX, |(witness, _)| witness)
    }
}
