//! The model's own chat template, and what trying it out reveals about it.

use crate::{Error, Tokenizer, jinja, shield};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};
use strata_plan::TokenKind;

const NAME: &str = "template";

pub struct ChatTemplate {
    environment: Environment<'static>,
    turn_start: Option<u32>,
    shows_tools: bool,
    takes_system: bool,
}

/// A prompt in which the template's special tokens can still be told from a message's look-alikes.
pub struct Rendered(String);

impl Rendered {
    pub fn text(&self) -> String {
        shield::unshield(&self.0).into_owned()
    }

    pub fn tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        tokenizer.encode_prompt(&self.0, shield::unshield)
    }
}

impl ChatTemplate {
    /// Fails unless the template can render a plain conversation.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let mut environment = jinja::environment();
        environment.add_template_owned(NAME, source.to_owned()).map_err(describe)?;
        for (name, token) in [("bos_token", tokenizer.begin), ("eos_token", tokenizer.ends().first().copied())] {
            let text = token.map_or(&[][..], |token| tokenizer.bytes(token));
            environment.add_global(name, String::from_utf8_lossy(text).into_owned());
        }
        let template = Self { environment, turn_start: None, shows_tools: false, takes_system: false };

        let say = |role, content| json!({"role": role, "content": content});
        let question = say("user", "Is the kettle on?");
        let history = json!([say("user", "Hello."), say("assistant", "Good day."), question]);
        let open = template.render(tokenizer, json!({"messages": history, "add_generation_prompt": true}))?;
        if !open.0.contains("Is the kettle on?") {
            return Err(Error::Template("it leaves the user's message out of the prompt".into()));
        }
        let closed = template.render(tokenizer, json!({"messages": history, "add_generation_prompt": false}))?;
        let turn_start = open.tokens(tokenizer).get(closed.tokens(tokenizer).len()).copied();

        let shows = |variables| template.render(tokenizer, variables).is_ok_and(|text| text.0.contains("teapot"));
        let parameters = json!({"type": "object", "properties": {}, "required": []});
        let tool =
            json!({"type": "function", "function": {"name": "teapot", "description": "", "parameters": parameters}});
        Ok(Self {
            turn_start: turn_start.filter(|&token| tokenizer.kind(token) != TokenKind::Normal),
            shows_tools: shows(json!({"messages": [question], "tools": [tool]})),
            takes_system: shows(json!({"messages": [say("system", "teapot"), question]})),
            ..template
        })
    }

    /// `variables` is an object: `messages`, `tools`, `add_generation_prompt` and whatever else the template reads.
    /// No string in it can become a special token.
    pub fn render(&self, tokenizer: &Tokenizer, mut variables: Value) -> Result<Rendered, Error> {
        shield::shield_value(&tokenizer.specials, &mut variables);
        let template = self.environment.get_template(NAME).map_err(describe)?;
        template.render(Serde(&variables)).map(Rendered).map_err(describe)
    }

    /// The special token that opens the answer's turn, and so most likely every turn.
    pub fn turn_start(&self) -> Option<u32> {
        self.turn_start
    }

    pub fn shows_tools(&self) -> bool {
        self.shows_tools
    }

    pub fn takes_system(&self) -> bool {
        self.takes_system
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
