//! Writes a .npy file, so that an existing one is replaced only by a complete one.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use npyz::{WriteOptions, WriterBuilder};
use tempfile::NamedTempFile;

use super::{Element, partial};

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// A destination that has been found writable.
pub struct Output {
    /// With links followed, so that a link keeps pointing at the result.
    path: PathBuf,
    /// What this process already has open there, which is written from where it stands.
    stream: Option<File>,
}

impl Output {
    /// Checks the destination now, so that no work is wasted on one that cannot be written.
    pub fn create(path: &Path) -> Result<Self> {
        let check = || {
            ensure!(!path.is_dir(), "it is a folder");
            ensure!(!path.as_os_str().as_bytes().ends_with(b"/"), "it names a folder");
            if let Some(descriptor) = descriptor(path) {
                return Ok(Self { path: path.into(), stream: Some(duplicate(descriptor)?) });
            }
            let output = Self { path: resolve(path), stream: None };
            if output.is_special() { Ok(output) } else { output.temporary().map(|_| output) }
        };
        check().with_context(|| format!("cannot write {}", path.display()))
    }

    /// A pipe or a device, which has to be written and not replaced.
    fn is_special(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|found| !found.is_file())
    }

    fn temporary(&self) -> Result<NamedTempFile> {
        let file = partial::create(folder_of(&self.path))?;
        if let Ok(existing) = fs::metadata(&self.path) {
            file.as_file().set_permissions(existing.permissions())?;
        }
        Ok(file)
    }

    /// Writes an array of this shape from its row-major `pieces`.
    pub fn write<T: Element>(
        self,
        shape: &[usize],
        pieces: impl Iterator<Item = Result<Vec<T>>>,
    ) -> Result<()> {
        // Past a limit on file size, a write should fail with an error and not end the process.
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let write = || {
            if let Some(stream) = &self.stream {
                return encode(stream, shape, pieces);
            }
            if self.is_special() {
                return encode(&File::options().write(true).open(&self.path)?, shape, pieces);
            }
            let temporary = self.temporary()?;
            encode(temporary.as_file(), shape, pieces)?;
            temporary.as_file().sync_all()?;
            Ok(temporary.persist(&self.path).map(drop).map_err(|failure| failure.error)?)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

/// The descriptor of this process that `path` stands for, as `-`, `/dev/stdout` and `/dev/fd/3` do.
fn descriptor(path: &Path) -> Option<RawFd> {
    if path.as_os_str() == "-" {
        return Some(libc::STDOUT_FILENO);
    }
    let own = ["/proc/self/fd", "/proc/thread-self/fd"].map(|folder| fs::canonicalize(folder).ok());
    let follow = |link: &PathBuf| Some(folder_of(link).join(fs::read_link(link).ok()?));
    let is_own = |link: &PathBuf| {
        fs::canonicalize(folder_of(link)).is_ok_and(|folder| own.contains(&Some(folder)))
    };
    let link =
        std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).find(is_own)?;
    link.file_name()?.to_str()?.parse().ok()
}

fn duplicate(descriptor: RawFd) -> io::Result<File> {
    // SAFETY: any number can be tried, and one that comes back is new and has no other owner.
    unsafe {
        match libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) {
            ..0 => Err(io::Error::last_os_error()),
            copy => Ok(File::from_raw_fd(copy)),
        }
    }
}

/// Where `path` leads, even through a link whose target does not exist yet.
fn resolve(path: &Path) -> PathBuf {
    let missing = fs::metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    match fs::read_link(path) {
        // A cycle of links is another kind of error, so this ends.
        Ok(target) if missing => resolve(&path.with_file_name("").join(target)),
        _ => fs::canonicalize(path).unwrap_or(path.into()),
    }
}

fn encode<T: Element>(
    file: &File,
    shape: &[usize],
    pieces: impl Iterator<Item = Result<Vec<T>>>,
) -> Result<()> {
    let shape: Vec<u64> = shape.iter().map(|&size| size as u64).collect();
    let mut file = BufWriter::with_capacity(1 << 20, file);
    let mut writer = WriteOptions::<T::Stored>::new()
        .default_dtype()
        .shape(&shape)
        .writer(&mut file)
        .begin_nd()?;
    for piece in pieces {
        writer.extend(piece?.into_iter().map(T::into))?;
    }
    writer.finish()?;
    Ok(file.flush()?)
}
