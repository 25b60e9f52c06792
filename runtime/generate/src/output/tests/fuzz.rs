//! Seeded searches. `scripts/fuzz` runs them for longer, with other seeds.

use super::damage::{TAG_LINES, calls, damaged, faults, files, write};
use super::*;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "\n", "\n", "\n", "\n", " ", "<", "</", ">", "é🦙", "a", "END", "```", "\\", "\"", "'", "{", "}", "[", "]", ",", ":", "True",
    "<tool_call>", "<tool_call>\n", "</tool_call>", "\n</tool_call>", "<|tool_call|>", "tool_call>", "<tool_call",
    "<function=write>", "<function=read>\n", "<function=other>", "<function=", "</function>", "\n</function>", "</func",
    "<parameter=path>\n", "\n<parameter=text>\n", "<parameter=mode>", "<parameter=write>", "<parameter=", "<parameter>",
    "</parameter>", "\n</parameter>\n", "</param>", "/parameter>", "<tool_call>\n<function=write>\n<parameter=path>\n",
    "\n</parameter>\n</function>\n</tool_call>", "{\"name\": \"read\", ", "\"arguments\": {\"path\": \"a\"}", "\"parameters\": {}}",
];
/// Lines of a file, none of which is a tag of a call.
const LINES: &[&str] =
    &["x", "", "  if a < b {", "</div>", "<p>é</p>", "function f()", "use </parameter> here", "\"\\", "<br>"];
const FORMS: &[CallForm] =
    &[CallForm::Tags, CallForm::Tags, CallForm::JsonInTags, CallForm::JsonList, CallForm::BareJson];

fn joined(parts: &'static [&str], between: &'static str, most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(select(parts), 1..most).prop_map(move |parts| parts.join(between))
}

fn pieces<'a>(text: &'a str, cuts: &[Index]) -> Vec<&'a [u8]> {
    let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(text.len() + 1)).chain([0, text.len()]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|pair| &text.as_bytes()[pair[0]..pair[1]]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_text_gives_the_same_events_wherever_it_is_cut(
        text in joined(FRAGMENTS, "", 24),
        cuts: [Index; 6],
        form in select(FORMS),
        [repairs, declared_only, single, stops, cut, reasoning]: [bool; 6],
    ) {
        let setup = Setup {
            rules: Rules { form, repairs: repairs || single, declared_only, single: single && stops },
            reasoning: reasoning && !text.contains('|'),
            stops: if stops { &["END", "\n\n\n"] } else { &[] },
            cut: cut.then_some(Finish::Length),
            ..files(form)
        };
        let whole = parse_in_pieces(&setup, &[text.as_bytes()]);
        prop_assert_eq!(&parse_in_pieces(&setup, &pieces(&text, &cuts)), &whole);
        prop_assert_eq!(&parse_in_pieces(&setup, &text.as_bytes().chunks(1).collect::<Vec<_>>()), &whole);
        prop_assert!(calls(&whole).iter().all(|(_, arguments)| arguments.is_object()));
        prop_assert!(cut || whole.finish != Some(Finish::Length));
        if whole.calls.is_empty() && !stops && !setup.reasoning {
            prop_assert_eq!(whole.text, text);
        }
    }

    #[test]
    fn a_call_with_any_one_fault_gives_its_arguments(
        body in joined(LINES, "\n", 8),
        line in select(&TAG_LINES[..]),
        fault: Index,
        cuts: [Index; 6],
    ) {
        let lines = write("src/a.rs", &body);
        let text = damaged(lines.clone(), line, fault.get(&faults(&lines[line])).clone());
        let parsed = parse_in_pieces(&files(CallForm::Tags), &pieces(&text, &cuts));
        prop_assert_eq!(calls(&parsed), [("write", json!({"path": "src/a.rs", "text": body}))], "{:?}", text);
        prop_assert_eq!((parsed.text.as_str(), parsed.repaired), ("", 1));
    }
}
