//! Where NVIDIA's libraries are installed, and in which order to try them.

use std::env;
use std::path::{Path, PathBuf};

/// The names and paths to try for a library with the file names `files`, best first.
///
/// Places that the user chose come first, then the system's loader, then usual install folders.
pub(crate) fn candidates(files: &[&str]) -> Vec<PathBuf> {
    let variables = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"];
    let chosen = variables.iter().filter_map(env::var_os).map(PathBuf::from);
    let mut found = under(chosen, files);
    found.extend(files.iter().map(PathBuf::from));

    let mut usual: Vec<PathBuf> = ["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from).into();
    // The prefix of each Python on the path, where pip puts NVIDIA's wheels.
    for bin in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
        if bin.join("python3").exists() {
            usual.extend(bin.parent().map(Path::to_owned));
        }
    }
    usual.push("/usr/local".into());
    usual.extend(env::home_dir().map(|home| home.join(".local")));
    found.extend(under(usual.into_iter(), files));
    found
}

/// The existing `files` under each of `prefixes`. A relative prefix is skipped: it would load code
/// from whatever folder the program runs in.
fn under(prefixes: impl Iterator<Item = PathBuf>, files: &[&str]) -> Vec<PathBuf> {
    const FOLDERS: [&str; 4] =
        ["lib64", "lib", "targets/*/lib", "lib/python3*/*-packages/nvidia/*/lib"];
    let mut found = Vec::new();
    for prefix in prefixes.filter(|prefix| prefix.is_absolute()) {
        let prefix = glob::Pattern::escape(&prefix.to_string_lossy());
        for file in files {
            for folder in FOLDERS {
                let paths = glob::glob(&format!("{prefix}/{folder}/{file}"));
                found.extend(paths.into_iter().flatten().flatten());
            }
        }
    }
    found
}

/// Libraries beside `library` that it opens by bare name, which the loader would not find there.
pub(crate) fn companions(library: &Path, pattern: &str) -> Vec<PathBuf> {
    let Some(folder) = library.parent().filter(|folder| folder.is_absolute()) else {
        return Vec::new();
    };
    let folder = glob::Pattern::escape(&folder.to_string_lossy());
    glob::glob(&format!("{folder}/{pattern}")).into_iter().flatten().flatten().collect()
}
