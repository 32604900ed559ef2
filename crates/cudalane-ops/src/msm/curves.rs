//! The four groups, and their constants.

use std::fmt::Debug;

use bytemuck::Pod;

use super::Scalar;
use super::cpu::{Bodies, Fp, Fp2, Prime};
use crate::field::{Field, Modulus};

/// A group of points on y² = x³ + b, whose order is a prime r. This trait is sealed.
pub trait Curve: Copy + Debug + Send + Sync + 'static + Described {
    /// The affine coordinates `[x, y]`, with the least significant limb first. In G2 each is
    /// `[c0, c1]`, for c0 + c1·u where u² = −1. All zeros is the point at infinity.
    type Point: Pod + Debug + Eq + Send + Sync;

    /// The standard generator, in plain form.
    const GENERATOR: Self::Point;

    /// The field of the scalars, whose modulus is r.
    fn scalar_field() -> Field<Scalar> {
        (Self::group().scalar_field)()
    }
}

pub trait Described {
    fn group() -> &'static Group;
}

/// A [`Curve`] as a value, so that the code behind the API is compiled once.
#[derive(Debug)]
pub struct Group {
    pub(super) name: &'static str,
    /// The `PRIME` and the `FIELD` of group.cuh.
    pub(super) in_cuda: [&'static str; 2],
    /// The coefficient b, in plain form.
    pub(super) b: &'static [u64],
    /// Whether the curve has points outside the group.
    pub(super) has_cofactor: bool,
    /// How many blocks of sum.cu fit on a multiprocessor. This sets a thread's registers.
    pub(super) resident_blocks: usize,
    pub(super) scalar_field: fn() -> Field<Scalar>,
    pub(super) cpu: Bodies,
}

impl Group {
    /// The limbs of an affine point.
    pub(super) fn limbs(&self) -> usize {
        2 * self.b.len()
    }
}

/// BN254's coordinates. primes.cuh has the same.
impl Prime for [u64; 4] {
    const MODULUS: Modulus<Self> = Modulus {
        p: [0x3c208c16d87cfd47, 0x97816a916871ca8d, 0xb85045b68181585d, 0x30644e72e131a029],
        negated_inverse: [0x87d20782e4866389, 0, 0, 0],
        r_squared: [0xf32cfc5b538afa89, 0xb5e71911d44501fb, 0x47ab1eff0a417ff6, 0x06d89f71cab8351f],
    };
}

/// BLS12-381's.
impl Prime for [u64; 6] {
    const MODULUS: Modulus<Self> = Modulus {
        p: [
            0xb9feffffffffaaab,
            0x1eabfffeb153ffff,
            0x6730d2a0f6b0f624,
            0x64774b84f38512bf,
            0x4b1ba7b6434bacd7,
            0x1a0111ea397fe69a,
        ],
        negated_inverse: [0x89f3fffcfffcfffd, 0, 0, 0, 0, 0],
        r_squared: [
            0xf4df1f341c341746,
            0x0a76e6a609d104f1,
            0x8de5476c4c95b6d5,
            0x67eb88a9939d83c0,
            0x9a793e85b519952d,
            0x11988fe592cae3aa,
        ],
    };
}

pub(super) static GROUPS: [Group; 4] = [
    Group {
        name: "BN254 G1",
        in_cuda: ["Bn254", "Fp"],
        b: &[3, 0, 0, 0],
        has_cofactor: false,
        resident_blocks: 4,
        scalar_field: Field::bn254,
        cpu: Bodies::of::<Fp<[u64; 4]>>(),
    },
    Group {
        name: "BN254 G2",
        in_cuda: ["Bn254", "Fp2"],
        // 3/(9 + u).
        b: [
            [0x3267e6dc24a138e5, 0xb5b4c5e559dbefa3, 0x81be18991be06ac3, 0x2b149d40ceb8aaae],
            [0xe4a2bd0685c315d2, 0xa74fa084e52d1852, 0xcd2cafadeed8fdf4, 0x009713b03af0fed4],
        ]
        .as_flattened(),
        has_cofactor: true,
        resident_blocks: 2,
        scalar_field: Field::bn254,
        cpu: Bodies::of::<Fp2<[u64; 4]>>(),
    },
    Group {
        name: "BLS12-381 G1",
        in_cuda: ["Bls12_381", "Fp"],
        b: &[4, 0, 0, 0, 0, 0],
        has_cofactor: true,
        resident_blocks: 3,
        scalar_field: Field::bls12_381,
        cpu: Bodies::of::<Fp<[u64; 6]>>(),
    },
    Group {
        name: "BLS12-381 G2",
        in_cuda: ["Bls12_381", "Fp2"],
        b: &[4, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0],
        has_cofactor: true,
        resident_blocks: 2,
        scalar_field: Field::bls12_381,
        cpu: Bodies::of::<Fp2<[u64; 6]>>(),
    },
];

macro_rules! curve {
    ($(#[$doc:meta])* $name:ident, $index:literal, $point:ty, $generator:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name;

        impl Described for $name {
            fn group() -> &'static Group {
                &GROUPS[$index]
            }
        }

        impl Curve for $name {
            type Point = $point;
            const GENERATOR: $point = $generator;
        }
    };
}

curve!(
    /// G1 of BN254, which Ethereum calls alt_bn128: y² = x³ + 3.
    Bn254G1, 0, [[u64; 4]; 2], [[1, 0, 0, 0], [2, 0, 0, 0]]
);
curve!(
    /// G2 of BN254: y² = x³ + 3/(9 + u).
    Bn254G2, 1, [[[u64; 4]; 2]; 2], [[[0x46debd5cd992f6ed, 0x674322d4f75edadd, 0x426a00665e5c4479, 0x1800deef121f1e76], [0x97e485b7aef312c2, 0xf1aa493335a9e712, 0x7260bfb731fb5d25, 0x198e9393920d483a]], [[0x4ce6cc0166fa7daa, 0xe3d1e7690c43d37b, 0x4aab71808dcb408f, 0x12c85ea5db8c6deb], [0x55acdadcd122975b, 0xbc4b313370b38ef3, 0xec9e99ad690c3395, 0x090689d0585ff075]]]
);
curve!(
    /// G1 of BLS12-381: y² = x³ + 4.
    Bls12_381G1, 2, [[u64; 6]; 2], [[0xfb3af00adb22c6bb, 0x6c55e83ff97a1aef, 0xa14e3a3f171bac58, 0xc3688c4f9774b905, 0x2695638c4fa9ac0f, 0x17f1d3a73197d794], [0x0caa232946c5e7e1, 0xd03cc744a2888ae4, 0x00db18cb2c04b3ed, 0xfcf5e095d5d00af6, 0xa09e30ed741d8ae4, 0x08b3f481e3aaa0f1]]
);
curve!(
    /// G2 of BLS12-381: y² = x³ + 4(1 + u).
    Bls12_381G2, 3, [[[u64; 6]; 2]; 2], [[[0xd48056c8c121bdb8, 0x0bac0326a805bbef, 0xb4510b647ae3d177, 0xc6e47ad4fa403b02, 0x260805272dc51051, 0x024aa2b2f08f0a91], [0xe5ac7d055d042b7e, 0x334cf11213945d57, 0xb5da61bbdc7f5049, 0x596bd0d09920b61a, 0x7dacd3a088274f65, 0x13e02b6052719f60]], [[0xe193548608b82801, 0x923ac9cc3baca289, 0x6d429a695160d12c, 0xadfd9baa8cbdd3a7, 0x8cc9cdc6da2e351a, 0x0ce5d527727d6e11], [0xaaa9075ff05f79be, 0x3f370d275cec1da1, 0x267492ab572e99ab, 0xcb3e287e85a763af, 0x32acd2b02bc28b99, 0x0606c4a02ea734cc]]]
);
