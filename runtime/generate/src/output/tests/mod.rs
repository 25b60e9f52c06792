mod damage;
mod fuzz;

use super::*;
use serde_json::{Value, json};

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    text: String,
    /// Name, arguments, and whether the call ended.
    calls: Vec<(String, String, bool)>,
    repaired: u32,
    finish: Option<Finish>,
}

#[derive(Clone, Debug)]
struct Setup<'a> {
    tools: Vec<Tool>,
    rules: Rules,
    reasoning: bool,
    stops: &'a [&'a str],
    cut: Option<Finish>,
}

const RULES: Rules = Rules { form: CallForm::Tags, repairs: true, declared_only: false, single: false };

fn setup() -> Setup<'static> {
    Setup { tools: tools(), rules: RULES, reasoning: false, stops: &[], cut: None }
}

fn tools() -> Vec<Tool> {
    let properties = json!({
        "code": {"type": "string"}, "count": {"type": "integer"}, "tags": {"type": "array"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "on": {"$ref": "#/$defs/Flag"},
        "size": {"type": ["integer", "string"]}, "knot": {"$ref": "#/properties/knot"},
    });
    let parameters = json!({"type": "object", "properties": properties, "$defs": {"Flag": {"type": "boolean"}}});
    vec![Tool { name: "edit".into(), parameters, ..Tool::default() }]
}

/// A `|` stands for the token that closes the think block.
fn parse_in_pieces(setup: &Setup, pieces: &[&[u8]]) -> Parsed {
    let Setup { tools, rules, reasoning, stops, cut } = setup.clone();
    let mut output = Output::new(reasoning, tools, rules, stops.iter().map(|&stop| stop.into()).collect(), false);
    let mut parsed = Parsed::default();
    let mut emit = |event| match event {
        Event::Reasoning(text) => parsed.reasoning += &text,
        Event::Text(text) => parsed.text += &text,
        Event::CallStart(name) => parsed.calls.push((name, String::new(), false)),
        Event::CallArguments(json) => parsed.calls.last_mut().unwrap().1 += &json,
        Event::CallEnd => parsed.calls.last_mut().unwrap().2 = true,
        Event::Logprobs { .. } => unreachable!(),
    };
    let stopped =
        pieces.iter().find_map(|piece| match piece.iter().position(|&byte| byte == b'|').filter(|_| reasoning) {
            Some(at) => {
                output.push(&piece[..at], &mut emit);
                output.end_reasoning(&mut emit);
                output.push(&piece[at + 1..], &mut emit)
            }
            None => output.push(piece, &mut emit),
        });
    let finish = stopped.or_else(|| Some(output.finish(cut, &mut emit)));
    Parsed { finish, repaired: output.repaired_calls(), ..parsed }
}

/// Parses the text whole, cut in two at every byte, and byte by byte; all must agree.
fn parse_with(setup: &Setup, text: &str) -> Parsed {
    let bytes = text.as_bytes();
    let whole = parse_in_pieces(setup, &[bytes]);
    for at in 0..bytes.len() {
        assert_eq!(parse_in_pieces(setup, &[&bytes[..at], &bytes[at..]]), whole, "{text:?} cut at {at}");
    }
    assert_eq!(parse_in_pieces(setup, &bytes.chunks(1).collect::<Vec<_>>()), whole, "{text:?}");
    whole
}

fn parse(reasoning: bool, stops: &[&str], text: &str) -> Parsed {
    parse_with(&Setup { reasoning, stops, ..setup() }, text)
}

fn call(arguments: &[(&str, &str)]) -> String {
    let parameters = arguments.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function=edit>\n{}</function>\n</tool_call>", parameters.collect::<String>())
}

fn arguments_of(arguments: &[(&str, &str)]) -> Value {
    let parsed = parse(false, &[], &call(arguments));
    assert_eq!((parsed.finish, parsed.text.as_str(), parsed.calls.len()), (Some(Finish::Calls), "", 1));
    serde_json::from_str(&parsed.calls[0].1).unwrap()
}

#[test]
fn arguments_are_typed_by_the_schema() {
    let typed = arguments_of(&[("count", "3.0"), ("code", "00742"), ("tags", ""), ("on", "True"), ("note", "null")]);
    assert_eq!(typed, json!({"count": 3, "code": "00742", "on": true, "note": null}));
    let typed =
        arguments_of(&[("code", "12"), ("size", "12"), ("tags", "[1, \"é\"]"), ("note", "nullable"), ("knot", "1.5")]);
    assert_eq!(typed, json!({"code": "12", "size": 12, "tags": [1, "é"], "note": "nullable", "knot": 1.5}));
    let kept = arguments_of(&[("count", "many"), ("size", "007"), ("code", ""), ("extra", "{\"a\": 1}")]);
    assert_eq!(kept, json!({"count": "many", "size": "007", "code": "", "extra": {"a": 1}}));
    assert_eq!(arguments_of(&[]), json!({}));
}

#[test]
fn a_value_loses_only_its_framing_line_breaks() {
    for value in ["        indented \"🦙\"\\\n\n", "\n", "\n\nx"] {
        assert_eq!(arguments_of(&[("code", value)]), json!({"code": value}));
    }
}

#[test]
fn a_value_may_quote_closing_tags() {
    let value =
        "a\n</parameter>\nb</parameter></function> c </tool_call>\n</parameter>\n<parameter=code>\n</parameter>";
    assert_eq!(arguments_of(&[("code", value), ("count", "1")]), json!({"code": value, "count": 1}));
}

#[test]
fn a_tag_mentioned_in_reasoning_stays_reasoning() {
    for thought in
        [format!("I could write {} here.", call(&[])), "So:\n<tool_call>\n<function=other>\nis wrong.".into()]
    {
        let parsed = parse(true, &[], &format!("\n{thought}\n|\n\n  Done. \n"));
        assert_eq!((parsed.reasoning, parsed.text.as_str(), parsed.calls.len()), (thought, "  Done. \n", 0));
    }
}

#[test]
fn a_call_may_begin_in_an_open_think_block() {
    let parsed = parse(true, &[], &format!("Edit it.\n\n{}\n{}\n", call(&[("count", "2")]), call(&[])));
    let calls = vec![("edit".into(), r#"{"count":2}"#.into(), true), ("edit".into(), "{}".into(), true)];
    assert_eq!(
        parsed,
        Parsed { reasoning: "Edit it.".into(), calls, finish: Some(Finish::Calls), ..Parsed::default() }
    );
}

#[test]
fn a_call_that_is_cut_off_is_not_closed() {
    for (cut, finish) in [(Some(Finish::Length), Finish::Length), (None, Finish::End)] {
        let text = "Writing.\n\n<tool_call>\n<function=edit>\n<parameter=code>\nhalf a fi";
        let calls = vec![("edit".into(), r#"{"code":"half a fi"#.into(), false)];
        let expected = Parsed { text: "Writing.".into(), calls, finish: Some(finish), ..Parsed::default() };
        assert_eq!(parse_with(&Setup { cut, ..setup() }, text), expected);
    }
}

#[test]
fn calls_in_json_are_read_too() {
    let body = r#"{"name": "edit", "arguments": {"code": "</tool_call>"}}"#;
    for text in [format!("<tool_call>\n{body}\n</tool_call>"), format!("<|tool_call|>[{body}]")] {
        let parsed = parse(false, &[], &text);
        assert_eq!(
            (parsed.text, parsed.calls),
            (String::new(), vec![("edit".into(), r#"{"code":"</tool_call>"}"#.into(), true)])
        );
    }
    for prose in ["a < b, <tool_call> {oops}</tool_call> <tool_c", "<tool_call>{\"name\": \"ed"] {
        assert_eq!(parse(false, &[], prose).text, prose);
    }
}

#[test]
fn stop_strings_act_on_the_text_alone() {
    let parsed = parse(true, &["END", "né EN!"], "The END is near.|Café né ENDless");
    assert_eq!((parsed.reasoning.as_str(), parsed.text.as_str()), ("The END is near.", "Café né "));
    assert_eq!(parsed.finish, Some(Finish::Stop("END".into())));
    assert_eq!(parse(false, &["END"], "THE EN").text, "THE EN");
    assert_eq!(parse(true, &["\n\n"], "Hm.|\n\nOne.\n\nTwo.").text, "One.");
}

#[test]
fn broken_characters_are_replaced() {
    assert_eq!(parse_in_pieces(&setup(), &[b"a\xe4\xbd", b"b\xff", b"\xf0\x9f"]).text, "a\u{fffd}b\u{fffd}\u{fffd}");
}
