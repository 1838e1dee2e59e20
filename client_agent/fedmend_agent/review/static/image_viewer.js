// An image or a volume, with zoom, pan, brightness and contrast for a mouse and for touch.

import { createClickHandler, createElement } from "./dom.js";

/** The drag distance that doubles the brightness or the contrast. */
const DOUBLING_DISTANCE_PIXELS = 200;
/** Brightness and contrast are factors of 2 to the power of at most this, up or down. */
const MAX_DOUBLINGS = 3;
/** Pointer movement up to this distance counts as a click, not a drag. */
const MAX_CLICK_DISTANCE_PIXELS = 8;
const CLICK_SCALE = 3;
const MAX_SCALE = 12;
const WHEEL_PIXELS_PER_SLICE = 40;
const SLICE_STEP_BY_KEY = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10 };

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Returns a slider that gives up the focus after a drag, so that the arrow keys keep their actions. */
function createSlider(name, properties) {
  const slider = createElement("input", { type: "range", name, title: name, ariaLabel: name, ...properties });
  slider.onpointerup = () => setTimeout(() => slider.blur());
  return slider;
}

/** Returns the centre of one or two `points`, and the distance between them. */
function measurePoints([first, second = first]) {
  return { x: (first.x + second.x) / 2, y: (first.y + second.y) / 2, span: Math.hypot(first.x - second.x, first.y - second.y) };
}

export class ImageViewer {
  /** The image's scale, and the offset in pixels of its top left corner in the viewport. */
  transform = { scale: 1, x: 0, y: 0 };
  pointsByPointer = new Map();

  /**
   * Resolves to a viewer of `sourceUrl` once that is decoded, so that displaying it is immediate.
   * It is the middle one of `sliceCount` slices; `loadSlice(index)` resolves to another's URL, or to nothing.
   */
  static async create(sourceUrl, sliceCount, loadSlice) {
    const viewer = new ImageViewer(sourceUrl, sliceCount, loadSlice);
    await viewer.image.decode();
    viewer.image.classList.toggle("pixelated", viewer.image.naturalWidth < 100);
    return viewer;
  }

  constructor(sourceUrl, sliceCount, loadSlice) {
    this.image = createElement("img", { src: sourceUrl, alt: "The case to review", draggable: false });
    this.viewport = createElement("div", { className: "viewport" }, this.image);
    this.viewport.onpointerdown = (event) => this.pressPointer(event);
    this.viewport.onpointermove = (event) => this.movePointer(event);
    this.viewport.onpointerup = this.viewport.onpointercancel = (event) => this.releasePointer(event);
    const levelRange = { min: -MAX_DOUBLINGS, max: MAX_DOUBLINGS, step: "any", value: 0, oninput: () => this.render() };
    this.brightness = createSlider("Brightness", levelRange);
    this.contrast = createSlider("Contrast", levelRange);
    const tools = createElement(
      "div",
      { className: "tools" },
      createElement("label", {}, "Brightness", this.brightness),
      createElement("label", {}, "Contrast", this.contrast),
      createElement("button", { onclick: createClickHandler(() => this.reset()) }, "Reset"),
    );
    this.element = createElement("figure", {}, this.viewport, tools);
    if (sliceCount > 1) this.addSliceControls(sourceUrl, sliceCount, loadSlice);
  }

  /** Returns the action of `key`, if it has one. */
  getKeyAction(key) {
    if (key === "Escape") return () => this.reset();
    if (this.sliceSlider && key in SLICE_STEP_BY_KEY) return () => this.stepSlice(SLICE_STEP_BY_KEY[key]);
  }

  reset() {
    this.brightness.value = this.contrast.value = 0;
    this.transform = { scale: 1, x: 0, y: 0 };
    this.render();
  }

  render() {
    const { scale, x, y } = this.transform;
    this.image.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
    this.image.style.filter = `brightness(${2 ** this.brightness.value}) contrast(${2 ** this.contrast.value})`;
    this.image.classList.toggle("zoomed", scale > 1);
  }

  getPoint({ clientX, clientY }) {
    const { left, top } = this.viewport.getBoundingClientRect();
    return { x: clientX - left, y: clientY - top };
  }

  pressPointer(event) {
    if (event.button) return;
    this.viewport.setPointerCapture(event.pointerId);
    this.dragDistance = this.pointsByPointer.size ? Infinity : 0;
    this.pointsByPointer.set(event.pointerId, this.getPoint(event));
  }

  /** Two pointers zoom and pan. One pans a zoomed image, and otherwise sets brightness and contrast. */
  movePointer(event) {
    if (!this.pointsByPointer.has(event.pointerId)) return;
    const start = measurePoints(this.pointsByPointer.values());
    const end = measurePoints(this.pointsByPointer.set(event.pointerId, this.getPoint(event)).values());
    this.dragDistance += Math.hypot(end.x - start.x, end.y - start.y);
    if (this.dragDistance <= MAX_CLICK_DISTANCE_PIXELS) return;
    if (start.span || this.transform.scale > 1) return this.moveImage(start, end, start.span ? end.span / start.span : 1);
    this.brightness.valueAsNumber += (start.y - end.y) / DOUBLING_DISTANCE_PIXELS;
    this.contrast.valueAsNumber += (end.x - start.x) / DOUBLING_DISTANCE_PIXELS;
    this.render();
  }

  releasePointer({ pointerId, type }) {
    const point = this.pointsByPointer.get(pointerId);
    this.pointsByPointer.delete(pointerId);
    if (point && type === "pointerup" && this.dragDistance <= MAX_CLICK_DISTANCE_PIXELS) {
      this.moveImage(point, point, this.transform.scale > 1 ? 0 : CLICK_SCALE);
    }
  }

  /** Multiplies the scale by `factor`, and moves what is at `start` to `end`, as far as the image's edges allow. */
  moveImage(start, end, factor) {
    const scale = clamp(this.transform.scale * factor, 1, MAX_SCALE);
    const getOffset = (axis, size) => clamp(end[axis] - ((start[axis] - this.transform[axis]) * scale) / this.transform.scale, size * (1 - scale), 0);
    this.transform = { scale, x: getOffset("x", this.viewport.clientWidth), y: getOffset("y", this.viewport.clientHeight) };
    this.render();
  }

  addSliceControls(middleUrl, sliceCount, loadSlice) {
    const middleIndex = sliceCount >> 1;
    this.loadSlice = loadSlice;
    this.urlBySlice = new Map([[middleIndex, middleUrl]]);
    this.sliceSlider = createSlider("Slice", { min: 0, max: sliceCount - 1, value: middleIndex, oninput: () => this.showSlice() });
    this.sliceCaption = createElement("output", {});
    const createStepButton = (text, ariaLabel, step) =>
      createElement("button", { ariaLabel, onmousedown: (event) => event.preventDefault(), onclick: () => this.stepSlice(step) }, text);
    const label = createElement("label", {}, this.sliceCaption, this.sliceSlider);
    this.viewport.after(createElement("div", { className: "tools" }, label, createStepButton("−", "Previous slice", -1), createStepButton("+", "Next slice", 1)));
    let wheelPixels = 0;
    const scrollSlices = (event) => {
      if (event.ctrlKey) return; // The browser's zoom.
      event.preventDefault();
      wheelPixels += event.deltaY;
      if (Math.abs(wheelPixels) < WHEEL_PIXELS_PER_SLICE) return;
      this.stepSlice(Math.sign(wheelPixels));
      wheelPixels = 0;
    };
    this.viewport.addEventListener("wheel", scrollSlices, { passive: false });
    this.showSlice();
  }

  stepSlice(step) {
    this.sliceSlider.valueAsNumber += step;
    this.showSlice();
  }

  /** Shows the slider's slice. One request runs at a time, so a fast drag skips the slices in between. */
  async showSlice() {
    if (this.isLoadingSlice) return;
    const index = this.sliceSlider.valueAsNumber;
    this.isLoadingSlice = true;
    const url = this.urlBySlice.get(index) ?? (await this.loadSlice(index));
    this.isLoadingSlice = false;
    if (!url) return;
    this.urlBySlice.set(index, url);
    if (this.image.src !== url) this.image.src = url;
    this.sliceCaption.value = `Slice ${index + 1} of ${Number(this.sliceSlider.max) + 1}`;
    if (index !== this.sliceSlider.valueAsNumber) this.showSlice();
  }
}
