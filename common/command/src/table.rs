//! Columns of text.

/// Rows of cells; the first is the heading.
pub struct Table {
    /// `l` or `r` for each column.
    pub alignment: String,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(alignment: &str, heading: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { alignment: alignment.into(), rows: vec![heading.into_iter().map(Into::into).collect()] }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let width =
            |column| self.rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count()).max();
        let widths: Vec<usize> = (0..self.alignment.len()).map(|column| width(column).unwrap_or(0).min(200)).collect();
        for row in &self.rows {
            let cells = row.iter().zip(&widths).zip(self.alignment.chars());
            let line: String = cells
                .map(
                    |((cell, &width), side)| {
                        if side == 'r' { format!("  {cell:>width$}") } else { format!("  {cell:<width$}") }
                    },
                )
                .collect();
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
