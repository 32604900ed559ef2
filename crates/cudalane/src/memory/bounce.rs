//! Small uploads.
//!
//! The driver is fastest with small pageable copies, which need no pinned chunk and no event. But it
//! does not promise to have read the source when it returns. So it is handed a copy, which stays
//! untouched until the stream has passed it.

use std::sync::{Arc, Mutex};

use super::{Allocation, Backing};
use crate::backend::host::HeapBlock;
use crate::order::Ledger;
use crate::sync::lock;
use crate::{Device, Result};

/// The largest upload that takes this path.
pub(super) const LARGEST: usize = 16 << 10;
const SMALLEST_BLOCK: usize = 4 << 10;
const LARGEST_BLOCK: usize = 256 << 10;
const CACHE_LINE: usize = 64;

/// One stream's block of copies.
#[derive(Default)]
pub(crate) struct Bounce(Mutex<Option<Block>>);

struct Block {
    allocation: Arc<Allocation>,
    size: usize,
    used: usize,
}

impl Bounce {
    /// Copies `bytes`, and returns the copy with the allocation that the upload has to read.
    pub(super) fn hold(
        &self,
        device: &Device,
        bytes: &[u8],
    ) -> Result<(Arc<Allocation>, *const u8)> {
        let mut current = lock(&self.0);
        let has_room = current.as_mut().is_some_and(|block| block.make_room(bytes.len()));
        let block = match &mut *current {
            Some(block) if has_room => block,
            _ => {
                let grown = current.as_ref().map_or(SMALLEST_BLOCK, |full| 4 * full.size);
                let size = grown.min(LARGEST_BLOCK).max(bytes.len().next_power_of_two());
                let memory = HeapBlock::new(size)?;
                let (address, backing) = (memory.address(), Backing::Recyclable(Box::new(memory)));
                let allocation = Allocation::new(device, address, Ledger::default(), backing);
                current.insert(Block { allocation: Arc::new(allocation), size, used: 0 })
            }
        };
        let copy = super::host_pointer(block.allocation.address + block.used as u64);
        block.used += bytes.len().next_multiple_of(CACHE_LINE);
        // SAFETY: the block has room here, which no queued copy reads.
        unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok((block.allocation.clone(), copy))
    }
}

impl Block {
    /// Starts again at the front if every upload from this block has finished.
    fn make_room(&mut self, bytes: usize) -> bool {
        if Arc::get_mut(&mut self.allocation).is_some_and(|a| a.ledger.conflicts(true).is_empty()) {
            self.used = 0;
        }
        self.used + bytes <= self.size
    }
}
