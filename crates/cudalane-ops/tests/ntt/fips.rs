//! The transforms of ML-KEM (FIPS 203) and ML-DSA (FIPS 204), by the standards' algorithms.

use cudalane::Device;
use cudalane_ops::ntt::{Negacyclic, Ring};
use testkit::{Context, Outcome, Rng, Suite};

use crate::exact::{in_place, out_of_place};
use crate::negacyclic::schoolbook;

type Polynomial = [u64; 256];

#[derive(Clone, Copy)]
struct Standard {
    q: u64,
    zeta: u64,
    layers: u32,
    /// 2^−`layers`, as the standard prints it.
    scale: u64,
    /// Entries 1 to 3 of the table of zetas in its appendix.
    zetas: [u64; 3],
}

const ML_KEM: Standard =
    Standard { q: 3329, zeta: 17, layers: 7, scale: 3303, zetas: [1729, 2580, 3289] };
const ML_DSA: Standard = Standard {
    q: 8_380_417,
    zeta: 1753,
    layers: 8,
    scale: 8_347_681,
    zetas: [4_808_194, 3_765_607, 3_761_513],
};

pub fn add(suite: &mut Suite) {
    suite.on_devices("fips_203", |device| ML_KEM.check(device));
    suite.on_devices("fips_204", |device| ML_DSA.check(device));
}

impl Standard {
    fn power(&self, exponent: usize) -> u64 {
        (0..exponent).fold(1, |x, _| x * self.zeta % self.q)
    }

    /// BitRev₇ or BitRev₈.
    fn reversed(&self, i: usize) -> usize {
        usize::from((i as u8).reverse_bits() >> (8 - self.layers))
    }

    /// Each butterfly's two places and the number of its block, in the order of the NTT's loops.
    fn butterflies(&self) -> impl DoubleEndedIterator<Item = (usize, usize, usize)> {
        (0..self.layers).map(|layer| 128 >> layer).flat_map(|len: usize| {
            (0..256).filter(move |j| j & len == 0).map(move |j| (j, j + len, (256 + j) / (2 * len)))
        })
    }

    /// NTT.
    fn forward(&self, mut f: Polynomial) -> Polynomial {
        for (low, high, i) in self.butterflies() {
            let t = self.power(self.reversed(i)) * f[high] % self.q;
            (f[low], f[high]) = ((f[low] + t) % self.q, (f[low] + self.q - t) % self.q);
        }
        f
    }

    /// NTT⁻¹, whose counter runs down while its blocks run up.
    fn inverse(&self, mut f: Polynomial) -> Polynomial {
        for (low, high, i) in self.butterflies().rev() {
            let zeta = self.power(self.reversed((3 << i.ilog2()) - 1 - i));
            (f[low], f[high]) =
                ((f[low] + f[high]) % self.q, zeta * (f[high] + self.q - f[low]) % self.q);
        }
        f.map(|x| x * self.scale % self.q)
    }

    /// MultiplyNTTs with BaseCaseMultiply, or MultiplyNTT.
    fn multiply(&self, f: Polynomial, g: Polynomial) -> Polynomial {
        std::array::from_fn(|k| {
            let sum = match (self.layers, k % 2) {
                (8, _) => f[k] * g[k],
                (_, 0) => {
                    f[k] * g[k] + f[k + 1] * g[k + 1] * self.power(2 * self.reversed(k / 2) + 1)
                }
                _ => f[k - 1] * g[k] + f[k] * g[k - 1],
            };
            sum % self.q
        })
    }

    fn check(&self, device: &Device) -> Outcome {
        let (stream, mut rng) = (&device.stream()?, Rng::with_seed(self.q));
        assert_eq!([1, 2, 3].map(|i| self.power(self.reversed(i))), self.zetas);
        let ring = Ring::new(256, &[self.q as u32]).with_residue_len(256 >> self.layers);
        assert_eq!(Negacyclic::new(stream, &ring)?.roots(), [self.zeta as u32]);
        let plan = Negacyclic::new(stream, &ring.with_roots(&[self.zeta as u32]))?.with_batch(3);

        let mut draw = || -> Polynomial { std::array::from_fn(|_| rng.u64(..self.q)) };
        let (f, g) = ([draw(), draw(), [self.q - 1; 256]], draw());
        let (f_hat, g_hat) = (f.map(|f| self.forward(f)), self.forward(g));
        let h_hat = f_hat.map(|f_hat| self.multiply(f_hat, g_hat));
        let h = h_hat.map(|h_hat| self.inverse(h_hat));
        assert_eq!(h[0][..], schoolbook(&f[0], &g, self.q));

        let words =
            |x: &[Polynomial]| x.as_flattened().iter().map(|&x| x as u32).collect::<Vec<_>>();
        let g_hat = stream.upload(&words(&[g_hat]))?;
        let [f, f_hat, h_hat, h] = [f, f_hat, h_hat, h].map(|x| words(&x));
        in_place(stream, &f, &f_hat, |f| plan.forward_in_place(stream, f)).context("NTT")?;
        out_of_place(stream, &f_hat, &h_hat, |f, h| plan.mul(stream, f, &g_hat, h))
            .context("product")?;
        in_place(stream, &h_hat, &h, |h| plan.inverse_in_place(stream, h)).context("inverse")
    }
}
