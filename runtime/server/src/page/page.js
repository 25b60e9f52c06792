// Ties the page together: which conversation is open, and what its buttons do.

import { Answer, isRendered, render } from "./answer.js";
import { Conversation } from "./conversation.js";
import { button, byId, element, sendOnEnter } from "./dom.js";
import { hasImages, takeImages } from "./images.js";
import { startSettings } from "./settings.js";
import { watchStatus } from "./status.js";
import * as store from "./store.js";
import { AssistantTurn, userTurn } from "./turn.js";

const turns = byId("turns");
const conversations = new Map();
let open = new Conversation();
// The answers on the screen, by their message.
let answerTurns = new Map();

// Follows new text, unless the reader has scrolled away from it. A notice or a keyboard may have just taken some height.
let knownHeight = 0;
function keepingInView(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - Math.max(turns.clientHeight, knownHeight) < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function showList() {
  const latestFirst = [...conversations.values()].sort((a, b) => b.header.updated - a.header.updated);
  const items = latestFirst.map((conversation) => {
    const { id, title } = conversation.header;
    const ariaCurrent = conversation === open ? "page" : null;
    const link = Object.assign(element("a", "", title), { href: `#${id}`, title, ariaCurrent });
    return element("li", "", link, button("×", () => remove(conversation), { ariaLabel: "Delete", title: "Delete" }));
  });
  byId("conversations").replaceChildren(...items);
  byId("title").textContent = open.header.title || "Strata";
}

// Turns whose message is in `kept` are not drawn afresh, so that they keep their selection and open reasoning.
function showTurns(kept = new Map()) {
  const { answer, replies } = open;
  answerTurns = new Map();
  const articles = open.branch.map((message) => {
    const actions = { busy: answer !== null, versions: replies.get(message.parent), choose, edit, retry };
    if (message.role === "user") return userTurn(message, actions);
    const turn = kept.get(message) ?? new AssistantTurn(message);
    turn.show(actions, message === answer?.message);
    answerTurns.set(message, turn);
    return turn.article;
  });
  const wanted = new Set(articles);
  for (const article of [...turns.children]) if (!wanted.has(article)) article.remove();
  articles.forEach((article, at) => article.isConnected || turns.insertBefore(article, turns.children[at] ?? null));
  byId("send").textContent = answer ? "Stop" : "Send";
}

// An answer that ended while the server was away has only its plain text so far.
async function renderMissing() {
  const conversation = open;
  for (const [message, turn] of answerTurns) {
    if (!message.content || isRendered(message) || message === conversation.answer?.message) continue;
    await render(message);
    keepingInView(() => turn.update());
    // An unfinished one may be another tab's, which has more of it by now.
    if (message.note || message.error) conversation.save(message);
  }
}

async function answerTo(parent, reusedId) {
  const conversation = open;
  const message = conversation.add(parent, "assistant", "", { id: reusedId });
  conversation.answer = new Answer(conversation, message);
  conversations.set(conversation.header.id, conversation);
  history.replaceState(null, "", `#${conversation.header.id}`);
  showList();
  showTurns(answerTurns);
  turns.scrollTop = turns.scrollHeight;
  await conversation.answer.run(() => keepingInView(() => answerTurns.get(message)?.update()));
  conversation.answer = null;
  if (conversation === open) keepingInView(() => showTurns(answerTurns));
}

function edit(message, text) {
  answerTo(open.add(message.parent, "user", text, { images: message.images }).id);
}

function retry(message) {
  const holdsNothing = !message.content && !message.reasoning && !open.replies.has(message.id);
  answerTo(message.parent, holdsNothing ? message.id : undefined);
}

function choose(message) {
  open.choose(message);
  showTurns(answerTurns);
  renderMissing();
}

function send() {
  const text = byId("message").value;
  if (open.answer || !(text.trim() || hasImages())) return;
  byId("message").value = "";
  answerTo(open.add(open.header.last, "user", text, { images: takeImages() }).id);
}

function remove(conversation) {
  if (!confirm(`Delete “${conversation.header.title}”?`)) return;
  conversations.delete(conversation.header.id);
  conversation.remove();
  if (conversation === open) navigate("");
  else showList();
}

function navigate(id) {
  history.pushState(null, "", `#${id}`);
  openFromAddress();
}

// The address names the open conversation, so that reloading, Back and bookmarks work.
async function openFromAddress() {
  const { hash } = location;
  const stored = conversations.get(hash.slice(1));
  if (stored) await stored.load();
  if (location.hash !== hash) return;
  open = stored ?? new Conversation();
  showList();
  showTurns();
  turns.scrollTop = turns.scrollHeight;
  renderMissing();
}

async function loadList() {
  const headers = await store.loadHeaders();
  for (const header of headers) {
    const known = conversations.get(header.id);
    if (!known) conversations.set(header.id, new Conversation(header));
    else if (!known.answer) known.header = header;
  }
  return headers;
}

async function followOtherTab(id) {
  const exists = (await loadList()).some((header) => header.id === id);
  if (!exists && !conversations.get(id)?.answer) conversations.delete(id);
  showList();
  if (id !== open.header.id || open.answer || turns.querySelector(".editor")) return;
  if (!exists) return navigate("");
  await open.load();
  keepingInView(showTurns);
}

function showMenu(shown) {
  byId("menu").ariaExpanded = shown;
  byId("sidebar").classList.toggle("shown", shown);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (open.answer) open.answer.stop();
  else send();
});
sendOnEnter(byId("message"), send);
byId("new").addEventListener("click", () => {
  navigate("");
  byId("message").focus();
});
addEventListener("click", ({ target }) => {
  if (target === byId("menu")) showMenu(true);
  else if (target.closest("main, #sidebar a, #sidebar > button")) showMenu(false);
});
new ResizeObserver(() => keepingInView(() => (knownHeight = turns.clientHeight))).observe(turns);
addEventListener("hashchange", openFromAddress);
store.onChangeElsewhere(followOtherTab);

startSettings();
watchStatus(renderMissing);
loadList().then(openFromAddress);
