// Draws the rows of bars, and finds what lies under a point.

const ROW = 26;
const BAR = 18;
const PAD = 3;
/** Bars narrower than this many pixels blend into their pixels. */
const THIN = 3;
const MIN_GAP = 24;

/** From the top down: the critical path, then each row, below its heading if it has one. */
const lines = [{ name: "critical path", bars: data.path, isPath: true }];
for (const row of rows) {
  if (row.heading !== null) lines.push({ name: row.heading, bars: [], isHeading: true });
  row.line = lines.push(row) - 1;
}

const topOf = (line) => line * ROW + PAD - byId("scroller").scrollTop;
const strips = new Raster();

/** The places in a line's bars of those in sight, and of one more for the gap before it. */
function inSight({ bars: own }) {
  const first = partition(own.length, (place) => starts[own[place]] < state.from);
  const last = partition(own.length, (place) => starts[own[place]] <= state.to);
  return [Math.max(0, first - 1), Math.min(own.length, last + 1)];
}

/**
 * Blends a line's thin bars into two rows of pixels at `at`: their colours, as strong as the share
 * of each pixel that they cover, and the mark of the critical path. Returns the other bars.
 */
function blendThin(line, pixels, at, sums) {
  const [first, last] = inSight(line);
  const { width, scale } = plot;
  const palette = colours.kinds.map(channels);
  const critical = channels(colours.critical);
  const others = [];
  sums.fill(0);
  for (let place = first; place < last; place++) {
    const bar = line.bars[place];
    const left = (starts[bar] - state.from) * scale;
    const right = Math.max((ends[bar] - state.from) * scale, left + 1e-4);
    if (right - left >= THIN || (starts[bar] - idleFrom[bar]) * scale >= MIN_GAP) others.push(bar);
    if (right - left >= THIN) continue;
    const colour = palette[bars.kind[bar]];
    const isLit = !isDimmed(bars.name[bar]);
    for (let x = Math.max(0, Math.floor(left)); x < right && x < width; x++) {
      const share = Math.min(right, x + 1) - Math.max(left, x);
      for (let channel = 0; channel < 3; channel++) sums[6 * x + channel] += share * colour[channel];
      sums[6 * x + 3] += share;
      if (isLit) sums[6 * x + 4] = 1;
      if (pathPlace[bar] >= 0) sums[6 * x + 5] = 1;
    }
  }
  for (let x = 0; x < width; x++) {
    const covered = sums[6 * x + 3];
    if (covered === 0) continue;
    const [pixel, mark] = [4 * (at * width + x), 4 * ((at + 1) * width + x)];
    for (let channel = 0; channel < 3; channel++) {
      pixels[pixel + channel] = sums[6 * x + channel] / covered;
      pixels[mark + channel] = critical[channel];
    }
    // An op on its own, and what a search finds, stand out however short they are.
    const isAlone = !sums[6 * x - 3] && !sums[6 * x + 9];
    const strength = state.matches === null && !isAlone ? 0.3 + 0.7 * covered : 1;
    pixels[pixel + 3] = 255 * (sums[6 * x + 4] ? strength : DIMMED);
    pixels[mark + 3] = 255 * sums[6 * x + 5];
  }
  return others;
}

function drawBar(pen, bar, top) {
  if ((ends[bar] - starts[bar]) * plot.scale < THIN) return;
  const [left, width] = extentOf(starts[bar], ends[bar]);
  if (width <= 1) return;
  const dimmed = isDimmed(bars.name[bar]);
  pen.globalAlpha = dimmed ? DIMMED : 1;
  fill(pen, colours.kinds[bars.kind[bar]], left, top, width - 1, BAR);
  pen.globalAlpha = 1;
  if (pathPlace[bar] >= 0) fill(pen, colours.critical, left, top + BAR + 1, width - 1, 3);
  label(pen, colours[dimmed ? "faint" : "on-bar"], nameOf(bar), left + 4, top + BAR / 2 + 1, width - 8);
}

/** A gap is named by its cause, where the whole name fits. */
function drawGap(pen, bar, top) {
  const [left, width] = extentOf(idleFrom[bar], starts[bar]);
  if (width < MIN_GAP) return;
  const middle = top + BAR / 2;
  fill(pen, colours.rule, left + 2, middle, width - 4, 1);
  const needed = pen.measureText(causeBefore(bar)).width;
  if (needed + 20 > width) return;
  fill(pen, colours.paper, left + (width - needed) / 2 - 4, top + 2, needed + 8, BAR - 4);
  label(pen, colours.faint, causeBefore(bar), left + (width - needed) / 2, middle + 1);
}

/** The host's moments are pins, each named on the side where there is room. */
function drawMoments(pen, line, top) {
  const [first, last] = inSight(line);
  const edge = GUTTER + plot.width;
  let taken = GUTTER - 9;
  for (let place = first; place < last; place++) {
    const bar = line.bars[place];
    const x = Math.min(xOf(starts[bar]), edge - 2);
    if (x < GUTTER || starts[bar] > state.to || x < taken + 1) continue;
    fill(pen, colours[isDimmed(bars.name[bar]) ? "rule" : "faint"], x, top, 2, BAR);
    const after = (place + 1 < last ? Math.min(xOf(starts[line.bars[place + 1]]), edge) : edge) - x;
    const needed = Math.max(after, x - taken) > 40 ? pen.measureText(nameOf(bar)).width + 10 : Infinity;
    const at = after > needed ? x + 6 : x - taken > needed ? x - needed + 6 : null;
    if (at !== null) label(pen, colours.faint, nameOf(bar), at, top + BAR / 2 + 1);
    taken = at > x ? x + needed - 2 : x;
  }
}

const topOfBar = (bar) => topOf(rows[rowOf[bar]].line);
const outlineBar = (pen, bar, lineWidth) => outline(pen, spanOf({ bar }), topOfBar(bar), BAR, lineWidth);

/** Draws an arrow to a bar from each op that it waited for. */
function drawWaits(pen, bar) {
  const [x, y] = [nearX(starts[bar]), topOfBar(bar) + BAR / 2];
  for (const [other] of (bars.waits[bar] ?? []).slice(0, MAX_OUTLINES)) {
    outlineBar(pen, other, 1);
    const [fromX, fromY] = [nearX(ends[other]), topOfBar(other) + BAR / 2];
    pen.stroke(new Path2D(`M${fromX} ${fromY}C${fromX + 18} ${fromY} ${x - 24} ${y} ${x - 5} ${y}`));
    pen.fill(new Path2D(`M${x} ${y}l-7 -4v8z`));
  }
}

function markInLanes(pen, choice) {
  const { bar, gap, buffer, level } = choice;
  beginMarks(pen);
  if (bar !== undefined) drawWaits(pen, bar);
  if (buffer !== undefined) buffers[buffer].users.slice(0, MAX_OUTLINES).forEach((user) => outlineBar(pen, user, 1));
  else if (level !== undefined) drawRule(pen, levelTimes[level]);
  else outline(pen, spanOf(choice), topOfBar(bar ?? gap), BAR, 2);
}

function drawLanes() {
  const { scrollTop, clientHeight } = byId("scroller");
  byId("lanes").style.height = `${clientHeight}px`;
  const pen = begin(byId("lanes"));
  const first = Math.floor(scrollTop / ROW);
  const shown = lines.slice(first, Math.ceil((scrollTop + clientHeight) / ROW));
  fill(pen, colours.panel, 0, topOf(0) - PAD, GUTTER + plot.width, ROW);
  drawGrid(pen, clientHeight);

  const pixels = strips.clear(plot.width, 2 * shown.length + 1);
  const sums = new Float64Array(6 * plot.width);
  const wide = shown.map((line, at) => (line.moments ? [] : blendThin(line, pixels, 2 * at, sums)));
  const thin = strips.finish();
  shown.forEach((line, at) => {
    const top = topOf(first + at);
    const colour = line.isHeading ? "ink" : line.isPath ? "critical" : "faint";
    label(pen, colours[colour], line.name, 2, top + BAR / 2 + 1, GUTTER - 4 + (line.isHeading ? plot.width : 0));
    if (line.moments) drawMoments(pen, line, top);
    if (!line.isPath) wide[at].forEach((bar) => drawGap(pen, bar, top));
    pen.drawImage(thin, 0, 2 * at, plot.width, 1, GUTTER, top, plot.width, BAR);
    pen.drawImage(thin, 0, 2 * at + 1, plot.width, 1, GUTTER, top + BAR + 1, plot.width, 3);
    wide[at].forEach((bar) => drawBar(pen, bar, top));
  });
  if (state.chosen !== null) markInLanes(pen, state.chosen);
}

/** The bar at a point or within `reach` pixels of it; or else the gap there. */
function findInLanes(x, y, reach) {
  const line = lines[Math.floor((y + byId("scroller").scrollTop) / ROW)];
  if (line === undefined) return null;
  const at = timeAt(x);
  const next = partition(line.bars.length, (place) => starts[line.bars[place]] <= at);
  const [before, after] = [line.bars[next - 1], line.bars[next]];
  const distance = (bar) => (bar === undefined ? Infinity : Math.max(0, starts[bar] - at, at - ends[bar]));
  const bar = distance(before) <= distance(after) ? before : after;
  if (distance(bar) * plot.scale <= reach) return { bar };
  return !line.isPath && idleFrom[after] <= at ? { gap: after } : null;
}

