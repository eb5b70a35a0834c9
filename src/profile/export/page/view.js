// Which stretch of time is in sight, and when to draw it.

/** The shortest stretch that can fill the width: 10 ns, if the numbers can tell that apart. */
const SHORTEST = Math.min(wall, Math.max(0.01, wall * 1e-10));

/** A choice narrower than this many pixels is hard to see. */
const SMALL = 12;

let isDrawDue = false;

function measure() {
  plot.width = Math.max(1, byId("scroller").clientWidth - GUTTER);
  plot.scale = plot.width / (state.to - state.from);
}

function draw() {
  isDrawDue = false;
  measure();
  drawAxis();
  drawLanes();
  if (peak !== null) {
    placePeak();
    drawLevels();
    drawArena();
  }
}

/** Draws once in the next frame, however often it is called. */
function redraw() {
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

function show(from, length) {
  const shown = clamp(length, SHORTEST, wall);
  state.from = clamp(from, 0, wall - shown);
  // Rounding must not leave the last moment out of sight.
  state.to = state.from === wall - shown ? wall : state.from + shown;
  measure();
  redraw();
}

/** Zooms in by `factor`, and keeps the moment at `x` where it is. */
function zoomAt(factor, x) {
  const length = clamp((state.to - state.from) / factor, SHORTEST, wall);
  show(timeAt(x) - ((x - GUTTER) / plot.width) * length, length);
}

/** Zooms in by `factor`, around what is in sight of the choice, or else around the middle. */
function zoom(factor) {
  const [start, end] = state.chosen === null ? [Infinity, Infinity] : spanOf(state.chosen);
  const [first, last] = [Math.max(start, state.from), Math.min(end, state.to)];
  if (first > last) return zoomAt(factor, GUTTER + plot.width / 2);
  zoomAt(factor, xOf((first + last) / 2));
  // Near an edge, part of it would grow out of sight while there is still room for it.
  const length = state.to - state.from;
  if (last - first <= length) show(clamp(state.from, last - length, first), length);
}

function pan(pixels) {
  show(state.from + pixels / plot.scale, state.to - state.from);
}

function centre([start, end], length) {
  const shown = Math.max(length, SHORTEST);
  show((start + end - shown) / 2, shown);
}

/** Scrolls the page to the chart that shows a choice, and the lanes to its row. */
function scrollToChart({ bar, gap, level }) {
  const own = bar ?? gap;
  byId(own === undefined ? "memory" : "scroller").scrollIntoView({ block: "nearest" });
  const marked = peak !== null && level === peak.level ? peak.bar : own;
  if (marked === undefined) return;
  const [scroller, top] = [byId("scroller"), rows[rowOf[marked]].line * ROW];
  scroller.scrollTop = clamp(scroller.scrollTop, top + ROW - scroller.clientHeight, top);
}

/** Brings a choice into sight. Zooms only if it is hard to see, or does not fit. */
function reveal(choice) {
  const [start, end] = spanOf(choice);
  const isSmall = end > start && (end - start) * plot.scale < SMALL;
  if (isSmall) centre([start, end], 8 * (end - start));
  else if (start < state.from || end > state.to) centre([start, end], Math.max(state.to - state.from, 1.2 * (end - start)));
  scrollToChart(choice);
}

/** Makes the choice fill most of the width. One with no duration gets a hundredth of the profile. */
function fitChoice() {
  if (state.chosen === null) return;
  const [start, end] = spanOf(state.chosen);
  centre([start, end], 1.25 * (end - start) || wall / 100);
  scrollToChart(state.chosen);
}

