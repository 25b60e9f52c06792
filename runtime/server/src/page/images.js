// The images that go with the next message: pasted, dropped or chosen. Each is a data: URL.

import { button, byId, element } from "./dom.js";

// As the server's limit.
const MOST_MEBIBYTES = 32;

let attached = [];
let isAccepted = false;

export const thumbnail = (src) => Object.assign(element("img", "thumbnail"), { src, alt: "Attached image" });

export function acceptImages(accepted) {
  isAccepted = accepted;
  byId("attach").hidden = !accepted;
}

export function takeImages() {
  const taken = attached;
  show([]);
  return taken;
}

export const hasImages = () => attached.length > 0;

function show(images, problem = "") {
  attached = images;
  const remove = (at) => button("×", () => show(attached.toSpliced(at, 1)), { ariaLabel: "Remove image" });
  byId("attached").replaceChildren(...images.map((src, at) => element("li", "", thumbnail(src), remove(at))));
  Object.assign(byId("image-problem"), { hidden: !problem, textContent: problem });
}

function dataUrl(file) {
  if (!isAccepted) throw new Error("This plan has no image encoder. Build it with --vision.");
  if (!/^image\/(png|jpeg|webp|gif)$/.test(file.type)) throw new Error(`${file.name} is no PNG, JPEG, WebP or GIF.`);
  if (file.size > MOST_MEBIBYTES * 2 ** 20) throw new Error(`${file.name} has more than ${MOST_MEBIBYTES} MiB.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  const results = await Promise.allSettled([...files].map(async (file) => dataUrl(file)));
  const problems = results.flatMap(({ reason }) => reason?.message ?? []);
  show([...attached, ...results.flatMap(({ value }) => value ?? [])], [...new Set(problems)].join(" "));
}

// A copied range of a document comes as text and as a picture of it, and the text is what is meant.
byId("message").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => attach(target.files).then(() => (target.value = "")));
