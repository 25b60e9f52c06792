//! Restricts sampling to a JSON schema or to a few beginnings, through llguidance.

use crate::Error;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use std::sync::{Arc, OnceLock};
use strata_plan::TokenKind;
use strata_text::Tokenizer;

/// Bounded, since a model that may write white space for ever sometimes does.
const WHITESPACE: &str = r" |\n[ \t]{0,32}";

/// The vocabulary's trie is built on first use, so that it does not delay the start.
#[derive(Default)]
pub(crate) struct Grammars(OnceLock<Result<ParserFactory, String>>);

pub(crate) struct Grammar {
    matcher: Matcher,
    /// Once matched, the answer goes on freely instead of ending.
    is_beginning: bool,
}

impl Grammars {
    pub fn json(&self, tokenizer: &Tokenizer, mut schema: Value) -> Result<Grammar, Error> {
        let Some(fields) = schema.as_object_mut() else {
            return Err(Error::Usage("a JSON schema must be an object".into()));
        };
        fields.insert("x-guidance".into(), json!({"whitespace_pattern": WHITESPACE}));
        Ok(Grammar {
            matcher: self.matcher(tokenizer, TopLevelGrammar::from_json_schema(schema))?,
            is_beginning: false,
        })
    }

    pub fn beginning(&self, tokenizer: &Tokenizer, choices: impl Iterator<Item = String>) -> Result<Grammar, Error> {
        let literals: Vec<_> = choices.map(|choice| Value::from(choice).to_string()).collect();
        let grammar = TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")));
        Ok(Grammar { matcher: self.matcher(tokenizer, grammar)?, is_beginning: true })
    }

    fn matcher(&self, tokenizer: &Tokenizer, grammar: TopLevelGrammar) -> Result<Matcher, Error> {
        let refusal = |cause: &str| Error::Usage(format!("the schema cannot be enforced: {}", first_line(cause)));
        let factory = self.0.get_or_init(|| factory(tokenizer)).as_ref().map_err(|cause| refusal(cause))?;
        let matcher = Matcher::new(factory.create_parser(grammar));
        matcher.get_error().map_or(Ok(matcher), |cause| Err(refusal(&cause)))
    }
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let &end = tokenizer.ends().first().ok_or("the model has no token that ends an answer")?;
    let words: Vec<_> = (0..tokenizer.token_count())
        .map(|token| match tokenizer.kind(token) {
            TokenKind::Normal if !tokenizer.ends().contains(&token) => tokenizer.bytes(token).to_vec(),
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{token}]>").as_bytes()].concat(),
        })
        .collect();
    let trie = TokTrie::from(&TokRxInfo::new(tokenizer.token_count(), end), &words).with_eos_tokens(tokenizer.ends());
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
    factory.quiet();
    Ok(factory)
}

/// The other lines quote the grammar and the text so far.
fn first_line(message: &str) -> String {
    message.lines().next().unwrap_or_default().into()
}

impl Grammar {
    pub fn mask(&mut self) -> Result<SimpleVob, String> {
        self.matcher.compute_mask_or_eos().map_err(|error| first_line(&error.to_string()))
    }

    /// Moves past an allowed token, and says whether the grammar still applies after it.
    pub fn advance(&mut self, token: u32) -> Result<bool, String> {
        self.matcher.consume_token(token).map_err(|error| first_line(&error.to_string()))?;
        Ok(!(self.is_beginning && self.matcher.is_stopped()))
    }
}
