//! How one model is spoken to: its template, its tags and its defaults.

use crate::chat::{self, Chat, Format, Message, Tool, ToolChoice};
use crate::constraint::Constraint;
use crate::grammar::{Compiler, Grammars};
use crate::output::Rules;
use crate::output::tags::{CALL, CALL_LIST};
use crate::request::Opening;
use crate::{Effort, Error, Options, Request, Sampling, images};
use serde_json::{Value, json};
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use strata_image::{Image, ImageReader};
use strata_plan::{SamplingDefaults, Text, Vision};
use strata_text::{Bounds, CallForm, ChatTemplate, Meter, Rendered, Tokenizer, Traits, Unmetered};

pub struct ChatFormat {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) options: Options,
    pub(crate) think: Option<ThinkTokens>,
    call_form: CallForm,
    /// The tag that begins a call, and its token if it has one.
    call_opener: &'static str,
    pub(crate) call_token: Option<u32>,
    template: Option<ChatTemplate>,
    efforts: Vec<&'static str>,
    recommended: SamplingDefaults,
    grammars: Grammars,
    image_reader: Option<ImageReader>,
}

#[derive(Clone, Copy)]
pub(crate) struct ThinkTokens {
    pub open: u32,
    pub close: u32,
}

/// What bounds the work on one request.
#[derive(Clone, Copy)]
pub struct Limits<'a> {
    /// A prompt that is sure not to fit is refused before all of it is tokenized.
    pub context: Option<u32>,
    pub meter: &'a dyn Meter,
}

impl<'a> Limits<'a> {
    pub const NONE: Self = Self { context: None, meter: &Unmetered };

    /// A prompt that is only a little too long gets its exact count, which clients trim by.
    fn bounds(self) -> Bounds<'a> {
        let tokens = self.context.map_or(usize::MAX, |context| context as usize * 5 / 4 + 1024);
        Bounds { tokens, meter: self.meter }
    }

    fn refusal(self, error: strata_text::Error) -> Error {
        match (error, self.context) {
            (strata_text::Error::Stopped(stopped), _) => stopped.into(),
            (strata_text::Error::TooLong(tokens), Some(context)) => Error::Overflow { tokens, context },
            // A template's exception may quote a message.
            (error, _) => Error::Usage(format!("{:.500}", error.to_string())),
        }
    }
}

impl ChatFormat {
    pub fn new(text: &Text, options: &Options) -> Result<Self, Error> {
        let tokenizer = Tokenizer::new(&text.vocabulary).map_err(Error::Text)?;
        let source = text.chat_template.as_deref();
        let template = source.map(|source| ChatTemplate::new(source, &tokenizer)).transpose().map_err(Error::Text)?;
        let call_form =
            template.as_ref().and_then(|template| template.traits().call_form).unwrap_or(CallForm::JsonInTags);
        let call_opener = match call_form {
            CallForm::Tags | CallForm::JsonInTags => CALL,
            CallForm::JsonList => CALL_LIST,
            CallForm::BareJson => "",
        };
        let accepts = |effort: &&str| {
            let variables = json!({"messages": [{"role": "user", "content": "Hello."}], "reasoning_effort": effort});
            template.as_ref().is_some_and(|template| template.render(&tokenizer, variables).is_ok())
        };
        let think = tokenizer.special("<think>").zip(tokenizer.special("</think>"));
        let chat_format = Self {
            options: options.clone(),
            think: think.map(|(open, close)| ThinkTokens { open, close }),
            call_form,
            call_opener,
            call_token: tokenizer.special(call_opener),
            efforts: ["minimal", "low", "medium", "high", "xhigh", "max"].into_iter().filter(accepts).collect(),
            recommended: text.sampling,
            grammars: Grammars::default(),
            image_reader: None,
            tokenizer,
            template,
        };
        chat_format.sampling().check()?;
        Ok(chat_format)
    }

    pub fn with_vision(self, vision: Option<&Vision>) -> Self {
        Self { image_reader: vision.map(ImageReader::new), ..self }
    }

    /// If the model has an image encoder. The images in its messages must all come from this.
    pub fn image_reader(&self) -> Option<&ImageReader> {
        self.image_reader.as_ref()
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    pub fn traits(&self) -> Traits {
        self.template.as_ref().map(ChatTemplate::traits).unwrap_or_default()
    }

    /// Adds no begin token. With `specials`, special-token text means the token.
    pub fn encode(&self, text: &str, specials: bool, limits: Limits) -> Result<Vec<u32>, Error> {
        self.tokenizer.encode_within(text, specials, limits.bounds()).map_err(|error| limits.refusal(error))
    }

    /// A request to continue these tokens as they stand.
    pub fn completion(&self, prompt: Vec<u32>) -> Result<Request, Error> {
        let (count, options) = (self.tokenizer.token_count(), &self.options);
        if let Some(token) = prompt.iter().find(|&&token| token >= count) {
            return Err(Error::Usage(format!("the prompt has token {token}, and the vocabulary has {count} tokens")));
        }
        Ok(Request {
            sampling: self.sampling(),
            max_tokens: options.max_tokens,
            min_tokens: 0,
            reasoning_budget: options.reasoning_budget,
            answer_reserve: !options.no_answer_reserve,
            loop_guard: !options.no_loop_guard,
            stop: Vec::new(),
            shows_stop: false,
            stop_tokens: Vec::new(),
            shows_control: false,
            logprobs: None,
            ignore_end: false,
            boundaries: vec![prompt.len().saturating_sub(1) as u32],
            prompt,
            images: Vec::new(),
            opening: Opening::Raw,
            tools: Vec::new(),
            rules: Rules { form: self.call_form, repairs: !options.no_repair, declared_only: false, single: false },
            constraint: Constraint::default(),
            unenforced: BTreeSet::new(),
        })
    }

    /// Holds a request's answer to a format.
    pub fn enforce(&self, request: &mut Request, format: &Format, meter: &dyn Meter) -> Result<(), Error> {
        request.constraint.active = Some(self.compiler(&mut request.unenforced, meter).format(format)?);
        Ok(())
    }

    /// A request for the next turn of a conversation.
    pub fn chat(&self, chat: Chat) -> Result<Request, Error> {
        self.chat_within(chat, Limits::NONE)
    }

    pub fn chat_within(&self, mut chat: Chat, limits: Limits) -> Result<Request, Error> {
        let (prompt, images) = self.prompt_and_images(&mut chat, limits)?;
        let mut request = Request { prompt, images, ..self.completion(Vec::new())? };
        request.boundaries = vec![request.prompt.len().saturating_sub(1) as u32];
        if let Some(context) = limits.context {
            request.check(context)?;
        }
        let turn_start = self.template.as_ref().and_then(ChatTemplate::turn_start);
        let turns = (0..).zip(&request.prompt).filter(|&(_, &token)| Some(token) == turn_start);
        if let turns @ [.., last_message, answer] = &*turns.map(|(position, _)| position).collect::<Vec<u32>>() {
            request.boundaries = vec![turns[1].min(*last_message), *last_message, *answer];
        }
        request.opening =
            if self.ends_in_reasoning(&request.prompt, &chat.prefill) { Opening::Reasoning } else { Opening::Answer };
        request.rules.single = chat.single_call;
        request.tools = chat.tools;
        self.choose_tools(&mut request, &chat.tool_choice)?;
        self.constrain_calls(&mut request, limits.meter)?;
        if let Some(format) = chat.format.filter(|_| !request.constraint.demanded) {
            self.enforce(&mut request, &format, limits.meter)?;
            if let Some(grammar) = request.constraint.active.as_mut().filter(|_| !chat.prefill.content.is_empty()) {
                limits.meter.take(grammar.bytes + 256 * chat.prefill.content.len())?;
                let unfit = || Error::Usage("the message to be continued does not begin as its format demands".into());
                *grammar = grammar.after(&chat.prefill.content).ok_or_else(unfit)?;
            }
        }
        Ok(request)
    }

    /// The tokens of a conversation, whose messages and variables it uses up.
    pub fn prompt(&self, chat: &mut Chat, limits: Limits) -> Result<Vec<u32>, Error> {
        Ok(self.prompt_and_images(chat, limits)?.0)
    }

    fn prompt_and_images(&self, chat: &mut Chat, limits: Limits) -> Result<(Vec<u32>, Vec<Arc<Image>>), Error> {
        let (mut rendered, images) = self.render_with_images(chat, limits)?;
        let image_token = self.image_reader().filter(|_| !images.is_empty()).map(|reader| reader.vision().token);
        if let Some(token) = image_token {
            images::mark_tiles(&mut rendered, &self.tokenizer, token, &images)?;
        }
        let mut tokens =
            rendered.tokens_within(&self.tokenizer, limits.bounds()).map_err(|error| limits.refusal(error))?;
        if let Some(token) = image_token {
            tokens = images::with_rows(tokens, token, &images);
        }
        Ok((tokens, images))
    }

    pub fn render(&self, chat: &mut Chat, limits: Limits) -> Result<Rendered, Error> {
        Ok(self.render_with_images(chat, limits)?.0)
    }

    /// The images come in the order in which the template was given them.
    fn render_with_images(&self, chat: &mut Chat, limits: Limits) -> Result<(Rendered, Vec<Arc<Image>>), Error> {
        let Some(template) = &self.template else {
            return Err(Error::Usage("this model has no chat template; send it plain completions".into()));
        };
        if chat.messages.is_empty() && chat.prefill == Message::default() {
            return Err(Error::Usage("the conversation has no messages".into()));
        }
        limits.meter.take(chat.tools.iter().map(Tool::bytes).sum())?;
        let (tokenizer, meter) = (&self.tokenizer, limits.meter);
        let messages = chat::tidy(std::mem::take(&mut chat.messages), self.traits());
        let images = messages.iter().flat_map(|message| &message.images).map(|(_, image)| image.clone()).collect();
        let rendered =
            template.render_within(tokenizer, self.variables(chat, messages), meter).and_then(|mut rendered| {
                let Message { reasoning, content, .. } = &chat.prefill;
                if !reasoning.is_empty() && self.think.is_some() {
                    rendered.push_markup(if rendered.ends_with("<think>") { "" } else { "<think>\n" });
                    rendered.push_plain(
                        tokenizer,
                        if content.is_empty() { reasoning } else { reasoning.trim() }.into(),
                        meter,
                    )?;
                    rendered.push_markup(if content.is_empty() { "" } else { "\n</think>\n\n" });
                }
                rendered.push_plain(tokenizer, content.clone(), meter).map(|()| rendered)
            });
        Ok((rendered.map_err(|error| limits.refusal(error))?, images))
    }

    fn ends_in_reasoning(&self, prompt: &[u32], prefill: &Message) -> bool {
        let last_word = prompt.iter().rfind(|&&token| !self.tokenizer.bytes(token).trim_ascii().is_empty());
        let continues = !prefill.reasoning.is_empty() && prefill.content.is_empty();
        self.think.is_some_and(|think| continues || last_word == Some(&think.open))
    }

    /// The settings of a request that gives none.
    pub fn sampling(&self) -> Sampling {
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
            ..base
        }
    }

    /// Unset variables are left out, because templates take a null for a value.
    fn variables(&self, chat: &mut Chat, messages: Vec<Message>) -> Value {
        let mut variables = std::mem::take(&mut chat.variables);
        variables.retain(|_, value| !value.is_null());
        variables.insert("messages".into(), messages.into_iter().map(Message::for_template).collect());
        variables.insert("add_generation_prompt".into(), (!chat.no_generation_prompt).into());
        let listed: Vec<_> = chat.tools.iter().filter(|tool| !tool.deferred).map(Tool::definition).collect();
        if !listed.is_empty() {
            variables.insert("tools".into(), listed.into());
        }
        let effort = match chat.effort {
            Some(Effort::High) => self.options.high_effort.or(chat.effort),
            asked => asked.or(self.options.reasoning),
        };
        let thinking = match &chat.prefill {
            Message { reasoning, .. } if !reasoning.is_empty() => Some(true),
            Message { content, .. } if !content.is_empty() => Some(false),
            _ => chat.thinking.or(effort.map(|effort| effort != Effort::None)),
        };
        if let Some(thinking) = thinking {
            variables.insert("enable_thinking".into(), thinking.into());
        }
        if let Some(name) = effort.and_then(|effort| effort.names().iter().find(|name| self.efforts.contains(name))) {
            variables.insert("reasoning_effort".into(), (*name).into());
        }
        variables.into()
    }

    /// Leaves the request only the tools that may be called.
    fn choose_tools(&self, request: &mut Request, choice: &ToolChoice) -> Result<(), Error> {
        let (names, demanded) = match choice {
            ToolChoice::Auto => (None, false),
            ToolChoice::None => (Some(&[][..]), false),
            ToolChoice::Required => (None, true),
            ToolChoice::Named(name) => (Some(std::slice::from_ref(name)), true),
            ToolChoice::Allowed { names, required } => (Some(&names[..]), *required),
        };
        if let Some(names) = names.map(HashSet::<_>::from_iter) {
            request.tools.retain(|tool| names.contains(&tool.name));
        }
        if demanded && request.tools.is_empty() {
            return Err(Error::Usage("tool_choice demands a call, but not of any tool that the request has".into()));
        }
        request.constraint.demanded = demanded;
        request.rules.declared_only = names.is_some() || demanded || request.tools.iter().all(|tool| tool.strict);
        // Only a token of its own can keep the model to another call or none.
        let can_repeat = self.call_form == CallForm::Tags && self.call_token.is_some();
        request.rules.single |= matches!(choice, ToolChoice::Named(_)) || (demanded && !can_repeat);
        Ok(())
    }

    fn constrain_calls(&self, request: &mut Request, meter: &dyn Meter) -> Result<(), Error> {
        let Request { tools, constraint, unenforced, rules, .. } = request;
        let mut compiler = self.compiler(unenforced, meter);
        for tool in &*tools {
            let is_held = tool.strict || constraint.demanded;
            constraint.calls.push(is_held.then(|| compiler.call(self.call_form, tool)).transpose()?);
        }
        // Otherwise a wrong name is better left for the client to refuse than steered to some other tool.
        if !rules.declared_only || tools.is_empty() {
            return Ok(());
        }
        let names = compiler.names(self.call_form, tools)?;
        match self.call_form {
            CallForm::BareJson => constraint.active = constraint.demanded.then_some(names),
            _ => constraint.names = Some(names),
        }
        if constraint.demanded {
            constraint.forced =
                self.call_token.map_or_else(|| self.tokenizer.encode_plain(self.call_opener), |token| vec![token]);
        }
        Ok(())
    }

    fn compiler<'a>(&'a self, unenforced: &'a mut BTreeSet<&'static str>, meter: &'a dyn Meter) -> Compiler<'a> {
        Compiler { grammars: &self.grammars, tokenizer: &self.tokenizer, meter, unenforced }
    }
}
