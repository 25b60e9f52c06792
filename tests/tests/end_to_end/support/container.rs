//! A plan file's sections, taken apart and put together as `docs/plan-format.md` says.

#[derive(Clone)]
pub struct Section {
    pub kind: u32,
    pub flags: u32,
    pub bytes: Vec<u8>,
}

pub fn unseal(file: &[u8]) -> Vec<Section> {
    let word = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap());
    let section = |at: usize| Section {
        kind: word(at),
        flags: word(at + 4),
        bytes: file[word(at + 8) as usize..][..word(at + 16) as usize].to_vec(),
    };
    (0..word(12) as usize).map(|index| section(32 + 56 * index)).collect()
}

pub fn seal(version: u32, sections: &[Section]) -> Vec<u8> {
    let mut file = [b"STRATAP\x1a".as_slice(), &version.to_le_bytes(), &(sections.len() as u32).to_le_bytes()].concat();
    file.extend(format!("{:\0<16}", env!("CARGO_PKG_VERSION")).bytes());
    let mut offset = 64 + 56 * sections.len() as u64;
    for Section { kind, flags, bytes } in sections {
        file.extend([kind.to_le_bytes(), flags.to_le_bytes()].concat());
        file.extend([offset.to_le_bytes(), (bytes.len() as u64).to_le_bytes()].concat());
        file.extend(blake3::hash(bytes).as_bytes());
        offset += bytes.len() as u64;
    }
    file.extend(*blake3::hash(&file).as_bytes());
    sections.iter().for_each(|section| file.extend(&section.bytes));
    file
}
