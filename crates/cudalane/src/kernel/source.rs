//! CUDA C++ source, and where its compiled form comes from.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::cache::{self, Entry};
use super::nvrtc;
use crate::backend::{Backend, Context};
use crate::error::{ensure, error};
use crate::{Device, ErrorKind, Module, Result};

type Text = Cow<'static, str>;

/// CUDA C++ source, with its headers and options.
///
/// There is no include path, so the toolkit's headers are not available unless you add them.
/// Declare kernels and globals `extern "C"`, so that their names are not mangled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub(super) name: Text,
    pub(super) text: Text,
    pub(super) headers: Vec<(Text, Text)>,
    pub(super) options: Vec<String>,
}

impl Source {
    /// One translation unit.
    pub fn new(text: impl Into<Cow<'static, str>>) -> Self {
        Self { name: "kernel.cu".into(), text: text.into(), headers: vec![], options: vec![] }
    }

    /// The file name that the compiler's messages use.
    #[must_use]
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.name = name.into();
        self
    }

    /// Makes `#include "name"` give `text`.
    #[must_use]
    pub fn header(
        mut self,
        name: impl Into<Cow<'static, str>>,
        text: impl Into<Cow<'static, str>>,
    ) -> Self {
        self.headers.push((name.into(), text.into()));
        self
    }

    /// Defines a macro.
    #[must_use]
    pub fn define(self, name: &str, value: impl std::fmt::Display) -> Self {
        self.option(format!("-D{name}={value}"))
    }

    /// Passes an option to NVRTC, such as `--use_fast_math`.
    ///
    /// The cache does not see files that an option brings in, as `-I` does. Use
    /// [`header`](Self::header) for any that change.
    #[must_use]
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Compiles without a GPU: a cubin for an `architecture` like `sm_90a`, or PTX for one like
    /// `compute_75`. The cache is not used.
    pub fn compile_for(&self, architecture: &str) -> Result<Vec<u8>> {
        Ok(nvrtc::compile(self, architecture)?.image)
    }

    /// Compiles without a GPU into `folder`, for `CUDALANE_KERNELS` to name on a host without NVRTC.
    pub fn precompile(&self, architecture: &str, folder: impl AsRef<Path>) -> Result<()> {
        let cubin = architecture.starts_with("sm_");
        ensure!(cubin, InvalidInput, "precompile", "`{architecture}` is not of the form sm_90a");
        let path = folder.as_ref().join(self.file_name(architecture));
        let written = cache::write(&path, &nvrtc::compile(self, architecture)?, false);
        written.map_err(|cause| error!(Io, "precompile", "writing {}: {cause}", path.display()))
    }

    /// Names the compiled form after all that determines it.
    fn file_name(&self, architecture: &str) -> String {
        let count = self.headers.len().to_string();
        let headers = self.headers.iter().flat_map(|(name, text)| [&**name, text]);
        let fields = [architecture, &self.name, &self.text, &count].into_iter().chain(headers);
        let mut hash = Sha256::new();
        for field in fields.chain(self.options.iter().map(String::as_str)) {
            hash.update((field.len() as u64).to_le_bytes());
            hash.update(field);
        }
        let digits: String = hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        digits + ".kernel"
    }
}

impl From<&str> for Source {
    fn from(text: &str) -> Self {
        Self::new(text.to_owned())
    }
}

impl From<String> for Source {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl From<&Source> for Source {
    fn from(source: &Source) -> Self {
        source.clone()
    }
}

impl Device {
    /// Compiles `source` for this GPU and loads it.
    ///
    /// It looks in the folder that `CUDALANE_KERNELS` names, then in the disk cache, and only then
    /// needs NVRTC. A dry run compiles nothing. The CPU cannot run CUDA kernels, so that is an error.
    pub fn compile(&self, source: impl Into<Source>) -> Result<Module> {
        if let Backend::DryRun(_) = self.0 {
            return Ok(Module::planned(self));
        }
        let (context, source) = (self.require_cuda("compile")?, source.into());
        let (major, minor) = context.capability;
        let plain = format!("sm_{major}{minor}");
        // Hopper's own instructions need the suffix, which costs other code nothing.
        let best = if (major, minor) == (9, 0) { format!("{plain}a") } else { plain.clone() };

        if let Some(entry) = precompiled(&source, &plain)? {
            return load(context, &entry);
        }
        let cached = cache::folder().map(|folder| folder.join(source.file_name(&best)));
        if let Some(entry) = cached.as_ref().and_then(|path| cache::read(path).ok()) {
            match load(context, &entry) {
                // A compiler that this driver does not accept may have written it.
                Err(error) if error.kind() == ErrorKind::Compile && nvrtc::is_present() => {}
                result => return result,
            }
        }
        let entry = nvrtc::compile(&source, &nvrtc::nearest(&best, 10 * major + minor)?)?;
        // A cache that cannot be written only costs time.
        let _ = cached.map(|path| cache::write(&path, &entry, true));
        load(context, &entry)
    }
}

/// The entry in `CUDALANE_KERNELS` for `architecture`, with any suffix. The user chose that folder,
/// so trouble with it is an error.
fn precompiled(source: &Source, architecture: &str) -> Result<Option<Entry>> {
    let Some(folder) = cache::variable("CUDALANE_KERNELS") else { return Ok(None) };
    let shown = folder.display();
    ensure!(folder.is_dir(), Io, "compile", "CUDALANE_KERNELS is {shown}, which is not a folder");
    let path = |suffix| folder.join(source.file_name(&format!("{architecture}{suffix}")));
    let read = |path: PathBuf| {
        let remedy = "run `cudalane precompile` again";
        cache::read(&path)
            .map_err(|why| error!(Io, "compile", "{}: {why}; {remedy}", path.display()))
    };
    ["a", "f", ""].into_iter().map(path).find(|path| path.exists()).map(read).transpose()
}

fn load(context: &'static Context, entry: &Entry) -> Result<Module> {
    // SAFETY: NVRTC made the image, and a stored one has passed its checksum.
    unsafe { Module::load(context, &entry.image) }.map_err(|error| {
        let (compiler, driver) = (entry.compiler, context.driver_version as u32);
        if error.kind() != ErrorKind::Compile || compiler <= driver {
            return error;
        }
        let [compiler, driver] =
            [compiler, driver].map(|v| format!("{}.{}", v / 1000, v % 1000 / 10));
        error.noting(format_args!(
            "NVRTC {compiler} is newer than the driver, which supports CUDA {driver}; update the \
             driver, or install NVRTC {driver}"
        ))
    })
}
