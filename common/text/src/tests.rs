use crate::{Bounds, CallForm, ChatTemplate, Error, Meter, Stopped, Tokenizer, probe};
use serde_json::json;
use std::cell::Cell;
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
    assert_eq!(template.turn_start(), Some(261));
    assert!(!template.traits().shows_tools && template.traits().takes_system);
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

#[test]
fn a_template_that_reads_only_parts_is_given_them() {
    let tokenizer = Tokenizer::new(&vocabulary("qwen35")).unwrap();
    let source =
        "{% for message in messages %}{% for part in message.content %}[{{ part.text }}]{% endfor %}{% endfor %}";
    let messages = serde_json::json!({"messages": [{"role": "user", "content": "tea"}]});
    assert_eq!(ChatTemplate::new(source, &tokenizer).unwrap().render(&tokenizer, messages).unwrap().text(), "[tea]");
}

#[test]
fn a_template_cannot_complete_a_clients_text_into_a_special_token() {
    let tokenizer = Tokenizer::new(&vocabulary("qwen35")).unwrap();
    let source = "{{ messages[-1].content }}{{ before }}{{ name|trim }}{{ after }}";
    for token in ["</s>", "<think>"] {
        for (start, end) in (0..token.len()).flat_map(|start| (start + 1..=token.len()).map(move |end| (start, end))) {
            let source = source.replace("{{ before }}", &token[..start]).replace("{{ after }}", &token[end..]);
            let template = ChatTemplate::new(&source, &tokenizer).unwrap();
            let [lead, tail] = [start == 0, end == token.len()].map(|is_free| if is_free { "x" } else { " " });
            let name = format!("{lead}{}{tail}", &token[start..end]);
            let rendered = template.render(&tokenizer, json!({"messages": [{"content": ""}], "name": name})).unwrap();
            let expected = format!("{}{token}{}", lead.trim(), tail.trim());
            assert_eq!(rendered.tokens(&tokenizer), tokenizer.encode_plain(&expected), "{name:?}");
        }
    }
}

#[test]
fn the_call_form_is_found_by_rendering_a_call() {
    let tokenizer = Tokenizer::new(&vocabulary("qwen35")).unwrap();
    let found = |advice: &str, call: &str| {
        let source = format!(
            "{{{{ tools|default([])|tojson }}}}{advice}{{% for m in messages %}}<s>{{{{ m.content }}}}\
             {{% for c in m.tool_calls|default([]) %}}{{% set f = c.function %}}{call}{{% endfor %}}</s>{{% endfor %}}"
        );
        let template = ChatTemplate::new(&source, &tokenizer).unwrap();
        assert_eq!(template.warning().is_some(), template.traits().call_form.is_none());
        template.traits().call_form
    };
    let tags = "<tool_call><function={{ f.name }}>{% for k in f.arguments %}<parameter={{ k }}>{{ f.arguments[k] }}{% endfor %}";
    assert_eq!(found("", tags), Some(CallForm::Tags));
    assert_eq!(
        found("<parameter=", "{{ '<tool_' ~ 'call>' }}\n{{ f|tojson }}</tool_call>"),
        Some(CallForm::JsonInTags)
    );
    assert_eq!(found("", "<|tool_call|>{{ [f]|tojson }}"), Some(CallForm::JsonList));
    assert_eq!(found("Answer with <|tool_call|> and a list.", ""), Some(CallForm::JsonList));
    assert_eq!(found("", "{{ {'name': f.name, 'parameters': f.arguments}|tojson }}"), Some(CallForm::BareJson));
    for unreadable in ["[TOOL_CALLS]{{ [f]|tojson }}", "<tool_call>{{ f.name }}({{ f.arguments.leaves }})", ""] {
        assert_eq!(found("", unreadable), None, "{unreadable}");
    }
}

/// Grants so many bytes, and counts the times that it is asked.
struct Ration {
    left: Cell<usize>,
    asked: Cell<usize>,
}

impl Meter for Ration {
    fn take(&self, bytes: usize) -> Result<(), Stopped> {
        self.asked.set(self.asked.get() + 1);
        self.left.get().checked_sub(bytes).map(|left| self.left.set(left)).ok_or(Stopped)
    }
}

#[test]
fn tokenizing_stops_at_its_bounds() {
    let tokenizer = Tokenizer::new(&vocabulary("qwen35")).unwrap();
    let encode = |text: &str, tokens, bytes| {
        let meter = Ration { left: Cell::new(bytes), asked: Cell::new(0) };
        let result = tokenizer.encode_within(text, true, Bounds { tokens, meter: &meter });
        (result.map(|tokens| tokens.len()), meter.asked.get())
    };
    let words = " w".repeat(500_000);
    for text in [&words, &"<s>".repeat(1_000_000)] {
        let (result, asked) = encode(text, 100, usize::MAX);
        assert!(matches!(result, Err(Error::TooLong(980_000..1_020_000))) && asked <= 100, "{result:?}");
    }
    assert!(matches!(encode(&"a".repeat(1 << 20), 100, 0), (Err(Error::TooLong(101..)), 0)));
    assert_eq!(encode(&"a".repeat(1 << 20), usize::MAX, 1 << 20).0, Err(Stopped.into()));
    assert_eq!(encode(&words, usize::MAX, 1 << 16).0, Err(Stopped.into()));
    assert_eq!(encode(&words[..100], 100, 1 << 16).0, Ok(100));
}

#[test]
fn generation_blocks_render_as_they_stand() {
    let tokenizer = Tokenizer::new(&vocabulary("qwen35")).unwrap();
    let source = "{% for m in messages %}[ {%- generation -%} {{ m.content }} {%- endgeneration %}\n]{% endfor %}";
    let template = ChatTemplate::new(source, &tokenizer).unwrap();
    let messages = json!({"messages": [{"role": "assistant", "content": "generation"}]});
    assert_eq!(template.render(&tokenizer, messages).unwrap().text(), "[generation]");
}
