//! The axes of the page's figures.

use super::charts::percent;
use strata_command::units::{GIB, KIB, MIB, grouped};

/// More labels than this would touch on a phone.
const MOST_INTERVALS: u64 = 5;

pub struct Axis {
    title: String,
    /// Each label, with the fraction of the axis at which it stands.
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From `start` to `end`, with labels at round multiples of `unit`.
    pub fn new(title: &str, start: u64, end: u64, unit: u64) -> Self {
        let length = (end - start).max(1);
        let mut steps =
            (0..).flat_map(|power| [1, 2, 5].map(|digit| 10u64.saturating_pow(power).saturating_mul(digit)));
        let step = steps.find(|&step| step >= length.div_ceil(unit * MOST_INTERVALS)).unwrap_or(1);
        let values = (start.div_ceil(unit * step)..=end / (unit * step)).map(|index| index * step);
        let ticks = values.map(|value| ((value * unit - start) as f64 / length as f64, grouped(value)));
        Self { title: title.into(), ticks: ticks.collect() }
    }

    /// From 0, in the largest unit that gives three labels or more. The title gains the unit.
    pub fn bytes(title: &str, bytes: u64) -> Self {
        let mut units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].into_iter();
        let (unit, name) = units.find(|(unit, _)| bytes >= 2 * unit).unwrap_or((1, "bytes"));
        Self::new(&format!("{title} ({name})"), 0, bytes, unit)
    }

    /// To go below what it measures, at the same width.
    pub fn horizontal(&self) -> String {
        let tick = |(at, label): &(f64, String)| format!("<span style=\"left:{}\">{label}</span>", percent(*at));
        format!("<div class=\"x\">{}<b>{}</b></div>", self.ticks.iter().map(tick).collect::<String>(), self.title)
    }

    fn vertical(&self) -> String {
        let tick = |(at, label): &(f64, String)| {
            format!("<span class=\"y\" style=\"bottom:{}\"><span>{label}</span></span>", percent(*at))
        };
        format!("<b class=\"y-title\">{}</b>{}", self.title, self.ticks.iter().map(tick).collect::<String>())
    }
}

pub fn plot(marks: &str, x: &Axis, y: &Axis) -> String {
    format!("<figure><div class=\"plot\">{}\n{marks}</div>{}</figure>\n", y.vertical(), x.horizontal())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks(axis: &Axis) -> Vec<(f64, &str)> {
        axis.ticks.iter().map(|(at, label)| (*at, label.as_str())).collect()
    }

    #[test]
    fn labels_are_round_and_stand_at_their_values() {
        assert_eq!(ticks(&Axis::new("", 13, 29, 1)), [(0.125, "15"), (0.4375, "20"), (0.75, "25")]);
        let memory = Axis::bytes("Size", 16 * GIB);
        assert_eq!(ticks(&memory), [(0.0, "0"), (0.3125, "5"), (0.625, "10"), (0.9375, "15")]);
        assert_eq!((memory.title.as_str(), Axis::bytes("Size", GIB).title.as_str()), ("Size (GiB)", "Size (MiB)"));
        assert_eq!(ticks(&Axis::bytes("", 0)), [(0.0, "0")]);
    }
}
