//! Qwen3, Qwen3.5 and YaRN, against the logits of transformers.

use crate::support::*;
use serde_json::Value;
use strata_generate::Model;

const QWEN35MOE: &str = "fixtures/qwen35/qwen35moe-tiny";
const QWEN3: &str = "fixtures/transformers/qwen3-tiny";
const QWEN3MOE: &str = "fixtures/transformers/qwen3moe-tiny";
const QWEN35: &str = "fixtures/transformers/qwen35-tiny";
const YARN: &str = "fixtures/yarn/original-262144";

/// What the folder `NAME.expected` holds.
struct Reference {
    manifest: Value,
    tokens: Vec<u32>,
    logits: Table,
}

impl Reference {
    fn of(name: &str) -> Self {
        let manifest = json(&format!("{name}.expected/manifest.json"));
        let logits = Table::read(format!("{name}.expected/logits.npy"));
        Self { tokens: numbers(&manifest["tokens"]), manifest, logits }
    }

    /// Each run is a step and a count of tokens. Only the first makes the checks at start.
    fn check(&self, built: &Built, tolerances: &str, runs: &[(usize, usize)]) {
        for (index, &(step, count)) in runs.iter().enumerate() {
            let options = format!("--step {step} {}", if index == 0 { "" } else { "--skip-checks" });
            let (found, limits) =
                (built.score(&self.tokens[..count], &options), &self.manifest["tolerances"][tolerances]);
            found.assert_near(&self.logits.rows(0..count), limits, &options);
        }
    }

    fn check_every_step(&self, built: &Built, tolerances: &str) {
        let all = self.tokens.len();
        self.check(built, tolerances, &[(1, all), (7, all), (all, all)]);
    }
}

fn build(name: &str, options: &str) -> Built {
    Built::new(format!("{name}.gguf"), &format!("--ctx 320 --chunk 300 {options}"))
}

#[test]
fn qwen35moe_on_the_cpu() {
    let reference = Reference::of(QWEN35MOE);
    reference.check_every_step(&build(QWEN35MOE, FLOAT), "float");
    reference.check_every_step(&build(QWEN35MOE, "--gpu none --kv int8"), "int8");
}

#[test]
fn the_other_architectures_on_the_cpu() {
    for name in [QWEN3, QWEN3MOE, QWEN35] {
        Reference::of(name).check_every_step(&build(name, FLOAT), "float");
    }
}

/// After a chunk, after decode steps of several tokens and of one, and then from its own hidden states.
#[test]
fn the_draft_block_of_qwen35_on_the_cpu() {
    let (Reference { manifest, tokens, .. }, built) = (Reference::of(QWEN35), build(QWEN35, FLOAT));
    let (mut session, mut found) = (built.session(), Table::default());
    session.prefill(0, &tokens[..20]).unwrap();
    session.decode_one(0, &tokens[20..24]).unwrap();
    for &token in &tokens[24..] {
        session.draft(0, token, 0).unwrap();
        found.0.push(row(&mut session, 0));
        session.decode_one(0, &[token]).unwrap();
    }
    for (ahead, token) in (0..).zip(numbers(&manifest["mtp"]["chain_tokens"])) {
        session.draft(0, token, ahead).unwrap();
        found.0.push(row(&mut session, 0));
    }
    let expected = Table::read(format!("{QWEN35}.expected/mtp-logits.npy"));
    found.assert_near(&expected.rows(24..expected.0.len()), &manifest["tolerances"]["float"], "drafts");
}

/// The checks at start compare the kernels of the random draft block with the CPU's code.
#[test]
#[ignore = "slow, and needs numpy"]
fn qwen35moe_on_the_emulator() {
    let sizes =
        "--layers 4 --width 256 --vocabulary 384 --head-width 256 --rope-width 64 --experts 12 --used 4 --ffn 64";
    let draft = random_model("qwen35moe", &format!("{sizes} --draft draft.gguf")).with_file_name("draft.gguf");
    let built = build(QWEN35MOE, &format!("{AMPERE} --draft {}", draft.display()));
    Reference::of(QWEN35MOE).check(&built, "float", &[(7, 42), (1, 8), (300, 100)]);
}

#[test]
#[ignore = "slow"]
fn dense_qwen3_on_the_emulator() {
    Reference::of(QWEN3).check(&build(QWEN3, AMPERE), "float", &[(7, 48), (1, 8), (48, 48)]);
}

#[test]
fn yarn_from_the_option_on_the_cpu() {
    Reference::of(YARN).check_every_step(&fixture(&format!("{FLOAT} --yarn 4")), "float");
}

/// The fixture with the keys of YaRN by 4 over 128 positions.
fn with_yarn_keys(options: &str) -> (Built, tempfile::TempDir) {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let key = |name, kind: u32, value: &[u8]| {
        [&string(&format!("qwen4exp.rope.scaling.{name}")), &kind.to_le_bytes()[..], value].concat()
    };
    let keys = [
        key("type", 8, &string("yarn")),
        key("factor", 6, &4f32.to_le_bytes()),
        key("original_context_length", 4, &128u32.to_le_bytes()),
    ]
    .concat();
    // One more key makes them a multiple of the alignment, so that the data stays aligned.
    let filler = |length| key("note", 8, &string(&" ".repeat(length)));
    let filler = (0..32).map(filler).find(|filler| (keys.len() + filler.len()) % 32 == 0).unwrap();
    let (bytes, folder) = (std::fs::read(MODEL).unwrap(), tempfile::tempdir().unwrap());
    let count = u64::from_le_bytes(bytes[16..24].try_into().unwrap()) + 4;
    let [first, second] = [1, 2].map(|shard| folder.path().join(format!("yarn-0000{shard}-of-00002.gguf")));
    std::fs::write(&first, [&bytes[..16], &count.to_le_bytes(), &keys, &filler, &bytes[24..]].concat()).unwrap();
    std::fs::copy(SECOND_SHARD, second).unwrap();
    (Built::new(first, &format!("--ctx 320 --chunk 300 {options}")), folder)
}

#[test]
fn yarn_from_the_file_on_the_cpu() {
    Reference::of("fixtures/yarn/original-128").check_every_step(&with_yarn_keys(FLOAT).0, "float");
}

/// Attention is sparse from position 51.
#[test]
#[ignore = "slow"]
fn yarn_on_the_emulator() {
    let (built, _folder) = with_yarn_keys(AMPERE);
    Reference::of("fixtures/yarn/original-128").check(&built, "float", &[(7, 63), (1, 6), (300, 100)]);
}

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn each_architecture_and_yarn_on_a_real_gpu() {
    for name in [QWEN35MOE, QWEN3, QWEN3MOE, QWEN35] {
        Reference::of(name).check_every_step(&build(name, REAL_GPU), "float");
    }
    Reference::of(YARN).check_every_step(&fixture(&format!("{REAL_GPU} --yarn 4")), "float");
    Reference::of("fixtures/yarn/original-128").check_every_step(&with_yarn_keys(REAL_GPU).0, "float");
}

#[test]
fn a_context_past_the_trained_one_names_yarn() {
    let fit =
        |options: &str| run(stratac().args(["fit", MODEL, "--gpu", "h100", "--ram", "64GB"]).args(options.split(' ')));
    fit("--ctx 1000000").failed(4, &["trained for 262,144", "--yarn 4 stretches", "changes short answers too"]);
    fit("--ctx 600k --yarn 2").failed(4, &["reaches 524,288", "--yarn 3"]);
    fit("--yarn 0.5").failed(2, &["--yarn", "from 1 to"]);
    let report = fit("--ctx max --yarn 4 --json").json();
    assert!(report["ctx"] == 1 << 20 && report["notes"].to_string().contains("short answers"), "{report}");
}

#[test]
fn a_chat_template_from_a_file_or_a_recipe_replaces_the_model_s() {
    const TEMPLATE: &str = "{% for m in messages %}\n{% generation %}é {{ m.content }}{% endgeneration %}{% endfor %}";
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let jinja = write("own.jinja", &format!("\u{feff}{}", TEMPLATE.replace('\n', "\r\n")));
    let config = write("tokenizer_config.json", &serde_json::json!({"chat_template": TEMPLATE}).to_string());
    let recipe = write("own.toml", "chat-template = 'own.jinja'\nyarn = 2.5");
    let from_recipe = Built::new(recipe, &format!("--model {QWEN3}.gguf {FLOAT} --ctx 64"));
    assert!(from_recipe.plan().target.build_command.contains("--chat-template own.jinja --yarn 2.5"));
    let [jinja, config] = [jinja, config].map(|path| build(QWEN3, &format!("{FLOAT} --chat-template {path}")));
    for built in [from_recipe, jinja, config] {
        assert_eq!(built.plan().text.chat_template.as_deref(), Some(TEMPLATE));
    }
    for (name, text, cause) in [("bad.jinja", "{% if %}", "line 1"), ("bad.json", "{}", "chat_template")] {
        let arguments = ["fit", &format!("{QWEN3}.gguf"), "--gpu", "none", "--chat-template", &write(name, text)];
        run(stratac().args(arguments)).failed(3, &[name, cause]);
    }
}
