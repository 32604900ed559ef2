//! One compilation of built-in kernels.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::hash::{Hash, Hasher};

use cudalane::Source;

use super::Twin;

/// Paths, relative to the calling file, with their text. The first is the one to compile, and each
/// other is included by its bare file name.
pub(crate) type Files = &'static [(&'static str, &'static str)];

/// Makes [`Files`].
macro_rules! files {
    ($($path:literal),+ $(,)?) => { &[$(($path, include_str!($path))),+] };
}
pub(crate) use files;

/// The instructions that a kernel is built on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    /// Those of sm_75, without tensor cores.
    Portable,
    /// `mma.sync` and `cp.async`, from sm_80.
    Ampere,
    /// `wgmma`, TMA and clusters, on sm_90 alone.
    Hopper,
}

impl Family {
    /// Whether a GPU of this compute capability has the instructions.
    pub fn runs_on(self, capability: (u32, u32)) -> bool {
        match self {
            Self::Portable => true,
            Self::Ampere => capability >= (8, 0),
            Self::Hopper => capability == (9, 0),
        }
    }

    /// The virtual architecture of the family's shipped PTX.
    pub fn ptx_architecture(self) -> &'static str {
        match self {
            Self::Portable => "compute_75",
            Self::Ampere => "compute_80",
            Self::Hopper => "compute_90a",
        }
    }

    /// The shared headers that the family's kernels may include: its own, and older ones'.
    fn headers(self) -> &'static [Files] {
        const COMMON: Files = files![
            "../cuda/common/activation.cuh",
            "../cuda/common/base.cuh",
            "../cuda/common/divisor.cuh",
            "../cuda/common/element.cuh",
            "../cuda/common/split_f16.cuh",
            "../cuda/common/split_tf32.cuh",
        ];
        const SM80: Files = files![
            "../cuda/sm80/cp_async.cuh",
            "../cuda/sm80/mma.cuh",
            "../cuda/sm80/mma_half.cuh",
        ];
        const SM90: Files = files![
            "../cuda/sm90/barrier.cuh",
            "../cuda/sm90/tensor_map.cuh",
            "../cuda/sm90/tma.cuh",
            "../cuda/sm90/wgmma.cuh",
            "../cuda/sm90/wgmma_half.cuh",
            "../cuda/sm90/wgmma_registers.cuh",
            "../cuda/sm90/wgmma_tf32.cuh",
        ];
        match self {
            Self::Portable => &[COMMON],
            Self::Ampere => &[COMMON, SM80],
            Self::Hopper => &[COMMON, SM80, SM90],
        }
    }
}

/// Source files with the macros that select a variant of them.
#[derive(Clone, Debug)]
pub(crate) struct Unit {
    /// The name, then each macro's value. It tells units apart, and names their PTX and their costs.
    pub id: Cow<'static, str>,
    pub family: Family,
    files: Files,
    defines: Vec<(&'static str, String)>,
    twins: &'static [Twin],
    constants: Vec<(&'static str, usize)>,
}

impl Unit {
    /// `name` is unique in the crate.
    pub const fn new(family: Family, name: &'static str, files: Files) -> Self {
        let id = Cow::Borrowed(name);
        Self { id, family, files, defines: Vec::new(), twins: &[], constants: Vec::new() }
    }

    /// The variant with a macro defined. Units of one name define the same macros in one order.
    pub fn define(mut self, name: &'static str, value: impl Display) -> Self {
        // Writing to a string cannot fail.
        let _ = write!(self.id.to_mut(), "-{value}");
        self.defines.push((name, value.to_string()));
        self
    }

    /// The variant in which `ELEMENT` names that type of `element.cuh`.
    #[cfg(feature = "float")]
    pub fn element(self, element: crate::float::ElementType) -> Self {
        self.define("ELEMENT", element.name())
    }

    /// Compiles only if CUDA lays these structs out as Rust does.
    pub const fn twins(mut self, twins: &'static [Twin]) -> Self {
        self.twins = twins;
        self
    }

    /// Compiles only if a constant `expression` of the source, such as `sizeof(Shared)`, has the
    /// `value` that the host counts on.
    pub fn expects(mut self, expression: &'static str, value: usize) -> Self {
        self.constants.push((expression, value));
        self
    }

    pub fn source(&self) -> Source {
        let shared = self.family.headers().iter().copied().flatten();
        let bare = |path: &'static str| path.rsplit_once('/').map_or(path, |(_, name)| name);
        let mut files = self.files.iter().chain(shared).map(|&(path, text)| (bare(path), text));
        let (name, text) = files.next().unwrap_or_default();
        let constants = self.constants.iter().map(|&(name, value)| super::assertion(name, value));
        let assertions = self.twins.iter().flat_map(Twin::assertions).chain(constants);
        let text: String = [text.to_owned()].into_iter().chain(assertions).collect();

        let source = Source::new(text).name(name).option("-std=c++17");
        let source = files.fold(source, |source, (name, text)| source.header(name, text));
        self.defines.iter().fold(source, |source, (name, value)| source.define(name, value))
    }
}

impl PartialEq for Unit {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Unit {}

impl Hash for Unit {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state)
    }
}
