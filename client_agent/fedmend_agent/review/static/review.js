// The entry point: the start screen, the event handlers and the periodic refresh.

import { attachScrollCue, createClickHandler, getElement } from "./dom.js";
import { callApi, runAction, runRefresh, storeToken } from "./requests.js";
import { ReviewSession } from "./session.js";
import { showGrants } from "./views.js";

const REFRESH_INTERVAL_MS = 2000;

let session;

async function startSession(position) {
  const newSession = new ReviewSession(position);
  await newSession.start();
  session = newSession;
}

/** Lists the grants. With `autoStart`, resumes the previous session or starts the only open grant. */
async function loadGrants({ autoStart }) {
  const { reader, grants } = await callApi("grants");
  const previous = JSON.parse(sessionStorage.position ?? "null");
  const openGrants = grants.filter((grant) => grant.open);
  await session?.releaseCase();
  session = undefined;
  getElement("dialog").close();
  getElement("reader").value = previous?.reader ?? reader ?? "";
  showGrants(grants);
  getElement("reader").focus();
  if (!autoStart) sessionStorage.position = JSON.stringify({ reader: previous?.reader });
  else if (previous?.grant) await startSession(previous);
  else if (reader && !previous && openGrants.length === 1) await startSession({ grant: openGrants[0].name, reader });
}

async function refreshPeriodically() {
  await (session?.refreshProgress() ?? runRefresh(() => callApi("grants"), ({ grants }) => showGrants(grants)));
  setTimeout(refreshPeriodically, REFRESH_INTERVAL_MS);
}

/** Returns the action of a keyboard event that answers, undoes or skips, if it has one. */
function getKeyAction({ key, ctrlKey, metaKey, altKey, shiftKey }) {
  const createClickAction = (id) => () => getElement(id).click();
  const isSearching = getElement("search").value !== "";
  if (ctrlKey || metaKey || altKey) return key === "z" && !shiftKey && !altKey && !isSearching && createClickAction("undo");
  if (key === "ArrowLeft" && !isSearching) return createClickAction("undo");
  if (!session.position.number) return;
  if (key === "ArrowRight" && !isSearching) return createClickAction("skip");
  return !getElement("answers").disabled && session.picker.getKeyAction(key);
}

addEventListener("keydown", (event) => {
  if (getElement("dialog").open) return event.repeat && event.preventDefault();
  const movesSlider = event.target.type === "range" && /^(Arrow|Page)/.test(event.key);
  if (!session || movesSlider) return;
  const action = getKeyAction(event);
  const viewAction = !action && session.position.number && session.getViewAction(event.key);
  if (action || viewAction) event.preventDefault();
  if (viewAction) viewAction();
  else if (action && !event.repeat) action(); // Auto-repeat of a held key must not answer several cases.
});

const clickActions = {
  "change-selection": () => runAction(() => loadGrants({ autoStart: false })),
  change: () => runAction(() => loadGrants({ autoStart: false })),
  continue: () => runAction(() => session.switchMode(false)),
  decide: () => runAction(() => session.switchMode(true)),
  link: () => {},
  reveal: () => {
    getElement("reveal").hidden = true;
    getElement("sample").hidden = false;
  },
  skip: () => runAction(() => session.skipCase()),
  undo: () => runAction(() => session.undoLastAnswer(), "Not undone"),
};
for (const [id, action] of Object.entries(clickActions)) getElement(id).onclick = createClickHandler(action);
getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  if (event.submitter) runAction(() => startSession({ grant: event.submitter.value, reader: getElement("reader").value.trim() }));
};
document.querySelectorAll(".scroll-frame").forEach(attachScrollCue);
addEventListener("pagehide", () => session?.releaseCase());

// With a fixed port, a restarted server's link differs only in its fragment, so the page does not reload.
onhashchange = () => {
  storeToken();
  runAction(() => loadGrants({ autoStart: true }));
};
onhashchange();
refreshPeriodically();
