//! Values that take the place of the table's, as `--tune` spells them.

use super::table::{ENTRIES, Table};
use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Copy, Debug)]
pub enum Values {
    Steps { least: u32, most: u32, step: u32 },
    OneOf(&'static [u32]),
}

impl Values {
    fn contains(self, value: u32) -> bool {
        match self {
            Self::Steps { least, most, step } => (least..=most).contains(&value) && value.is_multiple_of(step),
            Self::OneOf(values) => values.contains(&value),
        }
    }

    pub fn extremes(self) -> [u32; 2] {
        match self {
            Self::Steps { least, most, .. } => [least, most],
            Self::OneOf(values) => [values[0], values[values.len() - 1]],
        }
    }
}

impl fmt::Display for Values {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Steps { least, most, step: 1 } => write!(out, "{least} to {most}"),
            Self::Steps { least, most, step } => write!(out, "a multiple of {step} from {least} to {most}"),
            Self::OneOf(values) => {
                write!(out, "one of {}", values.iter().map(u32::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

/// Each value by its entry's index in [`ENTRIES`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides(BTreeMap<usize, u32>);

impl Overrides {
    pub(super) fn apply(&self, mut table: Table) -> Table {
        for (&index, &value) in &self.0 {
            *(ENTRIES[index].field)(&mut table) = value;
        }
        table
    }
}

impl std::str::FromStr for Overrides {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut overrides = BTreeMap::new();
        for item in text.split(',') {
            let (name, value) = item.split_once('=').ok_or_else(|| format!("`{}` is not NAME=VALUE", item.trim()))?;
            let (name, value) = (name.trim(), value.trim());
            let index = ENTRIES.iter().position(|entry| entry.name == name).ok_or_else(|| {
                let names: Vec<_> = ENTRIES.iter().map(|entry| entry.name).collect();
                format!("the tuning table has no `{name}`; its entries are {}", names.join(", "))
            })?;
            let values = ENTRIES[index].values;
            let number = value.parse().ok().filter(|&number| values.contains(number));
            let number = number.ok_or_else(|| format!("{name} cannot be `{value}`; give {values}"))?;
            if overrides.insert(index, number).is_some() {
                return Err(format!("{name} is set twice; remove one"));
            }
        }
        Ok(Self(overrides))
    }
}

impl fmt::Display for Overrides {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let items: Vec<_> = self.0.iter().map(|(&index, value)| format!("{}={value}", ENTRIES[index].name)).collect();
        out.write_str(&items.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_and_extreme_is_allowed() {
        for entry in ENTRIES {
            let defaults = [70, 90].map(|arch| *(entry.field)(&mut Table::for_architecture(arch)));
            for value in defaults.into_iter().chain(entry.values.extremes()) {
                assert!(entry.values.contains(value), "{} = {value}", entry.name);
            }
        }
    }

    #[test]
    fn overrides_change_their_own_entries_and_print_in_one_order() {
        let overrides: Overrides = " pull_blocks = 7, gemm_stages=2".parse().unwrap();
        assert_eq!(overrides.to_string(), "gemm_stages=2,pull_blocks=7");
        let table = overrides.apply(Table::for_architecture(70));
        assert_eq!((table.pull_blocks, table.gemm_stages, table.expert_gemm_tokens), (7, 2, 32));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            ("", "is not NAME=VALUE"),
            ("pull_blocks=8,16", "`16` is not NAME=VALUE"),
            ("pull=8", "no `pull`; its entries are gemv_f32_warps, "),
            ("pull_blocks=0", "pull_blocks cannot be `0`; give 1 to 1024"),
            ("pull_blocks=-1", "cannot be `-1`"),
            ("expert_gemm_tokens=40", "give a multiple of 16 from 16 to 256"),
            ("flash_warps=3", "give one of 2, 4, 8"),
            ("pull_blocks=1,pull_blocks=1", "set twice"),
        ] {
            let error = text.parse::<Overrides>().unwrap_err();
            assert!(error.contains(message), "{text}: {error}");
        }
    }
}
