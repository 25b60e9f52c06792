//! The explanation as one page, with no script and nothing to fetch.

use super::{Explanation, Section, charts};
use crate::output::Table;
use crate::units::grouped;
use strata_plan::Plan;

/// Every name from a model goes through this.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

impl Explanation {
    pub fn html(&self, plan: &Plan) -> String {
        let (model, machine, context) = (escape(&self.model), escape(&self.machine), grouped(self.ctx));
        let mut page = format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>Plan for {model}</title>\n<style>\n{}</style>\n\
             <h1>{model}</h1>\n<p>{machine} &middot; {context} tokens &middot; <code>{}</code></p>\n",
            include_str!("page.css"),
            escape(&self.build_command),
        );
        page += &format!("<h2>Memory</h2>\n{}{}", charts::memory_map(&self.ledger), table(&self.memory().table));
        page += &charts::experts_by_context(&self.ledger, self.ctx).unwrap_or_default();
        page += &charts::lifetimes(plan, self.layer).unwrap_or_default();
        for Section { title, remark, table: rows } in self.details() {
            page += &format!("<h2>{}</h2>\n<p>{}</p>\n{}", escape(&title), escape(&remark), table(&rows));
        }
        page + "</html>\n"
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
