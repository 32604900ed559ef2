//! Checks that a binary image is whole. The driver takes no length, and would read past a cut one.

use crate::Result;
use crate::error::{ensure, error};

const ELF: &[u8] = b"\x7fELF";
const FATBIN: &[u8] = &0xBA55_ED50u32.to_le_bytes();

/// The little-endian integer of `width` bytes at `offset`.
fn number(image: &[u8], offset: usize, width: usize) -> Option<u128> {
    let bytes = image.get(offset..offset + width)?;
    Some(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u128::from(byte)))
}

/// Where the later of an ELF file's two tables ends. The contents come before them.
fn elf_size(image: &[u8]) -> Option<u128> {
    let table = |start, entry_size, count| {
        Some(number(image, start, 8)? + number(image, entry_size, 2)? * number(image, count, 2)?)
    };
    Some(table(0x20, 0x36, 0x38)?.max(table(0x28, 0x3A, 0x3C)?))
}

pub(super) fn check_whole(image: &[u8]) -> Result<()> {
    let claimed = if image.starts_with(ELF) {
        elf_size(image)
    } else if image.starts_with(FATBIN) {
        number(image, 6, 2).zip(number(image, 8, 8)).map(|(header, body)| header + body)
    } else {
        return Err(error!(InvalidInput, "load", "the image is neither a cubin nor a fatbin"));
    };
    let len = image.len();
    let whole = claimed.is_some_and(|claimed| claimed <= len as u128);
    ensure!(whole, InvalidInput, "load", "the image is truncated at {len} bytes");
    Ok(())
}
