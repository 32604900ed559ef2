//! Calls NVRTC.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;

use cudalane_sys::nvrtc::*;

use super::Source;
use super::cache::Entry;
use crate::Result;
use crate::backend::driver::owned;
use crate::error::{ensure, error};
use crate::sync::Finally;

const OPERATION: &str = "compile";

pub(super) fn is_present() -> bool {
    cudalane_sys::nvrtc().is_ok()
}

fn check(api: &Api, status: nvrtcResult) -> Result<()> {
    if status == NVRTC_SUCCESS {
        return Ok(());
    }
    // SAFETY: NVRTC has a static name for any status.
    let name = unsafe { owned(api.nvrtcGetErrorString()?(status)) };
    Err(error!(Compile, OPERATION, "{name}").with_native(status.0 as i32, name))
}

/// `wanted`, if NVRTC knows a GPU of this `capability`, or else the newest PTX that it can run.
pub(super) fn nearest(wanted: &str, capability: u32) -> Result<String> {
    let api = cudalane_sys::nvrtc()?;
    let mut count = 0;
    // SAFETY: `count` is writable, and then the list has room for that many.
    let known = unsafe {
        check(api, api.nvrtcGetNumSupportedArchs()?(&mut count))?;
        let mut known = vec![0; count as usize];
        check(api, api.nvrtcGetSupportedArchs()?(known.as_mut_ptr()))?;
        known
    };
    match known.into_iter().map(|known| known as u32).filter(|&known| known <= capability).max() {
        Some(known) if known == capability => Ok(wanted.into()),
        Some(older) => Ok(format!("compute_{older}")),
        None => Err(error!(Unsupported, OPERATION, "this NVRTC no longer supports {wanted}")),
    }
}

fn terminated<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Vec<CString>> {
    let texts: Result<_, _> = texts.into_iter().map(CString::new).collect();
    texts.map_err(|_| error!(InvalidInput, OPERATION, "the source or an option holds a NUL byte"))
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

pub(super) fn compile(source: &Source, architecture: &str) -> Result<Entry> {
    let ptx = architecture.starts_with("compute_");
    ensure!(
        ptx || architecture.starts_with("sm_"),
        InvalidInput,
        OPERATION,
        "`{architecture}` is not an architecture such as sm_90a or compute_75"
    );
    let api = cudalane_sys::nvrtc()?;
    let main = terminated([&*source.text, &source.name])?;
    let names = terminated(source.headers.iter().map(|header| &*header.0))?;
    let headers = terminated(source.headers.iter().map(|header| &*header.1))?;
    let target = format!("--gpu-architecture={architecture}");
    let options = terminated(source.options.iter().chain([&target]).map(String::as_str))?;

    let (mut program, mut major, mut minor) = (null_mut(), 0, 0);
    let destroy = api.nvrtcDestroyProgram()?;
    // SAFETY: the outputs are writable, every string is terminated, and the counts are right.
    unsafe {
        check(api, api.nvrtcVersion()?(&mut major, &mut minor))?;
        let (text, name, count) = (main[0].as_ptr(), main[1].as_ptr(), headers.len() as i32);
        let (headers, names) = (pointers(&headers), pointers(&names));
        let create = api.nvrtcCreateProgram()?;
        check(api, create(&mut program, text, name, count, headers.as_ptr(), names.as_ptr()))?;
    }
    let _destroy = Finally(|| {
        // SAFETY: the program is not used after this.
        unsafe { destroy(&mut { program }) };
    });
    type Size = unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult;
    type Get = unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult;
    let output = |size: Size, get: Get| {
        let mut len = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
        unsafe {
            check(api, size(program, &mut len))?;
            let mut bytes = vec![0u8; len];
            check(api, get(program, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    };
    let text = |size, get| -> Result<String> {
        let bytes = output(size, get)?;
        Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned())
    };

    // SAFETY: the program is live, every option is terminated, and the count is right.
    let status = unsafe {
        api.nvrtcCompileProgram()?(program, options.len() as i32, pointers(&options).as_ptr())
    };
    if let Err(error) = check(api, status) {
        let log = text(api.nvrtcGetProgramLogSize()?, api.nvrtcGetProgramLog()?)?;
        let (name, log) = (&source.name, log.trim_end());
        let detail =
            format!("NVRTC {major}.{minor} could not build {name} for {architecture}:\n{log}");
        return Err(error.noting(detail));
    }
    let image = if ptx {
        text(api.nvrtcGetPTXSize()?, api.nvrtcGetPTX()?)?.into_bytes()
    } else {
        output(api.nvrtcGetCUBINSize()?, api.nvrtcGetCUBIN()?)?
    };
    Ok(Entry { compiler: (1000 * major + 10 * minor) as u32, image })
}
