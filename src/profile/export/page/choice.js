// What a reader can point at or choose. A choice is an object with one key, whose value is an index:
// `bar`, `gap` (the one before that bar), `buffer`, or `level` (of the live memory).

/** The start and the end of a choice. */
function spanOf({ bar, gap, buffer, level }) {
  if (bar !== undefined) return [starts[bar], ends[bar]];
  if (gap !== undefined) return [idleFrom[gap], starts[gap]];
  if (buffer !== undefined) return [buffers[buffer].start, buffers[buffer].end];
  return [levelTimes[level], levelTimes[level + 1] ?? wall];
}

/** The one figure that stands for a choice in a list: a buffer's size, or else a duration. */
function amountOf(choice) {
  if (choice.buffer !== undefined) return showBytes(buffers[choice.buffer].bytes);
  const [start, end] = spanOf(choice);
  return showTime(end - start);
}

const isLive = (buffer, level) => buffers[buffer].firstLevel <= level && level < buffers[buffer].endLevel;

/** The buffers that a level counts, the largest first. */
function liveAt(level) {
  return [...buffers.keys()].filter((buffer) => isLive(buffer, level)).sort((a, b) => buffers[b].bytes - buffers[a].bytes);
}

