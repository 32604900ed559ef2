//! NVTX 3, which has no library of its own.
//!
//! A profiler names its library in `NVTX_INJECTION64_PATH`. The program hands that library tables
//! of empty slots, and the profiler fills in the functions that it implements.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::load::Opened;

/// `nvtxDomainHandle_t`. Null is the default domain.
pub type DomainHandle = *mut c_void;

/// `nvtxEventAttributes_t` with an ASCII message and nothing else.
#[repr(C)]
#[derive(Debug)]
pub struct Attributes {
    version: u16,
    size: u16,
    /// Category, colour type, colour, payload type and a reserved word.
    unset: [u32; 5],
    payload: u64,
    message_type: i32,
    message: *const c_char,
}

impl Attributes {
    /// Attributes that carry `message`.
    pub fn new(message: *const c_char) -> Self {
        let size = size_of::<Self>() as u16;
        Self { version: 3, size, unset: [0; 5], payload: 0, message_type: 1, message }
    }
}

/// The attached profiler's functions, named as in `nvToolsExt.h`. It may omit any.
#[derive(Debug)]
#[non_exhaustive]
pub struct Api {
    /// `nvtxDomainMarkEx`.
    pub mark: Option<unsafe extern "C" fn(DomainHandle, *const Attributes)>,
    /// `nvtxDomainRangeStartEx`.
    pub range_start: Option<unsafe extern "C" fn(DomainHandle, *const Attributes) -> u64>,
    /// `nvtxDomainRangeEnd`.
    pub range_end: Option<unsafe extern "C" fn(DomainHandle, u64)>,
    /// `nvtxDomainRangePushEx`.
    pub range_push: Option<unsafe extern "C" fn(DomainHandle, *const Attributes) -> c_int>,
    /// `nvtxDomainRangePop`.
    pub range_pop: Option<unsafe extern "C" fn(DomainHandle) -> c_int>,
    /// `nvtxDomainCreateA`.
    pub domain_create: Option<unsafe extern "C" fn(*const c_char) -> DomainHandle>,
    /// `nvtxDomainDestroy`.
    pub domain_destroy: Option<unsafe extern "C" fn(DomainHandle)>,
}

/// Modules are numbered from 1, and none has more slots than this.
const MODULES: usize = 7;
const SLOTS: usize = 16;
/// The number of slots in each module, as the header declares them.
const SIZES: [c_uint; MODULES] = [0, 16, 9, 15, 7, 16, 7];
const CORE2: usize = 5;

type Slot = AtomicPtr<c_void>;
static FUNCTIONS: [[Slot; SLOTS]; MODULES] =
    [const { [const { AtomicPtr::new(null_mut()) }; SLOTS] }; MODULES];
/// What the profiler sees: for each module, the addresses of its slots between two nulls.
static TABLES: [[AtomicPtr<Slot>; SLOTS + 1]; MODULES] =
    [const { [const { AtomicPtr::new(null_mut()) }; SLOTS + 1] }; MODULES];

type GetTable = unsafe extern "C" fn(c_int, *mut *const AtomicPtr<Slot>, *mut c_uint) -> c_int;

unsafe extern "C" fn module_table(
    module: c_int,
    table: *mut *const AtomicPtr<Slot>,
    size: *mut c_uint,
) -> c_int {
    let module = module as usize;
    if !(1..MODULES).contains(&module) {
        return 0;
    }
    for id in 1..SIZES[module] as usize {
        let slot = std::ptr::from_ref(&FUNCTIONS[module][id]);
        TABLES[module][id].store(slot.cast_mut(), Ordering::Relaxed);
    }
    // SAFETY: the profiler passes null or writable pointers.
    unsafe {
        table.as_mut().into_iter().for_each(|out| *out = TABLES[module].as_ptr());
        size.as_mut().into_iter().for_each(|out| *out = SIZES[module]);
    }
    1
}

extern "C" fn export_table(id: u32) -> *const c_void {
    #[repr(C)]
    struct Callbacks(usize, GetTable);
    #[repr(C)]
    struct Version(usize, u32, u32, extern "C" fn(u32));
    extern "C" fn note_profiler_version(_: u32) {}

    static CALLBACKS: Callbacks = Callbacks(size_of::<Callbacks>(), module_table);
    static VERSION: Version = Version(size_of::<Version>(), 3, 0, note_profiler_version);
    match id {
        1 => (&raw const CALLBACKS).cast(),
        3 => (&raw const VERSION).cast(),
        _ => null(),
    }
}

/// The attached profiler, if there is one.
#[inline]
pub fn profiler() -> Option<&'static Api> {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    API.get_or_init(attach).as_ref()
}

fn attach() -> Option<Api> {
    type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;

    /// # Safety
    /// `F` is the function pointer type of slot `id`.
    unsafe fn slot<F>(id: usize) -> Option<F> {
        // SAFETY: an optional function pointer has the layout of a raw pointer.
        unsafe { std::mem::transmute_copy(&FUNCTIONS[CORE2][id].load(Ordering::Relaxed)) }
    }

    let library = Opened::new(Path::new(&std::env::var_os("NVTX_INJECTION64_PATH")?)).ok()?;
    let initialize = library.symbol("InitializeInjectionNvtx2");
    // SAFETY: the entry point's signature and the slots' numbers are fixed by NVTX's ABI.
    unsafe {
        let initialize = std::mem::transmute::<*mut c_void, Option<Initialize>>(initialize)?;
        (initialize(export_table) != 0).then(|| Api {
            mark: slot(1),
            range_start: slot(2),
            range_end: slot(3),
            range_push: slot(4),
            range_pop: slot(5),
            domain_create: slot(12),
            domain_destroy: slot(14),
        })
    }
}
