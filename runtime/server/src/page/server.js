// Calls to the server. What they throw says, in words for the reader, what went wrong.

import { byId } from "./dom.js";

const RENDER_TIMEOUT = 10_000;

// The key that the server refused in its latest answer, or null.
let refusedKey = null;
let isTypingKey = false;
// The calls that found the server away or locked.
export let missedCalls = 0;

const key = () => byId("key").value.trim();

// A key that is still being typed is not tried yet.
export const needsAnotherKey = () => refusedKey === key() || isTypingKey;
for (const type of ["input", "change", "blur"]) {
  byId("key").addEventListener(type, () => (isTypingKey = type === "input"));
}

function noteAccess(offered, refused) {
  if (refused) missedCalls += 1;
  refusedKey = refused ? offered : null;
  byId("key-field").hidden = !refused;
  byId("key-problem").textContent = offered ? "That API key is wrong." : "This server needs its API key.";
  byId("key-problem").classList.toggle("error", offered !== "");
}

async function call(path, body, signal) {
  const offered = key();
  const headers = { "content-type": "application/json" };
  // A header is bytes, and the server reads them as UTF-8.
  if (offered) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(offered))}`;
  const request = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => {
    missedCalls += 1;
    throw new Error(`The server at ${location.host} does not answer. Is strata-run running?`);
  });
  const { ok, status, statusText } = response;
  if (ok || status === 401) noteAccess(offered, !ok);
  if (ok) return response;
  if (status === 401) throw Object.assign(new Error(byId("key-problem").textContent), { status });
  // A proxy in front of the server refuses in its own format.
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${status} ${statusText}.`);
}

export const status = async () => (await call("status")).json();

export async function markdown(text) {
  const response = await call("markdown", { text }, AbortSignal.timeout(RENDER_TIMEOUT));
  return (await response.json()).html;
}

// The chunks of a chat completion.
export async function* chat(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server was lost.");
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
