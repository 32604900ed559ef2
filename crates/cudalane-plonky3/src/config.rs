//! The configurations that can be proved, and what the prover takes from one.

use std::fmt::Debug;

use cudalane::{Error, ErrorKind, Result};
use cudalane_ops::merkle::Merkle;
use cudalane_ops::poseidon2::Poseidon2;
use p3_challenger::DuplexChallenger;
use p3_commit::ExtensionMmcs;
use p3_fri::{BatchMultiOpening, CommitPhaseMultiStep, FriParameters, FriProof, TwoAdicFriPcs};
use p3_symmetric::CryptographicPermutation;
use p3_uni_stark::{Commitments, PreprocessedVerifierKey, Proof, StarkGenericConfig};

use crate::field::Field;
use crate::hashing::{Hashing, Permutation, poseidon2};
use crate::printed::{Printed, print_from};
use crate::prover::challenger::Sponge;
use crate::prover::{Cap, Challenge, Pieces};

/// A witness is a field element, so no more of a challenge's bits can be ground to zero.
const MOST_GRINDING_BITS: usize = 30;
const MOST_QUERIES: usize = 1 << 16;

/// A Plonky3 configuration that [`prove`](crate::prove) takes. It is implemented for every
/// [`StarkGenericConfig`] that is made of these:
///
/// | Part | Is |
/// |---|---|
/// | Field | BabyBear or KoalaBear, with challenges in its quartic extension |
/// | `Pcs` | `TwoAdicFriPcs`, with any `Dft` that is `Debug`, and an `ExtensionMmcs` for FRI |
/// | `Mmcs` | a binary `MerkleTreeMmcs` of `PaddingFreeSponge` and `TruncatedPermutation`, with digests of 8 elements |
/// | `Challenger` | `DuplexChallenger` |
/// | Each permutation | Poseidon2 of width 16 or 24, with any constants for up to 8 full rounds and 96 partial ones |
#[diagnostic::on_unimplemented(
    message = "cudalane-plonky3 cannot prove with this configuration",
    note = "it needs BabyBear or KoalaBear with the quartic extension, `TwoAdicFriPcs`, Poseidon2 \
            Merkle trees, a Poseidon2 `DuplexChallenger` and a `Dft` that is `Debug`; there is no \
            zero knowledge"
)]
pub trait Config: StarkGenericConfig {
    /// The trace's field.
    type Field: Field;

    // These seal the trait, because no other crate can name their types.
    #[doc(hidden)]
    fn settings(&self) -> Result<Settings<Self::Field>>;
    #[doc(hidden)]
    fn proof(pieces: Pieces<Self::Field>) -> Proof<Self>;
    #[doc(hidden)]
    fn key(
        width: usize,
        degree_bits: usize,
        cap: Cap<Self::Field>,
    ) -> PreprocessedVerifierKey<Self>;
}

/// What a configuration says, with none of its types but the field.
#[allow(missing_debug_implementations)]
pub struct Settings<F> {
    pub(crate) merkle: Merkle,
    pub(crate) fri: FriParameters<Merkle>,
    pub(crate) ood_proof_of_work_bits: usize,
    /// The challenger as each proof starts with it, and its permutation.
    pub(crate) sponge: Box<dyn Sponge<F>>,
    pub(crate) permutation: Poseidon2,
}

impl<SC, F, Dft, M, FriM, P, const WIDTH: usize, const RATE: usize> Config for SC
where
    SC: StarkGenericConfig<
            Pcs = TwoAdicFriPcs<F, Dft, M, ExtensionMmcs<F, Challenge<F>, FriM>>,
            Challenge = Challenge<F>,
            Challenger = DuplexChallenger<F, P, WIDTH, RATE>,
        >,
    F: Field,
    Dft: p3_dft::TwoAdicSubgroupDft<F> + Debug,
    M: Hashing<F, Error: Sync>,
    FriM: Hashing<F>,
    P: Permutation<F> + Debug + Send + 'static,
    P: CryptographicPermutation<[F; WIDTH]> + CryptographicPermutation<[F::Packing; WIDTH]>,
{
    type Field = F;

    fn settings(&self) -> Result<Settings<F>> {
        let challenger = self.initialise_challenger();
        let pcs = print_from("mmcs", self.pcs());
        let (pcs, permutation) = (Printed(&pcs), format!("{:?}", challenger.permutation));
        let fri = pcs.field("fri")?;
        let settings = Settings {
            merkle: M::merkle(pcs.field("mmcs")?)?,
            fri: fri_parameters(fri, FriM::merkle(fri.field("mmcs")?)?)?,
            ood_proof_of_work_bits: self.ood_proof_of_work_bits(),
            permutation: poseidon2::<F>(Printed(&permutation), WIDTH, "challenger")?,
            sponge: Box::new(challenger),
        };
        settings.check().map(|()| settings)
    }

    fn proof(pieces: Pieces<F>) -> Proof<Self> {
        let Pieces { fri, .. } = pieces;
        let inputs = pieces.inputs.into_iter().map(|(opened_values, opening_proof)| {
            BatchMultiOpening { opened_values, opening_proof }
        });
        let rounds = fri.openings.into_iter().map(|(sibling_values, opening_proof)| {
            CommitPhaseMultiStep { sibling_values, opening_proof }
        });
        Proof {
            commitments: Commitments {
                trace: pieces.trace,
                quotient_chunks: pieces.quotient,
                random: None,
            },
            opened_values: pieces.opened_values,
            opening_proof: FriProof {
                batch_pow_witness: pieces.batch_witness,
                commit_phase_commits: fri.caps,
                commit_pow_witnesses: fri.witnesses,
                input_openings: inputs.collect(),
                commit_phase_openings: rounds.collect(),
                final_poly: fri.final_polynomial,
                query_pow_witness: fri.query_witness,
            },
            degree_bits: pieces.log_height,
            ood_pow_witness: pieces.ood_witness,
        }
    }

    fn key(width: usize, degree_bits: usize, commitment: Cap<F>) -> PreprocessedVerifierKey<Self> {
        PreprocessedVerifierKey { width, degree_bits, commitment }
    }
}

fn fri_parameters(printed: Printed, mmcs: Merkle) -> Result<FriParameters<Merkle>> {
    Ok(FriParameters {
        log_blowup: printed.number("log_blowup")?,
        log_final_poly_len: printed.number("log_final_poly_len")?,
        max_log_arity: printed.number("max_log_arity")?,
        num_queries: printed.number("num_queries")?,
        batch_proof_of_work_bits: printed.number("batch_proof_of_work_bits")?,
        commit_proof_of_work_bits: printed.number("commit_proof_of_work_bits")?,
        query_proof_of_work_bits: printed.number("query_proof_of_work_bits")?,
        mmcs,
    })
}

impl<F: Field> Settings<F> {
    fn check(&self) -> Result<()> {
        let (fri, grinding) = (&self.fri, 0..=MOST_GRINDING_BITS);
        let limits = [
            ("log_blowup", fri.log_blowup, 1..=F::TWO_ADICITY),
            ("log_final_poly_len", fri.log_final_poly_len, 0..=F::TWO_ADICITY),
            ("max_log_arity", fri.max_log_arity, 1..=usize::MAX),
            ("num_queries", fri.num_queries, 1..=MOST_QUERIES),
            ("batch_proof_of_work_bits", fri.batch_proof_of_work_bits, grinding.clone()),
            ("commit_proof_of_work_bits", fri.commit_proof_of_work_bits, grinding.clone()),
            ("query_proof_of_work_bits", fri.query_proof_of_work_bits, grinding.clone()),
            ("ood_proof_of_work_bits", self.ood_proof_of_work_bits, grinding),
        ];
        for (name, value, range) in limits {
            let limit = match range.into_inner() {
                (least, _) if value < least => format!("at least {least}"),
                (_, most) if value > most => format!("at most {most}"),
                _ => continue,
            };
            let message = format!("the configuration's `{name}` is {value}, but must be {limit}");
            return Err(Error::new(ErrorKind::Unsupported, "prove", message));
        }
        Ok(())
    }
}
