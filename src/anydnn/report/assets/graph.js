// A pane that draws one graph, with panning, zooming and a strip that shows the whole.

const BOX_HEIGHT = 38;
const MARGIN = 16;
const ruler = document.createElement("canvas").getContext("2d");

/** The text, cut to fit, and its width. */
function fitted(text, font, room) {
  ruler.font = `${font} Inter, system-ui, sans-serif`;
  ruler.textRendering = "geometricPrecision";
  let shown = text.slice(0, 80);
  while (ruler.measureText(shown).width > room) shown = `${shown.slice(0, -3)}…`;
  return [shown, ruler.measureText(shown).width];
}

class Pane {
  constructor(title, noun, items) {
    Object.assign(this, { noun, items, boxes: new Map(), view: { x: 0, y: MARGIN, scale: 1 } });
    this.drawing = svg("g");
    this.canvas = svg("svg", { role: "img", "aria-label": title }, this.drawing);
    this.strip = html("canvas", { title: "The whole graph" });
    this.count = note("");
    const button = (text, label, click) => html("button", { click, title: label, "aria-label": label }, text);
    this.element = html("div", { class: "pane" },
      html("div", {}, html("h2", {}, title), this.count,
        button("−", "Zoom out", () => this.zoom(1 / 1.4)),
        button("+", "Zoom in", () => this.zoom(1.4)),
        button("Fit", "Fit the whole graph", () => this.fit())),
      this.canvas, this.strip);
    this.listen();
  }

  /** Finds what to show and what to fold. */
  arrange(withMinor, isFolded) {
    this.listed = this.items.filter((target) => withMinor || !target.isMinor);
    this.folds = isFolded ? foldsOf(this.listed, this.noun) : new Map();
    this.draw();
  }

  /** Opens the fold that hides an item, if one does. */
  unfold(target) {
    const fold = this.folds.get(target);
    if (!fold) return;
    this.folds = new Map([...this.folds].filter(([, other]) => other !== fold));
    this.draw();
  }

  draw() {
    for (const [target, box] of this.boxes) target.elements.splice(target.elements.indexOf(box.element), 1);
    const standIn = (target) => this.folds.get(target) ?? target;
    const shown = this.listed.flatMap((x) => (!this.folds.has(x) ? x : standIn(x).members[0] === x ? standIn(x) : []));
    this.boxes = new Map(shown.map((target) => [target, measuredBox(target)]));
    const boxes = [...this.boxes.values()];
    for (const [target, box] of this.boxes) {
      const sources = [...new Set(target.inputs.map(standIn))].filter((x) => x !== target);
      box.inputs = sources.flatMap((x) => this.boxes.get(x) ?? []);
    }
    this.extent = boxes.length ? layOut(boxes, BOX_HEIGHT) : { left: 0, right: 1, bottom: 1 };
    const slowest = most(kernels, (kernel) => kernel.seconds);
    for (const box of boxes) {
      box.edges = [["edge", box.near], ["edge far", box.far]]
        .flatMap(([kind, d]) => (d ? svg("path", { class: kind, d }) : []));
      box.element = boxElement(box, box.target.seconds / slowest || 0);
    }
    this.drawing.replaceChildren(svg("g", {}, boxes.map((b) => b.edges)), svg("g", {}, boxes.map((b) => b.element)));
    const [all, visible] = [this.items, shown].map((list) => list.filter((x) => x.kind === this.noun && !x.isPort && !x.isWeight).length);
    this.count.textContent = `${visible < all ? `${visible.toLocaleString("en")} of ` : ""}${counted(all, this.noun)}`;
    const { left, right } = this.extent;
    const scale = clamp((this.width - 2 * MARGIN) / (right - left), 0.7, 1);
    this.move({ x: this.across(0, scale), y: MARGIN, scale });
  }

  /** The view's x that centres a place, as nearly as showing the graph's whole width allows. */
  across(place, scale) {
    const half = (this.width / 2 - MARGIN) / scale;
    const [low, high] = [this.extent.right - half, this.extent.left + half];
    return this.width / 2 - (low <= high + 1 ? clamp(0, low, high) : place) * scale;
  }

  get width() { return this.canvas.clientWidth; }
  get height() { return this.canvas.clientHeight; }

  move(change) {
    const { x, y, scale } = Object.assign(this.view, change);
    const { left, right, bottom } = this.extent;
    this.view.x = clamp(x, 60 - right * scale, this.width - 60 - left * scale);
    this.view.y = clamp(y, 60 - bottom * scale, this.height - 60);
    this.drawing.setAttribute("transform", `translate(${this.view.x} ${this.view.y}) scale(${scale})`);
    this.drawing.classList.toggle("distant", scale < 0.3);
    this.drawStrip();
  }

  get wholeScale() {
    const { left, right, bottom } = this.extent;
    return Math.min((this.width - 2 * MARGIN) / (right - left), (this.height - 2 * MARGIN) / bottom, 1);
  }

  zoom(factor, x = this.width / 2, y = this.height / 2) {
    const { view } = this;
    const ratio = clamp(view.scale * factor, this.wholeScale / 1.5, 3) / view.scale;
    this.move({ x: x - (x - view.x) * ratio, y: y - (y - view.y) * ratio, scale: view.scale * ratio });
  }

  fit() {
    const scale = this.wholeScale;
    this.move({ x: (this.width - (this.extent.left + this.extent.right) * scale) / 2, y: MARGIN, scale });
  }

  /** Brings a box to the middle, unless it is readable where it is. */
  reveal(target) {
    const box = this.boxes.get(target);
    if (!box || !this.width) return;
    const [x, y] = [box.x * this.view.scale + this.view.x, box.y * this.view.scale + this.view.y];
    const isInside = x > 40 && x < this.width - 40 && y > 0 && y < this.height - BOX_HEIGHT;
    if (isInside && this.view.scale >= 0.6) return this.drawStrip();
    const scale = Math.max(this.view.scale, 0.85);
    this.move({ x: this.across(box.x, scale), y: this.height / 2.5 - box.y * scale, scale });
  }

  drawStrip() {
    const [width, height] = [this.strip.clientWidth, this.strip.clientHeight];
    Object.assign(this.strip, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const [pen, style] = [this.strip.getContext("2d"), getComputedStyle(document.body)];
    const colours = Object.fromEntries([...Object.keys(FAMILIES), "found", "ink", "lacking"]
      .map((name) => [name, style.getPropertyValue(`--${name}`)]));
    const step = height / this.extent.bottom;
    const slowest = most(kernels, (kernel) => kernel.seconds);
    pen.scale(devicePixelRatio, devicePixelRatio);
    for (const [target, box] of this.boxes) {
      const isFound = box.element.classList.contains("found");
      const length = isFound || target.lacks?.length ? width : 4 + (target.seconds / slowest || 0) * (width - 8);
      pen.fillStyle = colours[isFound ? "found" : target.lacks?.length ? "lacking" : target.family];
      pen.fillRect(width - length, box.y * step, length, clamp(BOX_HEIGHT * step, isFound ? 2 : 0.6, 8));
    }
    Object.assign(pen, { fillStyle: colours.ink, globalAlpha: 0.13 });
    const { y, scale } = this.view;
    pen.fillRect(0, (-y / scale) * step, width, Math.max((this.height / scale) * step, 4));
  }

  listen() {
    this.canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const unit = event.deltaMode ? 30 : 1;
      const [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
      if (!event.ctrlKey && !event.metaKey) return this.move({ x: this.view.x - dx, y: this.view.y - dy });
      const { left, top } = this.canvas.getBoundingClientRect();
      this.zoom(Math.exp(-clamp(dy, -30, 30) / 100), event.clientX - left, event.clientY - top);
    }, { passive: false });

    let grip = null;
    this.canvas.addEventListener("pointerdown", (event) => (grip = { ...this.view, event }));
    this.canvas.addEventListener("pointermove", (event) => {
      if (!grip || !event.buttons) return void (grip = null);
      const [dx, dy] = [event.clientX - grip.event.clientX, event.clientY - grip.event.clientY];
      // Capturing the pointer swallows the click, so a drag never chooses a box.
      if (Math.hypot(dx, dy) > 4) this.canvas.setPointerCapture(event.pointerId);
      if (this.canvas.hasPointerCapture(event.pointerId)) this.move({ x: grip.x + dx, y: grip.y + dy });
    });

    const scrub = (event) => {
      if (!event.buttons) return;
      this.strip.setPointerCapture(event.pointerId);
      const place = (event.offsetY / this.strip.clientHeight) * this.extent.bottom;
      this.move({ y: this.height / 2 - place * this.view.scale });
    };
    for (const type of ["pointerdown", "pointermove"]) this.strip.addEventListener(type, scrub);
    new ResizeObserver(() => this.width && this.extent && this.move({})).observe(this.element);
  }
}

function measuredBox(target) {
  const seconds = target.seconds || target.time;
  const [largest] = largestFirst(target.weights ?? []);
  const [aside, asideWidth] = fitted(seconds ? asTime(seconds) : largest ? `⟨${largest.subtitle}⟩` : "", "10px", 130);
  const [title, titleWidth] = fitted(target.title, "600 12px", 170);
  const [subtitle, subtitleWidth] = fitted(target.subtitle, "10px", 190);
  const width = Math.ceil(Math.max(titleWidth + (aside ? asideWidth + 12 : 0), subtitleWidth, 44)) + 20;
  return { target, title, subtitle, aside, width };
}

function boxElement({ target, title, subtitle, aside, width, x, y }, share) {
  const states = { minor: target.isMinor, fold: target.members, unsupported: target.lacks?.length };
  const kind = ["box", target.family, ...Object.keys(states).filter((name) => states[name])].join(" ");
  return standsFor(target, svg("g", { class: kind, transform: `translate(${x - width / 2} ${y})` },
    tooltip(target),
    svg("rect", { class: "face", width, height: BOX_HEIGHT, rx: target.inputs.length && !target.isPort ? 6 : 14 }),
    share > 0 && svg("rect", { class: "share", x: 5, y: BOX_HEIGHT - 3.5, width: (width - 10) * share, height: 2.5, rx: 1 }),
    svg("text", { class: "title", x: 10, y: 16 }, title),
    svg("text", { class: "note", x: 10, y: 29.5 }, subtitle),
    aside && svg("text", { class: "note", x: width - 10, y: 16, "text-anchor": "end" }, aside)));
}
