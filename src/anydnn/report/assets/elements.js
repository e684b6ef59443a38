// Making elements, and writing numbers. Text only ever enters the page as text nodes.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);
const note = (text) => html("span", { class: "note" }, text);
const swatch = (family) => html("span", { class: `swatch ${family}` });
const card = (title, explanation, ...children) =>
  html("div", { class: "card" }, html("h2", {}, title), html("p", { class: "note" }, explanation), children);

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const most = (items, of) => items.reduce((best, item) => Math.max(best, of(item)), -Infinity);
const least = (items, of) => -most(items, (item) => -of(item));
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);

function scaled(x, step, units, digits = 3) {
  const power = clamp(Math.floor(Math.log(x) / Math.log(step) + 1e-9), 0, units.length - 1);
  return `${Number((x / step ** power).toPrecision(digits))} ${units[power]}`.trim();
}

const asBytes = (x) => scaled(x, 1024, ["bytes", "KiB", "MiB", "GiB"], 4);
const asTime = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);
const asRate = (x, unit) => scaled(x, 1000, ["", "k", "M", "G", "T", "P"].map((p) => p + unit));
const asShare = (x) => `${(100 * x).toFixed(x < 0.1 ? 1 : 0)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** A table that sorts by any column. A column has a `title`, a `key`, and may have a `show`. */
function sortableTable(columns, items, first) {
  const rows = new Map(items.map((item) => {
    const cells = columns.map(({ key, show = (x) => x, kind = "" }) =>
      html("td", { class: kind }, show(key(item), item)));
    return [item, standsFor(item, html("tr", {}, cells))];
  }));
  const body = html("tbody");
  const heads = columns.map((column) =>
    html("th", { class: column.kind ?? "" }, html("button", { click: () => sortBy(column) }, column.title)));
  function sortBy(column) {
    const head = heads[columns.indexOf(column)];
    const sign = head.getAttribute("aria-sort") === "descending" ? 1 : -1;
    for (const other of heads) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const order = (a, b) => sign * ((column.key(a) > column.key(b)) - (column.key(a) < column.key(b)));
    for (const item of [...items].sort(order)) body.append(rows.get(item));
  }
  sortBy(columns.find((column) => column.title === first));
  return html("table", {}, html("thead", {}, html("tr", {}, heads)), body);
}

/** The frame of a chart. Each axis has a `place` function from 0 to 1, `ticks` and a `label`. */
function chart(height, across, up, caption) {
  const width = Math.max(document.querySelector("main").clientWidth - 85, 480);
  const [left, right, top, bottom] = [82, width - 14, 10, height - 38];
  const x = (value) => left + (right - left) * across.place(value);
  const y = (value) => bottom - (bottom - top) * up.place(value);
  const text = (x, y, anchor, words) => svg("text", { class: "note", x, y, "text-anchor": anchor }, words);
  const frame = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" },
    up.ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      text(left - 8, y(tick) + 4, "end", up.label(tick)),
    ]),
    across.ticks.map((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom + 4 }),
      text(x(tick), bottom + 17, "middle", across.label(tick)),
    ]),
    text((left + right) / 2, height - 3, "middle", caption));
  return { frame, x, y, text };
}

function linearAxis(end, step, label) {
  const ticks = Array.from({ length: Math.floor(end / step) + 1 }, (_, n) => n * step);
  return { place: (x) => x / end, ticks, label };
}

function logarithmicAxis(low, high, label) {
  const [start, end] = [Math.log10(low / 1.6), Math.log10(high * 1.6)];
  const ticks = [];
  for (let power = Math.floor(start); power <= end; power++) {
    const steps = (end - start < 3.5 ? [1, 2, 5] : [1]).map((step) => step * 10 ** power);
    ticks.push(...steps.filter((x) => x >= 10 ** start && x <= 10 ** end));
  }
  return { place: (x) => (Math.log10(x) - start) / (end - start), ticks, label, low: 10 ** start, high: 10 ** end };
}
