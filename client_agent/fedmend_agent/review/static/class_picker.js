// The answer buttons. Each has a shortcut key, or there is a search box if classes outnumber keys.

import { createClickHandler, createElement, getElement } from "./dom.js";

const DIGITS = "1234567890";
const LETTERS = "abcdefghijklmnopqrstuvwxyz";
const HIGHLIGHT_DURATION_MS = 350;

const areSingleCharacters = (classNames) => classNames.every((name) => /^[a-z0-9]$/i.test(name));

/** Returns one shortcut key for each of `classNames`, or none if there are too many classes. */
function assignShortcutKeys(classNames) {
  if (areSingleCharacters(classNames)) return classNames.map((name) => name.toLowerCase());
  // Numeric class names get no digit keys: pressing 1 for a class named 0 would cause mistakes.
  const keys = classNames.some((name) => /^\d+$/.test(name)) ? LETTERS : DIGITS + LETTERS;
  return classNames.length <= keys.length ? [...keys.slice(0, classNames.length)] : [];
}

/** Returns the CSS class that lays out the buttons of `classNames`. */
function getLayoutClass(classNames) {
  if (areSingleCharacters(classNames)) return "keypad";
  if (classNames.length > 8) return "multi-column";
  return classNames.length <= 4 ? "large" : "";
}

/** Offers one of several classes. */
export class ClassPicker {
  /** Shows a button for each of `classNames`. `onAnswer` gets the name, or null for "cannot tell". */
  constructor(classNames, onAnswer) {
    this.shortcutKeys = assignShortcutKeys(classNames);
    const showsKeys = this.shortcutKeys.length > 0 && !areSingleCharacters(classNames);
    this.buttons = classNames.map((name, index) => {
      const keyLabels = showsKeys ? [createElement("kbd", {}, this.shortcutKeys[index].toUpperCase())] : [];
      const properties = { className: "choice", value: name, onclick: createClickHandler(() => onAnswer(name)) };
      return createElement("button", properties, ...keyLabels, createElement("span", { dir: "auto" }, name));
    });
    getElement("cannot-tell").onclick = createClickHandler(() => onAnswer(null));
    getElement("save").hidden = getElement("no-label").hidden = true;
    this.searchInput = getElement("search");
    this.searchInput.hidden = this.shortcutKeys.length > 0;
    this.searchInput.oninput = () => this.filterButtons();
    getElement("classes").className = getLayoutClass(classNames);
    const wordLengths = classNames.flatMap((name) => name.split(" ").map((word) => word.length));
    getElement("classes").style.setProperty("--longest-word", `${Math.max(...wordLengths)}ch`);
    this.clearSearch();
  }

  /** Prepares for a new case. */
  reset() {
    this.clearSearch();
    getElement("classes").scrollTop = 0;
  }

  clearSearch() {
    this.searchInput.value = "";
    this.filterButtons();
    // On a touch screen, the focus would open a keyboard over the case.
    if (matchMedia("(pointer: coarse)").matches) this.searchInput.blur();
    else this.searchInput.focus();
  }

  /** Shows the buttons that contain the search text: an exact match first, then by match position. */
  filterButtons() {
    const searchText = this.searchInput.value.trim().toLowerCase();
    const getRank = ({ value }) => (value.toLowerCase() === searchText ? -1 : value.toLowerCase().indexOf(searchText));
    this.visibleButtons = this.buttons
      .filter(({ value }) => value.toLowerCase().includes(searchText))
      .sort((a, b) => getRank(a) - getRank(b));
    getElement("classes").replaceChildren(...this.visibleButtons);
    this.setActiveIndex(searchText ? 0 : -1);
  }

  /** Sets the visible button that Enter selects. An `index` of -1 means none. */
  setActiveIndex(index) {
    this.activeIndex = index;
    for (const button of this.buttons) button.classList.toggle("active", button === this.visibleButtons[index]);
    this.visibleButtons[index]?.scrollIntoView({ block: "nearest" });
  }

  /** Returns the action of `key`, if it has one. Other printable keys focus the search box. */
  getKeyAction(key) {
    if ((key === "?" || key === "/") && !this.searchInput.value) return () => getElement("cannot-tell").click();
    if (this.shortcutKeys.length) {
      const button = this.buttons[this.shortcutKeys.indexOf(key.toLowerCase())];
      return button && (() => button.click());
    }
    if (key === "Enter" && document.activeElement === this.searchInput) return () => this.visibleButtons[this.activeIndex]?.click();
    if (key === "ArrowDown") return () => this.setActiveIndex(Math.min(this.activeIndex + 1, this.visibleButtons.length - 1));
    if (key === "ArrowUp") return () => this.setActiveIndex(Math.max(this.activeIndex - 1, 0));
    if (key === "Escape" && this.searchInput.value) return () => this.clearSearch();
    if (key.length === 1 && key !== " ") this.searchInput.focus();
  }

  /** Briefly highlights the button of `label`, or "Cannot tell" if `label` is null. */
  highlightButton(label) {
    const button = label === null ? getElement("cannot-tell") : this.buttons.find(({ value }) => value === label);
    const keyframe = { background: "var(--accent-background)", borderColor: "var(--accent)", offset: 0 };
    button?.animate([keyframe], HIGHLIGHT_DURATION_MS);
  }
}

/** Offers a check box for each label. `onAnswer` gets the checked indices, or null for "cannot tell". */
export class CheckBoxPicker extends ClassPicker {
  constructor(labelNames, onAnswer) {
    super(labelNames, onAnswer);
    getElement("classes").className = labelNames.length > 8 ? "multi-column" : "";
    for (const button of this.buttons) {
      button.role = "checkbox";
      button.onclick = ({ detail }) => {
        button.ariaChecked = button.ariaChecked !== "true";
        if (detail) button.blur();
        if (this.searchInput.value) this.clearSearch();
        this.updateButtons();
      };
    }
    getElement("save").onclick = createClickHandler(() => onAnswer(this.checkedIndices));
    getElement("no-label").onclick = createClickHandler(() => onAnswer([]));
    getElement("save").hidden = getElement("no-label").hidden = false;
  }

  get checkedIndices() {
    return this.buttons.flatMap((button, index) => (button.ariaChecked === "true" ? [index] : []));
  }

  reset() {
    super.reset();
    for (const button of this.buttons) button.ariaChecked = false;
    this.updateButtons();
  }

  /** "None" has its own button, so that a repeated Enter cannot clear the next case's labels. */
  updateButtons() {
    const checkedCount = this.checkedIndices.length;
    getElement("save").disabled = !checkedCount;
    getElement("save").lastChild.textContent = checkedCount ? `Save ${checkedCount}` : "Save";
    getElement("no-label").disabled = checkedCount > 0;
  }

  getKeyAction(key) {
    if (!this.searchInput.value) {
      const focusesOtherControl = document.activeElement.matches("a, button:not([role=checkbox])");
      if (key === "Enter" && !focusesOtherControl && this.activeIndex < 0) return () => getElement("save").click();
      if (key === "-") return () => getElement("no-label").click();
    }
    return super.getKeyAction(key);
  }
}
