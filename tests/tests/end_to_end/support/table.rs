use half::f16;
use serde_json::Value;
use std::ops::Range;
use std::path::Path;

/// Rows of logits or of choices.
#[derive(Clone, Default, PartialEq)]
pub struct Table(pub Vec<Vec<f32>>);

impl Table {
    /// From a two-dimensional `.npy` file.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let file = std::fs::read(path).unwrap();
        let (header, data) = file[10..].split_at(u16::from_le_bytes([file[8], file[9]]).into());
        let between =
            |open, close| str::from_utf8(header).unwrap().split_once(open).unwrap().1.split_once(close).unwrap().0;
        let values: Vec<f32> = match between("'descr': '", '\'') {
            "<f4" => data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
            "<f2" => data.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).into()).collect(),
            "<i2" => data.as_chunks().0.iter().map(|&bytes| i16::from_le_bytes(bytes).into()).collect(),
            other => panic!("values of type {other}"),
        };
        let rows: usize = between("'shape': (", ',').parse().unwrap();
        Self(values.chunks(values.len() / rows).map(<[f32]>::to_vec).collect())
    }

    pub fn rows(&self, range: Range<usize>) -> Self {
        Self(self.0[range].to_vec())
    }

    /// `limits` is one of the manifest's tolerances.
    pub fn assert_near(&self, expected: &Self, limits: &Value, what: &str) {
        assert_eq!(self.0.len(), expected.0.len(), "{what}: rows");
        let (rows, count) = (self.0.iter().zip(&expected.0), self.0.len());
        let divergence = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
            assert_eq!(found.len(), expected.len(), "{what}: columns");
            log_softmax(expected).iter().zip(log_softmax(found)).map(|(p, q)| p.exp() * (p - q)).sum()
        };
        let mut kl: Vec<f64> = rows.clone().map(divergence).collect();
        kl.sort_by(f64::total_cmp);
        for (name, limit) in limits.as_object().unwrap() {
            let (limit, figure) = (
                limit.as_f64().unwrap(),
                match name.as_str() {
                    "mean_kl" => kl.iter().sum::<f64>() / count as f64,
                    "median_kl" => kl[count / 2],
                    "max_kl" => kl[count - 1],
                    "top1" => rows.clone().filter(|(a, b)| argmax(a) == argmax(b)).count() as f64 / count as f64,
                    other => panic!("a tolerance on {other}"),
                },
            );
            println!("{what}: {name} {figure:.3e}");
            let holds = if name == "top1" { figure >= limit } else { figure <= limit };
            assert!(holds, "{what}: {name} is {figure}, and its limit {limit}");
        }
    }
}

pub fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let largest = f64::from(logits[argmax(logits) as usize]);
    let total = logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum::<f64>().ln() + largest;
    logits.iter().map(|&logit| f64::from(logit) - total).collect()
}

pub fn argmax(logits: &[f32]) -> u32 {
    (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32
}
