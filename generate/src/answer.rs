//! One answer, token by token: what may come next, and when it is over.

use crate::grammar::Grammar;
use crate::output::Output;
use crate::request::Opening;
use crate::sampling::{Candidate, entries};
use crate::{Dialect, Event, Fault, Finish, Listener, Logprob, Model, Request, Sampler};
use std::collections::VecDeque;
use strata_plan::TokenKind;
use strata_plan::abi::Shortlist;

pub(crate) struct Answer<'a> {
    dialect: &'a Dialect,
    /// The prompt, then the answer so far.
    pub tokens: Vec<u32>,
    pub sampler: Sampler,
    pub output: Output,
    pub generated: u32,
    pub reasoned: u32,
    limit: u32,
    reasoning_budget: u32,
    logprobs: Option<u32>,
    ignore_end: bool,
    raw: bool,
    /// Tokens that come next, whatever the model thinks.
    queued: VecDeque<u32>,
    /// Queued when the reasoning is over.
    forced: Vec<u32>,
    grammar: Option<Grammar>,
    /// A call may take the place of the answer that the grammar describes, which has not begun.
    may_call_instead: bool,
}

impl<'a> Answer<'a> {
    pub fn new(dialect: &'a Dialect, request: Request, context: u32) -> Self {
        let room = context - request.prompt.len() as u32;
        let thinks = request.opening == Opening::Reasoning;
        Self {
            dialect,
            tokens: request.prompt,
            sampler: Sampler::new(request.sampling),
            generated: 0,
            reasoned: 0,
            limit: request.max_tokens.unwrap_or(room).min(room),
            reasoning_budget: request.reasoning_budget.unwrap_or(u32::MAX),
            logprobs: request.logprobs,
            ignore_end: request.ignore_end,
            raw: request.opening == Opening::Raw,
            queued: if thinks { VecDeque::new() } else { request.forced.clone().into() },
            may_call_instead: request.forced.is_empty() && !request.tools.is_empty(),
            forced: request.forced,
            grammar: request.grammar,
            output: Output::new(thinks, request.tools, request.single_call, request.stop),
        }
    }

    /// How many more tokens there may be.
    pub fn room(&self) -> u32 {
        self.limit - self.generated
    }

    /// Adds the token that follows from a row of the last window, and says if that ends the answer.
    pub fn advance(
        &mut self,
        model: &mut dyn Model,
        row: u32,
        listener: &mut dyn Listener,
    ) -> Result<Option<Finish>, Fault> {
        let token = match self.next_token(model, row, listener)? {
            Ok(token) => token,
            Err(cause) => return Ok(Some(Finish::Failed(format!("the schema could not be followed: {cause}")))),
        };
        self.tokens.push(token);
        self.generated += 1;
        self.reasoned += u32::from(self.output.is_reasoning());
        let finish = self.show(token, &mut |event| listener.event(event));
        Ok(finish.or_else(|| (self.room() == 0).then(|| self.output.finish(true, &mut |event| listener.event(event)))))
    }

    fn ends(&self, token: u32) -> bool {
        self.dialect.tokenizer.ends().contains(&token)
    }

    /// The inner error is the grammar's.
    fn next_token(
        &mut self,
        model: &mut dyn Model,
        row: u32,
        listener: &mut dyn Listener,
    ) -> Result<Result<u32, String>, Fault> {
        let reasoning = self.output.is_reasoning();
        if let Some(token) = self.queued.pop_front() {
            return Ok(Ok(token));
        }
        if reasoning && self.reasoned >= self.reasoning_budget {
            return Ok(Ok(self.close_reasoning("\n")));
        }
        let mask = match self.grammar.as_mut().filter(|_| !reasoning).map(Grammar::mask).transpose() {
            Ok(mask) => mask,
            Err(cause) => return Ok(Err(cause)),
        };
        let call = self.dialect.call_token.filter(|_| self.may_call_instead);
        let allows = mask.as_ref().map(|mask| {
            move |token: u32| Some(token) == call || ((token as usize) < mask.len() && mask.is_allowed(token))
        });
        let allowed = allows.as_ref().map(|allows| allows as &dyn Fn(u32) -> bool);
        let Some(choice) = self.sampler.choose(model, row, self.tokens.len() as u32, allowed)? else {
            return Ok(Err("it allows no token".into()));
        };
        let token = choice.token;
        if reasoning {
            // An answer that has a required form may be neither skipped nor begun with a blank line of the model's.
            let leaves = self.ends(token) || self.dialect.think.is_some_and(|think| token == think.close);
            return Ok(Ok(if leaves && self.grammar.is_some() { self.close_reasoning("") } else { token }));
        }
        if let Some(count) = self.logprobs.filter(|_| !self.ends(token)) {
            listener.event(self.logprobs_event(choice, &model.shortlist(row), count));
        }
        self.may_call_instead = false;
        if let Some(mut grammar) = self.grammar.take().filter(|_| Some(token) != call && !self.ends(token)) {
            match grammar.advance(token) {
                Ok(applies) => self.grammar = applies.then_some(grammar),
                Err(cause) => return Ok(Err(cause)),
            }
        }
        Ok(Ok(token))
    }

    /// Queues the end of the think block as templates spell it, and returns its first token.
    fn close_reasoning(&mut self, lead: &str) -> u32 {
        let tokenizer = &self.dialect.tokenizer;
        self.queued.extend(tokenizer.encode_plain(lead));
        self.queued.extend(self.dialect.think.map(|think| think.close));
        self.queued.extend(tokenizer.encode_plain("\n\n"));
        self.queued.extend(self.forced.drain(..));
        self.queued.pop_front().expect("only a model with think tokens reasons")
    }

    fn logprobs_event(&self, chosen: Candidate, shortlist: &Shortlist, count: u32) -> Event {
        let describe = |Candidate { token, logit }| Logprob {
            bytes: self.dialect.tokenizer.bytes(token).into(),
            logprob: (logit - shortlist.log_sum_exp).min(0.0),
        };
        Event::Logprobs {
            chosen: describe(chosen),
            best: entries(shortlist).take(count as usize).map(describe).collect(),
        }
    }

    /// Only the think tokens themselves open and close reasoning: the same letters in other tokens are a quotation.
    fn show(&mut self, token: u32, emit: &mut dyn FnMut(Event)) -> Option<Finish> {
        let Dialect { tokenizer, think, call_token, .. } = self.dialect;
        let reasoning = self.output.is_reasoning();
        if self.ends(token) {
            return (!self.ignore_end).then(|| self.output.finish(false, emit));
        }
        match think.filter(|_| !self.raw) {
            Some(think) if token == think.open && self.generated == 1 => self.output.begin_reasoning(),
            Some(think) if token == think.close && reasoning => self.output.end_reasoning(emit),
            _ if tokenizer.kind(token) == TokenKind::Control
                && Some(token) != *call_token
                && !self.output.is_calling() => {}
            _ => {
                let finish = self.output.push(tokenizer.bytes(token), emit);
                if reasoning && !self.output.is_reasoning() {
                    // A call began inside the think block, and it is the answer.
                    self.grammar = None;
                    self.queued.clear();
                }
                return finish;
            }
        }
        None
    }
}
