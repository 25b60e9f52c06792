//! Calls with one fault, and intact ones that only look as if they had one.

use super::*;

fn tool(name: &str, keys: &[&str], required: &[&str]) -> Tool {
    let properties: Value = keys.iter().map(|&key| (key, json!({"type": "string"}))).collect();
    Tool { name: name.into(), parameters: json!({"properties": properties, "required": required}), ..Tool::default() }
}

pub(super) fn files(form: CallForm) -> Setup<'static> {
    let tools = vec![
        tool("write", &["path", "text", "mode"], &["path", "text"]),
        tool("read", &["path"], &["path"]),
        tool("stat", &["path"], &["path"]),
        tool("mcp__git__status", &["work_tree"], &[]),
    ];
    Setup { tools, rules: Rules { form, ..RULES }, ..setup() }
}

/// The lines of a call.
pub(super) fn write(path: &str, text: &str) -> Vec<String> {
    let opening = ["<tool_call>", "<function=write>", "<parameter=path>", path, "</parameter>"];
    let closing = ["<parameter=text>", text, "</parameter>", "</function>", "</tool_call>"];
    opening.into_iter().chain(closing).map(String::from).collect()
}

pub(super) const TAG_LINES: [usize; 8] = [0, 1, 2, 4, 5, 7, 8, 9];

/// The tag missing, doubled, cut short at each point, and with each character of its markup dropped or changed.
pub(super) fn faults(tag: &str) -> Vec<Option<String>> {
    let mut faults = vec![None, Some(format!("{tag}\n{tag}"))];
    let name = tag.find('=').map_or(0..0, |at| at + 1..tag.len() - 1);
    for at in (0..tag.len()).filter(|at| !name.contains(at)) {
        faults.extend(["", "#"].map(|new| Some(format!("{}{new}{}", &tag[..at], &tag[at + 1..]))));
    }
    faults.extend((1..tag.len()).map(|length| Some(tag[..length].into())));
    faults
}

pub(super) fn damaged(mut lines: Vec<String>, line: usize, fault: Option<String>) -> String {
    lines.splice(line..=line, fault);
    lines.join("\n")
}

pub(super) fn calls(parsed: &Parsed) -> Vec<(&str, Value)> {
    let ended = parsed.calls.iter().filter(|(.., ended)| *ended);
    ended.map(|(name, arguments, _)| (name.as_str(), serde_json::from_str(arguments).unwrap())).collect()
}

fn assert_repaired(setup: &Setup, text: &str, expected: &[(&str, Value)]) {
    let parsed = parse_with(setup, text);
    assert_eq!((calls(&parsed).as_slice(), parsed.text.as_str()), (expected, ""), "{text:?}");
    assert_eq!((parsed.repaired > 0, parsed.finish), (true, Some(Finish::Calls)), "{text:?}");
}

#[test]
fn any_one_tag_may_be_missing_doubled_or_broken() {
    let (setup, lines) = (files(CallForm::Tags), write("a", "b"));
    let expected = ("write", json!({"path": "a", "text": "b"}));
    for line in TAG_LINES {
        for fault in faults(&lines[line]) {
            let call = damaged(lines.clone(), line, fault);
            for (text, count, prose) in
                [(call.clone(), 1, ""), (format!("So.\n\n{call}\n{}\n", lines.join("\n")), 2, "So.")]
            {
                let parsed = parse_in_pieces(&setup, &text.as_bytes().chunks(1).collect::<Vec<_>>());
                assert_eq!((calls(&parsed), parsed.text.as_str()), (vec![expected.clone(); count], prose), "{text:?}");
                assert_eq!((parsed.repaired, &parsed.finish), (1, &Some(Finish::Calls)), "{text:?}");
                assert_eq!(parsed, parse_in_pieces(&setup, &[text.as_bytes()]), "{text:?}");
            }
        }
    }
}

#[test]
fn other_spellings_of_a_call_are_repaired() {
    let (setup, call) = (files(CallForm::Tags), write("a", "b").join("\n"));
    let expected = [("write", json!({"path": "a", "text": "b"})), ("write", json!({"path": "a", "text": "b"}))];
    for (old, new) in [
        ("</function>", "<parameter=\nx\n</parameter>\n</function>"),
        ("<function=write>", "<parameter=write>"),
        ("<function=write>", "<function name=\"write\">"),
        ("<function=write>", "<function=Write>"),
        ("<function=write>", "<function=functions.write>"),
        ("<parameter=text>", "<parameter name=\"text\">"),
        ("<parameter=text>", "<parameter=\"text\">"),
        ("a\n</parameter>", "a\n</param>"),
        ("b\n</parameter>", "b\n</parameter=text>"),
        ("\n</function>\n</tool_call>", ""),
    ] {
        assert_repaired(&setup, &call.replace(old, new), &expected[..1]);
    }
    assert_repaired(&setup, &call.replace("<tool_call>\n", "").replace("\n</tool_call>", ""), &expected[..1]);
    assert_repaired(&setup, &format!("{call}\n{call}").replace("</tool_call>\n<tool_call>\n", ""), &expected);
    for blank in ["", "\n", "\n\n"] {
        let lines = write("a", blank);
        for (line, fault) in
            [5, 7].into_iter().flat_map(|line| faults(&lines[line]).into_iter().map(move |fault| (line, fault)))
        {
            let parsed = parse_in_pieces(&setup, &[damaged(lines.clone(), line, fault).as_bytes()]);
            assert_eq!(calls(&parsed), [("write", json!({"path": "a", "text": blank}))]);
        }
    }
    let status =
        "<tool_call>\n<function=mcp_git_status>\n<parameter=workTree>\n.\n</parameter>\n</function>\n</tool_call>";
    assert_repaired(&setup, status, &[("mcp__git__status", json!({"work_tree": "."}))]);
    assert_eq!(arguments_of(&[("tags", "['a', True, None,]")]), json!({"tags": ["a", true, null]}));
}

#[test]
fn a_schema_that_requires_nothing_is_repaired_too() {
    let setup = Setup { tools: vec![tool("write", &["path", "text"], &[])], ..setup() };
    let call = write("a", "b").join("\n");
    for (old, new) in [
        ("a\n</parameter>", "a"),
        ("<parameter=path>\n", ""),
        ("=text>", "="),
        ("</function>", "<parameter=\nx\n</parameter>\n</function>"),
    ] {
        assert_repaired(&setup, &call.replace(old, new), &[("write", json!({"path": "a", "text": "b"}))]);
    }
}

#[test]
fn a_value_that_quotes_tags_comes_through_whole() {
    for value in [
        "use </parameter> here",
        "ends with </parameter>",
        "</parameter>",
        "a\n</parameter>\nb",
        "a\n</function>",
        "a\n</tool_call>",
        "a\n</function>\n</tool_call>",
        "a\n</function>\n</tool_call>\nb",
        "a\n</parameter>\n</function>\nb",
        "a\n</parameter>\n</tool_call>\nb",
        "<parameters>\n<parameter>\n1\n</parameter>\n<parameter name=\"mode\">\n2\n</parameter>\n</parameters>",
        "1\n</parameter>\n<parameter>\n2\n</parameter>",
        "<parameter=mode>\nx\n</parameter>",
        "<parameter=text>\nx\n</parameter>",
        "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>",
        "function f() {\n}\n<",
    ] {
        for (path, text) in [(value, "b"), ("a", value)] {
            let parsed = parse_with(&files(CallForm::Tags), &write(path, text).join("\n"));
            assert_eq!((calls(&parsed), parsed.repaired), (vec![("write", json!({"path": path, "text": text}))], 0));
        }
    }
}

#[test]
fn what_has_no_single_reading_is_left_alone() {
    let (setup, call) = (files(CallForm::Tags), write("a", "b").join("\n"));
    let unwrapped = call.replace("<tool_call>\n", "");
    for text in [
        "<tool_call>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>".into(),
        unwrapped.replace("=write", "=erase"),
        format!("Like this:\n```xml\n{unwrapped}\n```"),
        format!("Start with {unwrapped}"),
        "<function=write> is the tag.".into(),
        r#"{"name": "write", "arguments": {"path": "a", "text": "b"}}"#.into(),
    ] {
        let parsed = parse_with(&setup, &text);
        assert_eq!((parsed.text, parsed.calls.len()), (text, 0));
    }
    let unrepaired = Setup { rules: Rules { repairs: false, ..RULES }, ..setup.clone() };
    assert_eq!(parse_with(&unrepaired, &unwrapped).text, unwrapped);
    let cut =
        parse_with(&Setup { cut: Some(Finish::Length), ..setup }, &call.replace("\n</function>\n</tool_call>", ""));
    assert_eq!((calls(&cut), cut.finish.clone()), (vec![], Some(Finish::Length)));
}

#[test]
fn each_form_of_json_is_read_and_repaired() {
    let json = r#"{"name": "write", "arguments": {"path": "a", "text": "b\n"}}"#;
    let expected = vec![("write", json!({"path": "a", "text": "b\n"})); 2];
    let bare = json.replace("arguments", "parameters");
    for (form, text, count) in [
        (CallForm::BareJson, bare.clone(), 1),
        (CallForm::BareJson, format!("{bare}; {bare}"), 2),
        (CallForm::JsonList, format!("<|tool_call|>[{json}, {json}]"), 2),
        (CallForm::JsonInTags, format!("<tool_call>\n{json}\n</tool_call>\n<tool_call>\n{json}\n</tool_call>"), 2),
    ] {
        let parsed = parse_with(&files(form), &text);
        assert_eq!((calls(&parsed).as_slice(), parsed.text.as_str(), parsed.repaired), (&expected[..count], "", 0));
    }
    let lines = vec!["<tool_call>".to_owned(), json.into(), "</tool_call>".into()];
    for (line, fault) in
        [0, 2].into_iter().flat_map(|line| faults(&lines[line]).into_iter().map(move |fault| (line, fault)))
    {
        let text = damaged(lines.clone(), line, fault);
        let parsed = parse_in_pieces(&files(CallForm::JsonInTags), &text.as_bytes().chunks(1).collect::<Vec<_>>());
        assert_eq!((calls(&parsed).as_slice(), parsed.text.as_str()), (&expected[..1], ""), "{text:?}");
    }
    for misspelt in [
        json.replace("}}", ",},}"),
        json.replace('"', "'"),
        json.replace("\\n", "\n"),
        json.replace("}}", "}"),
        json.replace("\"path\"", "path"),
        json!({"name": "write", "arguments": expected[0].1.to_string()}).to_string(),
    ] {
        for form in [CallForm::Tags, CallForm::JsonInTags] {
            assert_repaired(&files(form), &format!("<tool_call>\n{misspelt}\n</tool_call>"), &expected[..1]);
        }
    }
    for prose in [r#"{"name": "Ada", "parameters": {}}"#, r#"{"name": "write"}"#, &format!("```\n{bare}\n```"), "{x}"] {
        assert_eq!(parse_with(&files(CallForm::BareJson), prose).text, prose);
    }
}
