//! Devices and contexts.

use std::ffi::{CStr, c_char, c_int};

use cudalane_sys::driver::*;

use super::put;
use crate::memory::Origin;
use crate::world::{CURRENT, FIRST_CONTEXT, Gpu, MEMORY, require, setting};

pub const MULTIPROCESSORS: c_int = 4;

fn attribute(attribute: CUdevice_attribute) -> Option<usize> {
    let capability = setting("SIM_CAPABILITY", 80);
    Some(match attribute {
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => capability / 10,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => capability % 10,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => MULTIPROCESSORS as usize,
        CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => setting("SIM_POOLS", 1),
        CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => setting("SIM_PAGES", 1),
        CU_DEVICE_ATTRIBUTE_MAX_PITCH => super::memory::MOST_PITCH,
        CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH => usize::from(capability >= 90),
        CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH => 1,
        CU_DEVICE_ATTRIBUTE_WARP_SIZE => 32,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK => 1024,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => 2048,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR => 32,
        CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR => 64 << 10,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK => 48 << 10,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        | CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => match capability {
            ..80 => 64 << 10,
            90 => 227 << 10,
            _ => 99 << 10,
        },
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => 4 << 20,
        other => return (other.0 < CU_DEVICE_ATTRIBUTE_MAX.0).then_some(0),
    })
}

fn name(status: CUresult) -> &'static CStr {
    match status {
        CUDA_ERROR_INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        CUDA_ERROR_OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        CUDA_ERROR_NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        CUDA_ERROR_LAUNCH_FAILED => c"CUDA_ERROR_LAUNCH_FAILED",
        _ => c"CUDA_ERROR_UNKNOWN",
    }
}

entries! {
    fn cuGetErrorName(_, status: CUresult, text: &mut *const c_char) { put(text, name(status).as_ptr()) }
    fn cuGetErrorString(_, _status: CUresult, text: &mut *const c_char) { put(text, c"simulated".as_ptr()) }
    fn cuInit(world, _flags: u32) { require(!world.gpus.is_empty(), CUDA_ERROR_NO_DEVICE) }
    fn cuDriverGetVersion(world, version: &mut c_int) { put(version, world.version as c_int) }
    fn cuDeviceGetCount(world, count: &mut c_int) { put(count, world.gpus.len() as c_int) }
    fn cuDeviceGet(_, device: &mut c_int, ordinal: c_int) { put(device, ordinal) }
    fn cuDeviceGetName(_, text: &mut [u8; 14]) { put(text, *b"Simulated GPU\0") }
    fn cuDeviceTotalMem(_, bytes: &mut usize) { put(bytes, MEMORY) }

    fn cuDeviceGetAttribute(_, value: &mut c_int, which: CUdevice_attribute) {
        put(value, attribute(which).ok_or(CUDA_ERROR_INVALID_VALUE)? as c_int)
    }

    fn cuDevicePrimaryCtxRetain(world, context: &mut usize, gpu: c_int) {
        world.gpus[gpu as usize].is_reset = false;
        put(context, FIRST_CONTEXT + gpu as usize)
    }

    fn cuDevicePrimaryCtxReset(world, gpu: c_int) {
        let gpu = gpu as usize;
        world.streams.retain(|_, stream| stream.gpu != gpu);
        world.events.retain(|_, event| event.gpu != gpu);
        world.blocks.retain(|_, block| block.gpu != gpu || matches!(block.origin, Origin::Pool(_)));
        let Gpu { resets, default_pool, .. } = world.gpus[gpu];
        put(&mut world.gpus[gpu], Gpu { resets: resets + 1, is_reset: true, default_pool, ..Gpu::default() })
    }

    fn cuCtxGetId(world, context: usize, id: &mut u64) {
        let gpu = world.context(context)?;
        put(id, world.gpus[gpu].resets << 8 | gpu as u64)
    }

    fn cuCtxGetCurrent(_, context: &mut usize) {
        put(context, CURRENT.get().map_or(0, |gpu| FIRST_CONTEXT + gpu))
    }

    fn cuCtxSetCurrent(_, context: usize) {
        CURRENT.set(context.checked_sub(FIRST_CONTEXT));
        Ok(())
    }

    fn cuCtxGetDevice(world, gpu: &mut c_int) { put(gpu, world.context(0)? as c_int) }

    fn cuCtxGetStreamPriorityRange(world, least: &mut c_int, most: &mut c_int) {
        (*least, *most) = (0, -5);
        world.current().map(drop)
    }

    fn cuCtxSynchronize(world) {
        let gpu = world.current()?;
        world.break_captures(gpu)?;
        let streams = world.streams.iter().filter(|(_, stream)| stream.gpu == gpu);
        let tails: Vec<_> = streams.map(|(&id, s)| ((id, s.issued), s.clock.clone())).collect();
        tails.into_iter().try_for_each(|tail| world.finish(gpu, tail))
    }

    fn cuDeviceCanAccessPeer(_, can: &mut c_int, gpu: c_int, peer: c_int) {
        put(can, c_int::from(gpu != peer && setting("SIM_PEERS", 1) == 1))
    }

    fn cuCtxEnablePeerAccess(world, owner: usize, _flags: u32) {
        let gpu = world.current()?;
        let peers = &mut world.gpus[owner - FIRST_CONTEXT].peers;
        require(!peers.contains(&gpu), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)?;
        peers.push(gpu);
        Ok(())
    }

    fn cuCtxDisablePeerAccess(world, owner: usize) {
        let gpu = world.current()?;
        let peers = &mut world.gpus[owner - FIRST_CONTEXT].peers;
        require(peers.contains(&gpu), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)?;
        peers.retain(|&peer| peer != gpu);
        Ok(())
    }
}
