//! The rings of lattice cryptography, and their checks.

use super::task::MAX_LIMBS;
use crate::field::{Element, Modulus, log_of, odd_prime, show};

/// The default root is found by a search of this many candidates.
const MAX_LOG_LEN: u32 = 24;
/// The product's kernels keep a residue in registers.
const MAX_RESIDUE_LEN: usize = 8;

/// How a coefficient of a [`Ring`] is stored: `u32`, for moduli of up to 31 bits, or `u64`.
///
/// This trait is sealed.
pub trait Word: Element<Twiddle = Self> + Ord {}

impl Word for u32 {}
impl Word for u64 {}

/// The polynomials modulo Xⁿ + 1, with coefficients modulo each of several primes.
///
/// A polynomial is held as one *limb* of n coefficients for each prime, as in a residue number
/// system (RNS). [`Negacyclic::new`](super::Negacyclic::new) checks the description.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "nothing happens until a plan is made and run"]
pub struct Ring<E: Word> {
    len: usize,
    moduli: Vec<E>,
    roots: Option<Vec<E>>,
    residue_len: usize,
}

/// A ring that has passed its checks.
pub(super) struct Checked<E> {
    pub(super) log_len: u32,
    pub(super) log_residue: u32,
    /// Each limb's modulus, and its root in Montgomery form.
    pub(super) limbs: Vec<(Modulus<E>, E)>,
}

impl<E: Word> Ring<E> {
    /// The ring of `len` coefficients. Each prime q takes its smallest root of unity of the order
    /// that the transform needs, which is 2·`len`, and which must divide q − 1.
    pub fn new(len: usize, moduli: &[E]) -> Self {
        Self { len, moduli: moduli.to_vec(), roots: None, residue_len: 1 }
    }

    /// This ring with a root ψ of your choice for each modulus, as plain integers.
    #[doc(alias = "psi", alias = "zeta")]
    pub fn with_roots(&self, roots: &[E]) -> Self {
        Self { roots: Some(roots.to_vec()), ..self.clone() }
    }

    /// This ring with a transform that stops at residues of `len` coefficients: 1, 2, 4 or 8.
    ///
    /// The roots then have the order 2n/`len`. ML-KEM stops at 2.
    #[doc(alias = "incomplete")]
    pub fn with_residue_len(&self, len: usize) -> Self {
        Self { residue_len: len, ..self.clone() }
    }

    pub(super) fn check(&self) -> Result<Checked<E>, String> {
        let Self { len, residue_len, .. } = *self;
        let (log_len, log_residue) =
            (log_of("length", len)?, log_of("residue length", residue_len)?);
        if log_len > MAX_LOG_LEN {
            return Err(format!("a length of 2^{log_len} is past the limit of 2^{MAX_LOG_LEN}"));
        }
        let most = len.min(MAX_RESIDUE_LEN);
        if residue_len > most {
            return Err(format!("a residue length of {residue_len} is past the limit of {most}"));
        }
        let count = self.moduli.len();
        if !(1..=MAX_LIMBS).contains(&count) {
            return Err(format!("a ring has 1 to {MAX_LIMBS} moduli, not {count}"));
        }
        if let Some(roots) = self.roots.as_ref().map(Vec::len).filter(|&roots| roots != count) {
            return Err(format!("there are {roots} roots for {count} moduli"));
        }
        let limb = |(i, &q)| {
            let root = self.roots.as_ref().map(|roots: &Vec<E>| roots[i]);
            check_limb(q, root, log_len - log_residue + 1).map_err(|why| format!("limb {i}: {why}"))
        };
        let limbs = self.moduli.iter().enumerate().map(limb).collect::<Result<_, _>>()?;
        Ok(Checked { log_len, log_residue, limbs })
    }
}

/// The modulus `q`, with a root of the order 2^`log_order` in Montgomery form.
fn check_limb<E: Word>(q: E, root: Option<E>, log_order: u32) -> Result<(Modulus<E>, E), String> {
    let (modulus, order, shown) = (odd_prime(q)?, 1u64 << log_order, show(q));
    let units = q.limb(0) - 1;
    if !units.is_multiple_of(order) {
        let most = 1u64 << units.trailing_zeros();
        return Err(format!(
            "the modulus {shown} is not 1 modulo {order}, so it has no root of unity of that order; \
             its largest power-of-two order is {most}"
        ));
    }
    // The order of x, if that is a power of two.
    let one = modulus.one();
    let order_of = |x| modulus.squares(x).take(64).position(|x| x == one).map(|bits| 1u64 << bits);
    let Some(root) = root else {
        // Every number that is not a square gives one root, whose odd powers are the others.
        let candidates =
            (2..=units).map(|g| modulus.power(modulus.encode(E::small(g)), units / order));
        let first = { candidates }.find(|&x| order_of(x) == Some(order)).unwrap_or(one);
        let step = modulus.product(first, first);
        let all =
            std::iter::successors(Some(modulus.decode(first)), |&x| Some(modulus.product(x, step)));
        return Ok((
            modulus,
            all.take(order as usize / 2).min().map_or(first, |x| modulus.encode(x)),
        ));
    };
    let (encoded, given) = (modulus.encode(root), show(root));
    match order_of(encoded) {
        _ if root >= q => Err(format!("the root {given} is not below the modulus {shown}")),
        Some(found) if found == order => Ok((modulus, encoded)),
        Some(found) => {
            Err(format!("the root {given} has the order {found} modulo {shown}, not {order}"))
        }
        None => Err(format!("the root {given} does not have the order {order} modulo {shown}")),
    }
}
