//! What the int8 and q4 caches lose.

use crate::support::*;
use serde_json::json;
use strata_text::Tokenizer;

/// Prints each format's divergence from an f16 cache, as docs/long-context.md gives it.
fn check_loss(model: &str, tokens: impl Fn(&Built) -> Vec<u32>, limits: [f64; 2]) {
    let score = |kv: &str| {
        let built = Built::new(model, &format!("--gpu none --precision float --ctx 1024 --kv {kv}"));
        built.score(&tokens(&built), "")
    };
    let whole = score("f16");
    for (kv, limit) in ["int8", "q4"].into_iter().zip(limits) {
        score(kv).assert_near(&whole, &json!({"mean_kl": limit, "top1": 0.75}), &format!("{model} {kv}"));
    }
}

#[test]
fn loss_on_the_fixture() {
    check_loss(MODEL, |_| TOKENS.clone(), [0.001, 0.05]);
}

#[test]
#[ignore = "needs the model"]
fn loss_on_smollm2() {
    let tokens = |built: &Built| {
        let text = std::fs::read_to_string("../LICENSE-APACHE").unwrap();
        let words: Vec<_> = text.split_whitespace().collect();
        Tokenizer::new(&built.plan().text.vocabulary).unwrap().encode(&words.join(" "))[..512].to_vec()
    };
    check_loss(&trained_model("SmolLM2-135M-Instruct"), tokens, [0.003, 0.3]);
}
