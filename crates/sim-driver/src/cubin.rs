//! Reads the kernels' parameter sizes from a cubin, which is an ELF file.

use std::collections::HashMap;
use std::ffi::CStr;

use crate::world::World;

/// Each kernel has a section of attributes, named with this prefix.
const ATTRIBUTES: &str = ".nv.info.";
/// The format of an attribute that has a length and a body. The others are four bytes in all.
const SIZED: usize = 4;
const PARAMETER: usize = 0x17;

impl World {
    fn number(&mut self, address: usize, width: usize) -> usize {
        self.read(address as u64, width)
            .iter()
            .rev()
            .fold(0, |sum, &byte| sum << 8 | usize::from(byte))
    }

    pub fn cubin_entries(&mut self, image: usize) -> HashMap<String, Vec<usize>> {
        let (table, entry_size) =
            (image + self.number(image + 0x28, 8), self.number(image + 0x3A, 2));
        let names = table + entry_size * self.number(image + 0x3E, 2);
        let names = image + self.number(names + 0x18, 8);
        let mut entries = HashMap::new();
        for section in (0..self.number(image + 0x3C, 2)).map(|index| table + entry_size * index) {
            let name = std::ptr::with_exposed_provenance(names + self.number(section, 4));
            // SAFETY: the program vouches for its cubin, whose section names are terminated.
            let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
            if let Some(kernel) = name.strip_prefix(ATTRIBUTES) {
                let (start, len) =
                    (image + self.number(section + 0x18, 8), self.number(section + 0x20, 8));
                entries.insert(kernel.to_owned(), self.parameters(start, start + len));
            }
        }
        entries
    }

    fn parameters(&mut self, mut at: usize, end: usize) -> Vec<usize> {
        let mut found = Vec::new();
        while at < end {
            let sized = self.number(at, 1) == SIZED;
            if sized && self.number(at + 1, 1) == PARAMETER {
                found.push((self.number(at + 8, 2), self.number(at + 12, 4) >> 18));
            }
            at += 4 + if sized { self.number(at + 2, 2) } else { 0 };
        }
        found.sort();
        found.into_iter().map(|(_position, size)| size).collect()
    }
}
