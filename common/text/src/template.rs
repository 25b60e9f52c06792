//! The model's own chat template, and what trying it out reveals about it.

use crate::{Bounds, Error, Meter, Stopped, Tokenizer, Traits, Unmetered, jinja, shield};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};
use std::io;
use strata_plan::TokenKind;

const NAME: &str = "template";

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    turn_start: Option<u32>,
    traits: Traits,
    /// It reads a message's content only as a list of parts, as those of some models for images do.
    needs_parts: bool,
}

/// A prompt in which the template's special tokens can still be told from a message's look-alikes.
pub struct Rendered(String);

impl Rendered {
    pub fn text(&self) -> String {
        shield::unshield(&self.0).into_owned()
    }

    pub fn tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        self.tokens_within(tokenizer, Bounds::NONE).expect("there are no bounds")
    }

    pub fn tokens_within(&self, tokenizer: &Tokenizer, bounds: Bounds) -> Result<Vec<u32>, Error> {
        Ok(tokenizer.with_begin(tokenizer.encode_marked(&self.0, shield::unshield, bounds)?))
    }

    /// Appends text that has no special meaning, whatever it spells.
    pub fn push_plain(&mut self, tokenizer: &Tokenizer, mut text: String, meter: &dyn Meter) -> Result<(), Error> {
        tokenizer.shield.text(&mut text, false, meter)?;
        self.0 += &text;
        Ok(())
    }

    /// Appends text in which special-token text means the token.
    pub fn push_markup(&mut self, markup: &str) {
        self.0 += markup;
    }

    /// Puts one of `replacements` in each place where the template itself wrote `special`. If their numbers differ,
    /// it gives that of the places.
    pub fn replace_markup(&mut self, special: &str, replacements: &[String]) -> Result<(), usize> {
        let places = self.0.matches(special).count();
        if places != replacements.len() {
            return Err(places);
        }
        let afterwards = replacements.iter().map(String::as_str).chain([""]);
        self.0 = self.0.split(special).zip(afterwards).flat_map(<[&str; 2]>::from).collect();
        Ok(())
    }

    /// Whether the template's own `markup` comes last, but for white space.
    pub fn ends_with(&self, markup: &str) -> bool {
        self.0.trim_end().ends_with(markup)
    }
}

/// Where a template writes.
struct Page<'a> {
    bytes: Vec<u8>,
    meter: &'a dyn Meter,
    stopped: bool,
}

impl io::Write for Page<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.meter.take(bytes.len()).inspect_err(|_| self.stopped = true).map_err(io::Error::other)?;
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ChatTemplate {
    /// Fails unless the template can render a plain conversation.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let mut environment = jinja::environment();
        environment.add_template_owned(NAME, jinja::without_extensions(source)).map_err(describe)?;
        for (name, token) in [("bos_token", tokenizer.begin), ("eos_token", tokenizer.ends().first().copied())] {
            let text = token.map_or(&[][..], |token| tokenizer.bytes(token));
            environment.add_global(name, String::from_utf8_lossy(text).into_owned());
        }
        let mut template = Self {
            environment,
            source: source.into(),
            turn_start: None,
            traits: Traits::default(),
            needs_parts: false,
        };

        let say = |role, content| json!({"role": role, "content": content});
        let question = say("user", "Is the kettle on?");
        let history = json!([say("user", "Hello."), say("assistant", "Good day."), question]);
        let opening =
            |template: &Self| template.render(tokenizer, json!({"messages": history, "add_generation_prompt": true}));
        let shows_question = |template: &Self| opening(template).is_ok_and(|open| open.0.contains("Is the kettle on?"));
        if !shows_question(&template) {
            template.needs_parts = true;
            template.needs_parts = shows_question(&template);
        }
        let open = opening(&template)?;
        if !open.0.contains("Is the kettle on?") {
            return Err(Error::Template("it leaves the user's message out of the prompt".into()));
        }
        let closed = template.render(tokenizer, json!({"messages": history, "add_generation_prompt": false}))?;
        let turn_start = open.tokens(tokenizer).get(closed.tokens(tokenizer).len()).copied();
        Ok(Self {
            turn_start: turn_start.filter(|&token| tokenizer.kind(token) != TokenKind::Normal),
            traits: Traits::find(source, |variables| Some(template.render(tokenizer, variables).ok()?.text())),
            ..template
        })
    }

    /// `variables` is an object: `messages`, `tools`, `add_generation_prompt` and whatever else the template reads.
    /// No string in it can become a special token, or part of one.
    pub fn render(&self, tokenizer: &Tokenizer, variables: Value) -> Result<Rendered, Error> {
        self.render_within(tokenizer, variables, &Unmetered)
    }

    pub fn render_within(
        &self,
        tokenizer: &Tokenizer,
        mut variables: Value,
        meter: &dyn Meter,
    ) -> Result<Rendered, Error> {
        let messages = variables.get_mut("messages").and_then(Value::as_array_mut).filter(|_| self.needs_parts);
        for content in messages.into_iter().flatten().filter_map(|message| message.get_mut("content")) {
            if content.is_string() {
                *content = vec![Value::from_iter([("type", "text".into()), ("text", content.take())])].into();
            }
        }
        tokenizer.shield.value(&mut variables, meter)?;
        let template = self.environment.get_template(NAME).map_err(describe)?;
        let context = minijinja::Value::from(Serde(&variables));
        drop(variables);
        let mut page = Page { bytes: Vec::new(), meter, stopped: false };
        match template.render_captured_to(context, &mut page).map(drop) {
            Err(_) if page.stopped => Err(Stopped.into()),
            Err(error) => Err(describe(error)),
            Ok(()) => Ok(Rendered(String::from_utf8(page.bytes).expect("a template writes text"))),
        }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The special token that opens the answer's turn, and so most likely every turn.
    pub fn turn_start(&self) -> Option<u32> {
        self.turn_start
    }

    pub fn traits(&self) -> Traits {
        self.traits
    }

    pub fn warning(&self) -> Option<&'static str> {
        (self.traits.shows_tools && self.traits.call_form.is_none()).then_some(
            "the chat template writes tool calls in a form that strata-run cannot read, so they will reach clients as \
             text; it reads Qwen's tags, JSON after <tool_call> or <|tool_call|>, and Llama 3's bare JSON",
        )
    }
}

fn describe(error: minijinja::Error) -> Error {
    let cause = match error.detail() {
        Some(detail) if error.kind() == ErrorKind::InvalidOperation => shield::unshield(detail).into_owned(),
        Some(detail) => format!("{}: {detail}", error.kind()),
        None => error.kind().to_string(),
    };
    Error::Template(error.line().map_or(cause.clone(), |line| format!("{cause} (line {line})")))
}
