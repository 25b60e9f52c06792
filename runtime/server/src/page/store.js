// Conversations in the browser's IndexedDB. Each message is a record of its own, so that two tabs never overwrite each
// other's. If the browser refuses, the page says so and goes on from memory.

import { byId } from "./dom.js";

const otherTabs = new BroadcastChannel("strata");

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("strata", 1);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("conversations", { keyPath: "id" });
    opening.result.createObjectStore("messages", { keyPath: ["conversation", "id"] });
  };
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

// Gives the result of the request that `work` returns, or nothing after a failure.
async function transact(mode, work) {
  try {
    const transaction = (await database).transaction(["conversations", "messages"], mode);
    const request = work(transaction.objectStore("conversations"), transaction.objectStore("messages"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request.result;
  } catch (error) {
    const textContent = `This browser cannot keep conversations: ${error.message || error.name}`;
    Object.assign(byId("storage-problem"), { hidden: false, textContent });
  }
}

async function change(id, work) {
  await transact("readwrite", work);
  otherTabs.postMessage(id);
}

// An array sorts after every string.
const messagesOf = (id) => IDBKeyRange.bound([id], [id, []]);

export const loadHeaders = async () => (await transact("readonly", (headers) => headers.getAll())) ?? [];
export const loadMessages = async (id) => (await transact("readonly", (_, all) => all.getAll(messagesOf(id)))) ?? [];
export const saveHeader = (header) => change(header.id, (headers) => headers.put(header));
export const saveMessage = (message) => change(message.conversation, (_, all) => all.put(message));

export function remove(id) {
  return change(id, (headers, all) => {
    all.delete(messagesOf(id));
    return headers.delete(id);
  });
}

export function onChangeElsewhere(listener) {
  otherTabs.addEventListener("message", ({ data: id }) => listener(id));
}
