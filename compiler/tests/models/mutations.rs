//! Seeded changes to the headers of sound models. Each is refused as a bad file, or gives plans that verify.

use crate::editor::{Gguf, Tensor, float, number, numbers, text};
use crate::*;
use std::fs;
use strata_plan::Device;
use strata_plan::WeightType::*;

/// Keeps a file with holes within what any file system allows.
const MAX_TENSOR_VALUES: u64 = 1 << 30;

struct Random(blake3::OutputReader);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        let mut bytes = [0; 8];
        self.0.fill(&mut bytes);
        (u64::from_le_bytes(bytes) % limit as u64) as usize
    }

    fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> T {
        let mut items: Vec<_> = items.into_iter().collect();
        items.swap_remove(self.below(items.len()))
    }

    fn edge(&mut self, old: u64) -> u64 {
        let bit = 1 << self.below(18);
        let near = [old.wrapping_add(1), old.wrapping_sub(1), old / 2, old.wrapping_mul(2), old.wrapping_mul(3)];
        self.pick(near.into_iter().chain([0, 1, bit, bit, bit - 1, bit * 3, u32::MAX.into(), u64::MAX]))
    }
}

fn change_key(file: &mut Gguf, random: &mut Random) {
    let key = random.pick(file.keys.keys()).clone();
    let mut value = file.keys.remove(&key).unwrap();
    let word = |at: usize| u32::from_le_bytes(value[at..at + 4].try_into().unwrap());
    let value = match (random.below(12), word(0)) {
        (0, _) => return,
        (1, _) => random.pick([number(1), float(0.5), text(""), numbers(&[]), numbers(&[i64::MAX; 8])]),
        (_, 4 | 5 | 10 | 11) => number(random.edge(word(4).into())),
        (_, 6) => float(random.pick([0.0, -1.0, 1.0, f32::MIN_POSITIVE, f32::MAX, f32::INFINITY])),
        // An item of an array of integers.
        (_, 9) if matches!(word(4), 4 | 5 | 10 | 11) && word(8) > 0 => {
            let size = if word(4) < 10 { 4 } else { 8 };
            let at = 16 + size * random.below(word(8) as usize);
            let item = random.edge(word(at).into());
            value[at..at + size].copy_from_slice(&item.to_le_bytes()[..size]);
            value
        }
        // A letter of a token, a merge or the template.
        _ => {
            let letters: Vec<_> = (4..value.len()).filter(|&at| value[at].is_ascii_graphic()).collect();
            if !letters.is_empty() {
                value[random.pick(letters)] = random.pick(*b"a0 {}%|(\0");
            }
            value
        }
    };
    file.set(&key, value);
}

fn change_tensor(file: &mut Gguf, random: &mut Random) {
    let name = random.pick(file.tensors.keys()).clone();
    let mut tensor = file.tensors.remove(&name).unwrap();
    let mut format = tensor.format();
    match random.below(6) {
        0 => return,
        1 => tensor.dimensions.push(random.edge(1)),
        2 | 3 => format = random.pick([F32, F16, BF16, Q2_0, Q8_0, Q4_K, IQ1_M, IQ4_NL]),
        _ => {
            let length = random.pick(&mut tensor.dimensions);
            *length = random.edge(*length);
        }
    }
    if is_writable(&tensor.dimensions) && tensor.dimensions[0].is_multiple_of(format.block().0.into()) {
        tensor = Tensor::hollow(format, &tensor.dimensions);
    }
    file.tensors.insert(name, tensor);
}

fn is_writable(shape: &[u64]) -> bool {
    (1..=MAX_TENSOR_VALUES).contains(&shape.iter().fold(1u64, |values, &length| values.saturating_mul(length)))
        && !shape.contains(&u64::MAX)
}

/// Gives a tensor, in every layer, the shape that an error asks for, so that odd sizes get as far as the layout.
fn mend(file: &mut Gguf, message: &str) -> Option<()> {
    let (name, rest) = message.split_once(": tensor ")?.1.split_once(' ')?;
    let shape = rest.split_once("make it [")?.1.split_once(']')?.0.split(", ").map(|length| length.parse().ok());
    let shape = shape.collect::<Option<Vec<u64>>>().filter(|shape| is_writable(shape))?;
    let role = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
    for (_, tensor) in file.tensors.iter_mut().filter(|(other, _)| role(other) == role(name)) {
        let keeps_format = shape[0].is_multiple_of(tensor.format().block().0.into());
        *tensor = Tensor::hollow(if keeps_format { tensor.format() } else { F16 }, &shape);
    }
    Some(())
}

fn gpu(arch: u32) -> Target {
    let device = Device {
        name: "a GPU".into(),
        arch,
        cubin_arch: arch,
        multiprocessors: 48,
        shared_bytes_per_block: if arch == 75 { 64 << 10 } else { 99 << 10 },
        gigabytes_per_second: 500,
        unified: false,
        budget_bytes: 1 << 50,
        overhead_bytes: 0,
    };
    Target { devices: vec![device], ..cpu() }
}

fn compile(model: &Model, random: &mut Random) -> stratac::Result<()> {
    let text = model.text()?;
    let options = Options { kv: random.pick([KvFormat::F16, KvFormat::Int8, KvFormat::Q4]), ..usual() };
    for target in [cpu(), gpu(random.pick([75, 86, 120]))] {
        let mut plan = Plan { text: text.clone(), ..layout(model, &target, &options)?.plan };
        for kernel in &mut plan.kernels {
            kernel.image = [b"\x7fELF\x02\x01".as_slice(), &[0; 58]].concat();
        }
        strata_plan::verify(&plan).unwrap_or_else(|error| panic!("{} GPUs: {error}", target.devices.len()));
    }
    Ok(())
}

pub fn originals() -> [Gguf; 4] {
    [Gguf::model(), Gguf::draft(), Gguf::llama("llama", 384, 0), Gguf::llama("llama", 384, 4)].map(Gguf::hollow)
}

/// Whether the changed model was accepted.
pub fn try_seed(seed: u64, originals: &[Gguf], folder: &Path) -> bool {
    let mut random = Random(blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof());
    let mut file = random.pick(originals).clone();
    let is_draft = file.tensors.keys().any(|name| name.contains(".nextn."));
    for _ in 0..=random.below(2) {
        random.pick([change_key, change_key, change_key, change_tensor])(&mut file, &mut random);
    }
    let open =
        |path: &Path| if is_draft { Model::open(&fixture(FIRST_SHARD), Some(path)) } else { Model::open(path, None) };
    let path = file.write(folder, "model.gguf");
    if random.below(4) == 0 {
        let raw = fs::File::options().write(true).open(&path).unwrap();
        let at = random.below(file.keys.values().map(Vec::len).sum::<usize>() + 64 * file.tensors.len());
        let bytes = random.edge(8).to_le_bytes();
        strata_system::write_at(&raw, &bytes[..random.pick([1, 4, 8])], at as u64).unwrap();
    }
    let mut opened = open(&path);
    for _ in 0..32 {
        let Some(()) = opened.as_ref().err().and_then(|error| mend(&mut file, &error.to_string())) else { break };
        opened = open(&file.write(folder, "model.gguf"));
    }
    let outcome = opened.and_then(|model| compile(&model, &mut random));
    outcome.inspect_err(|error| assert!(matches!(error.exit_code(), 3 | 4), "{error}")).is_ok()
}

#[test]
fn edge_values_in_a_header_are_refused_or_verify() {
    let (originals, folder) = (originals(), tempfile::tempdir().unwrap());
    let accepted = (0..100).filter(|&seed| {
        std::panic::catch_unwind(|| try_seed(seed, &originals, folder.path())).unwrap_or_else(|_| panic!("seed {seed}"))
    });
    assert!((5..95).contains(&accepted.count()));
}
