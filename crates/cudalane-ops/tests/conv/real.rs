//! The element types that the suite runs in. Its data stay f32 on the host.

use cudalane::{Buffer, Result, Stream};
use cudalane_ops::{Float, bf16, f16};

pub trait Real: Float {
    /// What the names of its tests start with.
    const PREFIX: &str;
    const LARGEST: f32;
    /// Fills outputs beforehand, and surrounds every array. It is finite, because a kernel may
    /// answer a NaN by computing again.
    const POISON: f32 = (1u128 << 99) as f32;
    /// Its exponents span about this many times less than those of f32.
    const NARROWER: i32 = 1;

    fn of(value: f32) -> Self;

    fn value(self) -> f32;

    fn rounded(value: f32) -> f32 {
        Self::of(value).value()
    }

    fn all(values: &[f32]) -> Vec<Self> {
        values.iter().map(|&value| Self::of(value)).collect()
    }

    fn upload(stream: &Stream, values: &[f32]) -> Result<Buffer<Self>> {
        stream.upload(&Self::all(values))
    }

    fn download(stream: &Stream, buffer: &Buffer<Self>) -> Result<Vec<f32>> {
        Ok(stream.download(buffer)?.into_iter().map(Self::value).collect())
    }
}

impl Real for f32 {
    const PREFIX: &str = "";
    const LARGEST: f32 = f32::MAX;

    fn of(value: f32) -> Self {
        value
    }

    fn value(self) -> f32 {
        self
    }
}

impl Real for bf16 {
    const PREFIX: &str = "bf16::";
    const LARGEST: f32 = bf16::MAX.to_f32_const();

    fn of(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn value(self) -> f32 {
        self.into()
    }
}

impl Real for f16 {
    const PREFIX: &str = "f16::";
    const LARGEST: f32 = f16::MAX.to_f32_const();
    const POISON: f32 = 60_000.0;
    const NARROWER: i32 = 8;

    fn of(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn value(self) -> f32 {
        self.into()
    }
}
