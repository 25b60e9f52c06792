//! A GGUF file in memory, to be changed and written out. It shares no code with the compiler's reader.

use crate::{DRAFT, FIRST_SHARD, SECOND_SHARD, fixture};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use strata_plan::WeightType::{self, *};

#[rustfmt::skip]
const TYPES: [(u32, WeightType); 21] = [
    (0, F32), (1, F16), (2, Q4_0), (3, Q4_1), (6, Q5_0), (7, Q5_1), (8, Q8_0), (11, Q3_K), (12, Q4_K), (13, Q5_K),
    (14, Q6_K), (16, IQ2_XXS), (17, IQ2_XS), (18, IQ3_XXS), (20, IQ4_NL), (21, IQ3_S), (22, IQ2_S), (23, IQ4_XS),
    (29, IQ1_M), (30, BF16), (42, Q2_0),
];

#[derive(Clone, Default)]
pub struct Gguf {
    /// Each value as it is stored, its type first.
    pub keys: BTreeMap<String, Vec<u8>>,
    pub tensors: BTreeMap<String, Tensor>,
}

#[derive(Clone)]
pub struct Tensor {
    pub dimensions: Vec<u64>,
    pub type_id: u32,
    pub bytes: u64,
    /// If it is shorter than `bytes`, the rest is a hole in the file.
    pub data: Vec<u8>,
}

impl Tensor {
    pub fn hollow(format: WeightType, dimensions: &[u64]) -> Self {
        let type_id = TYPES.iter().find(|(_, known)| *known == format).unwrap().0;
        let bytes = format.row_bytes(dimensions[0] as u32) * dimensions[1..].iter().product::<u64>();
        Self { dimensions: dimensions.into(), type_id, bytes, data: Vec::new() }
    }

    pub fn floats(dimensions: &[u64], values: &[f32]) -> Self {
        Self { data: values.iter().flat_map(|value| value.to_le_bytes()).collect(), ..Self::hollow(F32, dimensions) }
    }

    /// Finite f32 values that do not repeat at any power of two.
    pub fn noise(dimensions: &[u64]) -> Self {
        let period = Self::floats(&[1], &(0..10_007).map(|i| (i as f32).sin()).collect::<Vec<_>>()).data;
        let mut tensor = Self::hollow(F32, dimensions);
        tensor.data = period.repeat(tensor.bytes as usize / period.len() + 1);
        tensor.data.truncate(tensor.bytes as usize);
        tensor
    }

    pub fn format(&self) -> WeightType {
        TYPES.iter().find(|(id, _)| *id == self.type_id).unwrap().1
    }

    /// Counting on through all its matrices.
    pub fn row(&self, row: u32) -> Vec<f32> {
        let bytes = self.format().row_bytes(self.dimensions[0] as u32) as usize;
        let mut values = vec![0.0; self.dimensions[0] as usize];
        strata_quant::decode_gguf(self.format(), &self.data[row as usize * bytes..][..bytes], &mut values);
        values
    }
}

pub fn number(value: u64) -> Vec<u8> {
    [&10u32.to_le_bytes()[..], &value.to_le_bytes()].concat()
}

pub fn float(value: f32) -> Vec<u8> {
    [6u32.to_le_bytes(), value.to_le_bytes()].concat()
}

pub fn flag(value: bool) -> Vec<u8> {
    [&7u32.to_le_bytes()[..], &[value.into()]].concat()
}

pub fn text(value: &str) -> Vec<u8> {
    [8u32.to_le_bytes().into(), string(value)].concat()
}

pub fn numbers(values: &[i64]) -> Vec<u8> {
    let items: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    [&9u32.to_le_bytes()[..], &11u32.to_le_bytes(), &(values.len() as u64).to_le_bytes(), &items].concat()
}

fn string(value: &str) -> Vec<u8> {
    [&(value.len() as u64).to_le_bytes(), value.as_bytes()].concat()
}

fn take(rest: &mut &[u8], bytes: usize) -> u64 {
    rest.split_off(..bytes).unwrap().iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn take_string(rest: &mut &[u8]) -> String {
    let length = take(rest, 8) as usize;
    String::from_utf8(rest.split_off(..length).unwrap().into()).unwrap()
}

fn skip_value(rest: &mut &[u8], kind: u64) {
    match kind {
        8 => drop(take_string(rest)),
        9 => {
            let kind = take(rest, 4);
            (0..take(rest, 8)).for_each(|_| skip_value(rest, kind));
        }
        _ => drop(take(rest, [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8][kind as usize])),
    }
}

impl Gguf {
    /// The mixed fixture, as one file.
    pub fn model() -> Self {
        let mut model = Self::read(FIRST_SHARD);
        model.tensors.extend(Self::read(SECOND_SHARD).tensors);
        model.keys.retain(|key, _| !key.starts_with("split."));
        model
    }

    pub fn draft() -> Self {
        Self::read(DRAFT)
    }

    pub fn model_with_draft() -> Self {
        let (mut model, draft) = (Self::model(), Self::draft());
        model.keys.extend(draft.keys);
        model.tensors.extend(draft.tensors.into_iter().filter(|(name, _)| name.starts_with("blk.")));
        model
    }

    /// One layer, 64 wide, with the fixture's tokenizer. Beside any experts there is a shared one.
    pub fn llama(architecture: &str, vocabulary: u64, experts: u64) -> Self {
        let mut file = Self::draft();
        file.keys.retain(|key, _| key.starts_with("tokenizer."));
        file.tensors.clear();
        file.set("general.architecture", text(architecture));
        file.set(&format!("{architecture}.attention.layer_norm_rms_epsilon"), float(1e-5));
        #[rustfmt::skip]
        let keys = [
            ("block_count", 1), ("context_length", 4096), ("embedding_length", 64), ("feed_forward_length", 96),
            ("attention.head_count", 2), ("attention.head_count_kv", 1), ("expert_count", experts),
            ("expert_used_count", 2), ("expert_shared_feed_forward_length", 96),
        ];
        keys.into_iter().for_each(|(key, value)| file.set(&format!("{architecture}.{key}"), number(value)));
        let mut add = |name: &str, shape: &[u64]| file.tensors.insert(format!("{name}.weight"), Tensor::noise(shape));
        add("token_embd", &[64, vocabulary]);
        for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            add(name, &[64]);
        }
        for (name, rows) in [("q", 64), ("k", 32), ("v", 32), ("output", 64)] {
            add(&format!("blk.0.attn_{name}"), &[64, rows]);
        }
        if experts > 0 {
            add("blk.0.ffn_gate_inp", &[64, experts]);
        }
        for (suffix, count) in if experts > 0 { vec![("_exps", experts), ("_shexp", 1)] } else { vec![("", 1)] } {
            for (name, columns, rows) in [("gate", 64, 96), ("up", 64, 96), ("down", 96, 64)] {
                add(&format!("blk.0.ffn_{name}{suffix}"), &[columns, rows, count]);
            }
        }
        file
    }

    pub fn read(name: &str) -> Self {
        let bytes = fs::read(fixture(name)).unwrap();
        let (mut file, rest) = (Self::default(), &mut &bytes[8..]);
        let tensor_count = take(rest, 8);
        for _ in 0..take(rest, 8) {
            let (key, value) = (take_string(rest), *rest);
            let kind = take(rest, 4);
            skip_value(rest, kind);
            file.keys.insert(key, value[..value.len() - rest.len()].into());
        }
        let entry = |_| {
            let name = take_string(rest);
            let dimensions: Vec<_> = (0..take(rest, 4)).map(|_| take(rest, 8)).collect();
            let type_id = take(rest, 4) as u32;
            (name, Tensor::hollow(TYPES.iter().find(|(id, _)| *id == type_id).unwrap().1, &dimensions), take(rest, 8))
        };
        let entries: Vec<_> = (0..tensor_count).map(entry).collect();
        let data = &bytes[(bytes.len() - rest.len()).next_multiple_of(32)..];
        for (name, tensor, offset) in entries {
            file.tensors
                .insert(name, Tensor { data: data[offset as usize..][..tensor.bytes as usize].into(), ..tensor });
        }
        file
    }

    pub fn set(&mut self, key: &str, value: Vec<u8>) {
        self.keys.insert(key.into(), value);
    }

    pub fn tensor(&mut self, name: &str) -> &mut Tensor {
        self.tensors.get_mut(name).unwrap()
    }

    /// Replaces `from` in the name of every tensor.
    pub fn rename(&mut self, from: &str, to: &str) {
        assert!(self.tensors.keys().any(|name| name.contains(from)), "no tensor has {from} in its name");
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = tensors.map(|(name, tensor)| (name.replace(from, to), tensor)).collect();
    }

    /// Stacks the rows of matrices of one type, expert by expert if they have several.
    pub fn merge(&mut self, whole: &str, parts: &[&str]) {
        let parts: Vec<_> = parts.iter().map(|name| self.tensors.remove(&format!("{name}.weight")).unwrap()).collect();
        let mut dimensions = parts[0].dimensions.clone();
        dimensions[1] = parts.iter().map(|part| part.dimensions[1]).sum();
        let count = *dimensions.get(2).unwrap_or(&1) as usize;
        let mut merged = Tensor::hollow(parts[0].format(), &dimensions);
        for index in 0..count {
            for part in &parts {
                merged.data.extend(part.data.chunks(part.data.len() / count).nth(index).unwrap());
            }
        }
        self.tensors.insert(format!("{whole}.weight"), merged);
    }

    /// Drops the data, which makes writing quick.
    pub fn hollow(mut self) -> Self {
        self.tensors.values_mut().for_each(|tensor| tensor.data.clear());
        self
    }

    pub fn write(&self, folder: &Path, name: &str) -> PathBuf {
        let counts = [self.tensors.len() as u64, self.keys.len() as u64].map(u64::to_le_bytes).concat();
        let mut header = [b"GGUF", &3u32.to_le_bytes()[..], &counts].concat();
        self.keys.iter().for_each(|(key, value)| header.extend([&string(key)[..], value].concat()));
        let mut offsets = vec![0u64];
        for (name, tensor) in &self.tensors {
            let offset = offsets[offsets.len() - 1];
            header.extend(string(name));
            header.extend((tensor.dimensions.len() as u32).to_le_bytes());
            header.extend(tensor.dimensions.iter().flat_map(|length| length.to_le_bytes()));
            header.extend(tensor.type_id.to_le_bytes());
            header.extend(offset.to_le_bytes());
            offsets.push((offset + tensor.bytes).next_multiple_of(32));
        }
        let (path, start) = (folder.join(name), header.len().next_multiple_of(32) as u64);
        let file = File::create(&path).unwrap();
        file.set_len(start + offsets[offsets.len() - 1]).unwrap();
        strata_system::write_at(&file, &header, 0).unwrap();
        for (tensor, offset) in self.tensors.values().zip(offsets) {
            strata_system::write_at(&file, &tensor.data, start + offset).unwrap();
        }
        path
    }

    /// `shard_of` gives each tensor's shard, from 0.
    pub fn split(&self, count: u64, shard_of: impl Fn(&str) -> u64) -> Vec<Self> {
        let shard = |index| {
            let mut shard = self.clone();
            shard.keys.retain(|_, _| index == 0);
            shard.tensors.retain(|name, _| shard_of(name) == index);
            for (key, value) in [("no", index), ("count", count), ("tensors.count", self.tensors.len() as u64)] {
                shard.set(&format!("split.{key}"), number(value));
            }
            shard
        };
        (0..count).map(shard).collect()
    }
}

pub fn write_shards(shards: &[Gguf], folder: &Path) -> Vec<PathBuf> {
    let name = |number: u32| format!("model-{number:05}-of-{:05}.gguf", shards.len());
    (1..).zip(shards).map(|(number, shard)| shard.write(folder, &name(number))).collect()
}
