// Which stretch of time is in sight, and when to draw it.

/** The shortest stretch that can fill the width: 10 ns, if the numbers can tell that apart. */
const SHORTEST = Math.min(wall, Math.max(0.01, wall * 1e-10));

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
  if (data.planned > 0) {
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
  state.to = state.from + shown;
  measure();
  redraw();
}

/** Zooms in by `factor`, and keeps the moment at `x` where it is. */
function zoom(factor, x = GUTTER + plot.width / 2) {
  const length = clamp((state.to - state.from) / factor, SHORTEST, wall);
  show(timeAt(x) - ((x - GUTTER) / plot.width) * length, length);
}

function pan(pixels) {
  show(state.from + pixels / plot.scale, state.to - state.from);
}

/** Brings a bar and the gap before it into sight. Zooms only if `closely`, or if it is hard to see. */
function reveal(bar, closely) {
  const [start, end] = [idleFrom[bar], ends[bar]];
  const isSmall = end > start && (end - start) * plot.scale < 12;
  if (closely || isSmall || start < state.from || end > state.to) {
    const fitting = (end - start || wall / 100) * (closely ? 2 : 8);
    const length = closely || isSmall ? fitting : Math.max(state.to - state.from, 1.2 * (end - start));
    show((start + end - length) / 2, length);
  }
  const [scroller, top] = [byId("scroller"), rows[rowOf[bar]].line * ROW];
  scroller.scrollTop = clamp(scroller.scrollTop, top + ROW - scroller.clientHeight, top);
}

