//! Libraries, kernels and launches.

use std::ffi::{CStr, c_char, c_int};
use std::slice::from_raw_parts;

use cudalane_sys::driver::*;

use super::device::MULTIPROCESSORS;
use super::put;
use crate::kernels::{DEFAULT_SHARED, Kernel, Library};
use crate::memory::Origin;
use crate::world::{Outcome, World, require, setting};

/// Where an ELF file gives its ABI's version, and the first that needs a CUDA 13 driver.
const ELF_ABI: (usize, u8) = (8, 8);

fn text(pointer: *const c_char) -> String {
    // SAFETY: the driver's callers pass terminated strings.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

fn resident_blocks(threads: u32) -> u32 {
    (2048 / threads.max(1)).min(32)
}

impl World {
    fn library(&mut self, handle: usize) -> Outcome<&Library> {
        if !self.libraries.contains_key(&handle) {
            return Err(self.stale("library", handle));
        }
        Ok(&self.libraries[&handle])
    }

    fn kernel(&mut self, handle: usize) -> Outcome<Kernel> {
        self.kernels.get(&handle).cloned().ok_or_else(|| self.stale("kernel", handle))
    }

    fn launch(
        &mut self,
        handle: usize,
        blocks: [u32; 3],
        shared: u32,
        on: usize,
        values: *const u64,
    ) -> Outcome {
        let kernel = self.kernel(handle)?;
        require(
            !blocks.contains(&0) && shared as usize <= kernel.most_shared,
            CUDA_ERROR_INVALID_VALUE,
        )?;
        let argument = |(index, &size): (usize, &usize)| {
            // SAFETY: the caller passes a pointer for each parameter that the kernel declares.
            let mut bytes = self.read(unsafe { *values.add(index) }, size);
            bytes.resize(8, 0);
            u64::from_ne_bytes(bytes.try_into().unwrap_or_default())
        };
        let arguments = kernel.parameters.iter().enumerate().map(argument).collect();
        let work = self.launch_work(&kernel, blocks[0], arguments);
        self.submit(on, work)
    }
}

entries! {
    fn cuLibraryLoadData(world, handle: &mut usize, image: *const c_char) {
        let gpu = world.current()?;
        world.unsafe_in_capture()?;
        let start = world.read(image.expose_provenance() as u64, 16);
        let is_cubin = start.starts_with(b"\x7fELF");
        let too_new = is_cubin && start[ELF_ABI.0] >= ELF_ABI.1 && world.version < 13000;
        require(!too_new, CUDA_ERROR_INVALID_IMAGE)?;
        // SAFETY: an image that is not a binary is terminated PTX.
        let ptx = (!is_cubin && start[..2] != [0x50, 0xED]).then(|| unsafe { CStr::from_ptr(image) });
        let mut library = world.load(gpu, ptx.map(CStr::to_string_lossy).as_deref())?;
        if is_cubin {
            library.entries = world.cubin_entries(image.expose_provenance());
        }
        *handle = world.new_handle();
        world.libraries.insert(*handle, library);
        Ok(())
    }

    fn cuLibraryUnload(world, handle: usize) {
        world.current()?;
        let library = world.libraries.remove(&handle).ok_or_else(|| world.stale("library", handle))?;
        world.kernels.retain(|_, kernel| kernel.library != handle);
        let mut addresses = library.globals.values().map(|global| global.0);
        addresses.try_for_each(|address| world.free_now(address, |origin| origin == Origin::Module))
    }

    fn cuLibraryGetModule(world, module: &mut usize, library: usize) {
        world.library(library)?;
        put(module, library)
    }

    fn cuLibraryGetKernel(world, handle: &mut usize, library: usize, name: *const c_char) {
        let name = text(name);
        let parameters = world.library(library)?.entries.get(&name);
        let parameters = parameters.ok_or(CUDA_ERROR_NOT_FOUND)?.clone();
        *handle = world.new_handle();
        world.kernels.insert(*handle, Kernel { library, name, parameters, most_shared: DEFAULT_SHARED });
        Ok(())
    }

    fn cuLibraryGetGlobal(world, address: &mut u64, len: &mut usize, library: usize, name: *const c_char) {
        (*address, *len) = *world.library(library)?.globals.get(&text(name)).ok_or(CUDA_ERROR_NOT_FOUND)?;
        Ok(())
    }

    fn cuKernelGetFunction(world, function: &mut usize, kernel: usize) {
        world.current()?;
        world.kernel(kernel)?;
        put(function, kernel)
    }

    fn cuKernelGetAttribute(world, value: &mut c_int, which: CUfunction_attribute, kernel: usize) {
        let kernel = world.kernel(kernel)?;
        put(value, match which {
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => 1024,
            CU_FUNC_ATTRIBUTE_PTX_VERSION => {
                world.library(kernel.library)?.target.unwrap_or(setting("SIM_CAPABILITY", 80) as i32)
            }
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => kernel.most_shared as c_int,
            _ => 0,
        })
    }

    fn cuKernelSetAttribute(world, which: CUfunction_attribute, value: c_int, kernel: usize) {
        world.kernel(kernel)?;
        if which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES {
            world.kernels.entry(kernel).and_modify(|kernel| kernel.most_shared = value as usize);
        }
        Ok(())
    }

    fn cuKernelGetParamInfo(world, kernel: usize, index: usize, _offset: &mut usize, size: &mut usize) {
        put(size, *world.kernel(kernel)?.parameters.get(index).ok_or(CUDA_ERROR_INVALID_VALUE)?)
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(world, blocks: &mut u32, kernel: usize, threads: u32) {
        world.kernel(kernel)?;
        put(blocks, resident_blocks(threads))
    }

    fn cuOccupancyMaxPotentialBlockSize(world, blocks: &mut c_int, threads: &mut c_int, kernel: usize) {
        (*blocks, *threads) = (2 * MULTIPROCESSORS, 1024);
        world.kernel(kernel).map(drop)
    }

    fn cuTensorMapEncodeTiled(
        world, map: &mut CUtensorMap, _element: CUtensorMapDataType, rank: u32, address: u64,
        sizes: *const u64, strides: *const u64,
    ) {
        world.current()?;
        let axes = rank as usize;
        require((1..=5).contains(&axes) && address.is_multiple_of(16), CUDA_ERROR_INVALID_VALUE)?;
        // SAFETY: the caller passes a size for each axis, and a stride for each but the first.
        let (sizes, strides) = unsafe { (from_raw_parts(sizes, axes), from_raw_parts(strides, axes - 1)) };
        let suits = sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40);
        require(suits, CUDA_ERROR_INVALID_VALUE)?;
        put(map, CUtensorMap::default())
    }

    fn cuLaunchKernel(
        world, kernel: usize, x: u32, y: u32, z: u32, _tx: u32, _ty: u32, _tz: u32,
        shared: u32, stream: usize, values: *const u64,
    ) {
        world.in_context_of(stream, |world| world.launch(kernel, [x, y, z], shared, stream, values))
    }

    fn cuLaunchKernelEx(world, shape: &CUlaunchConfig, kernel: usize, values: *const u64) {
        // SAFETY: the caller passes that many attributes.
        let mut ids = (0..shape.numAttrs as usize).map(|index| unsafe { (*shape.attrs.add(index)).id });
        if world.version < 12030 && ids.any(|id| id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
            world.uncaptured(shape.hStream.addr())?;
        }
        let blocks = [shape.gridDimX, shape.gridDimY, shape.gridDimZ];
        world.launch(kernel, blocks, shape.sharedMemBytes, shape.hStream.addr(), values)
    }
}
