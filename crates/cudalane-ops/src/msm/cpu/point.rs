//! The group law on the host. group.cuh has the same formulas.

use super::coordinates::Coordinate;
use crate::field::Form;
use crate::field::limbs::bit_length;
use crate::msm::Scalar;

/// x and y. Zeros are the point at infinity.
pub(super) type Affine<F> = [F; 2];

pub(super) fn is_infinity<F: Coordinate>([x, y]: &Affine<F>) -> bool {
    x.is_zero() && y.is_zero()
}

/// The Montgomery form of a point in `form`.
pub(super) fn read<F: Coordinate>(point: Affine<F>, form: Form) -> Affine<F> {
    if form == Form::Plain { point.map(F::encode) } else { point }
}

/// Extended Jacobian (XYZZ) coordinates: (x/zz, y/zzz), where zz³ = zzz². At infinity zz is zero.
#[derive(Clone, Copy)]
pub(super) struct Point<F> {
    x: F,
    y: F,
    zz: F,
    zzz: F,
}

impl<F: Coordinate> Point<F> {
    pub fn infinity() -> Self {
        Self { x: F::zeroed(), y: F::zeroed(), zz: F::zeroed(), zzz: F::zeroed() }
    }

    pub fn is_infinity(&self) -> bool {
        self.zz.is_zero()
    }

    pub fn to_affine(self, form: Form) -> Affine<F> {
        let scale = (self.zz * self.zzz).inverse();
        let point = [self.x * scale * self.zzz, self.y * scale * self.zz];
        if form == Form::Plain { point.map(F::decode) } else { point }
    }

    pub fn double(&mut self) {
        let (u, xx) = (self.y + self.y, self.x.squared());
        let (v, m) = (u.squared(), xx + xx + xx);
        let (w, s) = (u * v, self.x * v);
        let x = m.squared() - s - s;
        *self = Self { x, y: m * (s - x) - w * self.y, zz: v * self.zz, zzz: w * self.zzz };
    }

    pub fn add(&mut self, other: &Self) {
        if self.is_infinity() {
            *self = *other;
        } else if !other.is_infinity() {
            let scaled = [other.x * self.zz, other.y * self.zzz];
            let Self { x, y, zz, zzz } = *self;
            *self =
                Self { x: x * other.zz, y: y * other.zzz, zz: zz * other.zz, zzz: zzz * other.zzz };
            self.add_scaled(scaled);
        }
    }

    pub fn add_affine(&mut self, point: Affine<F>) {
        let [x, y] = point;
        if is_infinity(&point) {
        } else if self.is_infinity() {
            let one = F::unit().encode();
            *self = Self { x, y, zz: one, zzz: one };
        } else {
            self.add_scaled([x * self.zz, y * self.zzz]);
        }
    }

    /// Adds a finite point that has the same zz and zzz as this one.
    fn add_scaled(&mut self, [x, y]: [F; 2]) {
        let (p, r) = (x - self.x, y - self.y);
        if p.is_zero() && r.is_zero() {
            return self.double();
        }
        // If only p is zero, the points are opposite, and zz becomes zero.
        let pp = p.squared();
        let (ppp, q) = (p * pp, self.x * pp);
        let x = r.squared() - ppp - q - q;
        *self = Self { x, y: r * (q - x) - self.y * ppp, zz: self.zz * pp, zzz: self.zzz * ppp };
    }

    pub fn times(base: Affine<F>, scalar: Scalar) -> Self {
        let mut sum = Self::infinity();
        for bit in (0..bit_length(scalar) as usize).rev() {
            sum.double();
            if scalar[bit / 64] >> (bit % 64) & 1 == 1 {
                sum.add_affine(base);
            }
        }
        sum
    }
}
