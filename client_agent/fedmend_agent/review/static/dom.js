// DOM helpers. They insert strings as text nodes, never as HTML.

const SCROLL_TOLERANCE_PIXELS = 6;
/** The part of its height that a scroller moves by, so that a line stays visible for context. */
const PAGE_FRACTION = 0.8;

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Sets the text of the element `id`, and hides the element if `text` is empty. */
export function setTextOrHide(id, text) {
  getElement(id).textContent = text;
  getElement(id).hidden = !text;
}

/** Returns a handler that runs `action` once, so that a double click or a later Enter cannot answer the next case. */
export const createClickHandler = (action) => (event) => {
  event.currentTarget.blur();
  if (event.detail < 2) action();
};

/** Returns a function that runs `render` only if its argument differs from the last one's, which preserves focus and selection. */
export function skipIfUnchanged(render) {
  let previousJson;
  return (value) => {
    const json = JSON.stringify(value);
    if (json !== previousJson) render(value);
    previousJson = json;
  };
}

/** Shows the cue of a ".scroll-frame" element while its scroller has content below the visible area. */
export function attachScrollCue(frame) {
  const [scroller, cue] = frame.children;
  // The frame's height is the scroller's once the cue is hidden.
  const updateCue = () => (cue.hidden = scroller.scrollTop + frame.clientHeight >= scroller.scrollHeight - SCROLL_TOLERANCE_PIXELS);
  scroller.addEventListener("scroll", updateCue);
  new ResizeObserver(updateCue).observe(scroller);
  new MutationObserver(updateCue).observe(scroller, { childList: true });
  cue.onpointerdown = (event) => event.preventDefault(); // Keeps the focus where it is.
  cue.onclick = () => scrollByPages(scroller, 1);
}

export const scrollByPages = (scroller, pageCount) => scroller.scrollBy(0, pageCount * PAGE_FRACTION * scroller.clientHeight);

/**
 * Shows `message` in a modal dialog, which blocks every answer until it is closed. Enter only
 * dismisses it. With `confirmText`, a second button calls `onConfirm`.
 */
export function showDialog(message, dismissText, confirmText = "", onConfirm) {
  const dialog = getElement("dialog");
  getElement("dialog-message").textContent = message;
  getElement("dismiss").textContent = dismissText;
  setTextOrHide("confirm", confirmText);
  getElement("dismiss").onclick = createClickHandler(() => dialog.close());
  getElement("confirm").onclick = createClickHandler(() => {
    dialog.close();
    onConfirm();
  });
  dialog.showModal();
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
