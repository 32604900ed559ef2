//! Which of Plonky3's hashes the device has, and their translation to `cudalane-ops`.

use std::fmt::Debug;

use cudalane::{Error, ErrorKind, Result};
use cudalane_ops::merkle::{DIGEST_LEN, Merkle};
use cudalane_ops::poseidon2::Poseidon2;
use p3_baby_bear::{BabyBear, Poseidon2BabyBear};
use p3_field::PackedValue;
use p3_koala_bear::{KoalaBear, Poseidon2KoalaBear};
use p3_merkle_tree::{MerkleCap, MerkleTreeMmcs, PrunedMerklePaths};
use p3_symmetric::{PaddingFreeSponge, TruncatedPermutation};

use crate::field::Field;
use crate::printed::Printed;

pub(crate) type Digest<F> = [F; DIGEST_LEN];

/// Keeps the traits below to this crate's implementations.
pub trait Sealed {}

/// Plonky3's Poseidon2 of width 16 or 24 over `F`, with any constants for up to 8 full rounds and
/// 96 partial ones.
#[diagnostic::on_unimplemented(
    message = "cudalane-plonky3 takes Poseidon2 of width 16 or 24 over `{F}`, not `{Self}`"
)]
pub trait Permutation<F>: Debug + Sealed {}

macro_rules! permutations {
    ($($field:ty: $permutation:ty),+) => {$(
        impl Sealed for $permutation {}
        impl Permutation<$field> for $permutation {}
    )+};
}
permutations!(
    BabyBear: Poseidon2BabyBear<16>,
    BabyBear: Poseidon2BabyBear<24>,
    KoalaBear: Poseidon2KoalaBear<16>,
    KoalaBear: Poseidon2KoalaBear<24>
);

/// A commitment scheme whose trees the device can build.
///
/// That is a binary `MerkleTreeMmcs` with digests of 8 elements, whose `PaddingFreeSponge` and
/// `TruncatedPermutation` are over a [`Permutation`]. The sponge's rate is its width less 8.
#[diagnostic::on_unimplemented(
    message = "cudalane-plonky3 takes binary Poseidon2 trees with digests of 8 elements, not `{Self}`"
)]
pub trait Hashing<F: Field>:
    p3_commit::Mmcs<
        F,
        Commitment = MerkleCap<F, Digest<F>>,
        Proof = Vec<Digest<F>>,
        MultiProof = PrunedMerklePaths<F, DIGEST_LEN>,
    > + Debug
    + Sealed
{
    /// The same trees, from a scheme's `Debug` text.
    #[doc(hidden)]
    fn merkle(printed: Printed<'_>) -> Result<Merkle>;
}

type Stock<P, H, C, const WIDTH: usize, const RATE: usize, const C_WIDTH: usize> = MerkleTreeMmcs<
    P,
    P,
    PaddingFreeSponge<H, WIDTH, RATE, DIGEST_LEN>,
    TruncatedPermutation<C, 2, DIGEST_LEN, C_WIDTH>,
    2,
    DIGEST_LEN,
>;

impl<P, H, C, const WIDTH: usize, const RATE: usize, const C_WIDTH: usize> Sealed
    for Stock<P, H, C, WIDTH, RATE, C_WIDTH>
{
}

impl<F, P, H, C, const WIDTH: usize, const RATE: usize, const C_WIDTH: usize> Hashing<F>
    for Stock<P, H, C, WIDTH, RATE, C_WIDTH>
where
    F: Field,
    P: PackedValue<Value = F> + Debug,
    H: Permutation<F>,
    C: Permutation<F>,
    Self: p3_commit::Mmcs<
            F,
            Commitment = MerkleCap<F, Digest<F>>,
            Proof = Vec<Digest<F>>,
            MultiProof = PrunedMerklePaths<F, DIGEST_LEN>,
        >,
{
    fn merkle(printed: Printed<'_>) -> Result<Merkle> {
        if RATE + DIGEST_LEN != WIDTH {
            let needed = WIDTH - DIGEST_LEN;
            let message = format!("a sponge of width {WIDTH} needs a rate of {needed}, not {RATE}");
            return Err(Error::new(ErrorKind::Unsupported, "plonky3", message));
        }
        let leaves = poseidon2::<F>(printed.field("hash")?, WIDTH, "sponge")?;
        let compression = poseidon2::<F>(printed.field("compress")?, C_WIDTH, "compression")?;
        Ok(Merkle::new(&leaves, &compression)?.with_cap_height(printed.number("cap_height")?))
    }
}

/// The first [`Permutation`] in `printed`, which is that of the configuration's `part`.
pub(crate) fn poseidon2<F: Field>(
    printed: Printed<'_>,
    width: usize,
    part: &str,
) -> Result<Poseidon2> {
    let constants = printed.round_constants()?;
    let default = Poseidon2::new(&F::on_device(), width)?;
    let custom =
        default.with_round_constants(&constants.initial, &constants.internal, &constants.terminal);
    custom.map_err(|cause| {
        let message = format!("the {part}'s permutation is not supported: {cause}");
        Error::new(ErrorKind::Unsupported, "plonky3", message)
    })
}

/// Keeps the siblings that a verifier cannot compute from the leaves at `indices`, layer by layer
/// and from left to right. `paths` has each index's whole path.
pub(crate) fn prune<F: Field>(
    indices: &[usize],
    paths: &[impl AsRef<[Digest<F>]>],
) -> PrunedMerklePaths<F, DIGEST_LEN> {
    let mut nodes: Vec<_> = indices.iter().copied().zip(paths.iter().map(AsRef::as_ref)).collect();
    nodes.sort_unstable_by_key(|&(index, _)| index);
    let mut sibling_hashes = Vec::new();
    for layer in 0..nodes.first().map_or(0, |(_, path)| path.len()) {
        nodes.dedup_by_key(|(index, _)| *index >> layer);
        for family in nodes.chunk_by(|(a, _), (b, _)| a >> layer >> 1 == b >> layer >> 1) {
            if let [(_, path)] = family {
                sibling_hashes.push(path[layer]);
            }
        }
    }
    PrunedMerklePaths { sibling_hashes }
}
