//! Sizes and counts, as people type them and as they read best.

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// `16GB`, `16 GiB`, `1.5g`. GB means GiB, as on the box.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let invalid = || "expected a size such as 16GB, 11.5GiB or 512MiB".to_owned();
    let (number, unit) = number_and_unit(text).ok_or_else(invalid)?;
    let scale = match unit.as_str() {
        // A bare 64 surely does not mean bytes.
        "" if 0.0 < number && number < MIB as f64 => return Err(format!("give a unit, as in {number}GB")),
        "" | "b" => 1,
        "k" | "kb" | "kib" => KIB,
        "m" | "mb" | "mib" => MIB,
        "g" | "gb" | "gib" => GIB,
        "t" | "tb" | "tib" => GIB << 10,
        _ => return Err(invalid()),
    };
    let bytes = number * scale as f64;
    if bytes > (GIB << 20) as f64 { Err("the largest size is 1024TiB".into()) } else { Ok(bytes as u64) }
}

/// `262144`, `262,144`, `256k`.
pub fn parse_tokens(text: &str) -> Result<u32, String> {
    let invalid = || "expected a whole number of tokens above 0, such as 32768 or 32k".to_owned();
    let (number, unit) = number_and_unit(text).ok_or_else(invalid)?;
    let tokens = match unit.as_str() {
        // 128.000 is 128 in one country and 128,000 in the next.
        "" if !text.contains('.') => number,
        "k" => number * KIB as f64,
        "m" => number * MIB as f64,
        _ => return Err(invalid()),
    };
    if tokens > f64::from(u32::MAX) {
        return Err(format!("the largest count is {}", grouped(u32::MAX)));
    }
    if tokens >= 1.0 && tokens.fract() == 0.0 { Ok(tokens as u32) } else { Err(invalid()) }
}

fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), "0"));
    let groups: Vec<&str> = whole.split(|c: char| c == ',' || c == '_' || c.is_whitespace()).collect();
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let valid = digits(fraction) && digits(groups[0]) && groups[1..].iter().all(|part| part.len() == 3 && digits(part));
    let number = format!("{}.{fraction}", groups.concat()).parse().ok().filter(|_| valid)?;
    Some((number, unit.to_lowercase()))
}

/// `35.04 GiB`.
pub fn size(bytes: u64) -> String {
    match bytes {
        GIB.. => format!("{:.2} GiB", bytes as f64 / GIB as f64),
        MIB.. => format!("{:.1} MiB", bytes as f64 / MIB as f64),
        KIB.. => format!("{:.1} KiB", bytes as f64 / KIB as f64),
        _ => format!("{bytes} B"),
    }
}

/// `35.04 GiB (37623889920 bytes)`, since two sizes in one message may round alike.
pub fn size_and_bytes(bytes: u64) -> String {
    if bytes < MIB { format!("{bytes} bytes") } else { format!("{} ({bytes} bytes)", size(bytes)) }
}

/// What [`parse_size`] reads back as the same number.
pub fn exact_size(bytes: u64) -> String {
    let unit = [(GIB, "GiB"), (MIB, "MiB")].into_iter().find(|(unit, _)| bytes.is_multiple_of(*unit));
    unit.map_or(format!("{bytes}B"), |(unit, name)| format!("{}{name}", bytes / unit))
}

/// `262,144`.
pub fn grouped(number: impl Into<u64>) -> String {
    match number.into() {
        small @ ..1000 => small.to_string(),
        large => format!("{},{:03}", grouped(large / 1000), large % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["16GB", "16 GB", " 16gib ", "16G", "16,384 MiB", "17179869184", "16.0\u{a0}GB"] {
            assert_eq!(parse_size(text), Ok(16 * GIB), "{text}");
        }
        assert_eq!(parse_size("11.5GiB"), Ok(23 * GIB / 2));
        for bytes in [0, 7, 3 * MIB, 26 * GIB] {
            assert_eq!(parse_size(&exact_size(bytes)), Ok(bytes));
        }
        assert_eq!(parse_size("64").unwrap_err(), "give a unit, as in 64GB");
        for text in ["", "GB", "-1GB", "11,5GB", "1e9", "inf", "16 gigs", "1.2.3GB", "99999999999TB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn token_counts_are_whole_and_unambiguous() {
        for text in ["262144", "262,144", "262_144", "262 144", "256k", "256 K", "0.25M"] {
            assert_eq!(parse_tokens(text), Ok(262_144), "{text}");
        }
        assert_eq!([0u32, 999, 1000, 1_002_030].map(grouped), ["0", "999", "1,000", "1,002,030"]);
        for text in ["0", "-5", "128.000", "1,5k", "0.3k", "4294967296", "many"] {
            assert!(parse_tokens(text).is_err(), "{text}");
        }
    }
}
