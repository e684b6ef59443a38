// The side panel: all that is known of the chosen node, kernel or buffer.

const MOST_LINKS = 200;

const section = (title, ...content) => (content.flat().length ? [html("h3", {}, title), content] : []);
const shortened = (text) => (text.length > 400 ? `${text.slice(0, 400)}…` : text);
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value).replaceAll(",", ", "));

function factList(facts) {
  const rows = Object.entries(facts).filter(([, value]) => value !== undefined && value !== "");
  const terms = rows.map(([name, value]) => [html("dt", {}, name), html("dd", {}, asText(value))]);
  return rows.length ? html("dl", {}, terms) : [];
}

function links(targets, limit = MOST_LINKS) {
  const shown = targets.slice(0, limit).map((target) =>
    html("button", { click: () => choose(target), title: target.name },
      html("span", {}, swatch(target.lacks?.length ? "unsupported" : target.family), target.title),
      note(target.title === target.name ? "" : target.name),
      target.kind !== "kernel" ? target.subtitle : target.seconds ? asTime(target.seconds) : ""));
  return targets.length > limit ? [...shown, note(`and ${targets.length - limit} more`)] : shown;
}

const refusals = (reasons) => reasons.map((reason) => html("p", { class: "unsupported" }, reason));

const TOKENS = new RegExp([
  /(?<comment>\/\/.*|\/\*[^]*?\*\/)/,
  /(?<directive>^[ \t]*#\s*\w+)/,
  /\b(?<keyword>KERNEL|(?:__)?(?:kernel|global|local|constant|private)|const|restrict|static|inline|if|else|for|while|return|void|bool|asm|volatile|typedef|(?:u?(?:char|short|int|long)|half|float|double)\d*)\b/,
  /\b(?<number>\d[\w.]*)/,
].map((pattern) => pattern.source).join("|"), "gm");

function listing(source) {
  const pieces = [];
  let end = 0;
  for (const match of source.matchAll(TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    pieces.push(source.slice(end, match.index), html("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  return html("pre", { tabindex: 0 }, pieces, source.slice(end));
}

function kernelSections(kernel) {
  const { seconds, flops, bytes, record } = kernel;
  const rate = (amount, unit) => (seconds ? `, at ${asRate(amount / seconds, unit)}` : "");
  return {
    cost: section("Cost", factList({
      time: seconds ? `${asTime(seconds)}, ${asShare(seconds / totalSeconds)} of the run` : "",
      launches: record.launches === 1 ? "" : record.launches,
      arithmetic: flops ? asRate(flops, "FLOP") + rate(flops, "FLOP/s") : "",
      memory: asBytes(bytes) + rate(bytes, "B/s"),
      roofline: seconds ? `${asShare(shareOfRoof(kernel))} of the device's limit` : "",
    })),
    reasons: section("Why this kernel", factList(record["kernels considered"])),
    source: section("Source", listing(data.sources[record.source])),
  };
}

const DETAILS = {
  node(node) {
    const { id, type, dependencies, users, implementation, unsupported, name, ...blocks } = node.record;
    const { "output layout": layout, "kernels considered": verdicts, ...own } = blocks;
    const padding = layout?.["padding info"];
    const isPadded = padding && Object.values(padding).flat().some(Boolean);
    return [
      section("Unsupported", refusals(node.lacks)),
      section("Result", layout ? factList({ ...layout, size: layout.size ?? "", "padding info": isPadded ? padding : "" }) : []),
      Object.entries(own).map(([title, block]) => section(title, factList(block))),
      section("Inputs", links(node.inputs.filter((x) => !node.weights.includes(x)))),
      section("Weights", links(node.weights)),
      section("Users", links(named(users))),
      section("Kernels", node.home ? links(node.kernels) : (implementation ?? [])),
      node.home ? Object.values(kernelSections(node.home)) : section("Why", factList(verdicts ?? {})),
    ];
  },
  kernel(kernel) {
    const { cost, reasons, source } = kernelSections(kernel);
    const traffic = [section("Reads", links(kernel.reads)), section("Writes", links(kernel.writes))];
    return [cost, section("Nodes", links(kernel.own)), traffic, reasons, source];
  },
  buffer({ record, writers, readers }) {
    const place = "arena" in record ? `arena ${record.arena}, from byte ${record.offset.toLocaleString("en")}` : "";
    const used = `kernels ${record.first} to ${record.last}`;
    return [
      section("Buffer", factList({ kind: record.kind, type: record.dtype, size: asBytes(record.bytes), place, used })),
      section("Written by", links(writers)),
      section("Read by", links(readers)),
    ];
  },
};

function portList(ports) {
  const described = ({ subtitle, record }) => new Set([subtitle, record["output layout"]?.["data type"]].filter(Boolean));
  return factList(Object.fromEntries(ports.map((port) => [port.title, [...described(port)].join(", ") || "undeclared"])));
}

function fileSections({ producer, opsets, metadata, weights }) {
  const versions = Object.entries(opsets).map((pair) => pair.join(" ")).join(", ");
  const totals = Object.entries(weights).map(([type, { tensors, elements, bytes }]) =>
    [type, `${counted(tensors, "tensor")}, ${counted(elements, "element")}, ${asBytes(bytes)}`]);
  return [
    section("File", factList({ producer, opsets: versions })),
    section("Metadata", factList(Object.fromEntries(Object.entries(metadata).map(([key, text]) => [key, shortened(text)])))),
    section("Weights", factList(Object.fromEntries(totals))),
  ];
}

function overview() {
  const weights = largestFirst(new Set(nodes.flatMap((node) => node.weights)));
  const slowest = [...kernels].sort((a, b) => b.seconds - a.seconds).slice(0, 10);
  return [
    html("h2", {}, "Overview"),
    note("Click a node or a kernel for its description, its source and why it was chosen."),
    section("Unsupported", refusals(data.file?.unsupported ?? []), links(nodes.filter((node) => node.lacks.length), 5)),
    data.file ? fileSections(data.file) : [],
    section("Inputs", portList(nodes.filter((node) => node.isInput))),
    section("Outputs", portList(nodes.filter((node) => node.isOutput))),
    section("Largest weights", links(weights, 5)),
    section("Slowest kernels", totalSeconds ? links(slowest) : []),
    section("Colours", kernels.length ? familyLegend().map((entry) => html("div", {}, entry)) : []),
    section("Moving around", factList({
      pan: "drag, scroll, or use the strip beside a graph",
      zoom: "Ctrl and scroll, or pinch",
      search: "/, then Enter for the next match",
      back: "Esc",
    })),
  ];
}

function familyLegend() {
  return Object.entries(FAMILIES).flatMap(([family, words]) => {
    const members = kernels.filter((kernel) => kernel.family === family);
    const share = totalSeconds ? ` ${asShare(sum(members, (kernel) => kernel.seconds) / totalSeconds)}` : "";
    return members.length ? html("span", {}, swatch(family), words, note(share)) : [];
  });
}

function showDetails(target) {
  const title = target?.kind === "node" ? target.record.type : target?.title;
  const under = target?.kind === "kernel" ? `kernel ${target.number}: ${target.subtitle}` : target?.name;
  const content = target ? [html("h2", {}, title), note(under), DETAILS[target.kind](target)] : overview();
  byId("details").replaceChildren(html("div", {}, content));
  byId("details").scrollTop = 0;
  // The listing opens at the kernel itself, below the helpers and accessors that it calls.
  const entry = [...document.querySelectorAll("pre .keyword")].findLast((word) => /kernel$/i.test(word.textContent));
  if (entry) entry.parentElement.scrollTop = entry.offsetTop - 10;
}
