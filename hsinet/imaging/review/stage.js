// The picture of a scan with its masks, where the reviewer zooms, pans, drags and paints.
// Coordinates are the scan's own pixels.

import { byId, set, svg } from "./elements.js";
import { Trace, distance, gapToOutline, tissuePlaces } from "./outlines.js";

const GRAB = 12; // screen pixels within which a line or the pith is picked up
const stage = byId("stage");

export class Stage {
  tool = null; // "paint", "erase", "split", "merge", "rename" or none
  masksShown = true;
  drag = null;
  disc = null; // a disc's pith and outlines, including changes that are still being saved

  // onChange gets a change for the server; onCluster the number of a cluster that was clicked, and onName the
  // point of an object that is to be named.
  constructor(onChange, onCluster, onName) {
    Object.assign(this, { onChange, onCluster, onName });
    stage.addEventListener("pointerdown", (event) => this.press(event));
    stage.addEventListener("pointermove", (event) => this.move(event));
    stage.addEventListener("pointerup", (event) => this.release(event));
    stage.addEventListener("pointercancel", () => this.drop());
    new ResizeObserver(() => this.view && this.setViewBox(this.box)).observe(stage);
    stage.addEventListener("pointerleave", () => this.hover(null));
    stage.addEventListener("wheel", (event) => this.zoom(event), { passive: false });
  }

  // Draw a scan from the server's view of it. The zoom is kept if the same scan is shown already.
  async show(view) {
    const another = view.number !== this.view?.number;
    Object.assign(this, { view, disc: view.disc && { ...view.disc } });
    if (another) this.fit();
    const [height, width] = view.shape.map((side) => Math.ceil(side / view.step) * view.step);
    for (const id of ["picture", "overlay", "highlight"])
      set(byId(id), { x: -view.step / 2, y: -view.step / 2, width, height });
    set(byId("overlay"), { href: view.overlay });
    this.drawRegions();
    this.drawLines();
    this.codes = view.clusterMap && (await readPixels(view.clusterMap));
    if (another) {
      await new Promise((settle) => {
        set(Object.assign(byId("picture"), { onload: settle, onerror: settle }), {
          href: `scans/${view.number}/picture`,
        });
      });
    }
    this.highlight(null);
  }

  // Zoom so that the whole scan is in view.
  fit() {
    const [height, width] = this.view.shape;
    const margin = 0.03 * Math.max(width, height); // room for names, and to pick up a line on the frame
    this.setViewBox([-0.5 - margin, -0.5 - margin, width + 2 * margin, height + 2 * margin]);
  }

  // Show this part of the scan: [x, y, width, height].
  setViewBox(box) {
    this.box = box;
    set(stage, { viewBox: box.join(" ") });
    this.drawLines();
  }

  showMasks(shown) {
    this.masksShown = shown;
    set(byId("layers"), { visibility: shown ? "visible" : "hidden" });
    set(byId("masks"), { "aria-pressed": shown });
  }

  drawRegions() {
    const { step, borders = [], names = [] } = this.view;
    set(byId("regions"), { transform: `translate(${-step / 2} ${-step / 2}) scale(${step})` });
    byId("borders").replaceChildren(...borders.map(({ path, colour }) => svg("path", { d: path, stroke: colour })));
    byId("names").replaceChildren(
      ...names.map(({ name, x, y, empty }) => svg("text", { x, y, dy: this.view.edits.includes("name") ? ".35em" : "-.3em", class: empty ? "empty" : "" }, name)),
    );
    byId("borders").classList.toggle("fine", Boolean(this.view.clusters));
  }

  // Draw all that changes during a drag or a zoom: a disc's outlines, the current stroke, and the size of the names.
  drawLines() {
    const { drag } = this;
    const { outer, heartwood, pith } = { ...this.disc, ...drag?.lines };
    for (const id of ["outer-line", "wood-edge"]) set(byId(id), { points: outer?.join(" ") ?? "" });
    for (const id of ["heartwood-line", "heartwood-tint"]) set(byId(id), { points: heartwood?.join(" ") ?? "" });
    set(byId("sapwood-tint"), { d: [outer, heartwood].map((line) => (line ? `M${line.join(" ")}Z` : "")).join("") });
    const tissues = outer ? Object.entries(tissuePlaces(outer, heartwood, pith)) : [];
    byId("tissue-names").replaceChildren(...tissues.map(([name, [x, y]]) => svg("text", { x, y, dy: ".35em" }, name)));
    set(byId("tissue-names"), { "font-size": 16 * this.pixel, "stroke-width": 4 * this.pixel });
    set(byId("pith"), pith ? { cx: pith[0], cy: pith[1], r: 7 * this.pixel } : { r: 0 });
    const points = drag?.what === "stroke" ? [drag.start, ...drag.points].join(" ") : "";
    set(byId("stroke"), { points, class: this.tool ?? "", "stroke-width": 2 * (this.isBrush ? this.brushRadius : this.pixel) });
    const { shape, names, step } = this.view;
    const room = Math.sqrt((shape[0] * shape[1]) / (names?.length || 1)); // for each name
    const size = Math.min(16 * this.pixel, 0.3 * room) / step;
    set(byId("names"), { "font-size": size, "stroke-width": size / 4 });
  }

  // The size of one screen pixel, in the scan's pixels.
  get pixel() {
    return 1 / stage.getScreenCTM().a;
  }

  get isBrush() {
    return this.tool === "paint" || this.tool === "erase";
  }

  get brushRadius() {
    return Math.max(0.75, 3 * byId("brush").value * this.pixel);
  }

  // A pointer event's position in the scan's pixels.
  pointOf(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(stage.getScreenCTM().inverse());
    return [x, y];
  }

  // Which of "pith", "heartwood" and "outer" is near enough to this point to be dragged, if any.
  handleAt(point) {
    const { disc } = this;
    if (!disc || !this.masksShown) return undefined;
    const gap = (name) => (name === "pith" ? distance(point, disc.pith) : gapToOutline(point, disc[name] ?? []));
    const [nearest] = ["pith", "heartwood", "outer"].sort((a, b) => gap(a) - gap(b));
    return gap(nearest) < GRAB * this.pixel ? nearest : undefined;
  }

  // Start a drag: a pan, a stroke of the selected tool, or a move of the pith or an outline.
  press(event) {
    if (!this.view || event.button === 2) return;
    const start = this.pointOf(event);
    let what = this.tool && this.tool !== "rename" ? "stroke" : (this.handleAt(start) ?? "pan");
    if (event.button === 1) what = "pan"; // the middle button always pans
    this.drag = { what, start, screen: [event.clientX, event.clientY], points: [start], moved: false };
    if (what === "stroke") this.showMasks(true);
    if (what === "heartwood" || what === "outer")
      this.drag.trace = new Trace(this.disc[what], this.disc.pith, start, 0.06 * byId("brush").value, 6 * this.pixel);
    stage.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (!this.view) return;
    const { drag } = this;
    const point = this.pointOf(event);
    this.hover(point);
    if (!drag) return;
    drag.moved ||= distance(drag.screen, [event.clientX, event.clientY]) > 2; // less is a click
    if (!drag.moved) return;
    if (drag.what === "pan") return this.setViewBox(this.box.map((value, i) => (i < 2 ? value + drag.start[i] - point[i] : value)));
    drag.scaling ||= event.shiftKey;
    if (drag.what === "stroke") drag.points.push(point);
    else if (drag.what === "pith") drag.lines = { pith: point };
    else drag.lines = { [drag.what]: drag.scaling ? drag.trace.scaledTo(point) : drag.trace.tracedTo(point) };
    this.drawLines();
  }

  // End a drag or a click, and report what it changed.
  release(event) {
    if (!this.drag) return;
    const { what, moved, points, start, lines } = this.drag;
    this.drag = null;
    if (what === "stroke" && this.isBrush) {
      this.onChange({ stroke: { points, radius: this.brushRadius, restores: this.tool === "erase" } });
    } else if (what === "stroke") {
      if (moved) this.onChange({ edit: { action: this.tool, points } });
    } else if (this.tool === "rename") {
      if (!moved && event.button === 0) this.onName(start);
    } else if (lines) {
      Object.assign(this.disc, lines);
      this.onChange(lines);
    } else if (!moved && event.button === 0 && this.clusterAt(start) !== null) {
      this.onCluster(this.clusterAt(start));
    }
  }

  // Cancel the current drag, and remove what it drew.
  drop() {
    this.drag = null;
    if (this.view) this.drawLines();
  }

  // Update the cursor and the highlighted cluster for the pointer's position, which is null outside the picture.
  hover(point) {
    const brush = point && this.isBrush;
    set(byId("cursor"), brush ? { cx: point[0], cy: point[1], r: this.brushRadius } : { r: 0 });
    if (this.tool) stage.style.cursor = "crosshair";
    else stage.style.cursor = point && this.handleAt(point) ? "grab" : "";
    this.highlight(point && !this.tool && !this.drag ? this.clusterAt(point) : null);
  }

  zoom(event) {
    event.preventDefault();
    if (!this.view) return;
    const point = this.pointOf(event);
    const shown = this.box[2] / this.view.shape[1];
    const by = Math.min(Math.max(shown * Math.exp(event.deltaY / 500), 0.02), 1.5) / shown;
    this.setViewBox(this.box.map((value, i) => (i < 2 ? point[i] + (value - point[i]) * by : value * by)));
  }

  // The number of the k-means cluster at a point of the scan; null if it has none.
  clusterAt(point) {
    if (!this.codes || !this.masksShown) return null;
    const { width, height, data } = this.codes;
    const [x, y] = point.map((value) => Math.round(value / this.view.step));
    const number = x >= 0 && x < width && y >= 0 && y < height ? clusterOf(data, 4 * (y * width + x)) : -1;
    return number < 0 ? null : number;
  }

  // Colour the pixels of this cluster magenta. With null, no cluster is highlighted.
  highlight(number) {
    if (number === this.highlighted) return;
    this.highlighted = number;
    if (number === null) return byId("highlight").removeAttribute("href");
    const { width, height, data } = this.codes;
    const marked = new ImageData(width, height);
    for (let at = 0; at < data.length; at += 4)
      if (clusterOf(data, at) === number) marked.data.set([255, 0, 255, 255], at);
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").putImageData(marked, 0, 0);
    set(byId("highlight"), { href: canvas.toDataURL() });
  }
}

// Decode a pixel of the server's cluster map, in which red + 256 × green is the cluster's number + 1.
const clusterOf = (data, at) => data[at] + 256 * data[at + 1] - 1;

// Load an image and return its pixels as ImageData.
async function readPixels(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, image.width, image.height);
}
