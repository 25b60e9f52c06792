//! The messages so far, and asking for the next.

use super::printer::Printer;
use crate::cli::Prompting;
use crate::{Error, Result};
use std::sync::Arc;
use strata_generate::{Chat, Effort, Engine, Error as Refusal, Finish, Message, Request, Role};
use strata_image::Image;

pub struct Conversation {
    /// Empty for none.
    pub system: String,
    /// In place of `--reasoning`.
    pub effort: Option<Effort>,
    /// Questions and their answers, in turn.
    messages: Vec<Message>,
    /// The last question, if it got no answer.
    unanswered: Option<Message>,
}

/// What came of a question, short of a fault that ends the process.
pub enum Reply {
    /// Answered, or stopped by Ctrl-C.
    Ended,
    /// The conversation is as it was, and can go on.
    Failed(Error),
    /// The reader of standard output has gone.
    NoReader,
}

pub fn user_message(images: Vec<Arc<Image>>, text: &str) -> Message {
    Message { images: images.into_iter().map(|image| (0, image)).collect(), ..Message::new(Role::User, text) }
}

impl Conversation {
    pub fn new(options: &Prompting) -> Self {
        let system = options.system.clone().unwrap_or_default();
        Self { system, effort: None, messages: Vec::new(), unanswered: None }
    }

    pub fn clear(&mut self) {
        self.messages.clear();
        self.unanswered = None;
    }

    /// Takes the last question out, with its answer.
    pub fn take_back(&mut self) -> Option<Message> {
        self.unanswered.take().or_else(|| self.messages.pop().and(self.messages.pop()))
    }

    /// Prints the answer as it comes. One that is stopped is kept as far as it got.
    pub fn ask(&mut self, engine: &mut Engine, question: Message) -> Result<Reply> {
        self.unanswered = Some(question.clone());
        let request = match self.request(engine, &question) {
            Ok(request) => request,
            Err(refusal) => return Ok(Reply::Failed(refusal.into())),
        };
        let mut printer = Printer::new(request.prompt().len());
        let outcome = engine.run(request, &mut printer)?;
        let Some(answer) = printer.finish(&outcome)? else { return Ok(Reply::NoReader) };
        if let Some(failure) = outcome.failure() {
            return Ok(Reply::Failed(failure));
        }
        if outcome.finish != Finish::Cancelled || !answer.content.is_empty() {
            self.messages.extend([question, answer]);
            self.unanswered = None;
        }
        Ok(Reply::Ended)
    }

    fn request(&self, engine: &Engine, question: &Message) -> Result<Request, Refusal> {
        let chat_format = engine.chat_format();
        let system = (!self.system.is_empty()).then(|| Message::new(Role::System, &self.system));
        let messages = system.iter().chain(&self.messages).chain([question]);
        let request = if chat_format.has_template() || !question.images.is_empty() {
            chat_format.chat(Chat { messages: messages.cloned().collect(), effort: self.effort, ..Chat::default() })?
        } else {
            let gap = |message: &Message| if message.role == Role::System { "\n\n" } else { "" };
            let text: String = messages.flat_map(|message| [&message.content, gap(message)]).collect();
            chat_format.completion(chat_format.tokenizer().encode(&text))?
        };
        request.check(engine.context()).map(|()| request)
    }
}
