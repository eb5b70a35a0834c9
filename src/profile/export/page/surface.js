// What all the charts share: colours, the time scale, canvases and labels.

const FONT = "12px system-ui, 'Segoe UI', Helvetica, Arial, sans-serif";
/** The room for row names, left of the time axis. */
const GUTTER = 88;
/** How much of its colour a bar keeps when a search passes it over. */
const DIMMED = 0.18;
/** The most ops or buffers to outline for one choice. */
const MAX_OUTLINES = 200;

const colours = {};

function readColours() {
  const style = getComputedStyle(document.documentElement);
  const read = (name) => style.getPropertyValue(`--${name.replace(" ", "-")}`).trim();
  for (const name of ["paper", "panel", "rule", "ink", "faint", "on-bar", "critical", "memory"]) {
    colours[name] = read(name);
  }
  colours.kinds = data.kinds.map(read);
}

const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

/** `width` is that of the time axis, and `scale` is in pixels for each microsecond. */
const plot = { width: 1, scale: 1 };
const xOf = (us) => GUTTER + (us - state.from) * plot.scale;
const timeAt = (x) => state.from + (x - GUTTER) / plot.scale;

/** The left edge and the width of what is in sight of a span. */
function extentOf(start, end) {
  const left = Math.max(xOf(start), GUTTER);
  return [left, Math.min(xOf(end), GUTTER + plot.width) - left];
}

/** A canvas's context, cleared, in CSS pixels and as sharp as the screen. */
function begin(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const pen = canvas.getContext("2d");
  pen.reset();
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { font: FONT, textBaseline: "middle", imageSmoothingEnabled: false });
}

function fill(pen, colour, x, y, width, height) {
  pen.fillStyle = colour;
  pen.fillRect(x, y, width, height);
}

/** Readies a pen to mark the choice on top of a finished chart. */
function beginMarks(pen) {
  pen.beginPath();
  pen.rect(GUTTER - 1, 0, plot.width + 1, pen.canvas.clientHeight);
  pen.clip();
  Object.assign(pen, { strokeStyle: colours.ink, fillStyle: colours.ink, globalAlpha: 1 });
}

/** As `xOf`, but never so far off the canvas that it would lose its precision there. */
const nearX = (us) => clamp(xOf(us), -1e4, 1e4);

/** Draws a box around a span, large enough to see however short the span is. */
function outline(pen, [start, end], top, height, lineWidth) {
  const width = Math.max(3, nearX(end) - nearX(start) - 1);
  const left = start <= state.to ? Math.min(nearX(start), GUTTER + plot.width - 4) : nearX(start);
  Object.assign(pen, { lineWidth }).strokeRect(left, top, width, Math.max(3, height));
}

/** Draws a dashed line down a chart at a moment, if that is in sight. */
function drawRule(pen, us) {
  if (us < state.from || us > state.to) return;
  const x = Math.min(Math.round(xOf(us)), GUTTER + plot.width - 1);
  for (let y = 0; y < pen.canvas.clientHeight; y += 7) fill(pen, colours.ink, x, y, 1, 4);
}

/**
 * As much of a text as there is room for. Neighbours tend to differ in their last words, so the first
 * go first; failing that, the end is cut off.
 */
function fit(pen, text, room) {
  // No character is narrower than two pixels, so most of a long name need not be measured.
  const fits = (part) => part.length * 2 <= room && pen.measureText(part).width <= room;
  if (fits(text)) return text;
  const tail = text.slice(-room / 4);
  for (const { index } of tail.matchAll(/[ /](?=.)/g)) {
    if (fits(`…${tail.slice(index + 1)}`)) return `…${tail.slice(index + 1)}`;
  }
  const characters = Array.from(text.slice(0, room / 2));
  const head = (length) => `${characters.slice(0, length).join("")}…`;
  const kept = room < 36 ? 0 : partition(characters.length, (fewer) => fits(head(fewer + 1)));
  return kept < 3 ? "" : head(kept);
}

function label(pen, colour, text, x, y, room = Infinity) {
  if (room < 20) return;
  pen.fillStyle = colour;
  pen.fillText(fit(pen, text, room), x, y);
}

/**
 * Pixels for marks too many and too thin to draw one by one. Asking the canvas for each of 100,000
 * would take many frames; writing them here and copying once does not.
 */
class Raster {
  canvas = document.createElement("canvas");

  clear(width, height) {
    if (this.image?.width === width && this.image.height === height) return this.image.data.fill(0);
    Object.assign(this.canvas, { width, height });
    this.image = new ImageData(width, height);
    return this.image.data;
  }

  finish() {
    this.canvas.getContext("2d").putImageData(this.image, 0, 0);
    return this.canvas;
  }
}

/** Round moments about 100 pixels apart, and the step between them. */
function ticks() {
  const least = 90 / plot.scale;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const first = Math.ceil(state.from / step);
  const length = Math.floor(state.to / step) - first + 1;
  return { step, moments: Array.from({ length }, (_, index) => (first + index) * step) };
}

function drawGrid(pen, height) {
  for (const at of ticks().moments) fill(pen, colours.rule, Math.round(xOf(at)), 0, 1, height);
}

function drawAxis() {
  const pen = begin(byId("axis"));
  const { step, moments } = ticks();
  drawGrid(pen, 22);
  for (const at of moments) {
    const text = showMoment(at, step, unitFor(state.to));
    const fits = xOf(at) + 4 + pen.measureText(text).width <= GUTTER + plot.width;
    if (fits) label(pen, colours.faint, text, xOf(at) + 4, 11);
  }
}

