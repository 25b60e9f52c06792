// One message on the screen. The only markup that enters the page is the server's rendering of an answer.

import { isRendered } from "./answer.js";
import { button, copyButton, element, sendOnEnter } from "./dom.js";
import { thumbnail } from "./images.js";

// `actions` has `busy`, the message's `versions`, and `choose`, `edit` and `retry`.
export function userTurn(message, actions) {
  const edit = () => article.replaceWith(editor(message, article, actions));
  const tools = [copyButton(() => message.content), button("Edit", edit, { disabled: actions.busy })];
  const bubble = element("div", "user", message.content);
  const below = element("div", "tools", ...versions(message, actions), ...tools);
  const article = element("article", "asked", ...(message.images ?? []).map(thumbnail), bubble, below);
  return article;
}

function editor(message, article, actions) {
  const box = Object.assign(element("textarea", ""), { value: message.content, ariaLabel: "Edited text" });
  const cancel = () => form.replaceWith(article);
  const send = () => box.value.trim() && actions.edit(message, box.value);
  const buttons = [button("Cancel", cancel), button("Save and send", send, { className: "primary" })];
  const form = element("article", "editor", box, element("div", "", ...buttons));
  sendOnEnter(box, send);
  box.addEventListener("keydown", ({ key }) => key === "Escape" && cancel());
  queueMicrotask(() => box.focus());
  return form;
}

function versions(message, { versions: all, busy, choose }) {
  if (all.length < 2) return [];
  const at = all.indexOf(message);
  const step = (text, ariaLabel, other) => button(text, () => choose(other), { ariaLabel, disabled: busy || !other });
  const place = element("span", "", `${at + 1} of ${all.length}`);
  return [step("‹", "Earlier version", all[at - 1]), place, step("›", "Later version", all[at + 1])];
}

export class AssistantTurn {
  #thought = new Text();
  #reasoning = element("details", "", element("summary", "", "Reasoning"), element("div", "", this.#thought));
  #answer = element("div", "answer");
  #footer = element("footer", "");
  #tools = element("div", "tools");
  // The source of each block in `#answer`.
  #blocks = [];
  #isLive = false;
  #isThinking = false;

  constructor(message) {
    this.message = message;
    this.article = element("article", "assistant", this.#reasoning, this.#answer, this.#footer, this.#tools);
  }

  show(actions, isLive) {
    const { message } = this;
    this.#isLive = isLive;
    this.update();
    if (isLive) return;
    this.#footer.textContent = message.error ?? message.note ?? "Unfinished";
    this.#footer.classList.toggle("error", Boolean(message.error));
    const again = { disabled: actions.busy, className: message.error ? "primary" : "" };
    const retry = button(message.error ? "Send again" : "Retry", () => actions.retry(message), again);
    const copy = message.content ? [copyButton(() => message.content)] : [];
    this.#tools.replaceChildren(...versions(message, actions), ...copy, retry);
  }

  update() {
    const { content, reasoning = "", rendered } = this.message;
    this.#thought.appendData(reasoning.slice(this.#thought.length));
    this.#reasoning.hidden = !reasoning.trim();
    // Only a change of phase opens or closes the reasoning, so that the reader's own choice lasts.
    const isThinking = this.#isLive && !content;
    if (isThinking !== this.#isThinking) this.#reasoning.open = this.#isThinking = isThinking;
    if (this.#isLive) this.#footer.textContent = content || reasoning ? "" : "Reading…";
    const isUsable = this.#isLive ? rendered !== null : isRendered(this.message);
    this.#showBlocks(isUsable ? parse(rendered?.html ?? "") : [element("p", "plain", content)]);
  }

  // Blocks that are unchanged stay, with the reader's selection and scrolling.
  #showBlocks(blocks) {
    const shown = [...this.#answer.children];
    const sources = blocks.map((block) => block.outerHTML);
    blocks.forEach((block, at) => {
      if (sources[at] === this.#blocks[at]) return;
      const dressed = dress(block);
      if (shown[at]) shown[at].replaceWith(dressed);
      else this.#answer.append(dressed);
    });
    for (const block of shown.slice(blocks.length)) block.remove();
    this.#blocks = sources;
  }
}

const parse = (innerHTML) => [...Object.assign(document.createElement("template"), { innerHTML }).content.children];

// Adds what is the page's own: a bar over each code block, room for wide tables, and links that open apart.
function dress(block) {
  const holder = element("div", "", block);
  for (const link of holder.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const table of holder.querySelectorAll("table")) wrap(table, element("div", "table"));
  for (const pre of holder.querySelectorAll("pre")) {
    const language = element("span", "", pre.firstChild.className.replace("language-", ""));
    // Without its last line break, a pasted command waits for Enter.
    const copy = copyButton(() => pre.textContent.replace(/\n$/, ""), { ariaLabel: "Copy code" });
    wrap(pre, element("div", "code", element("div", "tools", language, copy)));
  }
  return holder.firstChild;
}

function wrap(inner, outer) {
  inner.replaceWith(outer);
  outer.append(inner);
}
