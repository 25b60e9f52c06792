//! GPU names as people type them.

use super::catalogue::{CATALOGUE, Card};
use crate::options::nearest;
use strata_command::units::{GIB, parse_size, size};
use strata_plan::Os;

/// Words in product names that tell no two cards apart.
const FILLER: &[&str] = &["nvidia", "geforce", "tesla", "gpu", "blackwell", "workstation", "edition"];

#[derive(Clone, Debug)]
pub struct Gpu {
    pub card: Card,
    pub memory: Memory,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    /// The card's total, less a reserve.
    Whole,
    /// The same, or this if it is less.
    AtMost(u64),
    /// This much of some card of the architecture, for which the catalogue's nearest stands in.
    Exactly(u64),
}

/// One `NAME[:MEMORY]`.
pub fn parse_gpu(text: &str) -> Result<Gpu, String> {
    let (name, memory) = split_memory(text)?;
    let (key, in_name) = key_and_size(name);
    let arch = parse_arch(name).transpose()?;
    let mut cards: Vec<&Card> = match arch {
        Some(arch) => CATALOGUE.cards.iter().filter(|card| card.arch == arch).collect(),
        None => CATALOGUE.cards.iter().filter(|card| keys(card).any(|known| known == key)).collect(),
    };
    let Some(&first) = cards.first() else { return Err(unknown(name, &key)) };
    let sizes = cards.iter().map(|card| format!("{}GB", card.nominal_gb)).fold(Vec::new(), |mut sizes, size| {
        sizes.extend((!sizes.contains(&size)).then_some(size));
        sizes
    });
    if let Some(bytes) = in_name {
        cards.retain(|card| card.nominal_gb * GIB == bytes);
        if cards.is_empty() {
            let (arch, sizes) = (first.arch, sizes.join(" or "));
            return Err(format!("the catalogue has that card only with {sizes}; for another use sm_{arch}:MEMORY"));
        }
    }
    let gpu = |card: &Card, memory| Ok(Gpu { card: card.clone(), memory });
    let Some(bytes) = memory else {
        if cards.iter().all(|card| card.nominal_gb == cards[0].nominal_gb) {
            return gpu(cards[0], Memory::Whole);
        }
        return Err(format!("`{name}` comes with {}; say which, as in {name}:{}", sizes.join(", "), sizes[0]));
    };
    if let Some(card) = cards.iter().find(|card| card.nominal_gb * GIB == bytes) {
        return gpu(card, Memory::Whole);
    }
    cards.sort_by_key(|card| card.nominal_gb);
    let largest = cards[cards.len() - 1];
    match (cards.iter().find(|card| card.nominal_gb * GIB > bytes), arch) {
        (holder, Some(arch)) if !largest.unified => {
            gpu(&Card { name: format!("sm_{arch}"), ..(*holder.unwrap_or(&largest)).clone() }, Memory::Exactly(bytes))
        }
        (Some(holder), _) => gpu(holder, Memory::AtMost(bytes)),
        (None, _) => Err(format!(
            "{} is more than the {} of the {}; ask for less, or for a larger card use sm_XX:MEMORY",
            size(bytes),
            size(largest.total_bytes(Os::Linux)),
            largest.name
        )),
    }
}

pub fn split_memory(text: &str) -> Result<(&str, Option<u64>), String> {
    let Some((name, memory)) = text.split_once(':') else { return Ok((text.trim(), None)) };
    Ok((name.trim(), Some(parse_size(memory)?)))
}

/// `sm_89`, `SM89`, `compute_89`, `sm_121a` or `8.9`; `None` if the text is not of that kind.
pub fn parse_arch(text: &str) -> Option<Result<u32, String>> {
    let text = text.trim().to_lowercase();
    let prefixed = ["sm", "compute", "cc"].iter().find_map(|prefix| text.strip_prefix(prefix));
    let number = prefixed.unwrap_or(&text).trim_start_matches(['_', '-', ' ']).trim_end_matches(['a', 'f']);
    let arch = match number.split_once('.') {
        Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}").parse().ok()?,
        _ => number.parse().ok().filter(|&arch| prefixed.is_some() || arch < 200)?,
    };
    Some(match CATALOGUE.architecture(arch) {
        Some(_) => Ok(arch),
        None => Err(format!("there are no kernels for sm_{arch}, only for {}", CATALOGUE.architecture_names())),
    })
}

fn keys(card: &Card) -> impl Iterator<Item = String> {
    card.aliases.iter().chain([&card.name]).map(|name| key_and_size(name).0)
}

/// `Tesla V100-SXM2-32GB` gives `v100` and 32 GiB.
fn key_and_size(name: &str) -> (String, Option<u64>) {
    let name = name.to_lowercase().replace("gib", "gb");
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).peekable();
    let (mut key, mut bytes) = (String::new(), None);
    while let Some(word) = words.next() {
        let gigabytes = if words.next_if_eq(&"gb").is_some() { Some(word) } else { word.strip_suffix("gb") };
        if let Some(gigabytes) = gigabytes.and_then(|number| number.parse::<u8>().ok()) {
            bytes = Some(u64::from(gigabytes) * GIB);
        } else if !(FILLER.contains(&word) || word.starts_with("sxm") || word.starts_with("hbm")) {
            key += word;
        }
    }
    (key.trim_start_matches("rtx").to_owned(), bytes)
}

fn unknown(name: &str, key: &str) -> String {
    let mut near = nearest(key, CATALOGUE.cards.iter().map(|card| (key_and_size(&card.name).0, card.name.as_str())));
    near.truncate(3);
    let guess = if near.is_empty() { String::new() } else { format!(" Did you mean {}?", near.join(" or ")) };
    format!("unknown GPU `{name}`.{guess} `stratac gpus` lists the catalogue; any other card is sm_XX:MEMORY")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_card_answers_to_its_own_names() {
        for card in &CATALOGUE.cards {
            assert!(CATALOGUE.architecture(card.arch).is_some());
            for name in card.aliases.iter().chain([&card.name]) {
                assert_eq!(parse_gpu(name).unwrap().card.name, card.name);
            }
        }
    }

    #[test]
    fn names_are_read_as_people_type_them() {
        for (wanted, spellings) in [
            ("RTX 4070 Ti", &["rtx4070ti", "NVIDIA GeForce RTX 4070 Ti", "4070-TI", "sm_89:12GB", "8.9: 12 GiB"][..]),
            ("GB10", &["SM_121", "12.1", "sm121", "sm_121a", "dgx-spark", "NVIDIA GB10", "gb10:128GB"]),
            ("V100 32GB", &["v100", "Tesla V100-SXM2-32GB", "sm_70"]),
            ("H100", &["NVIDIA H100 80GB HBM3", "h100:80GB", "H100 SXM"]),
            ("A100 80GB", &["a100:80GB", "A100 80 GB", "NVIDIA A100 80GB PCIe"]),
            ("RTX PRO 6000", &["RTX PRO 6000 Blackwell Workstation Edition"]),
        ] {
            for text in spellings {
                let gpu = parse_gpu(text).unwrap();
                assert_eq!((gpu.card.name.as_str(), gpu.memory), (wanted, Memory::Whole), "{text}");
            }
        }
    }

    #[test]
    fn any_other_size_is_a_cap() {
        assert_eq!(parse_gpu("h100:11GiB").unwrap().memory, Memory::AtMost(11 * GIB));
        assert_eq!(parse_gpu("sm_75:22GB").unwrap().memory, Memory::Exactly(22 * GIB));
    }

    #[test]
    fn mistakes_say_what_would_work() {
        for (text, wanted) in [
            ("rtx5008", "Did you mean RTX 5080"),
            ("sm_120", "12GB, 16GB, 32GB, 96GB"),
            ("a100", "a100:40GB"),
            ("sm_61", "only for sm_70"),
            ("RTX 3060 8GB", "only with 12GB"),
            ("rtx3060:24GB", "more than the 11.63 GiB"),
            ("h100:11", "give a unit"),
            ("", "unknown GPU"),
        ] {
            let error = parse_gpu(text).unwrap_err();
            assert!(error.contains(wanted), "{error}");
        }
    }
}
