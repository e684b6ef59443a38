// The report's data as linked items: nodes as written, kernels, and buffers.

const data = JSON.parse(byId("data").textContent);
const FAMILIES = {
  product: "products and convolutions",
  reduction: "reductions and norms",
  window: "sliding windows",
  map: "element by element",
  other: "other",
};

const PLAIN_NAMES = new Map([["mutable_data", "weights"], ["data", "constant"]]);
const VIEWS = /^(reshape|transpose|squeeze|unsqueeze|flatten|expand|identity)$/i;

function familyOf(template) {
  if (/^(gem[mv]|attention|winograd)/.test(template)) return "product";
  if (/^(reduce|row|scan)/.test(template)) return "reduction";
  if (/^(pooling|depthwise)/.test(template)) return "window";
  return /^map/.test(template) ? "map" : "other";
}

const item = (kind, record, rest) => ({ kind, record, inputs: [], elements: [], ...rest });

const nodes = data.nodes.map((record) => {
  const layout = record["output layout"];
  const isInput = record.type === "input_layout";
  const isOutput = record.type === "output" && "name" in record;
  const lacks = record.unsupported ?? [];
  return item("node", record, {
    title: isInput ? record.id : isOutput ? record.name : (PLAIN_NAMES.get(record.type) ?? record.type),
    subtitle: layout?.size ? layout.size.join(" × ") || "scalar" : (layout?.["data type"] ?? ""),
    name: record.id,
    lacks,
    isInput,
    isOutput,
    isPort: isInput || isOutput,
    isWeight: PLAIN_NAMES.has(record.type),
    family: "other",
    kernels: [],
    isMinor: !isInput && !isOutput && !lacks.length && /^(none|folded)/.test(record.implementation ?? "none"),
  });
});
const nodeById = new Map(nodes.map((node) => [node.name, node]));
const named = (ids) => [...new Set(ids)].map((id) => nodeById.get(id)).filter(Boolean);
for (const node of nodes) {
  node.inputs = named(node.record.dependencies);
  node.weights = node.inputs.filter((x) => x.isWeight && x.record["output layout"]?.size?.length);
}
const operators = nodes.filter((node) => !node.isPort && !node.isWeight);
const elementsOf = (node) => node.record["output layout"].size.reduce((a, b) => a * b, 1);
const largestFirst = (weights) => [...weights].sort((a, b) => elementsOf(b) - elementsOf(a));

const kernels = data.kernels.map((record, number) => {
  const own = named(record.nodes);
  const launches = record.launches ?? 1;
  const kernel = item("kernel", record, {
    number,
    own,
    title: record.kernel,
    family: familyOf(record.kernel),
    seconds: record.seconds ?? 0,
    flops: record.flops * launches,
    bytes: record.bytes * launches,
  });
  for (const node of own) node.kernels.push(kernel);
  return kernel;
});

// A node can reach into several kernels, which prepare its operands or read its result in place.
for (const node of nodes) {
  node.home = node.kernels.find((kernel) => kernel.family !== "map") ?? node.kernels[0];
  node.family = node.home?.family ?? "other";
}
for (const kernel of kernels) {
  const firstFilled = (...lists) => lists.find((list) => list.length) ?? [];
  kernel.residents = firstFilled(kernel.own.filter((node) => node.home === kernel), kernel.own);
  const computing = firstFilled(kernel.residents.filter((node) => !VIEWS.test(node.record.type)), kernel.residents);
  kernel.subtitle = computing.map((node) => node.record.type).join(" · ") || kernel.record.nodes.join(" · ");
  kernel.name = computing.map((node) => node.name).join(", ");
}
const totalSeconds = sum(kernels, (kernel) => kernel.seconds);

// A node without a kernel is minor only if no data from an input passes through it to a kernel.
const carriesData = new Set();
for (const node of nodes) {
  const { type } = node.record;
  const read = /^(Shape|Size)$/.test(type) ? [] : type === "CastLike" ? node.inputs.slice(0, 1) : node.inputs;
  const isFed = read.some((input) => carriesData.has(input));
  if (node.isInput || node.lacks.length || isFed) carriesData.add(node);
  node.isMinor &&= !carriesData.has(node);
}

const buffers = data.buffers.map((record) =>
  item("buffer", record, {
    title: record.kind === "input" || record.kind === "output" ? record.name : record.kind,
    subtitle: asBytes(record.bytes),
    name: record.name,
    family: "other",
    isMinor: record.kind !== "input" && record.kind !== "output",
    writers: [],
    readers: [],
  }));
const bufferById = new Map(buffers.map((buffer) => [buffer.record.id, buffer]));
for (const kernel of kernels) {
  kernel.reads = kernel.record.reads.map((id) => bufferById.get(id));
  kernel.writes = kernel.record.writes.map((id) => bufferById.get(id));
  kernel.inputs = [...new Set(kernel.reads.flatMap((b) => (b.writers.length ? b.writers : [b])))];
  for (const buffer of kernel.reads) buffer.readers.push(kernel);
  for (const buffer of kernel.writes) {
    buffer.writers.push(kernel);
    if (buffer.record.kind === "activation") buffer.family = kernel.family;
  }
}
const ofKind = (...kinds) => buffers.filter((buffer) => kinds.includes(buffer.record.kind));
for (const buffer of ofKind("output")) buffer.inputs = buffer.writers;

// The limit on arithmetic is the best rate seen, whether in the large product or in the model.
const rateOf = (kernel) => (kernel.family === "product" && kernel.seconds ? kernel.flops / kernel.seconds : 0);
if (data.roofline) data.roofline.flops = Math.max(data.roofline.flops, most(kernels, rateOf));

/** The time that the device's limits allow a kernel, over the time that it took. */
function shareOfRoof({ flops, bytes, seconds }) {
  const { flops: peak, bandwidth } = data.roofline;
  return seconds ? Math.max(flops / peak, bytes / bandwidth) / seconds : 0;
}

/** Makes an element show an item's state, and choose the item when it is clicked. */
function standsFor(target, element) {
  target.elements.push(element);
  element.addEventListener("click", () => choose(target));
  return element;
}

const tooltip = (target) => svg("title", {}, `${target.title}: ${target.subtitle}\n${target.name}`);
