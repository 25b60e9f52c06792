// The server's live figures, in the sidebar.

import { byId, count, element, sleep } from "./dom.js";
import { acceptImages } from "./images.js";
import { missedCalls, needsAnotherKey, status } from "./server.js";

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

function figure(name, text, share = null) {
  const made = element("div", "", element("dt", "", name), element("dd", "", text));
  if (share !== null) made.style.setProperty("--share", `${100 * Math.min(share, 1)}%`);
  made.classList.toggle("gauge", share !== null);
  return made;
}

function activity({ running, waiting, loaded }) {
  if (!loaded) return waiting ? "Loading the model" : "Idle, model unloaded";
  return running || waiting ? `${running} running, ${waiting} waiting` : "Idle";
}

function figures(now) {
  const { tokens_per_second: speed, first_token_seconds: first, expert_hit_rate: hits } = now;
  const { position, context, sequences, pool, pool_used: taken, memory } = now;
  return [
    figure("Engine", activity(now)),
    ...(first === null ? [] : [figure("First token", `${first.toFixed(2)} s`)]),
    figure("Speed", speed ? `${speed.toFixed(1)} tokens/s` : "No answer yet"),
    figure("Context", `${count(position)} of ${count(context)} tokens`, position / context),
    ...(sequences > 1 ? [figure("KV pool", `${count(taken)} of ${count(pool)} tokens`, taken / pool)] : []),
    ...(hits === null ? [] : [figure("Expert hit rate", `${(100 * hits).toFixed(1)}%`, hits)]),
    ...memory.map(({ place, planned_bytes: planned, used_bytes: used }) =>
      used === null
        ? figure(`Memory, ${place}`, `${size(planned)} planned`)
        : figure(`Memory, ${place}`, `${size(used)} of ${size(planned)} planned`, used / planned),
    ),
  ];
}

// Calls `onReturn` when the server answers after it did not.
export async function watchStatus(onReturn) {
  for (let missed = 0; ; await sleep(500)) {
    // Offering a refused key again would only fill the server's log.
    if (document.hidden || needsAnotherKey()) continue;
    try {
      const now = await status();
      byId("model").textContent = now.model;
      acceptImages(now.vision);
      byId("figures").replaceChildren(...figures(now));
      if (missed !== missedCalls) onReturn();
      missed = missedCalls;
    } catch (error) {
      byId("figures").replaceChildren(figure("Engine", error.status === 401 ? "Locked" : "Unreachable"));
    }
  }
}
