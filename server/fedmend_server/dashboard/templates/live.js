// Polls the page and patches <main> in place, so focus, typed text, selections and scrolling stay.
const POLL_INTERVAL_MS = 5000;
const staleNotice = document.getElementById("stale");
let updatedAt = new Date();
let timer;
let isPolling = false;

// Two nodes with the same key are versions of one thing. A card is identified by its table's id.
function getNodeKey(node) {
  return `${node.nodeName} ${node.id || node.querySelector?.("[id]")?.id || ""}`;
}

function patchAttributes(current, next) {
  for (const name of current.getAttributeNames()) {
    if (!next.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
}

// A node that is kept is never moved, because a move would drop its focus and scroll position.
function patchNode(current, next) {
  if (current.isEqualNode(next)) return;
  if (current.nodeType !== Node.ELEMENT_NODE) {
    current.nodeValue = next.nodeValue;
    return;
  }
  patchAttributes(current, next);
  const remaining = [...current.childNodes];
  for (const child of [...next.childNodes]) {
    const key = getNodeKey(child);
    const isText = child.nodeType !== Node.ELEMENT_NODE; // Text must not skip elements to match.
    const index = remaining.slice(0, isText ? 1 : undefined).findIndex((node) => getNodeKey(node) === key);
    if (index < 0) {
      current.insertBefore(child, remaining[0] ?? null);
    } else {
      remaining.splice(0, index).forEach((node) => node.remove());
      patchNode(remaining.shift(), child);
    }
  }
  remaining.forEach((node) => node.remove());
}

async function refreshPage() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(4 * POLL_INTERVAL_MS) });
  if (response.status >= 500) throw new Error(response.statusText);
  if (!response.ok) return location.reload(); // The error page says why, such as a revocation.
  const nextDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  patchNode(document.querySelector("main"), nextDocument.querySelector("main"));
  updatedAt = new Date();
}

async function pollServer() {
  if (isPolling || document.hidden) return;
  clearTimeout(timer);
  isPolling = true;
  staleNotice.hidden = await refreshPage().then(() => true, () => false);
  staleNotice.querySelector("time").textContent = updatedAt.toLocaleString();
  isPolling = false;
  timer = setTimeout(pollServer, POLL_INTERVAL_MS);
}

document.addEventListener("visibilitychange", pollServer);
timer = setTimeout(pollServer, POLL_INTERVAL_MS);
