//! Controls the simulated driver, from a test that runs on it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::ensure;
use cudalane::Device;
use libloading::Library;

use crate::Outcome;

static LEAKS_EXPECTED: AtomicBool = AtomicBool::new(false);

/// The simulated driver, beside the test binary. Cargo puts it there if it is a dev-dependency.
pub fn path() -> PathBuf {
    std::env::current_exe().unwrap_or_default().with_file_name("libsim_driver.so")
}

/// Sends one of the commands that `sim_control` documents.
pub fn control(command: &str) -> String {
    // SAFETY: the library is this workspace's own.
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(path()) }.unwrap());

    let command = CString::new(command).unwrap();
    // SAFETY: this is the function's signature, and its answer lasts until this thread's next call.
    unsafe {
        let control =
            LIBRARY.get::<unsafe extern "C" fn(*const c_char) -> *const c_char>("sim_control");
        CStr::from_ptr(control.unwrap()(command.as_ptr())).to_string_lossy().into_owned()
    }
}

/// How often the driver's `function` has been called; for an empty name, any function.
pub fn calls(function: &str) -> u64 {
    control(&format!("calls {function}")).parse().unwrap()
}

/// The number of each kind of handle and allocation that exists.
pub fn live() -> BTreeMap<String, usize> {
    counts("live")
}

/// The answer to a command that lists names with counts.
pub fn counts(command: &str) -> BTreeMap<String, usize> {
    let count =
        |line: &str| line.split_once(' ').map(|(name, n)| (name.into(), n.parse().unwrap()));
    control(command).lines().filter_map(count).collect()
}

/// Says that this test leaves things behind on purpose.
pub fn expect_leaks() {
    LEAKS_EXPECTED.store(true, Ordering::Relaxed);
}

/// Fails if the driver has seen a violation since the last check.
pub fn check_violations() -> Outcome {
    let violations = control("violations");
    ensure!(violations.is_empty(), "the simulated driver saw:\n{violations}");
    Ok(())
}

/// Empties the caches, then fails if more is left than the devices keep for ever.
pub fn check_leaks() -> Outcome {
    let count = Device::count()?;
    // One device's releases can wait for another's work.
    for ordinal in (0..count).chain(0..count) {
        Device::cuda(ordinal)?.trim()?;
    }
    let kept = |kind: &str| match kind {
        "streams" | "pools" => count,
        "events" => 1024 * count,
        _ => 0,
    };
    let leaked: Vec<_> = live().into_iter().filter(|(kind, live)| *live > kept(kind)).collect();
    ensure!(leaked.is_empty(), "leak: {leaked:?}");
    Ok(())
}

pub(crate) fn audit() -> Outcome {
    let leaks = if LEAKS_EXPECTED.load(Ordering::Relaxed) { Ok(()) } else { check_leaks() };
    check_violations().and(leaks)
}
