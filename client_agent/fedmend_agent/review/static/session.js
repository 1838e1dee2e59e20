// One reader's pass through one grant.

import { CheckBoxPicker, ClassPicker } from "./class_picker.js";
import { getElement, scrollByPages, showDialog } from "./dom.js";
import { ImageViewer } from "./image_viewer.js";
import { callApi, runAction, runRefresh } from "./requests.js";
import { showCase, showProgress, showSummary } from "./views.js";

/** The time per case is estimated from the latest intervals between answers, within these counts. */
const MIN_INTERVAL_COUNT = 5;
const MAX_INTERVAL_COUNT = 20;
const HTTP_CONFLICT = 409;
const SCROLL_PAGES_BY_KEY = { ArrowDown: 0.25, ArrowUp: -0.25, PageDown: 1, PageUp: -1 };

const describeUndo = ({ decides, label, number }) => `your ${decides ? "decision" : "answer"} “${label}” for case ${number}`;

export class ReviewSession {
  casePromises = new Map();
  answerTimestamps = [];

  /** `position` has the `grant`, the `reader`, whether they are `deciding`, and the case `number` or 0. */
  constructor({ grant, reader, deciding = false, number = 0 }) {
    this.position = { grant, reader, deciding, number };
  }

  /** Shows the case that the reader last had on screen, or says that it is another one. */
  async start() {
    const { classes, question, multiple } = await callApi("study", this.position);
    const result = await callApi("resume", this.position);
    const singlePrompt = question === "label" ? "Which class?" : `${question}?`;
    this.prompt = multiple ? "Which apply?" : singlePrompt;
    this.picker = new (multiple ? CheckBoxPicker : ClassPicker)(classes, (label) => runAction(() => this.submitAnswer(label), "Not saved"));
    getElement("saved").textContent = "";
    await this.showNextCase(result);
    if (result.resumed && this.position.number && result.resumed !== this.position.number) {
      this.announceOtherCase(`Case ${result.resumed}, which you last had on screen, no longer waits for you.`);
    }
  }

  /** Answers the current case with `label`, in the form that the picker gives it. */
  async submitAnswer(label) {
    const { number } = this.position;
    let result;
    try {
      result = await callApi("answer", { ...this.position, label });
    } catch (error) {
      if (error.status !== HTTP_CONFLICT) throw error;
      await this.showNextCase(await callApi("next", this.position));
      getElement("saved").textContent = `Not saved: case ${number}`;
      return this.announceOtherCase(`${error.message} Your answer was not saved, and nothing changed.`);
    }
    this.answerTimestamps = [...this.answerTimestamps.slice(-MAX_INTERVAL_COUNT), performance.now()];
    this.picker.highlightButton(label);
    getElement("saved").textContent = `Saved case ${number}: ${result.saved}`;
    await this.showNextCase(result);
  }

  /** Undoes the reader's last answer. In a closed grant, that first asks for a confirmation. */
  async undoLastAnswer(confirmedId = null) {
    const result = await callApi("undo", { ...this.position, confirmed_id: confirmedId });
    const { confirm, undone } = result;
    if (confirm) {
      const message = `This grant is ${confirm.state}. Taking back ${describeUndo(confirm)} also withdraws the label that it set. The counts reported to the study do not change.`;
      return showDialog(message, "Keep it", "Take it back", () => runAction(() => this.undoLastAnswer(confirm.id), "Not undone"));
    }
    getElement("saved").textContent = `Took back ${describeUndo(undone)}`;
    await this.showNextCase(result);
    if (this.position.number !== undone.number) this.announceOtherCase(`Took back ${describeUndo(undone)}, but that case no longer waits for you.`);
  }

  async skipCase() {
    const { number } = this.position;
    await this.showNextCase(await callApi("next", this.position));
    getElement("saved").textContent = number === this.position.number ? "No other case is left" : `Case ${number} will come round again`;
  }

  /** Leaves the summary for the cases to read or, with `deciding`, to decide. */
  async switchMode(deciding) {
    await this.showNextCase(await callApi("next", { ...this.position, deciding }));
  }

  /** Offers the current case to other readers. If this fails, its lease expires instead. */
  releaseCase() {
    return this.position.number && callApi("release", this.position, { keepalive: true }).catch(() => {});
  }

  /** Updates the progress and the summary. It never replaces the case on screen. */
  refreshProgress() {
    return runRefresh(() => callApi("progress", this.position), ({ grant, grants }) => this.showProgress(grant, grants));
  }

  /** Returns the action of a `key` that moves through the case, which may repeat while it is held. */
  getViewAction(key) {
    const pageCount = SCROLL_PAGES_BY_KEY[key];
    return this.viewer?.getKeyAction(key) ?? (pageCount && (() => scrollByPages(getElement("view"), pageCount)));
  }

  /** Blocks answers until the reader has seen that the case is not the one that they expect. */
  announceOtherCase(message) {
    const { number } = this.position;
    showDialog(number ? `${message} The case on screen is now case ${number}.` : message, "Continue");
  }

  /** Shows the first case of `upcoming` and prefetches the others, or shows the summary if there is none. */
  async showNextCase({ grant, upcoming: [number = 0, ...laterNumbers], deciding }) {
    // A dispute's answers may change, so only cases to read are prefetched.
    const prefetched = deciding ? new Map() : this.casePromises;
    let currentCase = await prefetched.get(number);
    if (number && (!currentCase || currentCase.problem)) currentCase = await this.loadCase(number, deciding);
    this.position = { ...this.position, number, deciding };
    sessionStorage.position = JSON.stringify(this.position);
    this.viewer = currentCase?.viewer;
    this.showProgress(grant);
    if (currentCase) {
      getElement("question").textContent = deciding ? `Your decision: ${this.prompt}` : this.prompt;
      showCase(currentCase);
      this.picker.reset();
    }
    // A volume takes seconds to decode and much memory to keep, so only the next one is prefetched.
    const prefetchCount = deciding ? 0 : currentCase?.slice_count > 1 ? 1 : laterNumbers.length;
    this.casePromises = new Map(laterNumbers.slice(0, prefetchCount).map((later) => [later, prefetched.get(later) ?? this.loadCase(later, deciding)]));
  }

  showProgress(grant, grants) {
    showProgress(grant, this.position.reader, this.position.deciding, this.estimateSecondsPerCase());
    if (!this.position.number) showSummary(grant, grants);
  }

  /** Resolves to case `number` for showCase. It never rejects: an error becomes the case's `problem`. */
  async loadCase(number, deciding) {
    const request = { ...this.position, number, deciding };
    const loadSlice = (index) =>
      callApi("slice", { ...request, index }).then(
        ({ image }) => image,
        (error) => {
          if (this.position.number === number) showCase({ number, problem: error.message });
        },
      );
    try {
      const caseData = await callApi("case", request);
      return { ...caseData, viewer: caseData.image ? await ImageViewer.create(caseData.image, caseData.slice_count, loadSlice) : undefined };
    } catch (error) {
      return { number, problem: error.message };
    }
  }

  /** Returns the median interval between answers, which ignores long pauses, or 0 if there are too few. */
  estimateSecondsPerCase() {
    const intervals = this.answerTimestamps.slice(1).map((time, index) => (time - this.answerTimestamps[index]) / 1000);
    return intervals.length >= MIN_INTERVAL_COUNT ? intervals.sort((a, b) => a - b)[intervals.length >> 1] : 0;
  }
}
