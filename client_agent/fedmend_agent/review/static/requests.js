// Calls to the API, and the rule that only one of the reader's actions runs at a time.

import { setTextOrHide } from "./dom.js";

/** Moves the access token from the URL fragment, which browsers never send, to sessionStorage. */
export function storeToken() {
  if (!location.hash) return;
  sessionStorage.clear(); // A new link may be for another reader.
  sessionStorage.token = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
}

/**
 * Resolves to the JSON response of `api/path`. Sends a POST if there is a `body`, else a GET.
 * An error from the server has its HTTP `status`.
 */
export async function callApi(path, body, fetchOptions) {
  const response = await fetch(`api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${sessionStorage.token}` },
    body: JSON.stringify(body),
    ...fetchOptions,
  }).catch(() => {
    throw new Error("“client_agent review” is not running; start it again and open its new link");
  });
  const result = await response.json().catch(() => ({ error: response.statusText || "the response was cut short" }));
  if (result.error) throw Object.assign(new Error(result.error), { status: response.status });
  return result;
}

let actionCount = 0;
let actionProblem = "";

/**
 * Runs `action`, and displays any error after `errorPrefix`. While another action is running,
 * `action` is dropped, not queued: it would otherwise apply to a case that the reader has not seen.
 */
export async function runAction(action, errorPrefix = "Stopped") {
  if (document.body.ariaBusy) return;
  document.body.ariaBusy = true;
  actionCount++;
  try {
    await action();
    actionProblem = "";
  } catch (error) {
    actionProblem = `${errorPrefix}: ${error.message}`;
  }
  setTextOrHide("problem", actionProblem);
  document.body.ariaBusy = null;
}

/** Calls `render` with the result of `load`, unless an action overlaps it. It blocks no action. */
export async function runRefresh(load, render) {
  if (document.body.ariaBusy) return;
  const countAtStart = actionCount;
  const [outcome] = await Promise.allSettled([load()]);
  if (actionCount !== countAtStart) return;
  if (outcome.value) render(outcome.value);
  setTextOrHide("problem", actionProblem || (outcome.reason ? `Not updating: ${outcome.reason.message}` : ""));
}
