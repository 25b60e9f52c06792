//! Images: the encoder against numpy, the model's side against transformers, and a trained model from end to end.

use crate::support::*;
use half::f16;
use serde_json::Value;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use strata_generate::{Chat, ChatFormat, Message, Model, Role, Segment};
use strata_image::{Image, ImageReader, Positions, is_image_row};
use strata_plan::{BufferId, Mode, Place, Plan, ProgramKind, Rule};
use strata_run::Session;

const FOLDER: &str = "fixtures/vision";
const VISION_MODEL: &str = "fixtures/vision/qwen4exp-vision.gguf";
const EXPECTED: &str = "fixtures/vision/qwen4exp-vision.expected";
static WANTED: LazyLock<Value> = LazyLock::new(|| json(&format!("{EXPECTED}/manifest.json")));

/// As in the real encoder, heads are 72 wide and the hidden width is no multiple of 32. Here the width is none either.
const ENCODER: &str = "--layers 2 --width 144 --heads 2 --hidden 112 --side 14 --outputs 256";
const NARROW_HEADS: &str = "--layers 1 --width 120 --heads 6 --hidden 200 --side 5 --outputs 256";
const QUANTISED: &str = "--layers 1 --width 64 --heads 1 --hidden 96 --side 30 --outputs 256 --type Q8_0";
const IMAGES: &str = "--image fixtures/vision/wide.png fixtures/vision/tall.png";

fn build(encoder: &str, options: &str) -> Built {
    let encoder = random_encoder(encoder);
    Built::new(VISION_MODEL, &format!("--ctx 320 --image-tokens 80 --vision {} {options}", encoder.display()))
}

fn read(reader: &ImageReader, name: &str) -> Arc<Image> {
    reader.read(&std::fs::read(format!("{FOLDER}/{name}")).unwrap()).unwrap()
}

/// The prompt for a user's message in transformers' form, and its images.
fn prompt_of(plan: &Plan, parts: &Value) -> (Vec<u32>, Vec<Arc<Image>>) {
    let format = ChatFormat::new(&plan.text, &Default::default()).unwrap().with_vision(plan.vision.as_ref());
    let mut message = Message::new(Role::User, "");
    for part in parts.as_array().unwrap() {
        match part["image"].as_str() {
            Some(name) => message.push_image(read(format.image_reader().unwrap(), name)),
            None => message.push_text(part["text"].as_str().unwrap()),
        }
    }
    let images = message.images.iter().map(|(_, image)| image.clone()).collect();
    (format.chat(Chat { messages: vec![message], ..Chat::default() }).unwrap().prompt().into(), images)
}

fn as_ids(plan: &Plan, prompt: &[u32]) -> Vec<u32> {
    prompt.iter().map(|&token| if is_image_row(token) { plan.vision.as_ref().unwrap().token } else { token }).collect()
}

/// The fixture's prompt. The session is handed transformers' embeddings, so its own encoder has no part in the logits.
fn with_known_embeddings(session: &mut Session) -> Vec<u32> {
    let (prompt, images) = prompt_of(&session.executor.plan, &WANTED["chat"]["messages"][0]["content"]);
    for (image, name) in images.iter().zip(["wide", "tall"]) {
        give_embeddings(session, image, &format!("{EXPECTED}/{name}.npy"));
    }
    prompt
}

fn give_embeddings(session: &mut Session, image: &Image, file: &str) {
    let bits = Table::read(file).0.concat().into_iter().map(|value| f16::from_f32(value).to_bits()).collect();
    session.images.encodings.push_back((image.tiles[0].serial, bits));
}

fn assert_logits(found: Vec<Vec<f32>>, positions: impl Iterator<Item = usize>, tier: &str, what: &str) {
    let all = Table::read(format!("{EXPECTED}/logits.npy"));
    Table(found).assert_near(
        &Table(positions.map(|at| all.0[at].clone()).collect()),
        &WANTED["tolerances"][tier],
        what,
    );
}

fn check_steps(session: &mut Session, tier: &str, step: usize, count: usize) {
    let (prompt, mut found) = (with_known_embeddings(session), Vec::new());
    session.reset(0).unwrap();
    for tokens in prompt[..count].chunks(step) {
        let rows = tokens.len() as u32;
        if step <= 8 {
            session.decode_one(0, tokens).unwrap();
            found.extend((0..rows).map(|index| row(session, index)));
            continue;
        }
        session.chunk(tokens).unwrap();
        for first in (0..rows).step_by(8) {
            session.head(first, 1, 8.min(rows - first)).unwrap();
            found.extend((0..8.min(rows - first)).map(|index| row(session, index)));
        }
    }
    assert_logits(found, 0..count, tier, &format!("steps of {step}"));
}

fn check_encoder(built: &Built, encoder: &str, limit: f64) {
    let (session, vision) = (&mut built.session(), built.plan().vision.unwrap());
    let image = read(&ImageReader::new(&vision), "small.png");
    let (tile, [pixels, wanted]) =
        (&image.tiles[0], ["pixels", "wanted.npy"].map(|name| built.folder.path().join(name)));
    std::fs::write(&pixels, &tile.pixels.rgb).unwrap();
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", "..").args(["-m", "tools.check.encoder"]).args([random_encoder(encoder), pixels]);
    run(python.arg(tile.pixels.width.to_string()).arg(&wanted)).succeeded();

    session.set_images(std::slice::from_ref(&image));
    let found = session.images.encoding(&mut session.executor, &vision, tile.serial).unwrap();
    let wanted = Table::read(wanted).0.concat();
    assert_eq!(found.len(), wanted.len());
    let length =
        |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let mut differences = found.iter().zip(&wanted).map(|(&bits, wanted)| f16::from_bits(bits).to_f32() - wanted);
    let error = length(&mut differences) / length(&mut wanted.iter().copied());
    println!("{encoder}: relative error {error:.1e}");
    assert!(error < limit, "{encoder}: the relative error is {error}");
}

#[test]
#[ignore = "needs numpy"]
fn the_prompt_has_the_ids_and_the_rope_positions_of_transformers() {
    let plan = build(ENCODER, FLOAT).plan();
    let (prompt, mut positions) = (prompt_of(&plan, &WANTED["chat"]["messages"][0]["content"]).0, Positions::default());
    assert_eq!(as_ids(&plan, &prompt), numbers(&WANTED["tokens"]));
    let found: Vec<_> = prompt.iter().map(|&token| positions.advance(token, true).0).collect();
    assert_eq!(serde_json::to_value(found).unwrap(), WANTED["positions"]);
}

#[test]
#[ignore = "needs numpy"]
fn logits_match_at_every_step_on_the_cpu() {
    for (options, tier) in [(FLOAT, "float"), ("--gpu none", "int8")] {
        let session = &mut build(ENCODER, options).session();
        [1, 7, 50, 259].into_iter().for_each(|step| check_steps(session, tier, step, 259));
    }
}

#[test]
#[ignore = "needs numpy"]
fn encoders_of_several_shapes_match_numpy_on_the_cpu() {
    [ENCODER, NARROW_HEADS].into_iter().for_each(|encoder| check_encoder(&build(encoder, FLOAT), encoder, 0.002));
    check_encoder(&build(QUANTISED, "--gpu none"), QUANTISED, 0.02);
}

/// A snapshot is taken within an image and resumed in another slot, which then shares its steps and takes tokens back.
#[test]
#[ignore = "needs numpy"]
fn an_image_outlasts_snapshots_neighbours_and_rollback() {
    let session = &mut build(ENCODER, &format!("{FLOAT} --sequences 2 --conversations 16MiB")).session();
    let (prompt, mut found) = (with_known_embeddings(session), Vec::new());
    session.prefill(0, &prompt[..150]).unwrap();
    session.save_state(0, 0).unwrap();
    session.reset(0).unwrap();
    session.set_base(0, 272).unwrap();
    session.resume(1, &prompt[..150], 0).unwrap();
    for (turn, at) in (150..258).step_by(3).enumerate() {
        let neighbour = Segment { sequence: 0, tokens: &prompt[turn..=turn] };
        session
            .decode(&[neighbour, Segment { sequence: 1, tokens: &[&prompt[at..at + 3], &[7, 8]].concat() }])
            .unwrap();
        found.extend((1..4).map(|index| row(session, index)));
        session.keep(1, 3);
    }
    assert_logits(found, 150..258, "float", "resumed");
}

/// The draft block has no stored reference. Its own program must agree with what a decode step leaves it.
#[test]
#[ignore = "needs numpy"]
fn a_draft_after_an_image_follows_its_embeddings_whatever_the_step() {
    let session = &mut build(ENCODER, FLOAT).session();
    let prompt = with_known_embeddings(session);
    let mut draft_after = |step: usize| {
        session.reset(0).unwrap();
        prompt[..91].chunks(step).for_each(|tokens| match step {
            ..=8 => session.decode_one(0, tokens).unwrap(),
            _ => session.chunk(tokens).unwrap(),
        });
        session.draft(0, prompt[91], 0).unwrap();
        Table(vec![row(session, 0)])
    };
    draft_after(1).assert_near(&draft_after(40), &WANTED["tolerances"]["float"], "the draft");
}

/// After an image, in the model and in its draft block.
fn check_qwen35(options: &str) {
    let name = "fixtures/transformers/qwen35-tiny";
    let encoder = random_encoder("--layers 1 --width 64 --heads 1 --hidden 96 --side 5 --outputs 64");
    let options = format!("{options} --ctx 128 --image-tokens 80 --vision {}", encoder.display());
    let built = Built::new(format!("{name}.gguf"), &options);
    let (session, manifest) = (&mut built.session(), json(&format!("{name}.expected/manifest.json")));
    let (own, images) = prompt_of(&built.plan(), &serde_json::json!([{"image": "small.png"}]));
    give_embeddings(session, &images[0], &format!("{name}.expected/image.npy"));
    let (mut prompt, pad) = (numbers(&manifest["image_tokens"]), built.plan().vision.unwrap().token);
    let rows = own.into_iter().filter(|&token| is_image_row(token));
    prompt.iter_mut().filter(|token| **token == pad).zip(rows).for_each(|(token, row)| *token = row);
    let (head, tail) = prompt.split_at(prompt.iter().rposition(|&token| is_image_row(token)).unwrap() + 1);
    for step in [7, 50] {
        let (mut found, mut drafted) = (Table::default(), Table::default());
        session.reset(0).unwrap();
        head.chunks(step).for_each(|tokens| session.prefill(0, tokens).unwrap());
        for &token in tail {
            session.draft(0, token, 0).unwrap();
            drafted.0.push(row(session, 0));
            session.decode_one(0, &[token]).unwrap();
            found.0.push(row(session, 0));
        }
        for (found, file) in [(found, "image-logits"), (drafted, "image-mtp-logits")] {
            let wanted = Table::read(format!("{name}.expected/{file}.npy"));
            found.assert_near(&wanted, &manifest["tolerances"]["float"], &format!("{file} in steps of {step}"));
        }
    }
}

#[test]
#[ignore = "needs numpy"]
fn qwen35_matches_transformers_after_an_image_on_the_cpu() {
    check_qwen35(FLOAT);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn qwen35_matches_transformers_after_an_image_on_the_emulator() {
    check_qwen35(&format!("{AMPERE} --kv f16"));
}

/// With the start-up checks, which compare every kernel with the CPU and rehearse the largest image.
fn check_against_cpu(built: &Built, options: &str) {
    let tokens = numbers(&WANTED["tokens"]);
    let found = built.score(&tokens, &format!("{options} --every 4 {IMAGES}"));
    let on_cpu = build(ENCODER, FLOAT).score(&tokens, &format!("--every 4 {IMAGES}"));
    // A random encoder's embeddings were not chosen to avoid near-ties between experts.
    found.assert_near(&on_cpu, &serde_json::json!({"median_kl": 1e-4, "top1": 0.9}), options);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn on_the_emulator_the_encoder_and_the_logits_match() {
    let built = build(ENCODER, &format!("{AMPERE} --kv f16"));
    check_encoder(&built, ENCODER, 0.002);
    let session = &mut built.session();
    [(1, 40), (7, 105), (259, 259)].into_iter().for_each(|(step, count)| check_steps(session, "float", step, count));
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_streamed_encoder_borrows_the_expert_cache_of_two_gpus_with_a_paged_cache() {
    let options = "--split layers --kv f16 --kv-resident 96 --expert-slots 3 --chunk 64";
    let built = build(ENCODER, &format!("{PAIR} {options}"));
    let plan = built.plan();
    let weights =
        plan.buffers.iter().filter(|buffer| buffer.name.starts_with("v.") && buffer.name.ends_with(".weight"));
    assert!(
        weights.clone().count() > 10
            && weights.into_iter().all(|each| plan.arenas[each.arena as usize].place == Place::Host)
    );
    check_against_cpu(&built, "");

    assert_refused(&plan, Rule::Owner, "Host memory", |plan| {
        let encoder = plan.programs.iter_mut().find(|program| program.kind == ProgramKind::Encode).unwrap();
        let is_pageable = |id: BufferId| plan.arenas[plan.buffers[id.index()].arena as usize].place == Place::Host;
        let copy = encoder.steps.iter().find(|step| step.accesses.first().is_some_and(|from| is_pageable(from.buffer)));
        let [weight, staged] = [0, 1].map(|index| copy.unwrap().accesses[index].buffer);
        // A kernel reads the weight in place of its copy.
        let accesses = encoder.steps.iter_mut().flat_map(|step| &mut step.accesses);
        accesses.filter(|each| (each.buffer, each.mode) == (staged, Mode::Read)).for_each(|each| each.buffer = weight);
    });
}

#[test]
#[ignore = "needs a GPU, NVRTC and numpy"]
fn images_on_a_real_gpu() {
    let options = format!("{REAL_GPU} --kv f16");
    let built = build(ENCODER, &options);
    check_encoder(&built, ENCODER, 0.002);
    ["--step 1", "--step 7", ""].into_iter().for_each(|step| check_against_cpu(&built, step));
    let session = &mut built.session();
    [1, 7, 259].into_iter().for_each(|step| check_steps(session, "float", step, 259));
    check_encoder(&build(NARROW_HEADS, &options), NARROW_HEADS, 0.002);
    check_qwen35(&options);
}

#[test]
fn a_plan_without_an_encoder_has_nothing_of_one() {
    let built = Built::new(VISION_MODEL, "--gpu none --ctx 320 --vision none");
    let plan = built.plan();
    assert!(plan.vision.is_none() && plan.files.len() == 3 && !plan.features().contains(&"images"), "{:?}", plan.files);
    built.try_score(&[1], IMAGES).failed(2, &["no image encoder", "--vision"]);
}

#[test]
#[ignore = "needs numpy"]
fn mistakes_are_named() {
    let refused = |model: &str, encoder: &Path, words: &[&str]| {
        run(stratac().args(["fit", model, "--gpu", "none", "--vision"]).arg(encoder)).failed(3, words);
    };
    let other = "\"Stand-in\" is an image encoder for another model";
    let narrow = random_encoder(&format!("{QUANTISED} --outputs 128 --hollow"));
    refused(VISION_MODEL, &narrow, &[other, "128 values, and the model's 256"]);
    refused(MODEL, &random_encoder(ENCODER), &[other, "no token <|image_pad|>"]);
    refused(VISION_MODEL, Path::new(MODEL), &["is no image encoder"]);
    refused(narrow.to_str().unwrap(), &narrow, &["give this file with --vision"]);

    let built = build(ENCODER, FLOAT);
    built.try_score(&[378; 3], IMAGES).failed(2, &["150 tokens", "3 times"]);
    built.try_score(&[378], "--image Cargo.toml").failed(3, &["Cargo.toml", "no known format"]);
}

#[test]
#[ignore = "needs numpy"]
fn the_verifier_holds_the_encoder_to_its_ports() {
    let sound = build(ENCODER, FLOAT).plan();
    assert!(sound.features().contains(&"images"));
    type Mutation = fn(&mut Plan);
    let mutations: [(Mutation, Rule); 5] = [
        (|plan| plan.vision = None, Rule::Structure),
        (|plan| plan.programs.retain(|program| program.kind != ProgramKind::Encode), Rule::Structure),
        (|plan| plan.vision.as_mut().unwrap().merge = 0, Rule::Structure),
        (|plan| plan.vision.as_mut().unwrap().patch = 32, Rule::Bounds),
        (|plan| plan.vision.as_mut().unwrap().width = 512, Rule::Bounds),
    ];
    for (mutate, rule) in mutations {
        let mut plan = sound.clone();
        mutate(&mut plan);
        assert_eq!(strata_plan::verify(&plan).unwrap_err().rule, rule);
    }
}

/// Every case's prompt is compared, and the log-probabilities of those `scored`. The limit is one and a half times
/// llama.cpp's mean difference from transformers, on the same weights.
fn check_smolvlm(gpu: &str, scored: std::ops::Range<usize>) {
    let options = format!("{gpu} --ctx 1024 --vision ../models/mmproj-SmolVLM-256M-Instruct-F16.gguf");
    let built = Built::with(Programs::Shipped, trained_model("SmolVLM-256M-Instruct"), &options);
    let (plan, reference) = (built.plan(), json("fixtures/real/SmolVLM-256M-Instruct.json"));
    let mut differences = Vec::new();
    for (index, case) in reference["cases"].as_array().unwrap().iter().enumerate() {
        let parts = &case["messages"][0]["content"];
        let prompt = as_ids(&plan, &prompt_of(&plan, parts).0);
        assert_eq!(prompt, numbers(&case["prompt"]));
        if !scored.contains(&index) {
            continue;
        }
        let image = format!("--image {FOLDER}/{}", parts[0]["image"].as_str().unwrap());
        let logits = built.score(&[prompt.clone(), numbers(&case["greedy"])].concat(), &image);
        let best = case["top5_ids"].as_array().unwrap().iter().zip(case["top5_logprobs"].as_array().unwrap());
        for ((ids, wanted), row) in best.zip(&logits.0[prompt.len() - 1..]) {
            let (found, pairs) = (log_softmax(row), numbers(ids).into_iter().zip(wanted.as_array().unwrap()));
            differences.extend(pairs.map(|(id, wanted)| (found[id as usize] - wanted.as_f64().unwrap()).abs()));
        }
    }
    let limit = 1.5 * reference["llama.cpp f5e6915 on word.png"]["top5_logprob_mean_abs_diff"].as_f64().unwrap();
    let mean = differences.iter().sum::<f64>() / differences.len() as f64;
    println!("SmolVLM: the mean difference is {mean:.3} over {} log-probabilities", differences.len());
    assert!(mean <= limit, "the mean difference is {mean}, and its limit {limit}");
}

/// Only the word is scored, which has five tiles to the other's nine.
#[test]
#[ignore = "needs the model"]
fn trained_smolvlm() {
    check_smolvlm("--gpu none", 1..2);
}

#[test]
#[ignore = "needs a GPU, NVRTC and the model"]
fn trained_smolvlm_on_a_real_gpu() {
    check_smolvlm(REAL_GPU, 0..2);
}
