//! The explanation as one page, with no script and nothing to fetch.

use super::text::Section;
use super::{Explanation, charts, lifetimes};
use strata_command::Table;
use strata_command::units::{grouped, size};
use strata_plan::Plan;

/// Every name from a model goes through this.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

impl Explanation {
    pub fn html(&self, plan: &Plan) -> String {
        let (model, machine) = (escape(&self.model), escape(&self.machine));
        let mut page = format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>Plan for {model}</title>\n<style>\n{}</style>\n\
             <h1>{model}</h1>\n<p>{machine}<br><code>{}</code></p>\n",
            include_str!("page.css"),
            escape(&self.build_command),
        );
        page += &format!("<dl>{}</dl>\n<h2>Memory</h2>\n{}", self.headlines(), charts::memory_map(&self.ledger));
        page += &charts::experts_by_context(plan, &self.ledger).unwrap_or_default();
        page += &lifetimes::figure(plan, self.layer).unwrap_or_default();
        for Section { title, remark, table: rows } in self.details() {
            page += &format!("<h2>{}</h2>\n<p>{}</p>\n{}", escape(&title), escape(&remark), table(&rows));
        }
        page + "</html>\n"
    }

    fn headlines(&self) -> String {
        let limit = if self.expert_tiers.is_some() { "Decode limit, with no misses" } else { "Decode limit" };
        let speed = format!("{} tokens/s", grouped(self.speed[0].tokens_per_second as u64));
        let mut figures = vec![("Context, in tokens", grouped(self.ctx)), (limit, speed)];
        if let Some(experts) = &self.expert_tiers {
            figures.push(("Experts in VRAM", format!("{} of {}", grouped(experts.slots), grouped(experts.experts))));
        }
        figures.push(("Weight files", size(self.ledger.disk.planned_bytes)));
        figures.iter().map(|(name, value)| format!("<div><dt>{name}</dt><dd>{value}</dd></div>")).collect()
    }
}

fn table(table: &Table) -> String {
    let rows = table.rows.iter().enumerate().map(|(index, row)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells = row.iter().zip(table.alignment.chars());
        let cells: String =
            cells.map(|(cell, side)| format!("<{tag} class=\"{side}\">{}</{tag}>", escape(cell))).collect();
        format!("<tr>{cells}</tr>\n")
    });
    format!("<div class=\"wide\"><table>\n{}</table></div>\n", rows.collect::<String>())
}
