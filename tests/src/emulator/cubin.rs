//! Wraps an emulated kernel as a cubin, so that the verifier needs no exception for it.

use object::elf::{self, FileHeader64, Ident, SectionHeader64, Sym64};
use object::{LittleEndian as Little, U16, U32, U64, bytes_of};
use strata_plan::Resources;

/// The section that holds the kernel's shared library.
pub(super) const LIBRARY: &str = ".emulated";

/// An image with only what the verifier reads, and `library`.
pub fn cubin(entry: &str, arch: u32, resources: Resources, library: &[u8]) -> Vec<u8> {
    let shared = format!(".nv.shared.{entry}");
    let names = [entry, ".strtab", ".symtab", ".nv.info", &shared, LIBRARY];
    let name_at =
        |index: usize| U32::new(Little, 1 + names[..index].iter().map(|name| name.len() as u32 + 1).sum::<u32>());
    let strings = format!("\0{}\0", names.join("\0"));
    let symbols = [Sym64::default(), Sym64 { st_name: name_at(0), ..Sym64::default() }];
    // Records of eight bytes about symbol 1: its registers and its frame.
    let record = |attribute: u8, value: u32| [[4, attribute, 8, 0], 1u32.to_le_bytes(), value.to_le_bytes()];
    let info = [record(0x2f, resources.registers), record(0x11, resources.local_bytes)];
    let shared_bytes = u64::from(resources.static_shared_bytes) + if arch >= 90 { 1024 } else { 0 };

    let (word, long) = (|value| U32::new(Little, value), |value| U64::new(Little, value));
    let (mut body, mut table) =
        (vec![0; size_of::<FileHeader64<Little>>()], vec![0; size_of::<SectionHeader64<Little>>()]);
    let sections = [
        (elf::SHT_STRTAB, strings.as_bytes()),
        (elf::SHT_SYMTAB, object::bytes_of_slice(&symbols)),
        (elf::SHT_PROGBITS, info.as_flattened().as_flattened()),
        (elf::SHT_NOBITS, &[]),
        (elf::SHT_PROGBITS, library),
    ];
    for (index, (kind, bytes)) in (1..).zip(sections) {
        table.extend(bytes_of(&SectionHeader64 {
            sh_name: name_at(index),
            sh_type: word(kind),
            sh_flags: long(0),
            sh_addr: long(0),
            sh_offset: long(body.len() as u64),
            sh_size: long(if kind == elf::SHT_NOBITS { shared_bytes } else { bytes.len() as u64 }),
            sh_link: word(1),
            sh_info: word(0),
            sh_addralign: long(1),
            sh_entsize: long(0),
        }));
        body.extend(bytes);
    }
    let half = |value: usize| U16::new(Little, value as u16);
    let header = FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: 0,
            abi_version: 7,
            padding: [0; 7],
        },
        e_type: half(elf::ET_EXEC.into()),
        e_machine: half(elf::EM_CUDA.into()),
        e_version: word(1),
        e_entry: long(0),
        e_phoff: long(0),
        e_shoff: long(body.len() as u64),
        e_flags: word(arch),
        e_ehsize: half(size_of::<FileHeader64<Little>>()),
        e_phentsize: half(0),
        e_phnum: half(0),
        e_shentsize: half(size_of::<SectionHeader64<Little>>()),
        e_shnum: half(1 + sections.len()),
        e_shstrndx: half(1),
    };
    [bytes_of(&header), &body[size_of_val(&header)..], &table].concat()
}
