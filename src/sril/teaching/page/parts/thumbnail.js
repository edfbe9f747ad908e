// Pictures of the server's photos. They are fetched, since an <img> cannot send the token.

import { getBlob } from "../api.js";
import { h } from "../dom.js";

const MOST_KEPT = 600;
const addresses = new Map();

function addressOf(path) {
  if (!addresses.has(path)) {
    const address = getBlob(path).then(URL.createObjectURL);
    addresses.set(path, address);
    address.catch(() => addresses.delete(path));
  }
  if (addresses.size > MOST_KEPT) {
    const [oldest, address] = addresses.entries().next().value;
    addresses.delete(oldest);
    address.then(URL.revokeObjectURL, () => {});
  }
  return addresses.get(path);
}

function picture(address, alt) {
  const frame = h("span.photo");
  function onerror() {
    frame.classList.add("missing");
    frame.title = "No picture to show";
    frame.replaceChildren();
  }
  address.then((src) => frame.append(h("img", { src, alt, onerror, draggable: false })), onerror);
  return frame;
}

/** `key` is null where the model knows of no file. `size` is "small" or "large". */
export function thumbnail(key, size = "small", alt = "") {
  return picture(key ? addressOf(`teach/photos/${key}?size=${size}`) : Promise.reject(), alt);
}

/** A file that the server does not keep. */
export function preview(file) {
  const address = URL.createObjectURL(file);
  const frame = picture(Promise.resolve(address), "");
  for (const name of ["load", "error"]) {
    frame.addEventListener(name, () => URL.revokeObjectURL(address), { capture: true });
  }
  return frame;
}
