// Everything from the server goes into the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const turns = byId("turns");
let messages = [];
let running = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

async function call(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (byId("key").value) headers.authorization = `Bearer ${byId("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key-field").hidden = false;
  if (!response.ok) throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Follows new text, unless the reader has scrolled away from it.
function keepingInView(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

async function ask(text) {
  const history = messages;
  const [thought, said] = [new Text(), new Text()];
  const reasoning = element("details", "", element("summary", "", "Reasoning"), element("div", "", thought));
  const footer = element("footer", "", "Reading…");
  Object.assign(reasoning, { hidden: true, open: true });
  turns.append(element("article", "user", text));
  turns.append(element("article", "assistant", reasoning, element("div", "answer", said), footer));
  turns.scrollTop = turns.scrollHeight;
  history.push({ role: "user", content: text });

  running = new AbortController();
  byId("send").textContent = "Stop";
  const request = { messages: history, stream: true, stream_options: { include_usage: true } };
  if (!byId("think").checked) request.enable_thinking = false;
  let ending = "";
  const show = ({ choices: [choice], usage }) => {
    const { reasoning_content: thinking = "", content = "" } = choice?.delta ?? {};
    if (thinking) reasoning.hidden = false;
    if (content && !said.length) reasoning.open = false;
    if (thinking || content) footer.textContent = "";
    thought.appendData(thinking);
    said.appendData(content);
    if (choice?.finish_reason === "length") ending = " · cut off at the limit";
    if (usage) {
      const prompt = `${count(usage.prompt_tokens)} in the prompt, ${count(usage.prompt_tokens_details.cached_tokens)} cached`;
      footer.textContent = `${count(usage.completion_tokens)} tokens · ${prompt}${ending}`;
    }
  };
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal: running.signal });
    for await (const chunk of chunks(response)) keepingInView(() => show(chunk));
  } catch (error) {
    const stopped = error.name === "AbortError";
    footer.textContent = stopped ? "Stopped" : error.message;
    footer.classList.toggle("error", !stopped);
  }
  if (said.length) history.push({ role: "assistant", content: said.data, reasoning_content: thought.data });
  else history.pop();
  running = null;
  byId("send").textContent = "Send";
}

const count = (number) => number.toLocaleString("en");

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

function figure(name, text, share = null) {
  const value = element("dd", "", text);
  if (share !== null) {
    const filled = element("div", "");
    filled.style.width = `${100 * Math.min(share, 1)}%`;
    value.append(element("div", "bar", filled));
  }
  return element("div", "", element("dt", "", name), value);
}

function figures({ running, waiting, tokens_per_second: speed, position, context, expert_hit_rate: hits, memory }) {
  return [
    figure("Engine", running ? `Busy, ${waiting} waiting` : "Idle"),
    figure("Speed", speed ? `${speed.toFixed(1)} tokens/s` : "No answer yet"),
    figure("Context", `${count(position)} of ${count(context)} tokens`, position / context),
    figure("Expert hit rate", hits === null ? "Nothing is offloaded" : `${(100 * hits).toFixed(1)}%`, hits),
    ...memory.map(({ place, planned_bytes: planned, used_bytes: used }) =>
      used === null
        ? figure(`Memory, ${place}`, `${size(planned)} planned`)
        : figure(`Memory, ${place}`, `${size(used)} of ${size(planned)} planned`, used / planned),
    ),
  ];
}

// After a refused key it waits for another, so as not to fill the server's log.
async function poll() {
  try {
    const status = await (await call("status")).json();
    byId("model").textContent = status.model;
    byId("figures").replaceChildren(...figures(status));
  } catch (error) {
    byId("figures").replaceChildren(figure("Engine", error.status === 401 ? "Needs the API key" : "Unreachable"));
    if (error.status === 401) return byId("key").addEventListener("change", poll, { once: true });
  }
  setTimeout(poll, 500);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = byId("message").value.trim();
  if (running) running.abort();
  else if (text) {
    byId("message").value = "";
    ask(text);
  }
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});

byId("new").addEventListener("click", () => {
  running?.abort();
  messages = [];
  turns.replaceChildren();
  byId("message").focus();
});

poll();
