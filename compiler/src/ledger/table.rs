//! A ledger as people see it.

use super::{Ledger, Pool};
use std::collections::BTreeSet;
use strata_command::Table;
use strata_command::units::size;

impl Ledger {
    /// Each pool that holds something, under its heading.
    pub fn columns(&self) -> Vec<(String, Pool)> {
        let mut columns = Vec::new();
        let mut together = self.host.clone();
        for (index, device) in self.devices.iter().enumerate() {
            let budget_bytes = device.pool.budget_bytes.filter(|_| !device.unified);
            columns.push((format!("GPU {index}"), Pool { budget_bytes, ..device.pool.clone() }));
            device
                .pool
                .parts
                .iter()
                .filter(|_| device.unified)
                .for_each(|(&purpose, &bytes)| together.add(purpose, bytes));
        }
        if self.devices.iter().any(|device| device.unified) {
            columns.push(("host".into(), Pool { budget_bytes: None, ..self.host.clone() }));
            columns.push(("one pool".into(), together));
        } else {
            columns.push(("RAM".into(), together));
        }
        columns.extend([("pinned part".into(), self.pinned.clone()), ("disk".into(), self.disk.clone())]);
        columns.retain(|(_, pool)| pool.planned_bytes > 0);
        columns
    }

    pub fn table(&self) -> Table {
        let columns = self.columns();
        let headings = [""].into_iter().chain(columns.iter().map(|(name, _)| name.as_str()));
        let mut table = Table::new(&format!("l{}", "r".repeat(columns.len())), headings);
        let mut row = |label: &str, cell: &dyn Fn(&Pool) -> Option<String>| {
            let cells = columns.iter().map(|(_, pool)| cell(pool).unwrap_or_else(|| "-".into()));
            table.row([label.to_owned()].into_iter().chain(cells));
        };
        for purpose in columns.iter().flat_map(|(_, pool)| pool.parts.keys()).collect::<BTreeSet<_>>() {
            row(purpose.label(), &|pool| pool.parts.get(purpose).copied().map(size));
        }
        row("planned", &|pool| Some(size(pool.planned_bytes)));
        row("budget", &|pool| pool.budget_bytes.map(size));
        row("spare", &|pool| {
            let sign = if pool.planned_bytes > pool.budget_bytes? { "-" } else { "" };
            Some(format!("{sign}{}", size(pool.budget_bytes?.abs_diff(pool.planned_bytes))))
        });
        table
    }
}
