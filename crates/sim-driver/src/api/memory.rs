//! Allocation, pools, copies and fills.

use cudalane_sys::driver::*;

use super::put;
use crate::memory::{Access, Origin, Pool, is_device_address};
use crate::schedule::{Action, Work};
use crate::world::{CURRENT, Outcome, World, require, setting};

impl World {
    fn pool(&mut self, handle: usize) -> Outcome<&mut Pool> {
        if self.pools.get(&handle).is_none_or(|pool| pool.destroyed) {
            return Err(self.stale("pool", handle));
        }
        self.pools.get_mut(&handle).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    fn default_pool(&mut self, gpu: usize) -> Outcome<usize> {
        require(setting("SIM_POOLS", 1) == 1, CUDA_ERROR_NOT_SUPPORTED)?;
        let gpu = self.healthy(gpu)?;
        let handle = self.gpus[gpu].default_pool.unwrap_or_else(|| self.new_handle());
        self.pools.entry(handle).or_insert(Pool { gpu, ..Pool::default() });
        Ok(*self.gpus[gpu].default_pool.insert(handle))
    }

    /// Without a pool, the memory is from the default one of the stream's GPU.
    fn allocate_async(&mut self, len: usize, pool: Option<usize>, stream: usize) -> Outcome<u64> {
        let id = self.in_context_of(stream, |world| world.uncaptured(stream))?;
        let gpu = self.stream(id).gpu;
        let pool = pool.map_or_else(|| self.default_pool(gpu), Ok)?;
        let address = self.allocate_from(pool, len)?;
        let accesses = vec![Access { address, len, write: true }];
        self.enqueue(id, Work::new("an allocation", accesses, false, |_, _| {}));
        Ok(address)
    }

    fn pool_attribute(&mut self, handle: usize, which: CUmemPool_attribute) -> Outcome<&mut usize> {
        let pool = self.pool(handle)?;
        match which {
            CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => Ok(&mut pool.threshold),
            CU_MEMPOOL_ATTR_USED_MEM_CURRENT => Ok(&mut pool.used),
            CU_MEMPOOL_ATTR_USED_MEM_HIGH => Ok(&mut pool.used_high),
            CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => Ok(&mut pool.reserved),
            CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => Ok(&mut pool.reserved_high),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    /// A copy other than the peer copy.
    fn plain_copy(&mut self, stream: usize, to: u64, from: u64, len: usize) -> Outcome {
        let id = self.stream_id(stream)?;
        let gpu = self.stream(id).gpu;
        if self.is_in_closed_pool(to, gpu) || self.is_in_closed_pool(from, gpu) {
            self.violation("wrong device: a plain copy of a pool with no peer access".into());
        }
        if CURRENT.get().is_none() {
            self.violation("a plain copy was made with no context current".into());
        }
        self.copy(stream, to, from, len)
    }

    /// Even a pageable copy is put off, which the driver's contract allows.
    fn copy(&mut self, stream: usize, to: u64, from: u64, len: usize) -> Outcome {
        require(len == 0 || (to != 0 && from != 0), CUDA_ERROR_INVALID_VALUE)?;
        let accesses =
            [(from, false), (to, true)].map(|(address, write)| Access { address, len, write });
        let work = Work::new("a copy", accesses.into(), false, move |world, _| {
            let bytes = world.read(from, len);
            world.write(to, &bytes);
        });
        self.submit(stream, if len == 0 { Work::marker(Action::Nothing) } else { work })
    }

    fn set(&mut self, stream: usize, address: u64, word: &[u8], count: usize) -> Outcome {
        require(
            address != 0 && address.is_multiple_of(word.len() as u64),
            CUDA_ERROR_INVALID_VALUE,
        )?;
        let (word, access) =
            (word.to_vec(), Access { address, len: word.len() * count, write: true });
        let write = move |world: &mut World, _| world.write(address, &word.repeat(count));
        self.submit(stream, Work::new("a fill", vec![access], true, write))
    }

    /// Frees as the blocking functions do, which breaks a capture.
    fn free_blocking(&mut self, address: u64, origins: fn(Origin) -> bool) -> Outcome {
        let gpu = self.current()?;
        self.break_captures(gpu)?;
        self.free_now(address, origins)
    }
}

pub const MOST_PITCH: usize = 1 << 20;

pub fn set_access(users: &mut Vec<usize>, access: &CUmemAccessDesc_st) {
    let gpu = access.location.id as usize;
    users.retain(|&user| user != gpu);
    users.extend((access.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE).then_some(gpu));
}

fn is_device_memory(origin: Origin) -> bool {
    matches!(origin, Origin::Pool(_) | Origin::Unpooled)
}

entries! {
    fn cuMemGetInfo(world, free: &mut usize, total: &mut usize) {
        *total = crate::world::MEMORY;
        put(free, world.free_bytes(world.current()?))
    }

    fn cuMemAlloc(world, address: &mut u64, len: usize) {
        let gpu = world.current()?;
        require(len > 0, CUDA_ERROR_INVALID_VALUE)?;
        require(len <= world.free_bytes(gpu), CUDA_ERROR_OUT_OF_MEMORY)?;
        put(address, world.add_block(gpu, Origin::Unpooled, len, 0))
    }

    fn cuMemFree(world, address: u64) { world.free_blocking(address, is_device_memory) }

    fn cuMemAllocFromPoolAsync(world, address: &mut u64, len: usize, pool: usize, stream: usize) {
        put(address, world.allocate_async(len, Some(pool), stream)?)
    }

    fn cuMemAllocAsync(world, address: &mut u64, len: usize, stream: usize) {
        put(address, world.allocate_async(len, None, stream)?)
    }

    fn cuDeviceGetDefaultMemPool(world, pool: &mut usize, gpu: i32) { put(pool, world.default_pool(gpu as usize)?) }
    fn cuDeviceGetMemPool(world, pool: &mut usize, gpu: i32) { put(pool, world.default_pool(gpu as usize)?) }

    fn cuMemFreeAsync(world, address: u64, stream: usize) {
        let id = world.in_context_of(stream, |world| world.uncaptured(stream))?;
        let accesses = vec![world.begin_free(address, is_device_memory)?];
        world.enqueue(id, Work::new("a free", accesses, false, move |world, _| world.remove_block(address)));
        world.blocks.entry(address).and_modify(|block| block.freed = true);
        Ok(())
    }

    fn cuMemPoolCreate(world, handle: &mut usize, properties: &CUmemPoolProps_st) {
        require(setting("SIM_POOLS", 1) == 1, CUDA_ERROR_NOT_SUPPORTED)?;
        let gpu = world.healthy(properties.location.id as usize)?;
        *handle = world.new_handle();
        world.pools.insert(*handle, Pool { gpu, ..Pool::default() });
        Ok(())
    }

    fn cuMemPoolDestroy(world, handle: usize) {
        // The contract allows this, but driver 580 goes on to use freed memory of its own.
        if world.blocks.values().any(|block| block.freed && block.origin == Origin::Pool(handle)) {
            world.violation("a pool was destroyed with frees pending".into());
        }
        put(&mut world.pool(handle)?.destroyed, true)
    }

    fn cuMemPoolGetAttribute(world, handle: usize, which: CUmemPool_attribute, value: &mut usize) {
        put(value, *world.pool_attribute(handle, which)?)
    }

    fn cuMemPoolSetAttribute(world, handle: usize, which: CUmemPool_attribute, value: &usize) {
        put(world.pool_attribute(handle, which)?, *value)
    }

    fn cuMemPoolTrimTo(world, handle: usize, keep: usize) {
        let pool = world.pool(handle)?;
        pool.reserved = pool.reserved.min(keep).max(pool.used);
        Ok(())
    }

    fn cuMemPoolSetAccess(world, handle: usize, access: &CUmemAccessDesc_st, _count: usize) {
        set_access(&mut world.pool(handle)?.peers, access);
        Ok(())
    }

    fn cuMemHostAlloc(world, address: &mut u64, len: usize, _flags: u32) {
        let gpu = world.current()?;
        put(address, world.add_block(gpu, Origin::Pinned, len, 0))
    }

    fn cuMemFreeHost(world, address: u64) { world.free_blocking(address, |origin| origin == Origin::Pinned) }

    fn cuMemHostRegister(world, address: u64, len: usize, _flags: u32) {
        let gpu = world.current()?;
        require(world.block_at(address).is_none(), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)?;
        world.add_block(gpu, Origin::Registered, len, address);
        Ok(())
    }

    fn cuMemHostUnregister(world, address: u64) {
        world.current()?;
        world.free_now(address, |origin| origin == Origin::Registered)
    }

    fn cuMemHostGetDevicePointer(world, mapped: &mut u64, address: u64, _flags: u32) {
        world.block_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        put(mapped, address)
    }

    fn cuPointerGetAttribute(world, value: &mut u32, which: CUpointer_attribute, address: u64) {
        let (_, block) = world.block_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let kind = if is_device_address(address) { CU_MEMORYTYPE_DEVICE } else { CU_MEMORYTYPE_HOST };
        match which {
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE => put(value, kind.0),
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => put(value, block.gpu as u32),
            _ => Err(CUDA_ERROR_NOT_SUPPORTED),
        }
    }

    fn cuMemcpyAsync(world, to: u64, from: u64, len: usize, on: usize) { world.plain_copy(on, to, from, len) }
    fn cuMemcpyHtoDAsync(world, to: u64, from: u64, len: usize, on: usize) { world.plain_copy(on, to, from, len) }
    fn cuMemcpyDtoHAsync(world, to: u64, from: u64, len: usize, on: usize) { world.plain_copy(on, to, from, len) }

    fn cuMemcpyPeerAsync(world, to: u64, _taker: usize, from: u64, _giver: usize, len: usize, on: usize) {
        world.uncaptured(on)?;
        world.copy(on, to, from, len)
    }

    fn cuMemcpy2DAsync(world, block: &CUDA_MEMCPY2D_st, on: usize) {
        let (read, written, width) = (block.srcPitch, block.dstPitch, block.WidthInBytes);
        require(read.min(written) >= width && read.max(written) <= MOST_PITCH, CUDA_ERROR_INVALID_VALUE)?;
        (0..block.Height).try_for_each(|row| {
            let (to, from) = (block.dstDevice + (row * written) as u64, block.srcDevice + (row * read) as u64);
            world.plain_copy(on, to, from, width)
        })
    }

    fn cuMemsetD8Async(world, to: u64, word: u8, n: usize, on: usize) { world.set(on, to, &[word], n) }
    fn cuMemsetD16Async(world, to: u64, word: u16, n: usize, on: usize) { world.set(on, to, &word.to_ne_bytes(), n) }
    fn cuMemsetD32Async(world, to: u64, word: u32, n: usize, on: usize) { world.set(on, to, &word.to_ne_bytes(), n) }
}
