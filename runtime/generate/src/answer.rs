//! One answer, token by token: what may come next, and when it is over.

use crate::constraint::Constraint;
use crate::grammar::Grammar;
use crate::output::Output;
use crate::output::tags::CALL_END;
use crate::repetition::LoopGuard;
use crate::request::Opening;
use crate::sampling::{Candidate, entries, non_finite};
use crate::{ChatFormat, Event, Fault, Finish, Listener, Logprob, Model, Request, Sampler};
use std::collections::VecDeque;
use std::sync::Arc;
use strata_plan::TokenKind;
use strata_plan::abi::TopK;

/// The tokens that close a think block, at most.
const CLOSING_TOKENS: u32 = 4;

pub(crate) struct Answer {
    chat_format: Arc<ChatFormat>,
    /// The prompt, then the answer so far.
    pub tokens: Vec<u32>,
    pub sampler: Sampler,
    pub output: Output,
    pub generated: u32,
    pub reasoned: u32,
    limit: u32,
    /// The limit is the end of the context, and not the request's own.
    fills_context: bool,
    min_tokens: u32,
    reasoning_budget: u32,
    loop_guard: Option<LoopGuard>,
    logprobs: Option<u32>,
    ignore_end: bool,
    stop_tokens: Vec<u32>,
    shows_control: bool,
    raw: bool,
    /// Tokens that come next, whatever the model thinks.
    queued: VecDeque<u32>,
    constraint: Constraint,
    /// A call may take the place of the answer that a schema describes, which has not begun.
    may_call_instead: bool,
}

impl Answer {
    pub fn new(chat_format: Arc<ChatFormat>, mut request: Request, context: u32) -> Self {
        let room = context - request.prompt.len() as u32;
        let limit = request.max_tokens.unwrap_or(room).min(room);
        let thinks = request.opening == Opening::Reasoning;
        let reserves = request.answer_reserve && !request.ignore_end && limit >= 4 * CLOSING_TOKENS;
        let before_reserve = if reserves { limit - limit / 4 - CLOSING_TOKENS } else { u32::MAX };
        Self {
            chat_format,
            tokens: request.prompt,
            sampler: Sampler::new(request.sampling),
            generated: 0,
            reasoned: 0,
            limit,
            fills_context: request.max_tokens.is_none_or(|asked| asked > room),
            min_tokens: request.min_tokens,
            reasoning_budget: request.reasoning_budget.unwrap_or(u32::MAX).min(before_reserve),
            loop_guard: (request.loop_guard && !request.ignore_end).then(LoopGuard::new),
            logprobs: request.logprobs,
            ignore_end: request.ignore_end,
            stop_tokens: request.stop_tokens,
            shows_control: request.shows_control,
            raw: request.opening == Opening::Raw,
            queued: if thinks { VecDeque::new() } else { std::mem::take(&mut request.constraint.forced).into() },
            may_call_instead: !request.constraint.demanded && !request.tools.is_empty(),
            constraint: request.constraint,
            output: Output::new(thinks, request.tools, request.rules, request.stop, request.shows_stop),
        }
    }

    /// How many more tokens there may be.
    pub fn room(&self) -> u32 {
        self.limit - self.generated
    }

    /// Adds the token that follows from a row of the last decode step, and says if that ends the answer.
    pub fn advance(
        &mut self,
        model: &mut dyn Model,
        row: u32,
        listener: &mut dyn Listener,
    ) -> Result<Option<Finish>, Fault> {
        if !model.top_k(row).log_sum_exp.is_finite() {
            return Ok(Some(Finish::NonFinite(non_finite(self.tokens.len() as u32))));
        }
        let token = match self.next_token(model, row, listener)? {
            Ok(token) => token,
            Err(cause) => return Ok(Some(Finish::Failed(format!("the schema could not be followed: {cause}")))),
        };
        self.tokens.push(token);
        self.generated += 1;
        self.reasoned += u32::from(self.output.is_reasoning());
        let emit = &mut |event| listener.event(event);
        if let Some(finish) = self.show(token, emit) {
            return Ok(Some(finish));
        }
        self.constraint.follow(&mut self.output);
        Ok(self.reason_to_cut().map(|reason| self.output.finish(Some(reason), emit)))
    }

    fn reason_to_cut(&mut self) -> Option<Finish> {
        if self.room() == 0 {
            return Some(if self.fills_context { Finish::ContextFull } else { Finish::Length });
        }
        let answer = &self.tokens[self.tokens.len() - self.generated as usize..];
        let period = self.loop_guard.as_mut()?.check(answer, self.output.is_calling());
        period.filter(|_| self.generated >= self.min_tokens).map(|period| Finish::Repetition { period })
    }

    fn ends(&self, token: u32) -> bool {
        self.chat_format.tokenizer.ends().contains(&token)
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
        let mask = match self.constraint.active.as_mut().filter(|_| !reasoning).map(Grammar::mask).transpose() {
            Ok(mask) => mask,
            Err(cause) => return Ok(Err(cause)),
        };
        let ChatFormat { tokenizer, call_token, .. } = &*self.chat_format;
        let call = call_token.filter(|_| self.may_call_instead);
        let is_end = |token| tokenizer.ends().contains(&token) || self.stop_tokens.contains(&token);
        let allowed: Option<&dyn Fn(u32) -> bool> = match &mask {
            Some(mask) => {
                Some(&|token| Some(token) == call || ((token as usize) < mask.len() && mask.is_allowed(token)))
            }
            None if self.generated < self.min_tokens => Some(&|token| !is_end(token)),
            None => None,
        };
        let Some(choice) = self.sampler.choose(model, row, self.tokens.len() as u32, allowed)? else {
            return Ok(Err("it allows no token".into()));
        };
        let token = choice.token;
        if reasoning {
            let leaves = self.ends(token) || self.chat_format.think.is_some_and(|think| token == think.close);
            return Ok(Ok(if leaves && self.constraint.shapes_the_start() { self.close_reasoning("") } else { token }));
        }
        // After a demanded call, anything but another ends the answer.
        let goes_on = Some(token) == *call_token || tokenizer.bytes(token).trim_ascii().is_empty();
        if self.constraint.demanded && mask.is_none() && !self.output.is_calling() && !goes_on {
            return Ok(Ok(tokenizer.ends()[0]));
        }
        if let Some(count) = self.logprobs.filter(|_| !self.ends(token)) {
            listener.event(self.logprobs_event(choice, &model.top_k(row), count));
        }
        self.may_call_instead = false;
        if let Some(mut grammar) = self.constraint.active.take().filter(|_| Some(token) != call && !self.ends(token)) {
            match grammar.advance(token) {
                Ok(applies) => self.constraint.active = applies.then_some(grammar),
                Err(cause) => return Ok(Err(cause)),
            }
        }
        Ok(Ok(token))
    }

    /// Queues the end of the think block as templates spell it, and returns its first token.
    fn close_reasoning(&mut self, lead: &str) -> u32 {
        let tokenizer = &self.chat_format.tokenizer;
        self.queued.extend(tokenizer.encode_plain(lead));
        self.queued.extend(self.chat_format.think.map(|think| think.close));
        self.queued.extend(tokenizer.encode_plain("\n\n"));
        self.queued.extend(self.constraint.forced.drain(..));
        self.queued.pop_front().expect("only a model with think tokens reasons")
    }

    fn logprobs_event(&self, chosen: Candidate, top_k: &TopK, count: u32) -> Event {
        let describe = |Candidate { token, logit }| Logprob {
            bytes: self.chat_format.tokenizer.bytes(token).into(),
            logprob: (logit - top_k.log_sum_exp).min(0.0),
        };
        Event::Logprobs { chosen: describe(chosen), best: entries(top_k).take(count as usize).map(describe).collect() }
    }

    /// Only the think tokens themselves open and close reasoning: the same letters in other tokens are a quotation.
    fn show(&mut self, token: u32, emit: &mut dyn FnMut(Event)) -> Option<Finish> {
        let ChatFormat { tokenizer, think, call_token, .. } = &*self.chat_format;
        let reasoning = self.output.is_reasoning();
        if self.stop_tokens.contains(&token) || (self.ends(token) && !self.ignore_end) {
            return Some(self.output.finish(None, emit));
        }
        let bytes = tokenizer.bytes(token);
        let is_control = self.ends(token) || tokenizer.kind(token) == TokenKind::Control;
        let spelling = std::str::from_utf8(bytes).ok().filter(|_| is_control);
        if let Some(stop) = spelling.and_then(|spelling| self.output.stop_naming(spelling)) {
            return Some(match self.output.finish(None, emit) {
                Finish::End => Finish::Stop(stop),
                finish => finish,
            });
        }
        let is_markup = Some(token) == *call_token || (self.output.is_calling() && !self.ends(token));
        let closes_call = bytes == CALL_END.as_bytes() && !self.output.tools().is_empty();
        match think.filter(|_| !self.raw) {
            Some(think) if token == think.open && self.generated == 1 && self.constraint.active.is_none() => {
                self.output.begin_reasoning()
            }
            Some(think) if token == think.close && reasoning => self.output.end_reasoning(emit),
            _ if is_control && !is_markup && !closes_call && !self.shows_control => {
                return self.output.push_hidden(spelling.unwrap_or_default(), emit);
            }
            _ => {
                let finish = self.output.push(bytes, emit);
                if reasoning && !self.output.is_reasoning() {
                    // A call began inside the think block, and it is the answer.
                    self.constraint.active = None;
                    self.queued.clear();
                    self.may_call_instead = false;
                }
                return finish;
            }
        }
        None
    }
}
