//! Batches of permutations, and grinding.

use cudalane::Device;
use testkit::{Outcome, Rng, Suite, ensure};

use crate::reference::{Reference, fields};

pub fn add(suite: &mut Suite) {
    suite.on_devices("permutations_with_any_rounds_and_alignment", permute);
    suite.on_devices("grinding_finds_the_least_witness", grind);
}

fn permute(device: &Device) -> Outcome {
    let (stream, rng) = (device.stream()?, &mut Rng::with_seed(1));
    let cases = [(4, 21, 131, 0), (1, 0, 9, 1), (3, 96, 17, 3), (2, 1, 1, 4), (4, 13, 0, 0)];
    for (field, width) in fields().into_iter().flat_map(|field| [(field, 16), (field, 24)]) {
        for (half_full, partial, count, offset) in cases {
            let reference = Reference::with_rounds(rng, field, width, half_full, partial);
            let (ours, range) = (reference.ours()?, offset..offset + count * width);
            let mut input = reference.draw(rng, range.end + 5);
            input[range.clone()].iter_mut().take(width).for_each(|x| *x = field.modulus() - 1);
            let mut expected = input.clone();
            for state in expected[range.clone()].chunks_mut(width) {
                state.copy_from_slice(&reference.permute(state));
            }
            let mut states = stream.upload(&input)?;
            ours.permute(&stream, states.slice_mut(range.clone())?)?;
            ensure!(stream.download(&states)? == expected, "{ours:?} differs");
            ours.permute_on_host(&mut input[range])?;
            ensure!(input == expected, "{ours:?} differs on the host");
        }
    }
    Ok(())
}

fn grind(device: &Device) -> Outcome {
    let (stream, rng) = (device.stream()?, &mut Rng::with_seed(2));
    for (field, width) in fields().into_iter().flat_map(|field| [(field, 16), (field, 24)]) {
        let reference = Reference::new(rng, field, width);
        let ours = reference.ours()?;
        // The last is past the first step of a GPU's search.
        let most_bits = if device.ordinal().is_some() { 18 } else { 12 };
        for (input, output, bits) in
            [(0, 7, 0), (3, 3, 1), (width - 1, 0, 7), (5, width - 1, most_bits)]
        {
            let (state, mut witness) = (reference.draw(rng, width), stream.zeros(1)?);
            ours.grind(&stream, &stream.upload(&state)?, input, output, bits, &mut witness)?;
            let witness = stream.download(&witness)?[0];
            ensure!(witness < 1 << (bits + 5), "{ours:?} gave {witness} for {bits} bits");

            let mut states = state.repeat(witness as usize + 1);
            for (state, candidate) in states.chunks_mut(width).zip(0..) {
                state[input] = reference.encode(candidate);
            }
            let mut states = stream.upload(&states)?;
            ours.permute(&stream, &mut states)?;
            let passes = |state: &[u32]| reference.decode(state[output]).is_multiple_of(1 << bits);
            let least = stream.download(&states)?.chunks(width).position(passes);
            ensure!(least == Some(witness as usize), "{ours:?} gave {witness}, not {least:?}");
        }
    }
    Ok(())
}
