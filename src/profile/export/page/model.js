// The profile's data, indexed for drawing, and numbers as people read them.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { bars, rows, texts } = data;
const opCount = bars.node.length;
const wall = data.wall || 1;

/** The time in sight, and the reader's choice. While a search is on, `matches` is nonzero for each text that it finds. */
const state = { from: 0, to: wall, chosen: null, matches: null };

const starts = Float64Array.from(bars.start);
const ends = Float64Array.from(bars.end);
const rowOf = new Uint32Array(starts.length);
rows.forEach((row, number) => row.bars.forEach((bar) => (rowOf[bar] = number)));

/** For each bar, its place on the critical path, or -1. */
const pathPlace = new Int32Array(starts.length).fill(-1);
data.path.forEach((bar, place) => (pathPlace[bar] = place));

/** For each bar, when and why its lane fell idle before it. With no gap, that is its own start. */
const idleFrom = starts.slice();
const idleCause = new Uint32Array(starts.length);
for (const [bar, start, cause] of data.gaps) [idleFrom[bar], idleCause[bar]] = [start, cause];

const levelTimes = Float64Array.from(data.levels, ([at]) => at);
const levelBytes = Float64Array.from(data.levels, ([, bytes]) => bytes);
/** The level at which the most bytes are live, and the op that starts it. Null if none ever are. */
const peak = data.peak && { level: data.peak[0], bar: data.peak[1] };

const buffers = data.buffers.map(([name, offset, bytes, firstLevel, endLevel, users]) => {
  return { name, offset, bytes, firstLevel, endLevel, users, start: levelTimes[firstLevel], end: levelTimes[endLevel] };
});

const causeBefore = (bar) => data.causes[idleCause[bar]];
const nameOf = (bar) => texts[bars.name[bar]];
const isDimmed = (name) => state.matches !== null && !state.matches[name];
const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

/** The place after or before `place` in a list, going round at the ends. From -1 it is the first or the last. */
const stepped = (place, step, length) => ((place < 0 ? Math.min(step, 0) : place + step) + length) % length;

/** The first index below `length` at which `isBefore` is false. */
function partition(length, isBefore) {
  let low = 0;
  for (let high = length; low < high; ) {
    const middle = (low + high) >>> 1;
    if (isBefore(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const digits = (value) => value.toFixed(value < 9.995 ? 2 : value < 99.95 ? 1 : 0);
const unitFor = (us) => (us < 999.5 ? [1, "µs"] : us < 999500 ? [1e3, "ms"] : [1e6, "s"]);

function showTime(us) {
  const [size, unit] = unitFor(us);
  return `${us === 0 ? 0 : digits(us / size)} ${unit}`;
}

/** A moment, with the digits that tell it from one `step` away. */
function showMoment(us, step, [size, unit] = unitFor(us)) {
  return `${(us / size).toFixed(clamp(Math.ceil(Math.log10(size / step) - 1e-9), 0, 9))} ${unit}`;
}

function showBytes(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  const power = Math.floor(Math.log2(bytes) / 10);
  return `${(bytes / 1024 ** power).toFixed(2)} ${"KMGTPE"[power - 1]}iB`;
}

