// Renders API responses into the DOM.

import { createElement, formatCount, getElement, setTextOrHide, skipIfUnchanged } from "./dom.js";

const MS_PER_HOUR = 3_600_000;
/** A longer value, such as a report, is laid out as a paragraph. */
const MAX_INLINE_LENGTH = 60;

function showScreen(screenId) {
  for (const id of ["start", "work", "done"]) getElement(id).hidden = id !== screenId;
  getElement("controls").hidden = screenId === "start";
  getElement("skip").hidden = screenId !== "work";
  getElement("change-selection").hidden = screenId === "start";
}

const isParagraph = ([, value]) => value.length > MAX_INLINE_LENGTH || value.includes("\n");

/** Returns the element that lists `record`, an array of [name, value]. */
function createRecord(record) {
  const rows = record.map((field) => {
    const [name, value] = field;
    const valueElement = createElement("dd", { className: value ? "" : "missing", dir: "auto" }, value || "missing");
    return createElement("div", { className: isParagraph(field) ? "paragraph" : "" }, createElement("dt", {}, name), valueElement);
  });
  const hasParagraph = record.some(isParagraph);
  return createElement("dl", { className: hasParagraph ? "wide" : record.length > 12 ? "multi-column" : "" }, ...rows);
}

/** Shows a response of `api/case` with its ImageViewer `viewer`, or a `problem` that prevents an answer. */
export function showCase({ number, sample, hints = [], record = [], link, viewer, problem }) {
  getElement("number").textContent = `Case ${number}`;
  getElement("sample").textContent = problem ? "" : `id ${sample}`;
  // An image's id is hidden by default, because a file name often contains the label.
  getElement("reveal").hidden = !viewer;
  getElement("sample").hidden = !!viewer;
  Object.assign(getElement("link"), { href: link ?? "", hidden: !link });
  getElement("hints").replaceChildren(
    ...hints.map(([source, label]) => createElement("span", {}, createElement("bdi", {}, source), ": ", createElement("b", {}, label))),
  );
  const problemElement = problem && createElement("p", { role: "alert" }, `This case cannot be shown or answered: ${problem}. Leave it for later.`);
  getElement("view").replaceChildren(...[problemElement, viewer?.element, record.length && createRecord(record)].filter(Boolean));
  getElement("answers").disabled = !!problem;
  showScreen("work");
  getElement("view").scrollTo(0, 0);
}

/** Returns the deadline of an open grant, or the state of a closed one. */
function formatDeadline({ open, state, deadline }) {
  if (!open || !deadline) return open ? "" : state;
  const hours = (new Date(deadline) - Date.now()) / MS_PER_HOUR;
  const date = new Date(deadline).toLocaleString("en-GB", { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });
  if (hours < 0) return `was due ${date}`;
  const remainingTime = hours < 48 ? formatCount(Math.ceil(hours), "hour") : formatCount(Math.round(hours / 24), "day");
  return `due ${date}, in ${remainingTime}`;
}

/** Updates the header and the progress bar. `secondsPerCase` is 0 if it is unknown. */
export function showProgress(grant, reader, deciding, secondsPerCase) {
  const pendingCount = grant.left;
  const doneCount = grant.cases - pendingCount;
  getElement("change-selection").textContent = `${grant.name} · ${reader}`;
  getElement("count").textContent = deciding ? `${pendingCount} to decide` : `${doneCount} of ${grant.cases} done`;
  const remainingMinutes = Math.ceil((secondsPerCase * pendingCount) / 60);
  setTextOrHide("remaining-time", remainingMinutes ? `about ${remainingMinutes} min left` : "");
  setTextOrHide("due", formatDeadline(grant));
  getElement("due").classList.toggle("urgent", grant.open && new Date(grant.deadline ?? NaN) - Date.now() < 48 * MS_PER_HOUR);
  Object.assign(getElement("bar"), { max: grant.cases, value: doneCount });
  const isClosedEarly = !grant.open && pendingCount > 0;
  setTextOrHide("notice", isClosedEarly ? `This grant is ${grant.state}. Further answers still correct the labels, but are not charged.` : "");
}

const showSummaryLines = skipIfUnchanged((lines) => getElement("summary").replaceChildren(...lines.map((line) => createElement("p", {}, line))));

/** Shows the totals of `grant`, once the reader has no available case. `grants` are all of the site's. */
export function showSummary(grant, grants = []) {
  const { readings, decisions } = grant;
  const lines = [`${formatCount(grant.settled, "case")} of ${grant.cases} settled, and ${formatCount(grant.changed, "label")} changed.`];
  const leasedCount = readings.leased + decisions.leased;
  const alteredCount = readings.altered + decisions.altered;
  if (grant.waiting) lines.push(`Waiting for another reader: ${formatCount(grant.waiting, "case")}.`);
  if (leasedCount) lines.push(`On another reader's screen: ${formatCount(leasedCount, "case")}. You get any that they leave.`);
  if (alteredCount) {
    lines.push(`Left out, as the data changed after the grant was offered: ${formatCount(alteredCount, "case")}.`);
    if (grant.open) lines.push("Restore the data and start “client_agent review” again, or close the grant with “client_agent grants finish”.");
  }
  if (grant.state === "completed") lines.push("The agent reports the counts to the study. You can close this page.");
  const otherNames = grants.filter(({ open, name }) => open && name !== grant.name).map(({ name }) => name);
  if (otherNames.length) lines.push(`Open for review: ${otherNames.join(", ")}.`);
  const verdict = grant.settled === grant.cases ? "All done. Thank you." : "Nothing more for you to read";
  getElement("verdict").textContent = readings.available ? "There is more to read" : verdict;
  showSummaryLines(lines);
  setTextOrHide("continue", readings.available ? `Read ${formatCount(readings.available, "case")}` : "");
  setTextOrHide("decide", decisions.available ? `Decide ${formatCount(decisions.available, "disagreement")}` : "");
  showScreen("done");
}

function describeGrant(grant) {
  const details = [
    `${grant.settled} of ${formatCount(grant.cases, "case")} settled`,
    grant.readers > 1 && `${grant.readers} readers each`,
    formatDeadline(grant),
  ];
  return { name: grant.name, open: grant.open, details: details.filter(Boolean).join(" · ") };
}

const showGrantButtons = skipIfUnchanged((descriptions) => {
  const focusedName = document.activeElement.closest(".grant")?.value;
  const buttons = descriptions.map(({ name, open, details }) =>
    createElement("button", { className: open ? "grant open" : "grant", value: name }, createElement("b", {}, name), createElement("span", {}, details)),
  );
  const placeholder = createElement("p", {}, "This site has been offered no grant yet. One will appear here.");
  getElement("grants").replaceChildren(...(buttons.length ? buttons : [placeholder]));
  buttons.find(({ value }) => value === focusedName)?.focus();
});

/** Shows the start screen, with a button for each of `grants`. */
export function showGrants(grants) {
  showGrantButtons(grants.map(describeGrant));
  for (const id of ["count", "remaining-time", "due", "saved"]) getElement(id).textContent = "";
  setTextOrHide("notice", "");
  getElement("bar").value = 0;
  showScreen("start");
}
