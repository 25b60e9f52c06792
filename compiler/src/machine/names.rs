//! GPU names as people type them.

use super::catalogue::{CATALOGUE, Card, estimated_totals};
use strata_command::units::{GIB, MIB, parse_size, size};
use strata_plan::Os;

/// Words in product names that tell no two cards apart.
const FILLER: &[&str] =
    &["nvidia", "geforce", "tesla", "gpu", "blackwell", "workstation", "edition", "generation", "with", "design"];

#[derive(Clone, Debug)]
pub struct Gpu {
    pub card: Card,
    pub memory: Budget,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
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
    if let Some(bytes) = in_name
        && let Some(arch) = parse_arch(&key).transpose()?
    {
        return Ok(Gpu { card: unlisted(arch, bytes), memory: memory.map_or(Budget::Whole, Budget::AtMost) });
    }
    let arch = parse_arch(name).transpose()?;
    let mut cards = arch.map_or_else(|| named(&key), of_architecture);
    let Some(&first) = cards.first() else { return Err(unknown(name, &key, in_name.or(memory))) };
    let sizes = sizes(&cards);
    if let Some(bytes) = in_name {
        cards.retain(|card| card.nominal_gb * GIB == bytes);
        if cards.is_empty() {
            let (sizes, other) = (sizes.join(" or "), unlisted_name(first.arch, bytes));
            return Err(format!(
                "the catalogue has that card only with {sizes}; for one with more or less, give {other}"
            ));
        }
    }
    let gpu = |card: &Card, memory| Ok(Gpu { card: card.clone(), memory });
    // A name keeps its meaning when the catalogue grows: `sm_89:8GB` is a budget, though there are cards of that size.
    let would_do = |card: &&Card| arch.is_some() || card.nominal_gb * GIB >= memory.unwrap_or(0);
    if cards.iter().any(|card| !card.minor && would_do(card)) {
        cards.retain(|card| !card.minor);
    }
    if let Some(card) = cards.iter().find(|card| Some(card.nominal_gb * GIB) == memory) {
        return gpu(card, Budget::Whole);
    }
    let Some(bytes) = memory else {
        if cards.iter().all(|card| card.nominal_gb == cards[0].nominal_gb) {
            return gpu(cards[0], Budget::Whole);
        }
        let example = cards[0].nominal_gb;
        return Err(format!("`{name}` comes with {}; say which, as in {name}:{example}GB", sizes.join(", ")));
    };
    cards.sort_by_key(|card| card.nominal_gb);
    let largest = cards[cards.len() - 1];
    match (cards.iter().find(|card| card.nominal_gb * GIB > bytes), arch) {
        (holder, Some(arch)) if !largest.unified => {
            gpu(&Card { name: format!("sm_{arch}"), ..(*holder.unwrap_or(&largest)).clone() }, Budget::Exactly(bytes))
        }
        (Some(holder), _) => gpu(holder, Budget::AtMost(bytes)),
        (None, _) => Err(format!(
            "{} is more than the {} of the {}; ask for less, or for a card with that much give {}",
            size(bytes),
            size(largest.total_bytes(Os::Linux)),
            largest.name,
            unlisted_name(largest.arch, bytes)
        )),
    }
}

/// For a name that could be taken for another card, a note that says what it means.
pub fn other_sizes(text: &str) -> Option<String> {
    let (name, memory) = split_memory(text).ok()?;
    let (key, in_name) = key_and_size(name);
    let Gpu { card: taken, memory: budget } = parse_gpu(text).ok().filter(|_| in_name.is_none())?;
    if let Some(bytes) = memory {
        let cards = parse_arch(name).and_then(Result::ok).map_or_else(|| named(&key), of_architecture);
        let card = cards.into_iter().find(|card| card.nominal_gb * GIB == bytes && budget != Budget::Whole)?;
        let (text, other) = (text.trim(), typed(card));
        return Some(format!(
            "`{text}` is a budget of {}, which is more than a card of that size has to give; for such a card, name it, \
             as in --gpu {other}.",
            size(bytes)
        ));
    }
    let other = named(&key).into_iter().find(|card| card.nominal_gb != taken.nominal_gb)?;
    Some(format!(
        "`{name}` is taken to be the {}; for the one with {}GB, give --gpu {}.",
        taken.name,
        other.nominal_gb,
        typed(other)
    ))
}

/// A card's name as one word for a shell.
pub fn typed(card: &Card) -> String {
    card.name.to_lowercase().replace(' ', "-")
}

fn named(key: &str) -> Vec<&'static Card> {
    CATALOGUE.cards.iter().filter(|card| keys(card).any(|known| answers_to(&known, key))).collect()
}

/// People leave out the series, as in `1660ti` and `p4000`.
fn answers_to(known: &str, key: &str) -> bool {
    known == key || known.strip_prefix("gtx").or(known.strip_prefix("quadro")) == Some(key)
}

fn of_architecture(arch: u32) -> Vec<&'static Card> {
    CATALOGUE.cards.iter().filter(|card| card.arch == arch).collect()
}

fn sizes(cards: &[&Card]) -> Vec<String> {
    let sizes: std::collections::BTreeSet<_> = cards.iter().map(|card| card.nominal_gb).collect();
    sizes.iter().map(|gigabytes| format!("{gigabytes}GB")).collect()
}

/// A card that is known only by its architecture and size. The nearest in size lends it the rest.
fn unlisted(arch: u32, bytes: u64) -> Card {
    let nearest = of_architecture(arch).into_iter().min_by_key(|card| (card.nominal_gb * GIB).abs_diff(bytes));
    let nearest = nearest.expect("every architecture has a card");
    let (linux_mib, windows_mib) = estimated_totals(bytes / MIB);
    let name = unlisted_name(arch, bytes);
    Card { name, nominal_gb: bytes / GIB, linux_mib, windows_mib: Some(windows_mib), display: true, ..nearest.clone() }
}

fn unlisted_name(arch: u32, bytes: u64) -> String {
    format!("sm_{arch}-{}GB", bytes.div_ceil(GIB))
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
        None => Err(CATALOGUE.refusal("that GPU", arch)),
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
        if let Some(gigabytes) = gigabytes.and_then(|number| number.parse::<u16>().ok()) {
            bytes = Some(u64::from(gigabytes) * GIB);
        } else if !(FILLER.contains(&word) || word.starts_with("sxm") || word.starts_with("hbm")) {
            key += if ["mobile", "notebook"].contains(&word) { "laptop" } else { word };
        }
    }
    (key.trim_start_matches("rtx").to_owned(), bytes)
}

fn unknown(name: &str, key: &str, bytes: Option<u64>) -> String {
    let is_it = |known: &&String| answers_to(&key_and_size(known).0, key);
    if let Some((known, arch)) =
        CATALOGUE.unsupported.iter().find_map(|each| Some((each.names.iter().find(is_it)?, each.arch)))
    {
        return CATALOGUE.refusal(&format!("the {known}"), arch);
    }
    let meant = CATALOGUE.cards.iter().filter(|card| {
        bytes.is_none_or(|bytes| bytes == card.nominal_gb * GIB) && keys(card).any(|known| is_misspelt(key, &known))
    });
    let meant: Vec<_> = meant.map(|card| card.name.as_str()).collect();
    let guess = if meant.is_empty() { String::new() } else { format!(" Did you mean {}?", meant.join(" or ")) };
    format!(
        "unknown GPU `{name}`.{guess} `stratac gpus` lists the catalogue. Any other card goes by its architecture and \
         the memory on its box, as in sm_86-20GB"
    )
}

/// Another number, or a word more or less, makes another card with other memory, however alike the names are.
fn is_misspelt(typed: &str, known: &str) -> bool {
    let parts = |key: &str| key.chars().partition::<String, _>(char::is_ascii_digit);
    let ((typed_digits, typed_letters), (digits, letters)) = (parts(typed), parts(known));
    let one_slip = |one: &str, other: &str| strsim::osa_distance(one, other) == 1;
    if typed_digits == digits {
        let has_slip_in = |word: &str| {
            let (before, after) = known.split_once(word)?;
            Some(one_slip(typed.strip_prefix(before)?.strip_suffix(after)?, word))
        };
        return [has_slip_in("super"), has_slip_in("laptop")].contains(&Some(true))
            || ["gtx", "rxt", "trx"].iter().any(|series| typed.strip_prefix(series) == Some(known));
    }
    // Model numbers end in 0, so one that does not has two digits swapped.
    let swapped = one_slip(&typed_digits, &digits) && strsim::hamming(&typed_digits, &digits) == Ok(2);
    typed_letters == letters && swapped && !typed_digits.ends_with('0')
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
            ("RTX PRO 6000", &["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"]),
            ("RTX PRO 6000 Server", &["NVIDIA RTX PRO 6000 Blackwell Server Edition"]),
            ("RTX PRO 3000 Laptop", &["NVIDIA RTX PRO 3000 Blackwell Generation Laptop GPU"]),
            ("RTX 4070 SUPER", &["NVIDIA GeForce RTX 4070 SUPER", "4070super"]),
            ("RTX 4090 Laptop", &["NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090 Mobile"]),
            ("RTX 3050 Laptop 6GB", &["NVIDIA GeForce RTX 3050 6GB Laptop GPU"]),
            ("RTX 2070 SUPER Max-Q", &["NVIDIA GeForce RTX 2070 Super with Max-Q Design"]),
            ("RTX 4000 SFF Ada", &["NVIDIA RTX 4000 SFF Ada Generation"]),
            ("RTX 4060 Ti 8GB", &["RTX 4060 Ti 8GB", "rtx4060ti-8GB"]),
            ("RTX 4060", &["NVIDIA GeForce RTX 4060", "rtx4060:8GB"]),
            ("GTX 1660 Ti", &["NVIDIA GeForce GTX 1660 Ti", "1660ti"]),
            ("V100 16GB", &["Tesla V100-SXM2-16GB"]),
            ("V100S PCIe", &["Tesla V100S-PCIE-32GB"]),
            ("T4", &["Tesla T4"]),
            ("RTX 3060 12GB", &["rtx3060", "NVIDIA GeForce RTX 3060", "sm_86:12GB"]),
            ("RTX 3080 10GB", &["rtx3080", "sm_86:10GB"]),
            ("RTX 4060 Ti 16GB", &["rtx4060ti"]),
            ("RTX 5060 Ti 16GB", &["rtx5060ti"]),
            ("RTX 2080 Ti", &["sm_75"]),
        ] {
            for text in spellings {
                let gpu = parse_gpu(text).unwrap();
                assert_eq!((gpu.card.name.as_str(), gpu.memory), (wanted, Budget::Whole), "{text}");
            }
        }
    }

    #[test]
    fn any_other_size_is_a_cap() {
        assert_eq!(parse_gpu("h100:11GiB").unwrap().memory, Budget::AtMost(11 * GIB));
        assert_eq!(parse_gpu("sm_75:22GB").unwrap().memory, Budget::Exactly(22 * GIB));
        let stand_in = |text| parse_gpu(text).map(|gpu| (gpu.card.nominal_gb, gpu.memory)).unwrap();
        assert_eq!(stand_in("rtx3060:7.5GiB"), (12, Budget::AtMost(15 * GIB / 2)));
        assert_eq!(stand_in("rtx3080:11GiB"), (12, Budget::AtMost(11 * GIB)));
        assert_eq!(stand_in("sm_86:7GiB"), (10, Budget::Exactly(7 * GIB)));
    }

    /// Version 0.1.0 knew only the reference cards.
    #[test]
    fn a_size_means_what_it_did_before_the_catalogue_had_a_card_of_that_size() {
        let meaning = |text: &str| parse_gpu(text).map(|gpu| (gpu.card.name, gpu.memory)).unwrap();
        assert_eq!(meaning("sm_89:8GB"), ("sm_89".into(), Budget::Exactly(8 * GIB)));
        assert_eq!(meaning("rtx3060:8GB"), ("RTX 3060 12GB".into(), Budget::AtMost(8 * GIB)));
        assert_eq!(meaning("v100:16GB"), ("V100 32GB".into(), Budget::AtMost(16 * GIB)));
        assert_eq!(meaning("rtx3080:12GB"), ("RTX 3080 12GB".into(), Budget::Whole));
        for Card { arch, nominal_gb, .. } in &CATALOGUE.cards {
            let is_it = |card: &&Card| !card.minor && (&card.arch, &card.nominal_gb) == (arch, nominal_gb);
            let budget = (format!("sm_{arch}"), Budget::Exactly(nominal_gb * GIB));
            let wanted = CATALOGUE.cards.iter().find(is_it).map_or(budget, |card| (card.name.clone(), Budget::Whole));
            assert_eq!(meaning(&format!("sm_{arch}:{nominal_gb}GB")), wanted);
        }
        assert!(other_sizes("rtx3060:8GB").unwrap().contains("--gpu rtx-3060-8gb"));
        assert!(other_sizes("sm_89:8GB").unwrap().contains("--gpu rtx-4060."));
        assert_eq!(["sm_89:7GiB", "sm_89:12GB", "h100:11GiB"].map(other_sizes), [None, None, None]);
    }

    #[test]
    fn a_name_of_two_sizes_says_which_it_was_taken_for() {
        assert!(other_sizes("NVIDIA GeForce RTX 4060 Ti").unwrap().contains("--gpu rtx-4060-ti-8gb"));
        assert_eq!(
            ["rtx4060ti:16GB", "RTX 4060 Ti 8GB", "rtx4090", "sm_70"].map(other_sizes),
            [None, None, None, None]
        );
    }

    #[test]
    fn estimated_totals_are_a_little_below_those_seen() {
        for card in CATALOGUE.cards.iter().filter(|card| card.display && !card.estimated) {
            let (linux, windows) = estimated_totals(card.nominal_gb * 1024);
            for (estimate, seen) in [(linux, card.linux_mib), (windows, card.windows_mib.unwrap())] {
                assert!((seen * 97 / 100..=seen).contains(&estimate), "{}: {estimate} for {seen}", card.name);
            }
        }
    }

    #[test]
    fn no_card_is_suggested_for_one_with_other_memory() {
        for card in &CATALOGUE.cards {
            for other in CATALOGUE.cards.iter().filter(|other| other.nominal_gb != card.nominal_gb) {
                let mistaken = keys(card).any(|key| keys(other).any(|known| is_misspelt(&key, &known)));
                assert!(!mistaken, "{} for {}", other.name, card.name);
            }
        }
        for text in ["RTX 4050", "RTX 5080 SUPER", "RTX 5080 Ti", "RTX 6090", "A16", "rtx5008:24GB", "rtx4070supr 16GB"]
        {
            assert!(!parse_gpu(text).unwrap_err().contains("Did you mean"), "{text}");
        }
    }

    #[test]
    fn mistakes_say_what_would_work() {
        for (text, wanted) in [
            ("rtx5008", "Did you mean RTX 5080"),
            ("sm_120", "8GB, 12GB, 16GB, 24GB, 32GB"),
            ("a100", "a100:40GB"),
            ("sm_61", "only for sm_70"),
            ("rtx 4070 supr", "Did you mean RTX 4070 SUPER?"),
            ("GTX 4090", "Did you mean RTX 4090?"),
            ("NVIDIA GeForce GTX 1080 Ti", "the GTX 1080 Ti is sm_61 (Pascal), which is too old"),
            ("Tesla P100-PCIE-16GB", "too old"),
            ("p40:24GB", "too old"),
            ("NVIDIA B200", "the B200 is sm_100, and the kernels are only for"),
            ("RTX 2080 Ti 22GB", "only with 11GB; for one with more or less, give sm_75-22GB"),
            ("rtx4090:48GB", "give sm_89-48GB"),
            ("rtx3060:24GB", "more than the 11.63 GiB"),
            ("h100:11", "give a unit"),
            ("", "unknown GPU"),
        ] {
            let error = parse_gpu(text).unwrap_err();
            assert!(error.contains(wanted), "{error}");
        }
    }
}
