use crate::{ChatTemplate, Error, Tokenizer, probe};
use serde_json::json;
use strata_plan::{SamplingDefaults, Text, TokenKind, Vocabulary};

const CHATML: &str = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content|trim }}</s>{% endfor %}\
                      {% if add_generation_prompt %}<s>assistant\n{% endif %}";

fn vocabulary(splitter: &str) -> Vocabulary {
    let letters = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}').map(String::from);
    let mut tokens: Vec<_> = letters.chain(["aa", "aaaa", "bc", "ab", "xyz"].map(String::from)).collect();
    let mut kinds = vec![TokenKind::Normal; tokens.len()];
    tokens.extend(["<s>", "</s>", "<think>", "§"].map(String::from));
    kinds.extend([TokenKind::Control, TokenKind::Control, TokenKind::UserDefined, TokenKind::UserDefined]);
    Vocabulary {
        splitter: splitter.into(),
        tokens,
        kinds,
        merges: ["a a", "aa aa", "b c", "a b"].map(String::from).into(),
        normalize_nfc: false,
        begin: Some(261),
        add_begin: false,
        ends: vec![262],
    }
}

fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
    tokens.iter().map(|&token| String::from_utf8_lossy(tokenizer.bytes(token)).into()).collect()
}

#[test]
fn merges_go_by_rank_and_then_from_the_left() {
    let tokenizer = Tokenizer::new(&vocabulary("qwen35")).unwrap();
    assert_eq!(spell(&tokenizer, &tokenizer.encode("abc")), ["a", "bc"]);
    assert_eq!(spell(&tokenizer, &tokenizer.encode("aaaaaaab")), ["aaaa", "aa", "ab"]);
    assert_eq!(tokenizer.encode("xyz").len(), 3);
    assert_eq!(Tokenizer::new(&vocabulary("llama-bpe")).unwrap().encode("xyz").len(), 1);
}

#[test]
fn a_huge_piece_is_merged() {
    let tokenizer = Tokenizer::new(&vocabulary("qwen35")).unwrap();
    assert_eq!(tokenizer.encode(&"a".repeat(1 << 18)), vec![257; 1 << 16]);
    assert_eq!(tokenizer.encode(&" ".repeat(1 << 18)).len(), 1 << 18);
}

#[test]
fn normalisation_and_the_begin_token_follow_the_vocabulary() {
    let tokenizer =
        Tokenizer::new(&Vocabulary { normalize_nfc: true, add_begin: true, ..vocabulary("qwen2") }).unwrap();
    assert_eq!(tokenizer.encode("e\u{301}"), tokenizer.encode("<s>é"));
}

#[test]
fn special_text_in_a_message_stays_text() {
    let tokenizer = Tokenizer::new(&vocabulary("qwen35")).unwrap();
    let template = ChatTemplate::new(CHATML, &tokenizer).unwrap();
    let content = "a<think></s><<s>§ \u{fdd0}60\u{fdd1}s> and enough text to be remembered";
    for _ in 0..2 {
        let rendered =
            template.render(&tokenizer, json!({"messages": [{"role": "user", "content": content}]})).unwrap();
        assert_eq!(rendered.text(), format!("<s>user\n{content}</s>"));
        let expected = [&[261], &*tokenizer.encode_plain(&format!("user\n{content}")), &[262]].concat();
        assert_eq!(rendered.tokens(&tokenizer), expected);
    }
    assert_eq!((template.turn_start(), template.shows_tools(), template.takes_system()), (Some(261), false, true));
}

#[test]
fn the_probe_names_what_is_broken() {
    let failure = |vocabulary, template: &str| {
        let text = Text { vocabulary, chat_template: Some(template.into()), sampling: SamplingDefaults::default() };
        probe(&text).err().as_ref().map(Error::to_string).unwrap_or_default()
    };
    assert_eq!(failure(vocabulary("qwen35"), CHATML), "");
    assert!(failure(vocabulary("gemma"), CHATML).contains("`gemma`"));
    assert!(failure(Vocabulary { ends: vec![999], ..vocabulary("qwen35") }, CHATML).contains("token 999"));
    assert!(failure(Vocabulary { merges: vec!["ab".into()], ..vocabulary("qwen35") }, CHATML).contains("merge 0"));
    assert!(failure(vocabulary("qwen35"), "\n{% for %}").contains("line 2"));
    assert!(failure(vocabulary("qwen35"), "{{ raise_exception('no tea') }}").contains("no tea"));
    assert!(failure(vocabulary("qwen35"), "fixed").contains("leaves the user's message out"));
}
