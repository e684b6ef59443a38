// Lays a graph out in layers from top to bottom. All the edges that leave a box share one trunk,
// so that a mask read by every layer of a network costs one line, not one for each reader.

const ROW_GAP = 22;
const BOX_GAP = 18;
const TRUNK_GAP = 12;
const MOST_BENDS = 60000;
const SWEEPS = 6;

/** `boxes` come after their inputs, and have a width. Gives each an x and a y, and its edges. */
function layOut(boxes, boxHeight) {
  assignRanks(boxes);
  const layers = Array.from({ length: most(boxes, (box) => box.rank) + 1 }, () => []);
  const longest = longestTrunk(boxes);
  for (const box of boxes) layers[box.rank].push(Object.assign(box, { above: [], below: [] }));
  for (const box of boxes) growTrunk(box, layers, longest);
  orderLayers(layers);
  placeLayers(layers);
  const pitch = boxHeight + ROW_GAP;
  layers.forEach((layer, rank) => layer.forEach((point) => (point.y = rank * pitch)));
  for (const box of boxes) Object.assign(box, edgesFrom(box, boxHeight));
  const points = layers.flat();
  return {
    left: least(points, (point) => point.x - point.width / 2),
    right: most(points, (point) => point.x + point.width / 2),
    bottom: layers.length * pitch - ROW_GAP,
  };
}

/** As early as its inputs allow, and then as late as its users do, where that shortens edges. */
function assignRanks(boxes) {
  for (const box of boxes) box.users = [];
  for (const box of boxes) {
    box.rank = Math.max(most(box.inputs, (input) => input.rank) + 1, 0);
    for (const input of box.inputs) input.users.push(box);
  }
  const spine = new Set();
  for (let box = boxes.reduce((a, b) => (b.rank > a.rank ? b : a)); box; ) {
    spine.add(box);
    box = box.inputs.find((input) => input.rank === box.rank - 1);
  }
  for (const box of boxes) box.isSpine = spine.has(box);
  for (const box of [...boxes].reverse()) {
    if (box.users.length && box.inputs.length < 2) box.rank = least(box.users, (user) => user.rank) - 1;
  }
}

/** Edges longer than this go straight to their ends, which bounds the work on any graph. */
function longestTrunk(boxes) {
  const spans = boxes.map((box) => Math.max(most(box.users, (user) => user.rank) - box.rank, 0));
  let longest = most(spans, (span) => span);
  while (longest > 1 && sum(spans, (span) => Math.min(span, longest)) > MOST_BENDS) longest >>= 1;
  return longest;
}

function growTrunk(box, layers, longest) {
  const link = (upper, lower) => (upper.below.push(lower), lower.above.push(upper));
  box.trunk = [box];
  for (const user of box.users.filter((user) => user.rank - box.rank <= longest)) {
    while (box.trunk.length < user.rank - box.rank) {
      const bend = { width: 0, above: [], below: [] };
      layers[box.rank + box.trunk.length].push(bend);
      link(box.trunk.at(-1), bend);
      box.trunk.push(bend);
    }
    link(box.trunk[user.rank - box.rank - 1], user);
  }
}

/** Sorts each layer by the mean place of its neighbours, down and up in turn. */
function orderLayers(layers) {
  const number = (layer) => layer.forEach((point, n) => (point.place = (n + 0.5) / layer.length));
  layers.forEach(number);
  for (let sweep = 0; sweep <= SWEEPS; sweep++) {
    const side = sweep % 2 ? "below" : "above";
    for (const layer of sweep % 2 ? [...layers].reverse() : layers) {
      for (const point of layer) {
        if (point[side].length) point.place = sum(point[side], (p) => p.place) / point[side].length;
      }
      number(layer.sort((a, b) => a.place - b.place));
    }
  }
}

/** The longest path is drawn to the axis, and all else to its neighbours, a trunk most of all. */
function placeLayers(layers) {
  for (const layer of layers) spread(layer, layer.map((point) => [0, point.isSpine ? 1e3 : 1]));
  for (let sweep = 0; sweep <= 2 * SWEEPS; sweep++) {
    for (const layer of sweep % 2 ? [...layers].reverse() : layers) {
      spread(layer, layer.map((point) => {
        if (point.isSpine) return [0, 1e3];
        const others = [...point.above, ...point.below];
        const pull = (other) => (point.width || other.width ? 1 : 30);
        const weight = sum(others, pull);
        return weight ? [sum(others, (other) => other.x * pull(other)) / weight, weight] : [point.x, 1];
      }));
    }
  }
  for (const box of layers.flat()) if (box.trunk) straighten(box.trunk.slice(1), layers, box.rank + 1);
}

const gapBetween = (a, b) => (a.width + b.width) / 2 + (a.width && b.width ? BOX_GAP : TRUNK_GAP);

/** The places nearest to the wishes that keep the order and the gaps, by pooling neighbours. */
function spread(layer, wishes) {
  const offsets = [0];
  for (let n = 1; n < layer.length; n++) offsets.push(offsets[n - 1] + gapBetween(layer[n - 1], layer[n]));
  const pools = [];
  wishes.forEach(([x, weight], n) => {
    const pool = { x: x - offsets[n], weight, count: 1 };
    while (pools.length && pools.at(-1).x > pool.x) {
      const last = pools.pop();
      pool.x = (pool.x * pool.weight + last.x * last.weight) / (pool.weight + last.weight);
      pool.weight += last.weight;
      pool.count += last.count;
    }
    pools.push(pool);
  });
  let n = 0;
  for (const pool of pools) {
    for (const end = n + pool.count; n < end; n++) Object.assign(layer[n], { x: pool.x + offsets[n], slot: n });
  }
}

/** Makes each stretch of a trunk vertical for as long as its neighbours leave room. */
function straighten(bends, layers, firstRank) {
  for (let start = 0, end = 0; start < bends.length; start = end) {
    let [low, high] = [-Infinity, Infinity];
    for (; end < bends.length; end++) {
      const bend = bends[end];
      const [before, after] = [-1, 1].map((side) => layers[firstRank + end][bend.slot + side]);
      const from = Math.max(low, before ? before.x + gapBetween(before, bend) : low);
      const to = Math.min(high, after ? after.x - gapBetween(bend, after) : high);
      if (from > to + 0.5 && end > start) break;
      [low, high] = [from, to];
    }
    const stretch = bends.slice(start, end);
    const x = clamp(sum(stretch, (bend) => bend.x) / stretch.length, low, high);
    for (const bend of stretch) bend.x = x;
  }
}

/** SVG paths: `near` along the trunk, and `far` for the edges that have none. */
function edgesFrom(box, boxHeight) {
  const round = (x) => Math.round(x * 10) / 10;
  const curve = (upper, lower) => {
    const [x0, y0, y1] = [round(upper.x), upper.y + boxHeight, lower.y];
    // A line from the side meets a box near that side, clear of the one from above.
    const x1 = round(lower.x + clamp((x0 - lower.x) / 2.5, -lower.width / 3, lower.width / 3));
    const middle = (y0 + y1) / 2;
    return `M${x0} ${y0}C${x0} ${middle} ${x1} ${middle} ${x1} ${y1}`;
  };
  const [near, far] = [[], []];
  box.trunk.slice(1).forEach((bend, n) => near.push(`${curve(box.trunk[n], bend)}v${boxHeight}`));
  for (const user of box.users) {
    const fork = box.trunk[user.rank - box.rank - 1];
    (fork ? near : far).push(curve(fork ?? box, user));
  }
  return { near: near.join(""), far: far.join("") };
}
