// A place to drop photos or folders, or to choose them with a button.

import { button, h } from "../dom.js";

// Hidden files, and what systems and cameras leave beside photos.
const CLUTTER = /^\.|^__MACOSX$|\.(db|ini|txt|csv|json|xmp|aae)$/i;

/** `onPhotos` gets `{file, folder}` for each photo. `folder` is null for a loose one. */
export function dropzone(text, onPhotos) {
  const input = h("input", { type: "file", accept: "image/*,.heic,.heif", multiple: true });
  input.hidden = true;
  input.onchange = () => {
    onPhotos([...input.files].map((file) => ({ file, folder: null })));
    input.value = "";
  };
  const choose = button("", "Choose photos", () => input.click());
  const zone = h("div.dropzone", {}, h("span", {}, text), choose, input);
  zone.ondragover = () => zone.classList.add("over");
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = async ({ dataTransfer }) => {
    zone.classList.remove("over");
    const items = [...dataTransfer.items].filter((item) => item.kind === "file");
    const found = items.map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? photosIn(entry) : [{ file: item.getAsFile(), folder: null }];
    });
    onPhotos((await Promise.all(found)).flat());
  };
  return zone;
}

async function photosIn(folder) {
  const reader = folder.createReader();
  const read = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const photos = [];
  for (let entries = await read(); entries.length; entries = await read()) {
    for (const entry of entries.filter(({ name }) => !CLUTTER.test(name))) {
      if (entry.isDirectory) photos.push(await photosIn(entry));
      else photos.push({ file: await new Promise(entry.file.bind(entry)), folder: folder.name });
    }
  }
  return photos.flat();
}
