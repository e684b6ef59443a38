// Where the time goes: in order, against the roofline, and as a table.

function timeline() {
  const step = 10 ** Math.floor(Math.log10(totalSeconds / 2));
  const across = linearAxis(totalSeconds, totalSeconds / step > 10 ? 2 * step : step, asTime);
  const { frame, x, y } = chart(150, across, linearAxis(1, 0.5, (share) => `${100 * share}%`), "time on the device");
  let clock = 0;
  for (const kernel of kernels) {
    const [left, right] = [x(clock), x((clock += kernel.seconds))];
    const upper = Math.min(y(Math.min(shareOfRoof(kernel), 1)), y(0) - 3);
    const shape = { x: left, width: right - left, y: upper, height: y(0) - upper };
    frame.append(standsFor(kernel, svg("rect", { class: `mark ${kernel.family}`, ...shape }, tooltip(kernel))));
  }
  const explanation = "A bar is as wide as its kernel's time, and as high as its share of the device's limit. The wide, low ones have the most to gain.";
  return card("Kernels in order", explanation, frame, html("div", { class: "legend" }, familyLegend()));
}

function roofline() {
  const { flops: peak, bandwidth } = data.roofline;
  const points = kernels.filter((kernel) => kernel.flops && kernel.bytes && kernel.seconds);
  const [intensity, speed] = [(k) => k.flops / k.bytes, (k) => k.flops / k.seconds];
  const ridge = peak / bandwidth;
  const range = (of, low, high) => [Math.min(least(points, of), low), Math.max(most(points, of), high)];
  const across = logarithmicAxis(...range(intensity, ridge / 20, ridge * 5), (x) => String(Number(x.toPrecision(1))));
  const up = logarithmicAxis(...range(speed, bandwidth * across.low * 1.6, peak * 1.1), (x) => asRate(x, "FLOP/s"));
  const { frame, x, y, text } = chart(320, across, up, "operations for each byte moved");
  const corners = [[across.low, bandwidth * across.low], [ridge, peak], [across.high, peak]];
  const [[x0, y0], [x1, y1], [x2]] = corners.map(([a, b]) => [x(a), y(b)]);
  const slope = text(0, -9, "end", `memory: ${asRate(bandwidth, "B/s")}`);
  slope.setAttribute("transform", `translate(${x1 - (x1 - x0) / 12} ${y1 - (y1 - y0) / 12}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})`);
  frame.append(svg("path", { class: "roof", d: `M${x0} ${y0}L${x1} ${y1}H${x2}` }), slope,
    text(x1, y1 - 9, "start", `arithmetic: ${asRate(peak, "FLOP/s")}`));
  const slowest = most(points, (kernel) => kernel.seconds);
  for (const kernel of [...points].sort((a, b) => b.seconds - a.seconds)) {
    const shape = { cx: x(intensity(kernel)), cy: y(speed(kernel)), r: 2.5 + 7 * Math.sqrt(kernel.seconds / slowest) };
    frame.append(standsFor(kernel, svg("circle", { class: `mark ${kernel.family}`, ...shape }, tooltip(kernel))));
  }
  const explanation = "The roof was measured on this device, by streaming a large buffer, and as the best rate of a large matrix product or of any product here. A kernel whose data stays in a cache can lie above it. Area shows time.";
  return card("Roofline", explanation, frame);
}

function drawTime() {
  const rate = (unit) => (x) => (x ? asRate(x, unit) : "");
  const table = sortableTable([
    { title: "#", key: (k) => k.number },
    { title: "kernel", kind: "words", key: (k) => k.title, show: (title, k) => [swatch(k.family), title] },
    { title: "nodes", kind: "words long", key: (k) => k.subtitle, show: (types, k) => [`${types} `, note(k.name)] },
    { title: "time", key: (k) => k.seconds, show: asTime },
    { title: "share", key: (k) => k.seconds / totalSeconds, show: asShare },
    { title: "arithmetic", key: (k) => k.flops / k.seconds || 0, show: rate("FLOP/s") },
    { title: "memory", key: (k) => k.bytes / k.seconds || 0, show: rate("B/s") },
    { title: "of limit", key: shareOfRoof, show: asShare },
  ], kernels, "time");
  byId("time").append(timeline(), roofline(), card("Time for each kernel", "Click a heading to sort.", table));
}
