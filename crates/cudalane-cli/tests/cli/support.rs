//! A folder to run the binary in, with .npy files written and read by hand.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use cudalane::Pod;
use serde_json::Value;

pub struct Sandbox {
    folder: tempfile::TempDir,
    /// Shell commands that run before the binary, such as `ulimit` or `export`.
    pub prelude: String,
}

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A .npy file of this major `version`, with `header` as its dictionary.
pub fn npy(version: u8, header: &str, data: &[u8]) -> Vec<u8> {
    let length = (header.len() as u32 + 1).to_le_bytes();
    let length = &length[..if version == 1 { 2 } else { 4 }];
    [b"\x93NUMPY", &[version, 0][..], length, header.as_bytes(), b"\n", data].concat()
}

pub fn header(descr: &str, fortran: bool, shape: &[usize]) -> String {
    let shape: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let fortran = if fortran { "True" } else { "False" };
    format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': ({shape}), }}")
}

impl Sandbox {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), prelude: String::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    /// Writes `data` as NumPy's type `descr`, such as `<f4`.
    pub fn save<T: Pod>(&self, name: &str, descr: &str, shape: &[usize], data: &[T]) {
        self.write(name, &npy(1, &header(descr, false, shape), bytemuck::cast_slice(data)));
    }

    /// Writes an array of zeros that takes no room on disk.
    pub fn save_sparse(&self, name: &str, descr: &str, shape: &[usize]) {
        let header = npy(1, &header(descr, false, shape), &[]);
        self.write(name, &header);
        let bytes = shape.iter().product::<usize>() * descr[2..].parse::<usize>().unwrap();
        let file = std::fs::File::options().write(true).open(self.path(name)).unwrap();
        file.set_len((header.len() + bytes) as u64).unwrap();
    }

    /// The shape and the elements of a file that holds exactly `T`s.
    pub fn load<T: npyz::Deserialize>(&self, name: &str) -> (Vec<usize>, Vec<T>) {
        let file = npyz::NpyFile::new(std::fs::File::open(self.path(name)).unwrap()).unwrap();
        (file.shape().iter().map(|&size| size as usize).collect(), file.into_vec().unwrap())
    }

    /// Runs `cudalane` in the folder. The shell splits `arguments`.
    pub fn run(&self, arguments: &str) -> Ran {
        let built = OsString::from(env!("CARGO_BIN_EXE_cudalane"));
        let output = Command::new("sh")
            .args(["-c", &format!("{}\nexec \"$0\" {arguments}", self.prelude)])
            .arg(std::env::var_os("CUDALANE_BINARY").unwrap_or(built))
            .current_dir(&self.folder)
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    /// Asserts the exit code, and that the message holds each of `words`.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "`{word}` is not in: {}", self.stderr);
        }
    }
}
