//! Plonky3's own configurations, with random round constants.

use p3_baby_bear::{BabyBear, Poseidon2BabyBear};
use p3_challenger::DuplexChallenger;
use p3_commit::ExtensionMmcs;
use p3_dft::Radix2Dit;
use p3_field::Field;
use p3_field::extension::BinomialExtensionField;
use p3_fri::{FriParameters, TwoAdicFriPcs};
use p3_koala_bear::{KoalaBear, Poseidon2KoalaBear};
use p3_merkle_tree::MerkleTreeMmcs;
use p3_symmetric::{PaddingFreeSponge, TruncatedPermutation};
use p3_uni_stark::StarkConfig;
use rand::SeedableRng;
use rand::rngs::SmallRng;

#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    pub log_blowup: usize,
    pub log_final_poly_len: usize,
    pub max_log_arity: usize,
    pub queries: usize,
    /// For the inputs' trees, and for FRI's.
    pub cap_heights: [usize; 2],
    /// Before ζ, before the openings are batched, in each round, and before the queries.
    pub grinding: [usize; 4],
}

pub const PLAIN: Parameters = Parameters {
    log_blowup: 1,
    log_final_poly_len: 0,
    max_log_arity: 1,
    queries: 7,
    cap_heights: [0, 0],
    grinding: [0; 4],
};

type Challenge<F> = BinomialExtensionField<F, 4>;
type Trees<F, Hash, Narrow> = MerkleTreeMmcs<
    <F as Field>::Packing,
    <F as Field>::Packing,
    Hash,
    TruncatedPermutation<Narrow, 2, 8, 16>,
    2,
    8,
>;
type Config<F, Dft, M, Challenger> = StarkConfig<
    TwoAdicFriPcs<F, Dft, M, ExtensionMmcs<F, Challenge<F>, M>>,
    Challenge<F>,
    Challenger,
>;

type BabyTrees<const RATE: usize> =
    Trees<BabyBear, PaddingFreeSponge<Poseidon2BabyBear<24>, 24, RATE, 8>, Poseidon2BabyBear<16>>;
pub type Baby<Dft = Radix2Dit<BabyBear>, M = BabyTrees<16>> =
    Config<BabyBear, Dft, M, DuplexChallenger<BabyBear, Poseidon2BabyBear<24>, 24, 16>>;

type KoalaTrees =
    Trees<KoalaBear, PaddingFreeSponge<Poseidon2KoalaBear<16>, 16, 8, 8>, Poseidon2KoalaBear<16>>;
pub type Koala = Config<
    KoalaBear,
    Radix2Dit<KoalaBear>,
    KoalaTrees,
    DuplexChallenger<KoalaBear, Poseidon2KoalaBear<16>, 16, 8>,
>;

impl Parameters {
    fn config<F: Clone, Dft: Clone, M: Clone, C: Clone>(
        self,
        dft: Dft,
        [inputs, fri]: [M; 2],
        challenger: C,
    ) -> Config<F, Dft, M, C> {
        let [ood, batch, commit, query] = self.grinding;
        let fri = FriParameters {
            log_blowup: self.log_blowup,
            log_final_poly_len: self.log_final_poly_len,
            max_log_arity: self.max_log_arity,
            num_queries: self.queries,
            batch_proof_of_work_bits: batch,
            commit_proof_of_work_bits: commit,
            query_proof_of_work_bits: query,
            mmcs: ExtensionMmcs::new(fri),
        };
        StarkConfig::new(TwoAdicFriPcs::new(dft, inputs, fri), challenger)
            .with_ood_proof_of_work_bits(ood)
    }

    pub fn baby(self) -> Baby {
        self.baby_with(Radix2Dit::default(), |trees| trees)
    }

    /// The same configuration, with another `dft` and with each of its trees changed by `wrap`.
    pub fn baby_with<Dft: Clone, M: Clone, const RATE: usize>(
        self,
        dft: Dft,
        wrap: impl Fn(BabyTrees<RATE>) -> M,
    ) -> Baby<Dft, M> {
        let rng = &mut SmallRng::seed_from_u64(1);
        let trees = self.cap_heights.map(|cap_height| {
            let hash = PaddingFreeSponge::new(Poseidon2BabyBear::new_from_rng_128(rng));
            let compress = TruncatedPermutation::new(Poseidon2BabyBear::new_from_rng_128(rng));
            wrap(MerkleTreeMmcs::new(hash, compress, cap_height))
        });
        self.config(dft, trees, DuplexChallenger::new(Poseidon2BabyBear::new_from_rng_128(rng)))
    }

    pub fn koala(self) -> Koala {
        let rng = &mut SmallRng::seed_from_u64(2);
        let mut permutation = || Poseidon2KoalaBear::new_from_rng_128(rng);
        let trees = self.cap_heights.map(|cap_height| {
            let hash = PaddingFreeSponge::new(permutation());
            MerkleTreeMmcs::new(hash, TruncatedPermutation::new(permutation()), cap_height)
        });
        self.config(Radix2Dit::default(), trees, DuplexChallenger::new(permutation()))
    }
}
