//! Operands whose magnitudes span too much for f16.

use std::fmt;

use cudalane_ops::Float;
use cudalane_ops::probe::ViaF32;
use fastrand::Rng;
use rayon::prelude::*;

use crate::bench::samples::Values;

/// What A and B hold, where G is Gaussian.
#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    Gaussian,
    /// exp(−(i − j)² / 2000).
    KernelMatrix,
    /// I + 1e-9·G.
    NearIdentity,
    /// exp(4·G).
    LogNormal,
    /// Column k of A is G·2^e(k) and row k of B is G·2^−e(k), with e uniform from −20 to 20.
    ScaledK,
    /// A has rows of softmax(8·G), and B is G.
    Softmax,
}

impl Data {
    pub const WIDE: [Self; 5] =
        [Self::KernelMatrix, Self::NearIdentity, Self::LogNormal, Self::ScaledK, Self::Softmax];

    /// A and B as squares of this `side`, unless they are the `gaussian` values as they are.
    pub fn matrices<T: Float>(self, side: usize, gaussian: &[Values<T>; 2]) -> Option<[Vec<T>; 2]> {
        if self == Self::Gaussian {
            return None;
        }
        let mut rng = Rng::with_seed(3);
        let exponents: Vec<_> = (0..side).map(|_| rng.i32(-20..=20)).collect();
        let element = |which: usize, index: usize| {
            let (i, j) = (index / side, index % side);
            let (g, distance) = (|which: usize| gaussian[which].at(index), i as f64 - j as f64);
            match (self, which) {
                (Self::KernelMatrix, _) => (-distance * distance / 2000.0).exp(),
                (Self::NearIdentity, _) => f64::from(i == j) + 1e-9 * g(0),
                (Self::LogNormal, _) => (4.0 * g(which)).exp(),
                (Self::ScaledK, 0) => g(0) * 2f64.powi(exponents[j]),
                (Self::ScaledK, _) => g(1) * 2f64.powi(-exponents[i]),
                (Self::Softmax, 0) => (8.0 * g(0)).exp(),
                (Self::Softmax | Self::Gaussian, _) => g(which),
            }
        };
        let mut both = [0, 1].map(|which| -> Vec<f32> {
            (0..side * side).into_par_iter().map(|index| element(which, index) as f32).collect()
        });
        if self == Self::Softmax {
            both[0].par_chunks_mut(side).for_each(|row| {
                let sum: f32 = row.iter().sum();
                row.iter_mut().for_each(|value| *value /= sum);
            });
        }
        Some(both.map(|matrix| matrix.into_par_iter().map(T::narrow).collect()))
    }
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Gaussian => "Gaussian",
            Self::KernelMatrix => "kernel matrix",
            Self::NearIdentity => "near identity",
            Self::LogNormal => "log-normal",
            Self::ScaledK => "scaled k",
            Self::Softmax => "softmax",
        })
    }
}
