//! One compilation of built-in kernels.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::hash::{Hash, Hasher};

use cudalane::Source;

/// Paths, relative to the calling file, with their text. The first is the one to compile, and each
/// other is included by its bare file name.
pub(crate) type Files = &'static [(&'static str, &'static str)];

/// Makes [`Files`].
macro_rules! files {
    ($($path:literal),+ $(,)?) => { &[$(($path, include_str!($path))),+] };
}
pub(crate) use files;

/// Source files with the macros that select a variant of them.
#[derive(Clone, Debug)]
pub(crate) struct Unit {
    /// The name, then each macro's value. It tells units apart, and names their shipped PTX.
    pub(super) id: Cow<'static, str>,
    pub(super) hopper: bool,
    pub(super) shipped: bool,
    files: Files,
    defines: Vec<(&'static str, String)>,
}

impl Unit {
    /// Kernels for sm_75 and later. `name` is unique in the crate.
    pub(crate) const fn portable(name: &'static str, files: Files) -> Self {
        Self { id: Cow::Borrowed(name), hopper: false, shipped: true, files, defines: Vec::new() }
    }

    /// Kernels for sm_90a. `name` is unique in the crate.
    pub(crate) const fn hopper(name: &'static str, files: Files) -> Self {
        Self { id: Cow::Borrowed(name), hopper: true, shipped: false, files, defines: Vec::new() }
    }

    /// A portable unit that only speeds up what another covers, so that its PTX need not ship.
    pub(crate) fn unshipped(self) -> Self {
        Self { shipped: false, ..self }
    }

    /// The variant with a macro defined. Units of one name define the same macros in one order.
    pub(crate) fn define(mut self, name: &'static str, value: impl Display) -> Self {
        // Writing to a string cannot fail.
        let _ = write!(self.id.to_mut(), "-{value}");
        self.defines.push((name, value.to_string()));
        self
    }

    pub(super) fn source(&self) -> Source {
        let mut files = self
            .files
            .iter()
            .map(|&(path, text)| (path.rsplit_once('/').map_or(path, |(_, name)| name), text));
        let (name, text) = files.next().unwrap_or_default();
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
