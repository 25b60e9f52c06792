//! Other converters' names for tensors. Each is mapped to the name that llama.cpp gives the same values.

use super::Gguf;

/// Within a layer.
const ALIASES: [(&str, &str); 4] = [
    // Ollama.
    ("ssm_dt", "ssm_dt.bias"),
    // Forks of llama.cpp that had a draft block before it did.
    ("nextn.hc_norm.weight", "nextn.hc_head_norm.weight"),
    ("nextn.hc_down.weight", "nextn.hc_head_down.weight"),
    ("nextn.hc_up.weight", "nextn.hc_head_up.weight"),
];

/// A tensor keeps its own name for messages.
pub(super) fn normalise(file: &mut Gguf) {
    let alias = |name: &String| {
        let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
        let (_, usual) = ALIASES.iter().find(|(other, _)| *other == rest)?;
        Some((name.clone(), format!("blk.{layer}.{usual}")))
    };
    for (name, usual) in file.tensors.keys().filter_map(alias).collect::<Vec<_>>() {
        rename(file, &name, usual);
    }
    // In some draft files the block's last hyper-connection has the name of a model's.
    let draft_layer = file.tensors.keys().find_map(|name| Some(name.split_once(".nextn.")?.0.to_owned()));
    if let Some(layer) = draft_layer.filter(|_| file.is_draft()) {
        for part in ["norm", "down", "up"] {
            rename(file, &format!("output_hc_{part}.weight"), format!("{layer}.nextn.hc_head_{part}.weight"));
        }
    }
}

fn rename(file: &mut Gguf, name: &str, usual: String) {
    if !file.tensors.contains_key(&usual)
        && let Some(tensor) = file.tensors.remove(name)
    {
        file.tensors.insert(usual, tensor);
    }
}
