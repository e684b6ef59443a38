// The header, the tabs, choosing and searching.

const unwritten = buffers.filter((buffer) => !buffer.writers.length);
const delivered = ofKind("output").filter((buffer) => buffer.writers.length);
const panes = [new Pane("As written", "node", nodes)];
if (kernels.length) panes.push(new Pane("After fusion", "kernel", [...unwritten, ...kernels, ...delivered]));
const everything = byId("everything").firstElementChild;
const folding = byId("folding").firstElementChild;
const state = { chosen: null, matches: [], match: -1 };

const marked = new Map();
function mark(name, elements) {
  for (const element of marked.get(name) ?? []) element.classList.remove(name);
  for (const element of elements) element.classList.add(name);
  marked.set(name, elements);
}

/** What stands for the same work in the other graph. */
function kinOf(target) {
  if (target?.home) return [target.home, ...target.home.residents];
  return target?.residents ?? target?.writers ?? [];
}

function repaint() {
  const { chosen, matches } = state;
  const edges = panes.flatMap((pane) => pane.boxes.get(chosen)?.edges ?? []);
  const inCharts = (chosen?.home?.elements ?? []).filter((element) => !element.classList.contains("box"));
  mark("chosen", [...(chosen?.elements ?? []), ...edges, ...inCharts]);
  mark("kin", kinOf(chosen).flatMap((target) => target.elements));
  const hiding = new Set(panes.flatMap((pane) => matches.flatMap((x) => pane.folds?.get(x) ?? [])));
  mark("found", [...matches, ...hiding].flatMap((target) => target.elements));
  for (const pane of panes) pane.drawStrip();
}

function revealChosen() {
  const targets = [state.chosen, ...kinOf(state.chosen)];
  for (const pane of panes) pane.reveal(targets.find((target) => pane.boxes.has(target)));
}

function choose(clicked) {
  const target = (state.chosen = clicked?.members?.[0] ?? clicked);
  for (const pane of byId("graph").hidden ? [] : panes) for (const x of [target, ...kinOf(target)]) pane.unfold(x);
  showDetails(target);
  repaint();
  revealChosen();
}

function drawGraphs() {
  for (const pane of panes) pane.arrange(everything.checked, folding.checked);
  repaint();
  revealChosen();
}

function showMatches() {
  const { matches, match } = state;
  const words = match < 0 ? `${matches.length} found` : `${match + 1} of ${matches.length}`;
  byId("matches").textContent = byId("search").value.trim() && words;
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = (x) => (x.kind === "node" ? `${x.record.type} ${x.name}${x.lacks.length ? " unsupported" : ""}` : `${x.title} ${x.subtitle} ${x.name}`);
  const isMatch = (target) => words.every((word) => textOf(target).toLowerCase().includes(word));
  const matches = words.length ? [...nodes, ...kernels].filter(isMatch) : [];
  Object.assign(state, { matches: matches.sort((a, b) => Boolean(a.isMinor) - Boolean(b.isMinor)), match: -1 });
  showMatches();
  repaint();
}

function nextMatch(event) {
  const count = state.matches.length;
  if (event.key !== "Enter" || !count) return;
  state.match = event.shiftKey ? (Math.max(state.match, 0) + count - 1) % count : (state.match + 1) % count;
  showMatches();
  choose(state.matches[state.match]);
}

const TABS = [
  { id: "graph", title: "Graph", draw: drawGraphs },
  { id: "time", title: "Time", draw: drawTime, lack: !totalSeconds && "No run was profiled" },
  { id: "memory", title: "Memory", draw: drawMemory, lack: !kernels.length && "There are no kernels" },
];

function showTab(shown) {
  for (const tab of TABS) {
    byId(tab.id).hidden = tab !== shown;
    tab.button.setAttribute("aria-selected", tab === shown);
  }
  byId("everything").hidden = byId("folding").hidden = shown.id !== "graph";
  if (!shown.isDrawn) shown.draw();
  shown.isDrawn = true;
  choose(state.chosen);
}

function drawHeader() {
  document.title = `${data.title} · anydnn`;
  const [title, subtitle] = byId("heading").children;
  title.textContent = data.title;
  subtitle.textContent = [data.device, data.driver, data.precision].filter(Boolean).join(" · ");
  const totals = {
    "time in kernels": totalSeconds && asTime(totalSeconds),
    arithmetic: totalSeconds && asRate(sum(kernels, (kernel) => kernel.flops) / totalSeconds, "FLOP/s"),
    nodes: (data.file ? sum(Object.values(data.file.operators), Number) : operators.length).toLocaleString("en"),
    unsupported: data.file?.unsupported.length,
    weights: data.file && asBytes(sum(Object.values(data.file.weights), (kind) => kind.bytes)),
    kernels: kernels.length && kernels.length.toLocaleString("en"),
    "weights on the device": kernels.length && asBytes(bytesOf(ofKind("weights", "variable"))),
    "working memory": kernels.length && asBytes(arenaBytes),
  };
  for (const [name, value] of Object.entries(totals)) {
    if (value) byId("totals").append(html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  }
}

drawHeader();
for (const tab of TABS) {
  tab.button = html("button", { role: "tab", click: () => showTab(tab) }, tab.title);
  Object.assign(tab.button, { disabled: Boolean(tab.lack), title: tab.lack || "" });
  byId("tabs").append(tab.button);
}
byId("graph").append(...panes.map((pane) => pane.element));
for (const option of [everything, folding]) option.addEventListener("change", drawGraphs);
filled(byId("search"), { input: search, keydown: nextMatch }, []);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") choose(null);
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").select();
  }
});
showDetails(null);
drawGraphs();
TABS[0].isDrawn = true;
showTab(TABS[0]);
