// Memory over time: how much is in use at each kernel, and where in the arenas it lies.

const bytesOf = (list) => sum(list, (buffer) => buffer.record.bytes);
const arenaBytes = sum(data.arenas, (bytes) => bytes);

function memoryChart(height, bytes) {
  const step = Math.max(10 ** Math.floor(Math.log10(kernels.length / 2)), 1);
  const across = linearAxis(kernels.length, kernels.length / step > 10 ? 2 * step : step, String);
  const up = linearAxis(bytes * 1.04, 2 ** Math.max(Math.ceil(Math.log2(bytes / 6)), 0), asBytes);
  return chart(height, across, up, "kernels, in order");
}

function bytesInUse() {
  const changes = new Float64Array(kernels.length + 1);
  for (const { record } of ofKind("activation")) {
    changes[record.first] += record.bytes;
    changes[record.last + 1] -= record.bytes;
  }
  const { frame, x, y, text } = memoryChart(210, arenaBytes * 1.1);
  let [inUse, peak] = [0, 0];
  for (const kernel of kernels) {
    peak = Math.max(peak, (inUse += changes[kernel.number]));
    const shape = { x: x(kernel.number), width: x(1) - x(0), y: y(inUse), height: y(0) - y(inUse) };
    frame.append(standsFor(kernel, svg("rect", { class: `mark ${kernel.family}`, ...shape }, tooltip(kernel))));
  }
  frame.append(svg("path", { class: "roof", d: `M${x(0)} ${y(arenaBytes)}H${x(kernels.length)}` }),
    text(x(kernels.length), y(arenaBytes) - 6, "end", `allocated: ${asBytes(arenaBytes)}`));
  const unshared = asBytes(bytesOf(ofKind("activation")));
  return card("Working memory in use", `At most ${asBytes(peak)} is alive at once. Without reuse these buffers would take ${unshared}.`, frame);
}

function arenaMap() {
  const { frame, x, y } = memoryChart(300, arenaBytes);
  for (const buffer of ofKind("activation")) {
    const { arena, offset, bytes, first, last } = buffer.record;
    const start = sum(data.arenas.slice(0, arena), (size) => size) + offset;
    const shape = { x: x(first), width: x(last + 1) - x(first), y: y(start + bytes), height: y(start) - y(start + bytes) };
    frame.append(standsFor(buffer, svg("rect", { class: `mark ${buffer.family}`, ...shape }, tooltip(buffer))));
  }
  return card("Where each buffer lies", "A buffer holds its addresses from the kernel that writes it to the last that reads it.", frame);
}

function drawMemory() {
  const table = sortableTable([
    { title: "kind", kind: "words", key: (b) => b.record.kind, show: (kind, b) => [swatch(b.family), kind] },
    { title: "holds", kind: "words long", key: (b) => b.name },
    { title: "type", key: (b) => b.record.dtype },
    { title: "first", key: (b) => b.record.first },
    { title: "last", key: (b) => b.record.last },
    { title: "size", key: (b) => b.record.bytes, show: asBytes },
  ], buffers, "size");
  if (arenaBytes) byId("memory").append(bytesInUse(), arenaMap());
  const lasting = `Weights take ${asBytes(bytesOf(ofKind("weights", "variable")))}, and inputs and outputs ${asBytes(bytesOf(ofKind("input", "output")))}.`;
  byId("memory").append(card("Buffers", lasting, table));
}
