//! How far a model's positions reach, and YaRN, which stretches them by slowing the low frequencies of RoPE.

use super::Keys;
use crate::Result;
use crate::gguf::Gguf;
use std::f64::consts::TAU;
use strata_command::units::grouped;

/// Qwen3's files add 8,192 tokens of output to the context that it was trained for, which is what YaRN starts from.
const QWEN3_CONTEXT: (u32, u32) = (40_960, 32_768);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Yarn {
    pub factor: f32,
    original_context: u32,
    /// A pair that turns at least this often within the original context keeps its frequency.
    beta_fast: f32,
    /// One that turns at most this often is slowed by the whole factor.
    beta_slow: f32,
}

impl Yarn {
    /// Multiplies the rotated components of queries and keys.
    pub fn magnitude(self) -> f32 {
        (1.0 + 0.1 * f64::from(self.factor).ln()) as f32
    }

    /// What multiplies the frequency of `pair`.
    pub fn slowing(self, pair: u32, width: u32, base: f32) -> f64 {
        let (low, high) = self.ramp_ends(width, base);
        let ramp = ((f64::from(pair) - low) / (high - low).max(0.001)).clamp(0.0, 1.0);
        1.0 - ramp + ramp / f64::from(self.factor)
    }

    /// The last pair that keeps its frequency, and the first that is slowed in full.
    fn ramp_ends(self, width: u32, base: f32) -> (f64, f64) {
        let width = f64::from(width);
        let pair_that_turns = |times: f32| {
            width * (f64::from(self.original_context) / (TAU * f64::from(times))).ln() / (2.0 * f64::from(base).ln())
        };
        (pair_that_turns(self.beta_fast).floor().max(0.0), pair_that_turns(self.beta_slow).ceil().min(width - 1.0))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Positions {
    pub yarn: Option<Yarn>,
    /// Past it, the model meets angles that it has never seen, and writes text that looks right but is not.
    pub longest_context: u32,
    original_context: u32,
}

impl Positions {
    /// `factor` is the value of `--yarn`, which overrides the file's.
    pub fn read(file: &Gguf, factor: Option<f32>) -> Result<Self> {
        let keys = Keys::new(file);
        let stated = keys.number("context_length", 1..=u32::MAX)?;
        let own_factor = own_factor(keys)?;
        let original_context = match keys.optional("rope.scaling.original_context_length", 0..=u32::MAX)? {
            Some(original @ 1..) => original,
            _ if file.architecture.starts_with("qwen3") && stated == QWEN3_CONTEXT.0 => QWEN3_CONTEXT.1,
            _ => stated,
        };
        let chosen = factor.unwrap_or(own_factor);
        let stretched = (f64::from(original_context) * f64::from(chosen)) as u32;
        // A file that asks for YaRN may state the stretched context, which no other factor reaches.
        let longest_context = if own_factor > chosen { stretched } else { stretched.max(stated) };
        let yarn = (chosen > 1.0).then(|| read_yarn(keys, chosen, original_context)).transpose()?;
        Ok(Self { yarn, longest_context, original_context })
    }

    /// Why `context` is refused, and the way to get it.
    pub fn too_long(self, context: u32) -> String {
        let (asked, longest) = (grouped(context), grouped(self.longest_context));
        let limit = match self.yarn {
            Some(yarn) => format!("YaRN with a factor of {} reaches {longest}", yarn.factor),
            None => format!("the model was trained for {longest}"),
        };
        let factor = context.div_ceil(self.original_context);
        format!("--ctx is {asked}, and {limit}. --yarn {factor} stretches it that far, but changes short answers too")
    }

    pub fn note(self) -> Option<String> {
        let (factor, original) = (self.yarn?.factor, grouped(self.original_context));
        Some(format!("YaRN stretches the trained {original} tokens by {factor}, and changes short answers too."))
    }
}

/// 1 if the file asks for no scaling.
fn own_factor(keys: Keys) -> Result<f32> {
    const FACTOR: &str = "rope.scaling.factor";
    match keys.file.get::<String>(&keys.key("rope.scaling.type"))?.as_deref() {
        Some("none") => Ok(1.0),
        Some("yarn") => match keys.positive_or(FACTOR, 1.0)? {
            factor @ 1.0.. => Ok(factor),
            factor => Err(keys.refuse(FACTOR, factor, "at least 1")),
        },
        _ => {
            let refuse = |name| keys.require_neutral(name, &[0.0, 1.0], "scaled positions other than YaRN's");
            refuse(FACTOR).and(refuse("rope.scale_linear")).map(|()| 1.0)
        }
    }
}

fn read_yarn(keys: Keys, factor: f32, original_context: u32) -> Result<Yarn> {
    for (name, neutral) in [
        ("attn_factor", &[0.0, 1.0][..]),
        ("yarn_attn_factor", &[0.0, 1.0]),
        ("yarn_ext_factor", &[-1.0, 1.0]),
        ("yarn_log_multiplier", &[0.0]),
    ] {
        keys.require_neutral(&format!("rope.scaling.{name}"), neutral, "variants of YaRN")?;
    }
    let beta_fast = keys.positive_or("rope.scaling.yarn_beta_fast", 32.0)?;
    Ok(Yarn { factor, original_context, beta_fast, beta_slow: keys.positive_or("rope.scaling.yarn_beta_slow", 1.0)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qwen_s_recipe_ramps_from_pair_14_to_pair_22() {
        let yarn = Yarn { factor: 4.0, original_context: 262_144, beta_fast: 32.0, beta_slow: 1.0 };
        assert_eq!(yarn.ramp_ends(64, 1e7), (14.0, 22.0));
        assert_eq!([0, 14, 18, 22, 31].map(|pair| yarn.slowing(pair, 64, 1e7)), [1.0, 1.0, 0.625, 0.25, 0.25]);
        assert!((yarn.magnitude() - 1.138629).abs() < 1e-6);
    }
}
