//! Generates `cudalane-sys/src/generated`.
//!
//! bindgen supplies the types. Its function declarations are rewritten into one `functions!` table
//! for each library, because nothing is linked at build time.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use regex::Regex;

/// The oldest driver served. Each function is declared with the signature in force there.
const BASELINE: u32 = 12000;

const DRIVER: &str = "Init DriverGetVersion GetErrorName GetErrorString DeviceGetCount DeviceGet
    DeviceGetName DeviceGetAttribute DeviceTotalMem DeviceCanAccessPeer DevicePrimaryCtxRetain
    DevicePrimaryCtxRelease DevicePrimaryCtxReset CtxGetCurrent CtxSetCurrent CtxGetDevice
    CtxSynchronize CtxGetStreamPriorityRange CtxEnablePeerAccess CtxDisablePeerAccess
    StreamCreateWithPriority StreamDestroy StreamQuery StreamSynchronize StreamWaitEvent
    StreamGetCtx StreamGetPriority StreamSetAttribute StreamIsCapturing
    StreamBeginCapture StreamEndCapture EventCreate EventDestroy
    EventRecord EventQuery EventSynchronize EventElapsedTime MemGetInfo MemAlloc MemFree
    MemAllocFromPoolAsync MemFreeAsync MemPoolCreate MemPoolDestroy MemPoolSetAttribute
    MemPoolGetAttribute MemPoolSetAccess MemPoolTrimTo MemHostAlloc MemFreeHost MemHostRegister
    MemHostUnregister MemHostGetDevicePointer MemcpyAsync MemcpyHtoDAsync MemcpyDtoHAsync
    MemcpyPeerAsync MemsetD8Async MemsetD16Async MemsetD32Async PointerGetAttribute
    LibraryLoadData LibraryUnload LibraryGetModule LibraryGetKernel LibraryGetGlobal
    KernelGetFunction KernelGetAttribute KernelSetAttribute KernelGetParamInfo
    OccupancyMaxActiveBlocksPerMultiprocessor OccupancyMaxPotentialBlockSize
    OccupancyMaxActiveClusters LaunchKernel LaunchKernelEx LaunchHostFunc
    MemAddressReserve MemAddressFree MemCreate MemRelease MemMap MemUnmap MemSetAccess
    MemGetAllocationGranularity Memcpy2DAsync TensorMapEncodeTiled TensorMapEncodeIm2col
    ThreadExchangeStreamCaptureMode StreamGetCaptureInfo UserObjectCreate GraphRetainUserObject
    GraphInstantiateWithFlags GraphLaunch GraphDestroy GraphExecDestroy
    CtxGetId DeviceGetMemPool DeviceGetDefaultMemPool MemAllocAsync";

const DRIVER_TYPES: &str =
    "CU(stream|event|ctx)_flags|CUpointer_attribute|CUmemorytype|CUuserObject(Retain)?_flags";
const DRIVER_CONSTANTS: &str = "CU_MEMHOST(ALLOC|REGISTER)_.*";

/// Module, header and function allowlist of each library that is opened by symbol name.
const LIBRARIES: [(&str, &str, &str); 3] = [
    (
        "nvrtc",
        "nvrtc.h",
        "nvrtc(Version|GetErrorString|(Create|Destroy|Compile)Program|Get(PTX|CUBIN|ProgramLog)(Size)?\
         |Get(Num)?SupportedArchs|AddNameExpression|GetLoweredName)",
    ),
    (
        "cublas",
        "cublas_v2.h",
        "cublas((Create|Destroy|GetVersion|SetStream|SetWorkspace|SetPointerMode)_v2|SetMathMode\
         |GetStatusName|Gemm(Batched|StridedBatched)?Ex|[SD](gemm|axpy|dot|nrm2|scal)_v2)",
    ),
    (
        "nccl",
        "nccl.h",
        "nccl(GetVersion|GetUniqueId|GetErrorString|GetLastError|CommInitRank|CommInitRankConfig\
         |CommAbort|CommDestroy|CommGetAsyncError|AllReduce|Reduce|Broadcast|AllGather\
         |ReduceScatter|Send|Recv|GroupStart|GroupEnd)",
    ),
];

pub fn generate(include: &[PathBuf]) -> Result<()> {
    write("driver", &driver(include)?)?;
    for (module, header, functions) in LIBRARIES {
        write(module, &library(include, header, functions)?)?;
    }
    Ok(())
}

fn builder(include: &[PathBuf], header: &str) -> bindgen::Builder {
    bindgen::builder()
        .header_contents("wrapper.h", &format!("#include <{header}>"))
        .clang_args(include.iter().map(|folder| format!("-I{}", folder.display())))
        .default_enum_style(bindgen::EnumVariation::NewType { is_bitfield: false, is_global: true })
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false)
        .derive_default(true)
        .use_core()
}

fn driver(include: &[PathBuf]) -> Result<String> {
    let typedefs = include
        .iter()
        .find_map(|folder| std::fs::read_to_string(folder.join("cudaTypedefs.h")).ok())
        .context("no include folder holds cudaTypedefs.h")?;
    let mut builder = builder(include, "cudaTypedefs.h")
        .allowlist_type(DRIVER_TYPES)
        .allowlist_var(DRIVER_CONSTANTS);
    for name in DRIVER.split_whitespace() {
        let versions: Vec<u32> = Regex::new(&format!(r"\*PFN_cu{name}_v(\d+)\)"))?
            .captures_iter(&typedefs)
            .filter_map(|found| found[1].parse().ok())
            .collect();
        let version = versions.iter().filter(|&&v| v <= BASELINE).max().or(versions.iter().min());
        let version = version.with_context(|| format!("no typedef for cu{name}"))?;
        builder = builder.allowlist_type(format!("PFN_cu{name}_v{version}"));
    }
    let declaration = r#"(?s)pub type PFN_(?<name>\w+)_v(?<version>\d+) =\s*::core::option::Option<\s*unsafe extern "C" fn(?<signature>\(.*?\) -> CUresult),?\s*>;\n"#;
    tabulate(&builder.generate()?.to_string(), declaration)
}

fn library(include: &[PathBuf], header: &str, functions: &str) -> Result<String> {
    let bindings = builder(include, header).allowlist_function(functions).generate()?;
    let declaration = r#"(?s)unsafe extern "C" \{\s*pub fn (?<name>\w+)(?<signature>.*?);\s*\}\n"#;
    tabulate(&bindings.to_string(), declaration)
}

/// Moves everything that matches `declaration` into a `functions!` table.
fn tabulate(bindings: &str, declaration: &str) -> Result<String> {
    let declaration = Regex::new(declaration)?;
    let mut text = declaration.replace_all(bindings, "").into_owned();
    text.push_str("crate::table::functions! {\n");
    for found in declaration.captures_iter(bindings) {
        let version = found.name("version").map_or("0", |version| version.as_str());
        let signature = found["signature"].split_whitespace().collect::<Vec<_>>().join(" ");
        let signature = signature.replace("( ", "(").replace(", )", ")");
        writeln!(text, "    {} @ {version}: unsafe extern \"C\" fn{signature};", &found["name"])?;
    }
    Ok(text + "}\n")
}

fn write(module: &str, text: &str) -> Result<()> {
    let path = crate::workspace().join(format!("crates/cudalane-sys/src/generated/{module}.rs"));
    std::fs::write(&path, text).with_context(|| format!("writing {}", path.display()))
}
