//! Reads what a kernel needs of a GPU out of its cubin, which is a 64-bit little-endian ELF file.

use crate::Resources;
use object::LittleEndian;
use object::elf::{EM_CUDA, FileHeader64, SHT_SYMTAB};
use object::read::elf::{FileHeader, SectionHeader};

/// Records of `.nv.info` in this form carry a payload; in every other form they are four bytes long.
const FORM_SIZED: u8 = 4;
const FRAME_SIZE: u8 = 0x11;
const MIN_STACK_SIZE: u8 = 0x12;
const REGISTER_COUNT: u8 = 0x2f;

/// From `sm_90` on, a kernel's shared section begins with the bytes that the system keeps for itself.
const RESERVED_SHARED_BYTES: u64 = 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CubinError {
    #[error("the image is not a cubin")]
    NotACubin,
    #[error("the cubin is damaged: {0}")]
    Damaged(String),
    #[error("the cubin has no {0}")]
    Missing(String),
}

type Header = FileHeader64<LittleEndian>;

impl From<object::Error> for CubinError {
    fn from(error: object::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

fn header(image: &[u8]) -> Result<&Header, CubinError> {
    let is_cubin = |header: &&Header| header.is_little_endian() && header.e_machine(LittleEndian) == EM_CUDA;
    Header::parse(image).ok().filter(is_cubin).ok_or(CubinError::NotACubin)
}

/// What the image was assembled for: 86 for `sm_86`.
pub fn arch(image: &[u8]) -> Result<u32, CubinError> {
    let header = header(image)?;
    // Version 8 of the ABI moved the number from the first byte of the flags to the second.
    Ok(header.e_flags(LittleEndian).to_le_bytes()[usize::from(header.e_ident.abi_version >= 8)].into())
}

pub fn section<'a>(image: &'a [u8], name: &str) -> Result<&'a [u8], CubinError> {
    let found = header(image)?.sections(LittleEndian, image)?.section_by_name(LittleEndian, name.as_bytes());
    Ok(found.ok_or_else(|| CubinError::Missing(format!("section {name}")))?.1.data(LittleEndian, image)?)
}

pub fn resources(image: &[u8], entry: &str) -> Result<Resources, CubinError> {
    let sections = header(image)?.sections(LittleEndian, image)?;
    let symbols = sections.symbols(LittleEndian, image, SHT_SYMTAB)?;
    let symbol = symbols.iter().position(|symbol| symbols.symbol_name(LittleEndian, symbol) == Ok(entry.as_bytes()));
    let symbol = symbol.ok_or_else(|| CubinError::Missing(format!("entry point {entry}")))? as u32;

    let (mut records, mut registers, mut local_bytes) = (section(image, ".nv.info")?, None, 0);
    while let Some((&[form, attribute, low, high], rest)) = records.split_first_chunk() {
        let length = if form == FORM_SIZED { u16::from_le_bytes([low, high]).into() } else { 0 };
        let (payload, rest) =
            rest.split_at_checked(length).ok_or(CubinError::Damaged("a record is cut short".into()))?;
        if let (&[owner, value], []) = payload.as_chunks()
            && u32::from_le_bytes(owner) == symbol
        {
            match (attribute, u32::from_le_bytes(value)) {
                (REGISTER_COUNT, value) => registers = Some(value),
                (FRAME_SIZE | MIN_STACK_SIZE, value) => local_bytes = local_bytes.max(value),
                _ => {}
            }
        }
        records = rest;
    }
    let reserved = if arch(image)? >= 90 { RESERVED_SHARED_BYTES } else { 0 };
    let shared = sections.section_by_name(LittleEndian, format!(".nv.shared.{entry}").as_bytes());
    let shared = shared.map_or(0, |(_, section)| section.sh_size(LittleEndian).saturating_sub(reserved));
    Ok(Resources {
        registers: registers.ok_or_else(|| CubinError::Missing(format!("register count for {entry}")))?,
        static_shared_bytes: shared.try_into().unwrap_or(u32::MAX),
        local_bytes,
    })
}
