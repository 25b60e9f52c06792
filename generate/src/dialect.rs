//! How one model is spoken to: its template, its tags and its defaults.

use crate::chat::{self, Chat, Message, Tool, ToolChoice};
use crate::grammar::{Grammar, Grammars};
use crate::output::{CALL_OPENERS, FUNCTION};
use crate::request::Opening;
use crate::{Effort, Error, Options, Request, Sampling};
use serde_json::{Value, json};
use strata_plan::{SamplingDefaults, Text};
use strata_text::{ChatTemplate, Tokenizer};

pub struct Dialect {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) options: Options,
    pub(crate) think: Option<ThinkTokens>,
    /// The tag that begins a call, and its token if it has one.
    call_opener: &'static str,
    pub(crate) call_token: Option<u32>,
    /// Calls are `<function=NAME>` blocks and not JSON.
    tagged_calls: bool,
    template: Option<ChatTemplate>,
    efforts: Vec<&'static str>,
    recommended: SamplingDefaults,
    grammars: Grammars,
}

#[derive(Clone, Copy)]
pub(crate) struct ThinkTokens {
    pub open: u32,
    pub close: u32,
}

impl Dialect {
    pub fn new(text: &Text, options: &Options) -> Result<Self, Error> {
        let tokenizer = Tokenizer::new(&text.vocabulary).map_err(Error::Text)?;
        let source = text.chat_template.as_deref();
        let template = source.map(|source| ChatTemplate::new(source, &tokenizer)).transpose().map_err(Error::Text)?;
        let mentions = |tag| source.is_some_and(|source| source.contains(tag));
        let call_opener = CALL_OPENERS.into_iter().find(|&opener| mentions(opener)).unwrap_or(CALL_OPENERS[0]);
        let accepts = |effort: &&str| {
            let variables = json!({"messages": [{"role": "user", "content": "Hello."}], "reasoning_effort": effort});
            template.as_ref().is_some_and(|template| template.render(&tokenizer, variables).is_ok())
        };
        let think = tokenizer.special("<think>").zip(tokenizer.special("</think>"));
        let dialect = Self {
            options: options.clone(),
            think: think.map(|(open, close)| ThinkTokens { open, close }),
            call_opener,
            call_token: tokenizer.special(call_opener),
            tagged_calls: mentions(FUNCTION),
            efforts: ["minimal", "low", "medium", "high", "xhigh", "max"].into_iter().filter(accepts).collect(),
            recommended: text.sampling,
            grammars: Grammars::default(),
            tokenizer,
            template,
        };
        dialect.sampling().check()?;
        Ok(dialect)
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// Whether the model gets to see a request's tools.
    pub fn shows_tools(&self) -> bool {
        self.template.as_ref().is_some_and(ChatTemplate::shows_tools)
    }

    /// A request to continue these tokens as they stand.
    pub fn completion(&self, prompt: Vec<u32>) -> Result<Request, Error> {
        let count = self.tokenizer.token_count();
        if let Some(token) = prompt.iter().find(|&&token| token >= count) {
            return Err(Error::Usage(format!("the prompt has token {token}, and the vocabulary has {count} tokens")));
        }
        Ok(Request {
            sampling: self.sampling(),
            max_tokens: self.options.max_tokens,
            reasoning_budget: self.options.reasoning_budget,
            stop: Vec::new(),
            logprobs: None,
            ignore_end: false,
            boundaries: vec![prompt.len().saturating_sub(1) as u32],
            prompt,
            opening: Opening::Raw,
            tools: Vec::new(),
            single_call: false,
            forced: Vec::new(),
            grammar: None,
        })
    }

    /// A request for the next turn of a conversation.
    pub fn chat(&self, mut chat: Chat) -> Result<Request, Error> {
        let Some(template) = &self.template else {
            return Err(Error::Usage("this model has no chat template; send it plain completions".into()));
        };
        if chat.messages.is_empty() {
            return Err(Error::Usage("the conversation has no messages".into()));
        }
        let variables = self.variables(&mut chat, template.takes_system());
        let rendered = template.render(&self.tokenizer, variables).map_err(|error| Error::Usage(error.to_string()))?;
        let mut prompt = rendered.tokens(&self.tokenizer);
        prompt.extend(self.tokenizer.encode_plain(&chat.prefill));

        let mut request = self.completion(prompt)?;
        let turns = (0..).zip(&request.prompt).filter(|&(_, &token)| Some(token) == template.turn_start());
        if let turns @ [.., last_message, answer] = &*turns.map(|(position, _)| position).collect::<Vec<u32>>() {
            request.boundaries = vec![turns[1].min(*last_message), *last_message, *answer];
        }
        let last_word = request.prompt.iter().rfind(|&&token| !self.tokenizer.bytes(token).trim_ascii().is_empty());
        let thinks = self.think.is_some_and(|think| last_word == Some(&think.open));
        request.opening = if thinks { Opening::Reasoning } else { Opening::Answer };
        request.single_call = chat.single_call;
        request.tools = chat.tools;
        match &chat.tool_choice {
            ToolChoice::Auto => {}
            ToolChoice::None => request.tools.clear(),
            ToolChoice::Required => return self.force_call(request),
            ToolChoice::Named(name) => {
                request.tools.retain(|tool| tool.name == *name);
                request.single_call = true;
                return self.force_call(request);
            }
        }
        request.grammar = chat.schema.map(|schema| self.grammars.json(&self.tokenizer, schema)).transpose()?;
        Ok(request)
    }

    fn sampling(&self) -> Sampling {
        let (options, base) = (&self.options, Sampling::recommended(&self.recommended));
        Sampling {
            temperature: options.temperature.unwrap_or(base.temperature),
            top_k: options.top_k.unwrap_or(base.top_k),
            top_p: options.top_p.unwrap_or(base.top_p),
            min_p: options.min_p.unwrap_or(base.min_p),
            presence_penalty: options.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: options.frequency_penalty.unwrap_or(base.frequency_penalty),
            repetition_penalty: options.repetition_penalty.unwrap_or(base.repetition_penalty),
            seed: options.seed.unwrap_or(base.seed),
            bias: base.bias,
        }
    }

    /// Unset variables are left out, because templates take a null for a value.
    fn variables(&self, chat: &mut Chat, takes_system: bool) -> Value {
        let mut variables = std::mem::take(&mut chat.variables);
        variables.retain(|_, value| !value.is_null());
        let messages = chat::tidy(std::mem::take(&mut chat.messages), takes_system);
        variables.insert("messages".into(), messages.into_iter().map(Message::for_template).collect());
        variables.insert("add_generation_prompt".into(), true.into());
        if !chat.tools.is_empty() {
            variables.insert("tools".into(), chat.tools.iter().map(Tool::for_template).collect());
        }
        let effort = match chat.effort {
            Some(Effort::High) => self.options.high_effort.or(chat.effort),
            asked => asked.or(self.options.reasoning),
        };
        let thinking = chat.thinking.or(effort.map(|effort| effort != Effort::None));
        if let Some(thinking) = if chat.prefill.is_empty() { thinking } else { Some(false) } {
            variables.insert("enable_thinking".into(), thinking.into());
        }
        if let Some(name) = effort.and_then(|effort| effort.names().iter().find(|name| self.efforts.contains(name))) {
            variables.insert("reasoning_effort".into(), (*name).into());
        }
        variables.into()
    }

    fn force_call(&self, mut request: Request) -> Result<Request, Error> {
        if request.tools.is_empty() {
            return Err(Error::Usage("tool_choice demands a call, but not of any tool that the request has".into()));
        }
        request.forced =
            self.call_token.map_or_else(|| self.tokenizer.encode_plain(self.call_opener), |token| vec![token]);
        request.grammar = Some(self.call_grammar(&request.tools)?);
        Ok(request)
    }

    fn call_grammar(&self, tools: &[Tool]) -> Result<Grammar, Error> {
        if self.tagged_calls {
            let headers = tools.iter().map(|tool| format!("\n{FUNCTION}{}>\n", tool.name));
            return self.grammars.beginning(&self.tokenizer, headers);
        }
        let mut schema = json!({"$defs": {}, "definitions": {}});
        let calls = tools.iter().map(|tool| {
            let properties = json!({"name": {"const": tool.name}, "arguments": tool.parameters});
            json!({"type": "object", "properties": properties, "required": ["name", "arguments"], "additionalProperties": false})
        });
        schema["anyOf"] = calls.collect();
        // References start from the root, which is now this schema.
        for table in ["$defs", "definitions"] {
            for (name, definition) in tools.iter().filter_map(|tool| tool.parameters[table].as_object()).flatten() {
                schema[table][name] = definition.clone();
            }
        }
        self.grammars.json(&self.tokenizer, schema)
    }
}
