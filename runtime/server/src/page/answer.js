// Streams one answer into its message, and has the server render its Markdown as it grows.

import { count, sleep } from "./dom.js";
import { chat, markdown } from "./server.js";
import { settings } from "./settings.js";

// Each rendering sends the whole text, so a long answer is rendered less often and the traffic stays level.
const pauseFor = ({ content, reasoning }) => 40 + (content.length + reasoning.length) / 200;
const SAVE_INTERVAL = 1000;

export const isRendered = ({ content, rendered }) => rendered?.length === content.length;

// The HTML is stored with the message, which can then be read while the server is down. Without it the text shows plain.
export async function render(message) {
  const { content } = message;
  if (!content || isRendered(message)) return;
  message.rendered = await markdown(content).then((html) => ({ html, length: content.length }), () => null);
}

function parts({ content: text, images = [] }) {
  const shown = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return shown.length ? [...shown, { type: "text", text }] : text;
}

function request(earlier) {
  const { system, ...sampling } = settings();
  const said = earlier.filter((message) => message.content || message.images?.length);
  const messages = said.map((one) => ({ role: one.role, content: parts(one), reasoning_content: one.reasoning }));
  return { ...sampling, messages: system ? [{ role: "system", content: system }, ...messages] : messages };
}

function describe({ completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details }, seconds) {
  const speed = tokens > 1 && seconds > 0.2 ? ` at ${((tokens - 1) / seconds).toFixed(1)} a second` : "";
  return `${count(tokens)} tokens${speed} · ${count(prompt)} in the prompt, ${count(details.cached_tokens)} cached`;
}

export class Answer {
  #controller = new AbortController();

  constructor(conversation, message) {
    this.conversation = conversation;
    this.message = Object.assign(message, { reasoning: "" });
  }

  stop() {
    this.#controller.abort();
  }

  // Never fails: a failure becomes the message's `error`.
  async run(onProgress) {
    const { conversation, message } = this;
    let ended = false;
    const receiving = this.#receive().then(() => (ended = true));
    for (let saved = 0; !ended; await Promise.race([receiving, sleep(pauseFor(message))])) {
      await render(message);
      onProgress();
      if (Date.now() - saved < SAVE_INTERVAL) continue;
      conversation.save(message);
      saved = Date.now();
    }
    await render(message);
    conversation.save(message);
  }

  async #receive() {
    const { message } = this;
    const { signal } = this.#controller;
    let [began, ending] = [null, ""];
    try {
      for await (const { choices: [choice], usage } of chat(request(this.conversation.branch), signal)) {
        message.reasoning += choice?.delta.reasoning_content ?? "";
        message.content += choice?.delta.content ?? "";
        if (message.reasoning || message.content) began ??= performance.now();
        if (choice?.finish_reason === "length") ending = " · cut off at the limit";
        if (choice?.stop_reason === "repetition") ending = " · stopped for repeating itself";
        if (usage) message.note = describe(usage, began ? (performance.now() - began) / 1000 : 0) + ending;
      }
    } catch (error) {
      if (signal.aborted) message.note = "Stopped";
      else message.error = error.message;
    }
  }
}
