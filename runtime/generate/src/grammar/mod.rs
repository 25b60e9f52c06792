//! Restricts sampling to a JSON schema, a pattern or a tool's call, through llguidance.

mod calls;
mod cost;
mod schema;

use crate::{Error, Format, Tool};
use cost::Costs;
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, Matcher, ParserFactory};
use schema::{Schema, refusal};
use serde_json::Value;
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use strata_plan::TokenKind;
use strata_text::{CallForm, Meter, Tokenizer};

/// Bounded, since a model that may write white space for ever sometimes does.
const WHITESPACE: &str = r" |\n[ \t]{0,32}";
/// One grammar's estimated memory. llguidance cannot be interrupted, so this also bounds its time.
const MAX_BYTES: usize = 32 << 20;
/// What a parser takes whatever its grammar, and for each byte of the grammar's text.
const PARSER_BYTES: usize = 64 << 10;
const BYTES_PER_LETTER: usize = 96;
/// A pattern's automaton is built as the answer goes, and may have exponentially many states, of up to a kilobyte each.
const MAX_PATTERN_STATES: usize = 60_000;

/// The vocabulary's trie is built on first use, so that it does not delay the start.
#[derive(Default)]
pub(crate) struct Grammars(OnceLock<Result<ParserFactory, String>>);

pub(crate) struct Grammar {
    matcher: Matcher,
    /// Once matched, the answer goes on freely instead of ending.
    is_part: bool,
    /// An estimate of its memory.
    pub bytes: usize,
}

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), ..*self }
    }
}

/// A grammar's text, and the memory that has been granted for compiling it.
#[derive(Default)]
struct Source {
    lark: String,
    bytes: usize,
    has_patterns: bool,
}

impl Source {
    fn grow(&mut self, bytes: usize, meter: &dyn Meter) -> Result<(), Error> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES {
            return Err(refusal(format!("it is too large, and would take over {} MiB to compile", MAX_BYTES >> 20)));
        }
        Ok(meter.take(bytes)?)
    }

    fn add(&mut self, rule: String, meter: &dyn Meter) -> Result<(), Error> {
        self.grow(1024 + BYTES_PER_LETTER * rule.len(), meter)?;
        self.lark.extend([&rule, "\n"]);
        Ok(())
    }
}

fn literal(text: &str) -> String {
    // Lark's strings are JSON's, but for this one control character.
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// Compiles the grammars of one request.
pub(crate) struct Compiler<'a> {
    pub grammars: &'a Grammars,
    pub tokenizer: &'a Tokenizer,
    pub meter: &'a dyn Meter,
    /// Keywords that were left out of schemas that are not strict.
    pub unenforced: &'a mut BTreeSet<&'static str>,
}

impl Compiler<'_> {
    pub fn format(&mut self, format: &Format) -> Result<Grammar, Error> {
        let mut source = Source::default();
        let grammar = match format {
            Format::Json { schema, strict } => {
                let schema = Schema::new(schema, *strict, self.unenforced, self.meter)?;
                source.has_patterns = !schema.pattern_bytes.is_empty();
                source.grow(Costs::new(&schema).bytes(&schema.root), self.meter)?;
                TopLevelGrammar::from_json_schema(schema.standalone(&schema.root, WHITESPACE))
            }
            Format::Pattern(pattern) => {
                source.grow(schema::measure_pattern(pattern, self.meter)?.map_err(refusal)?, self.meter)?;
                source.has_patterns = true;
                TopLevelGrammar::from_regex(pattern)
            }
            Format::Choice(choices) => return self.choice(choices.iter().cloned(), false),
        };
        self.compile(grammar, &source, false)
    }

    /// What follows a call's opening tag, as far as the name of one of the tools.
    pub fn names(&self, form: CallForm, tools: &[Tool]) -> Result<Grammar, Error> {
        self.choice(tools.iter().map(|tool| calls::heading(form, &tool.name)), true)
    }

    /// What follows the tool's name, to the end of the call. A tool that is not strict keeps at least the call's form.
    pub fn call(&mut self, form: CallForm, tool: &Tool) -> Result<Grammar, Error> {
        let mut attempt = |parameters| {
            let schema = Schema::new(parameters, tool.strict, self.unenforced, self.meter)?;
            let mut source = calls::body(form, &schema, self.meter)?;
            source.has_patterns = !schema.pattern_bytes.is_empty();
            self.compile(TopLevelGrammar::from_lark(std::mem::take(&mut source.lark)), &source, true)
        };
        match attempt(&tool.parameters) {
            Err(Error::Usage(cause)) if tool.strict => Err(Error::Usage(format!("tool {}: {cause}", tool.name))),
            Err(Error::Usage(_)) => attempt(&Value::Bool(true)).inspect(|_| _ = self.unenforced.insert("parameters")),
            compiled => compiled,
        }
    }

    fn choice(&self, choices: impl Iterator<Item = String>, is_part: bool) -> Result<Grammar, Error> {
        let (mut source, mut literals) = (Source::default(), Vec::new());
        for choice in choices {
            source.grow(1024 + BYTES_PER_LETTER * choice.len(), self.meter)?;
            literals.push(literal(&choice));
        }
        let lark = format!("start: CHOICE\nCHOICE: {}", literals.join(" | "));
        self.compile(TopLevelGrammar::from_lark(lark), &source, is_part)
    }

    fn compile(&self, grammar: TopLevelGrammar, source: &Source, is_part: bool) -> Result<Grammar, Error> {
        let factory = self.grammars.0.get_or_init(|| factory(self.tokenizer)).as_ref().map_err(refusal)?;
        self.meter.take(PARSER_BYTES)?;
        let mut limits = factory.limits().clone();
        if source.has_patterns {
            limits.max_lexer_states = MAX_PATTERN_STATES;
        }
        let (grammar, quiet) = (GrammarInit::Serialized(grammar), Logger::new(0, 0));
        let matcher = Matcher::new(factory.create_parser_from_init_ext(grammar, quiet, Default::default(), limits));
        match matcher.get_error() {
            Some(cause) => Err(refusal(first_line(&cause))),
            None => Ok(Grammar { matcher, is_part, bytes: source.bytes + PARSER_BYTES }),
        }
    }
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let &end = tokenizer.ends().first().ok_or("the model has no token that ends an answer")?;
    let words: Vec<_> = (0..tokenizer.token_count())
        .map(|token| match tokenizer.kind(token) {
            // A call's closing tag is such a token, and the model must be able to write it as one.
            TokenKind::Normal | TokenKind::UserDefined if !tokenizer.ends().contains(&token) => {
                tokenizer.bytes(token).to_vec()
            }
            TokenKind::Control if tokenizer.bytes(token) == crate::output::tags::CALL_END.as_bytes() => {
                tokenizer.bytes(token).to_vec()
            }
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{token}]>").as_bytes()].concat(),
        })
        .collect();
    let trie = TokTrie::from(&TokRxInfo::new(tokenizer.token_count(), end), &words).with_eos_tokens(tokenizer.ends());
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
    factory.limits_mut().verbose_errors = false;
    Ok(factory)
}

/// The other lines quote the grammar and the text so far.
fn first_line(message: &str) -> String {
    message.lines().next().unwrap_or_default().into()
}

impl Grammar {
    /// A copy that has read this text, if the text fits it.
    pub fn after(&self, text: &str) -> Option<Self> {
        let mut matcher = self.matcher.deep_clone();
        let tokens = matcher.tok_env().ok()?.tok_trie().greedy_tokenize(text.as_bytes());
        matcher.consume_tokens(&tokens).ok()?;
        Some(Self { matcher, ..*self })
    }

    pub fn is_part(&self) -> bool {
        self.is_part
    }

    pub fn mask(&mut self) -> Result<SimpleVob, String> {
        self.matcher.compute_mask_or_eos().map_err(|error| first_line(&error.to_string()))
    }

    /// Moves past an allowed token, and says whether the grammar still applies after it.
    pub fn advance(&mut self, token: u32) -> Result<bool, String> {
        self.matcher.consume_token(token).map_err(|error| first_line(&error.to_string()))?;
        Ok(!(self.is_part && self.matcher.is_stopped()))
    }
}
