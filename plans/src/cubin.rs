//! Reads what a kernel needs of a GPU out of its cubin, which is a 64-bit little-endian ELF file.

use crate::Resources;

const ELF_SIGNATURE: &[u8] = b"\x7fELF\x02\x01";
const MACHINE_CUDA: u64 = 190;
const SECTION_HEADER_BYTES: u64 = 64;
const SYMBOL_BYTES: usize = 24;

/// Records of `.nv.info` in this form carry a payload; in every other form they are four bytes long.
const FORM_SIZED: u64 = 4;
const FRAME_SIZE: u64 = 0x11;
const MIN_STACK_SIZE: u64 = 0x12;
const REGISTER_COUNT: u64 = 0x2f;

/// From `sm_90` on, a kernel's shared section begins with the bytes that the system keeps for itself.
const RESERVED_SHARED_BYTES: u64 = 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CubinError {
    #[error("the image is not a cubin")]
    NotACubin,
    #[error("the cubin points outside itself")]
    Truncated,
    #[error("the cubin has no {0}")]
    Missing(String),
}

pub fn resources(image: &[u8], entry: &str) -> Result<Resources, CubinError> {
    let reserved = if arch(image)? >= 90 { RESERVED_SHARED_BYTES } else { 0 };
    let sections = sections(image)?;
    let find = |name: &str| sections.iter().find(|section| section.name == name.as_bytes());
    let contents = |name: &str| match find(name) {
        Some(section) => slice(image, section.offset, section.bytes),
        None => Err(CubinError::Missing(format!("section {name}"))),
    };

    let names = contents(".strtab")?;
    let is_entry = |symbol: &[u8]| number(symbol, 0, 4).and_then(|at| text(names, at)) == Ok(entry.as_bytes());
    let symbol = contents(".symtab")?.chunks_exact(SYMBOL_BYTES).position(is_entry);
    let symbol = symbol.ok_or_else(|| CubinError::Missing(format!("entry point {entry}")))? as u64;

    let records = contents(".nv.info")?;
    let (mut at, mut registers, mut local_bytes) = (0, None, 0);
    while at < records.len() as u64 {
        let (form, attribute) = (number(records, at, 1)?, number(records, at + 1, 1)?);
        let payload = if form == FORM_SIZED { number(records, at + 2, 2)? } else { 0 };
        if payload == 8 && number(records, at + 4, 4)? == symbol {
            let value = number(records, at + 8, 4)? as u32;
            match attribute {
                REGISTER_COUNT => registers = Some(value),
                FRAME_SIZE | MIN_STACK_SIZE => local_bytes = local_bytes.max(value),
                _ => {}
            }
        }
        at += 4 + payload;
    }
    let shared = find(&format!(".nv.shared.{entry}")).map_or(0, |section| section.bytes.saturating_sub(reserved));
    Ok(Resources {
        registers: registers.ok_or_else(|| CubinError::Missing(format!("register count for {entry}")))?,
        static_shared_bytes: shared.try_into().unwrap_or(u32::MAX),
        local_bytes,
    })
}

/// What the image was assembled for: 86 for `sm_86`.
pub fn arch(image: &[u8]) -> Result<u32, CubinError> {
    if !is_elf(image) || number(image, 18, 2)? != MACHINE_CUDA {
        return Err(CubinError::NotACubin);
    }
    // Version 8 of the ABI moved the number from the first byte of the flags to the second.
    let at = if number(image, 8, 1)? >= 8 { 49 } else { 48 };
    Ok(number(image, at, 1)? as u32)
}

pub(crate) fn is_elf(image: &[u8]) -> bool {
    image.starts_with(ELF_SIGNATURE)
}

struct Section<'a> {
    name: &'a [u8],
    offset: u64,
    bytes: u64,
}

fn sections(image: &[u8]) -> Result<Vec<Section<'_>>, CubinError> {
    let table = slice(image, number(image, 40, 8)?, number(image, 60, 2)? * SECTION_HEADER_BYTES)?;
    let names = slice(table, number(image, 62, 2)? * SECTION_HEADER_BYTES, SECTION_HEADER_BYTES)?;
    let names = slice(image, number(names, 24, 8)?, number(names, 32, 8)?)?;
    let section = |header| {
        let name = text(names, number(header, 0, 4)?)?;
        Ok(Section { name, offset: number(header, 24, 8)?, bytes: number(header, 32, 8)? })
    };
    table.chunks_exact(SECTION_HEADER_BYTES as usize).map(section).collect()
}

fn slice(bytes: &[u8], offset: u64, length: u64) -> Result<&[u8], CubinError> {
    let end = offset.checked_add(length).filter(|&end| end <= bytes.len() as u64).ok_or(CubinError::Truncated)?;
    Ok(&bytes[offset as usize..end as usize])
}

fn number(bytes: &[u8], offset: u64, length: u64) -> Result<u64, CubinError> {
    Ok(slice(bytes, offset, length)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn text(table: &[u8], offset: u64) -> Result<&[u8], CubinError> {
    table.get(offset as usize..).and_then(|rest| rest.split(|&byte| byte == 0).next()).ok_or(CubinError::Truncated)
}
