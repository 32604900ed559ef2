//! Rewrites the round constants for `permutation.cuh`.
//!
//! The linear layers act on Montgomery words as they do on plain numbers, so this treats them alike.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use crate::field::{Field, Residue};
use crate::jit::{Twin, twin};
use crate::poseidon2::cpu::Rounds;
use crate::poseidon2::parameters::{Entry, MOST_HALF_FULL_ROUNDS, MOST_PARTIAL_ROUNDS, MOST_WIDTH};

/// Arrays of two are for the full rounds before the partial ones, then for those after.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Schedule {
    /// What a round adds to its S-boxes' last products, times 2^32, so that the external layer turns
    /// it into the next round's constants.
    addends: [[[i64; MOST_WIDTH]; MOST_HALF_FULL_ROUNDS]; 2],
    /// The first round's constants, less the errors of the rounds before, less p.
    entries: [[u32; MOST_WIDTH]; 2],
    /// The same for the partial rounds.
    partial: [u32; MOST_PARTIAL_ROUNDS],
    half_full_rounds: u32,
    partial_rounds: u32,
}

impl Schedule {
    pub const TWIN: Twin =
        twin!(Schedule { addends, entries, partial, half_full_rounds, partial_rounds });

    pub(in crate::poseidon2) fn new(field: &Field<u32>, rounds: &Rounds) -> Self {
        let (modulus, width) = (&field.modulus, rounds.instance.width);
        let signed = |constant: u32, error| constant.sub(error, modulus).wrapping_sub(modulus.p);
        let mut schedule = Self {
            half_full_rounds: (rounds.full[0].len() / width) as u32,
            partial_rounds: rounds.partial.len() as u32,
            ..Self::zeroed()
        };
        // By how much each of the kernel's words exceeds the true one.
        let mut errors = [[0; MOST_WIDTH]; 2];
        for (slot, &constant) in schedule.partial.iter_mut().zip(&rounds.partial) {
            *slot = signed(constant, std::mem::take(&mut errors[1][0]));
            let sum = errors[1].iter().fold(0, |sum, &error| field.add(sum, error));
            for (error, entry) in errors[1].iter_mut().zip(rounds.instance.diagonal()) {
                let shifted = field.add(*error, bias(entry, modulus.p));
                *error = field.add(sum, field.mul(shifted, entry.value(field)));
            }
        }
        for (half, constants) in rounds.full.iter().enumerate() {
            let (first, later) = constants.split_at(width);
            for (i, &constant) in first.iter().enumerate() {
                schedule.entries[half][i] = signed(constant, errors[half][i]);
            }
            for (addends, round) in schedule.addends[half].iter_mut().zip(later.chunks(width)) {
                let words = undo_external_layer(field, round);
                addends.iter_mut().zip(words).for_each(|(to, x)| *to = modulus.encode(x).into());
            }
        }
        schedule
    }
}

/// What the kernel adds to a word before it multiplies it by `entry`.
fn bias(entry: Entry, p: u32) -> u32 {
    match entry {
        Entry::Integer(_) => 0,
        Entry::Fraction(k @ 1..) => p + 1 - (1 << k),
        Entry::Fraction(_) => 1,
    }
}

/// The vector that the external layer turns into `words`.
fn undo_external_layer(field: &Field<u32>, words: &[u32]) -> impl Iterator<Item = u32> {
    let p = field.modulus();
    let (blocks, _) = words.as_chunks::<4>();
    let over = move |x, divisor| field.mul(x, field.pow(divisor, u64::from(p) - 2));
    // The layer adds the sum of all blocks to each, so its output's sum is that many times more.
    let negated_sums: [u32; 4] = from_fn(|i| {
        let sum = blocks.iter().fold(0, |sum, block| field.add(sum, block[i]));
        over(sum, p - 1 - blocks.len() as u32)
    });
    // The inverse of the circulant (2, 3, 1, 1).
    let inverse = [p - 4, 3, p - 11, 17].map(|numerator| over(numerator, 35));
    (0..words.len()).map(move |i| {
        (0..4).fold(0, |sum, j| {
            let at = (i + j) % 4;
            field.add(sum, field.mul(inverse[j], field.add(blocks[i / 4][at], negated_sums[at])))
        })
    })
}
