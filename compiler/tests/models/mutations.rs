//! Seeded changes to the headers of sound models. Each is refused as a bad file, or gives plans that verify.

use crate::editor::{Gguf, Tensor, float, number, numbers, text};
use crate::*;
use fastrand::Rng;
use std::fs;
use strata_plan::Device;
use strata_plan::WeightType::*;

/// Keeps a file with holes within what any file system allows.
const MAX_TENSOR_VALUES: u64 = 1 << 30;

fn edge(random: &mut Rng, old: u64) -> u64 {
    let bit = 1 << random.u32(..18);
    let near = [old.wrapping_add(1), old.wrapping_sub(1), old / 2, old.wrapping_mul(2), old.wrapping_mul(3)];
    pick(random, near.into_iter().chain([0, 1, bit, bit, bit - 1, bit * 3, u32::MAX.into(), u64::MAX]))
}

fn pick<T>(random: &mut Rng, items: impl IntoIterator<Item = T>) -> T {
    random.choice(Vec::from_iter(items)).unwrap()
}

fn change_key(file: &mut Gguf, random: &mut Rng) {
    let key = pick(random, file.keys.keys()).clone();
    let mut value = file.keys.remove(&key).unwrap();
    let word = |at: usize| u32::from_le_bytes(value[at..at + 4].try_into().unwrap());
    let value = match (random.usize(..12), word(0)) {
        (0, _) => return,
        (1, _) => pick(random, [number(1), float(0.5), text(""), numbers(&[]), numbers(&[i64::MAX; 8])]),
        (_, 4 | 5 | 10 | 11) => number(edge(random, word(4).into())),
        (_, 6) => float(pick(random, [0.0, -1.0, 1.0, f32::MIN_POSITIVE, f32::MAX, f32::INFINITY])),
        // An item of an array of integers.
        (_, 9) if matches!(word(4), 4 | 5 | 10 | 11) && word(8) > 0 => {
            let size = if word(4) < 10 { 4 } else { 8 };
            let at = 16 + size * random.usize(..word(8) as usize);
            let item = edge(random, word(at).into());
            value[at..at + size].copy_from_slice(&item.to_le_bytes()[..size]);
            value
        }
        // A letter of a token, a merge or the template.
        _ => {
            let letters: Vec<_> = (4..value.len()).filter(|&at| value[at].is_ascii_graphic()).collect();
            if !letters.is_empty() {
                value[pick(random, letters)] = pick(random, *b"a0 {}%|(\0");
            }
            value
        }
    };
    file.set(&key, value);
}

fn change_tensor(file: &mut Gguf, random: &mut Rng) {
    let name = pick(random, file.tensors.keys()).clone();
    let mut tensor = file.tensors.remove(&name).unwrap();
    let mut format = tensor.format();
    match random.usize(..6) {
        0 => return,
        1 => tensor.dimensions.push(edge(random, 1)),
        2 | 3 => format = pick(random, [F32, F16, BF16, Q2_0, Q8_0, Q4_K, IQ1_M, IQ4_NL]),
        _ => {
            let length = pick(random, &mut tensor.dimensions);
            *length = edge(random, *length);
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

fn compile(model: &Model, random: &mut Rng) -> stratac::Result<()> {
    let text = model.text()?;
    let options = Options { kv: pick(random, [KvFormat::F16, KvFormat::Int8, KvFormat::Q4]), ..usual() };
    for target in [cpu(), gpu(pick(random, [75, 86, 120]))] {
        let plan = Plan { text: text.clone(), ..layout(model, &target, &options)?.plan };
        strata_plan::verify_without_cubins(&plan)
            .unwrap_or_else(|error| panic!("{} GPUs: {error}", target.devices.len()));
    }
    Ok(())
}

pub fn originals() -> [Gguf; 6] {
    let llama = |experts| Gguf::llama("llama", 384, experts);
    [Gguf::model(), Gguf::draft(), llama(0), llama(4), Gguf::read(QWEN35), Gguf::read(QWEN3MOE)].map(Gguf::hollow)
}

/// Whether the changed model was accepted.
pub fn try_seed(seed: u64, originals: &[Gguf], folder: &Path) -> bool {
    let random = &mut Rng::with_seed(seed);
    let mut file = pick(random, originals).clone();
    let is_draft = !file.tensors.keys().any(|name| name.starts_with("blk.0."));
    for _ in 0..=random.usize(..2) {
        pick(random, [change_key, change_key, change_key, change_tensor])(&mut file, random);
    }
    let open =
        |path: &Path| if is_draft { Model::open(&fixture(FIRST_SHARD), Some(path)) } else { Model::open(path, None) };
    let path = file.write(folder, "model.gguf");
    if random.usize(..4) == 0 {
        let raw = fs::File::options().write(true).open(&path).unwrap();
        let at = random.usize(..file.keys.values().map(Vec::len).sum::<usize>() + 64 * file.tensors.len());
        let bytes = edge(random, 8).to_le_bytes();
        strata_system::write_at(&raw, &bytes[..pick(random, [1, 4, 8])], at as u64).unwrap();
    }
    let mut opened = open(&path);
    for _ in 0..32 {
        let Some(()) = opened.as_ref().err().and_then(|error| mend(&mut file, &error.to_string())) else { break };
        opened = open(&file.write(folder, "model.gguf"));
    }
    let outcome = opened.and_then(|model| compile(&model, random));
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
