//! The functions and operators of the elementwise operations.

use crate::Activation;
use crate::rows::host;

/// A function of each element, for [`Unary`](crate::Unary) and [`Binary`](crate::Binary).
///
/// It has each [`Activation`], and those that the products do not fuse. A NaN stays a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Function {
    /// max(x, 0).
    Relu,
    /// x·(1 + erf(x / √2)) / 2.
    Gelu,
    /// x·(1 + tanh(√(2/π)·(x + 0.044715·x³))) / 2.
    #[doc(alias = "gelu_new", alias = "gelu_pytorch_tanh")]
    GeluTanh,
    /// x / (1 + e⁻ˣ).
    #[doc(alias = "swish")]
    Silu,
    /// 1 / (1 + e⁻ˣ).
    #[doc(alias = "logistic")]
    Sigmoid,
    /// tanh x.
    Tanh,
    /// eˣ.
    Exp,
    /// The natural logarithm.
    #[doc(alias = "ln")]
    Log,
    /// √x.
    Sqrt,
    /// 1 / x.
    Reciprocal,
    /// |x|.
    Abs,
}

impl From<Activation> for Function {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::Relu => Self::Relu,
            Activation::Gelu => Self::Gelu,
            Activation::Silu => Self::Silu,
        }
    }
}

impl Function {
    /// Each enumerator of `function.cuh`, with what it stands for.
    pub(super) const ENUMERATORS: [(&str, Option<Self>); 12] = [
        ("NO_FUNCTION", None),
        ("RELU", Some(Self::Relu)),
        ("GELU", Some(Self::Gelu)),
        ("GELU_TANH", Some(Self::GeluTanh)),
        ("SILU", Some(Self::Silu)),
        ("SIGMOID", Some(Self::Sigmoid)),
        ("TANH", Some(Self::Tanh)),
        ("EXP", Some(Self::Exp)),
        ("LOG", Some(Self::Log)),
        ("SQRT", Some(Self::Sqrt)),
        ("RECIPROCAL", Some(Self::Reciprocal)),
        ("ABS", Some(Self::Abs)),
    ];

    /// The number by which the kernel knows `function`.
    pub(super) fn number(function: Option<Self>) -> u32 {
        function.map_or(0, |function| function as u32 + 1)
    }

    pub(super) fn apply(self, values: &mut [f32]) {
        fn map(values: &mut [f32], function: impl Fn(f32) -> f32) {
            values.iter_mut().for_each(|x| *x = function(*x));
        }
        let sigmoid = |x: f32| (1.0 + (-x).exp()).recip();
        match self {
            Self::Relu => map(values, |x| Activation::Relu.apply(x)),
            Self::Gelu => map(values, |x| Activation::Gelu.apply(x)),
            // (1 + tanh u) / 2 is the sigmoid of 2u, which does not cancel in the negative tail.
            Self::GeluTanh => map(values, |x| x * sigmoid(x * (x * x * 0.07135482 + 1.5957692))),
            Self::Silu => map(values, |x| Activation::Silu.apply(x)),
            Self::Sigmoid => map(values, sigmoid),
            Self::Tanh => map(values, f32::tanh),
            Self::Exp => map(values, f32::exp),
            Self::Log => map(values, f32::ln),
            Self::Sqrt => map(values, f32::sqrt),
            Self::Reciprocal => map(values, f32::recip),
            Self::Abs => map(values, f32::abs),
        }
    }
}

/// How [`Binary`](crate::Binary) combines two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Max,
    Min,
}

impl Operator {
    /// Each enumerator of `elementwise.cu`, with what it stands for.
    pub const ENUMERATORS: [(&str, Self); 6] = [
        ("ADD", Self::Add),
        ("SUBTRACT", Self::Subtract),
        ("MULTIPLY", Self::Multiply),
        ("DIVIDE", Self::Divide),
        ("MAX", Self::Max),
        ("MIN", Self::Min),
    ];

    pub fn apply<T: crate::Float>(self, a: &mut [f32], b: &[T]) {
        match self {
            Self::Add => host::combine(a, b, |a, b| a + b),
            Self::Subtract => host::combine(a, b, |a, b| a - b),
            Self::Multiply => host::combine(a, b, |a, b| a * b),
            Self::Divide => host::combine(a, b, |a, b| a / b),
            Self::Max => host::combine(a, b, host::larger),
            Self::Min => host::combine(a, b, |a, b| -host::larger(-a, -b)),
        }
    }
}
