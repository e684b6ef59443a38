// Finds repeated layers. The first of each run stays in the graph, and one box stands for the rest.

const LONGEST_LAYER = 1000;
const FEWEST_FOLDED = 8;

/** Each stretch in which the numbers repeat. The one that hides the most comes first. */
function repetitions(looks) {
  const found = [];
  for (let period = 1; period <= Math.min(LONGEST_LAYER, looks.length / 2); period++) {
    for (let start = period, end; start < looks.length; start = end + 1) {
      for (end = start; end < looks.length && looks[end] === looks[end - period]; ) end++;
      const length = end - start - ((end - start) % period);
      if (length >= FEWEST_FOLDED) found.push({ period, start, length });
    }
  }
  return found.sort((a, b) => b.length - a.length || a.period - b.period);
}

/** For each hidden item, its fold. Items in a row can merge, since all come after their inputs. */
function foldsOf(items, noun) {
  const steps = items.filter((x) => x.kind === noun && x.inputs.length && !x.isPort);
  const numbers = new Map();
  const looks = steps.map(({ title, subtitle, weights, lacks }) => {
    const look = JSON.stringify([title, subtitle, weights?.map((x) => x.subtitle), lacks]);
    if (!numbers.has(look)) numbers.set(look, numbers.size);
    return numbers.get(look);
  });
  const [folds, isHidden] = [new Map(), new Uint8Array(steps.length)];
  for (const { period, start, length } of repetitions(looks)) {
    if (isHidden.subarray(start - period, start + length).includes(1)) continue;
    isHidden.fill(1, start, start + length);
    const members = steps.slice(start, start + length);
    const fold = item("fold", null, {
      members,
      title: counted(length / period, "more layer"),
      subtitle: `like the ${counted(period, noun)} above`,
      name: "Click to unfold",
      family: "other",
      inputs: members.flatMap((member) => member.inputs),
      lacks: members.flatMap((member) => member.lacks ?? []),
      time: sum(members, (member) => member.seconds ?? 0),
    });
    for (const member of members) folds.set(member, fold);
  }
  // Weights, and inputs and outputs such as caches, go with their layers.
  const readers = new Map();
  for (const user of items) {
    for (const x of user.inputs) readers.set(x, (readers.get(x) ?? new Set()).add(folds.get(user)));
  }
  for (const [x, [fold, ...others]] of readers) {
    if (!x.inputs.length && !x.lacks?.length && fold && !others.length) folds.set(x, fold);
  }
  for (const x of items.filter((x) => x.kind !== noun || x.isOutput)) {
    const fold = folds.get(x.inputs[0]);
    if (fold && x.inputs[0] !== fold.members.at(-1)) folds.set(x, fold);
  }
  return folds;
}
