// The settings dialog and the API key, which the browser keeps.

import { byId } from "./dom.js";

const fields = [...byId("settings").querySelectorAll("[name]")];

// Other programs that have had this port share its storage.
const storageKey = (field) => `strata.${field.name || field.id}`;

function applyTheme() {
  document.documentElement.dataset.theme = fields.find((field) => field.name === "theme").value;
}

function restore() {
  for (const field of [...fields, byId("key")]) field.value = localStorage.getItem(storageKey(field)) ?? "";
  applyTheme();
}

function keep({ target }) {
  applyTheme();
  localStorage.setItem(storageKey(target), target.value);
}

// The system prompt, and the request's fields that are set.
export function settings() {
  const filled = fields.filter((field) => field.value.trim() && field.name !== "theme");
  return Object.fromEntries(filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}

export function startSettings() {
  byId("open-settings").addEventListener("click", () => byId("settings").showModal());
  byId("settings").addEventListener("input", keep);
  byId("key").addEventListener("change", keep);
  addEventListener("storage", restore);
  try {
    restore();
  } catch {
    // The browser blocks storage, which store.js reports.
  }
}
