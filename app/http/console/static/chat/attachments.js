// The images of the message that is being written. They are attached, pasted or dropped.

import { announce, byId, html, onAction } from "../dom.js";

const MAX_MIB = 32;
const [tray, chooser, chat, notice] = ["attachments", "image-files", "chat", "not-attached"].map(byId);
let images = []; // data URLs

export const attached = () => images;

export const thumbnail = (url) => html("img", { class: "thumbnail", src: url, alt: "Attached image" });

export function setAttached(urls) {
  images = urls;
  const remover = (url, index) =>
    html("button", { type: "button", "data-action": "remove", "data-index": index, title: "Remove" }, thumbnail(url));
  tray.replaceChildren(...images.map(remover));
  tray.hidden = images.length === 0;
  notice.hidden = true;
}

function read(file) {
  const { promise, resolve, reject } = Promise.withResolvers();
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
  if (file.type.startsWith("image/") && file.size <= MAX_MIB * 2 ** 20) reader.readAsDataURL(file);
  else reject();
  return promise;
}

async function attach(files) {
  const results = await Promise.allSettled(files.map(read));
  setAttached([...images, ...results.flatMap(({ value }) => value ?? [])]);
  const refused = files.filter((_, index) => !results[index].value).map(({ name }) => name);
  notice.textContent = `Only images of up to ${MAX_MIB} MiB can be attached, and not ${refused.join(", ")}.`;
  notice.hidden = refused.length === 0;
  announce(notice.hidden ? `Images attached: ${images.length}.` : notice.textContent);
}

onAction(tray, {
  remove: ({ index }) => {
    setAttached(images.toSpliced(Number(index), 1));
    byId("prompt").focus();
  },
});
byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach([...chooser.files]);
  chooser.value = "";
});
byId("prompt").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (files.length === 0 || types.includes("text/plain")) return; // a spreadsheet copies a picture of its text
  event.preventDefault();
  attach([...files]);
});
chat.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
chat.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
