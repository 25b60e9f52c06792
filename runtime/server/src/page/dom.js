// Small helpers. Strings that they are given become text nodes, never markup.

export const byId = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en");
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function button(text, onclick, properties = {}) {
  return Object.assign(element("button", "", text), { type: "button", onclick }, properties);
}

export function copyButton(getText, properties) {
  const onclick = async ({ target }) => {
    target.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    await sleep(1500);
    target.textContent = "Copy";
  };
  return button("Copy", onclick, properties);
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Browsers withhold that interface from a plain HTTP page on another machine, as when a phone opens this one.
  const box = Object.assign(element("textarea", "offscreen"), { value: text, readOnly: true });
  document.body.append(box);
  box.select();
  const copied = document.execCommand("copy");
  box.remove();
  return copied;
}

// Enter sends, except where it confirms an input method's text or a touch keyboard has no Shift to go with it.
export function sendOnEnter(box, send) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    send();
  });
}
