// A conversation is a tree of messages: an edit or a retry adds a version beside the old one, and loses nothing.

import * as store from "./store.js";

const TITLE_LENGTH = 80;

// Ids sort by age.
let latest = 0;
function newId() {
  latest = Math.max(latest + 1, Date.now());
  return `${latest}-${Math.random().toString(36).slice(2, 8)}`;
}

export class Conversation {
  // The answer that is being written, if any.
  answer = null;
  #messages = new Map();
  #removed = false;

  // `last` is the end of the branch that is shown.
  constructor(header = { id: newId(), title: "", updated: 0, last: null }) {
    this.header = header;
  }

  // Messages are replaced only if nothing is being added to them.
  async load() {
    const stored = await store.loadMessages(this.header.id);
    if (!this.answer) for (const message of stored) this.#messages.set(message.id, message);
  }

  get branch() {
    const messages = [];
    for (let at = this.#messages.get(this.header.last); at; at = this.#messages.get(at.parent)) messages.push(at);
    return messages.reverse();
  }

  // The messages that follow each parent, the oldest first.
  get replies() {
    return Map.groupBy(this.#messages.values(), (message) => message.parent);
  }

  // With the id of a message that holds nothing, the new one takes its place.
  add(parent, role, content, { id = newId(), images = [] } = {}) {
    const message = { conversation: this.header.id, id, parent, role, content, images };
    this.#messages.set(id, message);
    const start = [...content.slice(0, 2 * TITLE_LENGTH)].slice(0, TITLE_LENGTH).join("");
    const title = parent ? this.header.title : start || "An image";
    this.save(message);
    this.#setHeader({ title, updated: Date.now(), last: id });
    return message;
  }

  // Shows this version, with the latest replies to it.
  choose(message) {
    const replies = this.replies;
    while (replies.has(message.id)) message = replies.get(message.id).at(-1);
    this.#setHeader({ last: message.id });
  }

  save(message) {
    if (!this.#removed) store.saveMessage(message);
  }

  remove() {
    this.#removed = true;
    this.answer?.stop();
    return store.remove(this.header.id);
  }

  #setHeader(changes) {
    this.header = { ...this.header, ...changes };
    store.saveHeader(this.header);
  }
}
