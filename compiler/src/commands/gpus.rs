//! `stratac gpus`.

use crate::machine::{CATALOGUE, Card, local_cards};
use crate::options::{Cpu, Os, spelling};
use crate::output;
use crate::{Error, Result};
use strata_command::units::{MIB, size};
use strata_command::{Table, console};

pub fn run(json: bool) -> Result<()> {
    let ram = strata_system::ram().map_err(|error| Error::Unfit(format!("cannot read the size of RAM: {error}")))?;
    let (os, cpu) = (spelling(Os::from(strata_system::driver_os())), spelling(Cpu::from(strata_system::cpu_level())));
    let cores = strata_system::physical_cores();
    if json {
        return output::print_json(&serde_json::json!({
            "catalogue": CATALOGUE.cards,
            "machine": {
                "gpus": local_cards().unwrap_or_default(),
                "driver_error": local_cards().err(),
                "os": os,
                "cpu": cpu,
                "cores": cores,
                "ram_bytes": ram.total_bytes,
                "available_ram_bytes": ram.available_bytes,
            },
        }));
    }
    let local = match local_cards() {
        Ok([]) => "  No NVIDIA GPU or driver was found.".into(),
        Ok(cards) => cards.iter().enumerate().map(|(index, card)| describe(index, card)).collect(),
        Err(cause) => format!("  GPUs are unknown: {cause}."),
    };
    console::print(&format!(
        "Catalogue (budgets are for a first card; ~ marks an estimated total)\n{}\n\
         This machine\n  {os}, {cpu}, {cores} cores, {} of RAM, {} available\n{local}",
        catalogue(),
        size(ram.total_bytes),
        size(ram.available_bytes),
    ))
}

fn describe(index: usize, card: &Card) -> String {
    let support = match CATALOGUE.architecture(card.arch) {
        Some(_) => "",
        None if card.arch < CATALOGUE.architectures[0].arch => " (not supported: too old)",
        None => " (not supported)",
    };
    let Card { name, arch, multiprocessors, .. } = card;
    format!("  GPU {index}: {name}, sm_{arch}{support}, {}, {multiprocessors} SMs\n", size(card.linux_mib * MIB))
}

fn catalogue() -> Table {
    let heading = ["name", "architecture", "total", "Linux budget", "Windows budget", "SMs", "GB/s"];
    let mut table = Table::new("llrrrrr", heading);
    let mut cards: Vec<_> = CATALOGUE.cards.iter().collect();
    cards.sort_by_key(|card| (card.arch, &card.name));
    for card in cards {
        let budget = |os| {
            let machine = crate::options::Machine { gpu: Some(card.name.clone()), os: Some(os), ..Default::default() };
            crate::machine::resolve(&machine, None, false)
                .map_or("-".into(), |(devices, _)| size(devices[0].budget_bytes))
        };
        let first = CATALOGUE.cards.iter().find(|other| (other.arch, other.nominal_gb) == (card.arch, card.nominal_gb));
        let size_suffix = if !card.minor && first.is_some_and(|first| first.name == card.name) {
            format!(":{}GB", card.nominal_gb)
        } else {
            String::new()
        };
        table.row([
            card.name.clone(),
            format!("sm_{}{size_suffix}", card.arch),
            format!("{}{}", if card.estimated { "~" } else { "" }, size(card.linux_mib * MIB)),
            budget(Os::Linux),
            budget(Os::Windows),
            card.multiprocessors.to_string(),
            card.gigabytes_per_second.to_string(),
        ]);
    }
    table
}
