//! Converts the numbers in a file to the type that a command works in.

use anyhow::{Result, bail};
use clap::ValueEnum;
use cudalane::{Pod, bf16, f16};
use npyz::{DType, Endianness, TypeChar};

/// A number, exactly as a file holds it. Extended precision is rounded to a double.
#[derive(Clone, Copy)]
pub enum Number {
    Integer(i128),
    Real(f64),
}

/// A type that commands read and write.
pub trait Element: Pod + Into<Self::Stored> {
    /// What a file holds it as.
    type Stored: npyz::AutoSerialize;
    /// NumPy's name for it.
    const NAME: &str;
    const TAKES_REALS: bool;

    /// `None` if the type cannot hold `number`.
    fn convert(number: Number) -> Option<Self>;
}

/// The choices of a command's `--dtype`.
#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Dtype {
    #[default]
    #[value(alias = "f32")]
    Float32,
    #[value(alias = "f16")]
    Float16,
    /// NumPy has no such type, so the result is written as float32
    #[value(alias = "bf16")]
    Bfloat16,
}

macro_rules! reals {
    ($($type:ty: $name:literal, $stored:ty, $round:expr;)*) => {$(
        impl Element for $type {
            type Stored = $stored;
            const NAME: &str = $name;
            const TAKES_REALS: bool = true;

            fn convert(number: Number) -> Option<Self> {
                let (near, is_finite): (Self, _) = match number {
                    Number::Integer(integer) => ($round(f64::from(integer as f32)), true),
                    Number::Real(real) => ($round(real), real.is_finite()),
                };
                (near.is_finite() == is_finite).then_some(near)
            }
        }
    )*};
}
reals! {
    f32: "float32", f32, |real| real as f32;
    f16: "float16", f16, f16::from_f64;
    bf16: "bfloat16", f32, bf16::from_f64;
}

macro_rules! integers {
    ($($type:ty: $name:literal),*) => {$(
        impl Element for $type {
            type Stored = Self;
            const NAME: &str = $name;
            const TAKES_REALS: bool = false;

            fn convert(number: Number) -> Option<Self> {
                match number {
                    Number::Integer(integer) => integer.try_into().ok(),
                    Number::Real(_) => None,
                }
            }
        }
    )*};
}
integers!(u32: "uint32", u64: "uint64");

/// How a file stores each number.
#[derive(Clone, Copy)]
pub(super) struct Format {
    kind: TypeChar,
    pub size: usize,
    big_endian: bool,
}

impl Format {
    pub fn new(dtype: &DType) -> Result<Self> {
        let DType::Plain(plain) = dtype else { bail!("it holds records, not numbers") };
        let (kind, size) = (plain.type_char(), plain.size_field() as usize);
        match kind {
            TypeChar::Bool | TypeChar::Int | TypeChar::Uint | TypeChar::Float => {
                Ok(Self { kind, size, big_endian: plain.endianness() == Endianness::Big })
            }
            TypeChar::Complex => {
                bail!("it holds complex numbers ({plain}), and only real ones work")
            }
            _ => bail!("its type, {plain}, is not a real or integer type"),
        }
    }

    pub fn is_real(self) -> bool {
        self.kind == TypeChar::Float
    }

    /// Whether the file's bytes are already `T`s.
    pub fn is_exactly<T: Element>(self) -> bool {
        let native = self.big_endian == cfg!(target_endian = "big");
        let kind = if T::TAKES_REALS { TypeChar::Float } else { TypeChar::Uint };
        native && self.kind == kind && [size_of::<T>(), size_of::<T::Stored>()] == [self.size; 2]
    }

    pub fn decode(self, bytes: &[u8]) -> Number {
        let push = |bits: u128, &byte: &u8| bits << 8 | u128::from(byte);
        let bits = match self.big_endian {
            true => bytes.iter().fold(0, push),
            false => bytes.iter().rev().fold(0, push),
        };
        let unused = 128 - 8 * self.size;
        match (self.kind, self.size) {
            (TypeChar::Float, 2) => Number::Real(f16::from_bits(bits as u16).into()),
            (TypeChar::Float, 4) => Number::Real(f32::from_bits(bits as u32).into()),
            (TypeChar::Float, 8) => Number::Real(f64::from_bits(bits as u64)),
            (TypeChar::Float, _) => Number::Real(long_double(bits)),
            (TypeChar::Int, _) => Number::Integer((bits << unused) as i128 >> unused),
            (TypeChar::Bool, _) => Number::Integer((bits != 0).into()),
            _ => Number::Integer(bits as i128),
        }
    }
}

/// NumPy's `longdouble` is whatever this processor's C compiler means by it.
fn long_double(bits: u128) -> f64 {
    const BIAS: i32 = 16383;
    const SPECIAL: i32 = 0x7fff;
    // x87 keeps 64 bits of significand, with the leading one. IEEE's quad keeps 112, without it.
    let (top, significand) = if cfg!(target_arch = "x86_64") {
        ((bits >> 64) as u16, bits as u64)
    } else {
        ((bits >> 112) as u16, (bits >> 49) as u64 | 1 << 63)
    };
    let magnitude = match i32::from(top) & SPECIAL {
        SPECIAL if significand << 1 == 0 => f64::INFINITY,
        SPECIAL => f64::NAN,
        // What is finite stays so, even if a double cannot hold it.
        exponent => {
            (significand as f64 / 2f64.powi(63) * f64::from(exponent - BIAS).exp2()).min(f64::MAX)
        }
    };
    if top >> 15 == 1 { -magnitude } else { magnitude }
}
