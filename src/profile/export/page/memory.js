// Draws the live bytes over time with their peak, and the arena as a map of offset against time.

const map = new Raster();

/** The backdrop of a chart whose height stands for all the arenas. */
function beginMemory(id, title, note) {
  const pen = begin(byId(id));
  const height = pen.canvas.clientHeight;
  fill(pen, colours.panel, GUTTER, 0, plot.width, height);
  drawGrid(pen, height);
  label(pen, colours.ink, title, 2, height / 2);
  label(pen, colours.faint, note, 2, height / 2 + 15);
  pen.textAlign = "right";
  label(pen, colours.faint, showBytes(data.planned), GUTTER - 6, 8);
  label(pen, colours.faint, "0", GUTTER - 6, height - 6);
  pen.textAlign = "left";
  return [pen, height];
}

/** Each pixel is solid up to the lowest level within it and pale up to the highest, so no peak is lost. */
function drawLevels() {
  const [pen, height] = beginMemory("levels", "live memory", "");
  const [solid, pale] = [new Path2D(`M${GUTTER} ${height}`), new Path2D(`M${GUTTER} ${height}`)];
  const column = (shape, x, bytes) => {
    shape.lineTo(x, Math.round(height * (1 - bytes / data.planned)));
    shape.lineTo(x + 1, Math.round(height * (1 - bytes / data.planned)));
  };
  let next = partition(levelTimes.length, (level) => levelTimes[level] < state.from);
  for (let x = GUTTER; x < GUTTER + plot.width; x++) {
    let min = next > 0 ? levelBytes[next - 1] : 0;
    let max = min;
    // The last pixel also takes the levels at the very end, which ops with no duration make.
    const isInPixel = x + 1 < GUTTER + plot.width ? (us) => us < timeAt(x + 1) : (us) => us <= state.to;
    for (; next < levelTimes.length && isInPixel(levelTimes[next]); next++) {
      min = Math.min(min, levelBytes[next]);
      max = Math.max(max, levelBytes[next]);
    }
    column(solid, x, min);
    column(pale, x, max);
  }
  for (const [shape, globalAlpha] of [[pale, 0.5], [solid, 1]]) {
    shape.lineTo(GUTTER + plot.width, height);
    Object.assign(pen, { fillStyle: colours.memory, globalAlpha }).fill(shape);
  }
  beginMarks(pen);
  drawRule(pen, levelTimes[peak.level]);
  const level = state.chosen?.level;
  if (level === undefined) return;
  const top = clamp(height * (1 - levelBytes[level] / data.planned), 1, height - 4);
  outline(pen, spanOf({ level }), top, height - top - 1, 2);
}

/** Puts the peak's button above its line. If that is out of sight, the button stays at the edge and points to it. */
function placePeak() {
  const [flag, at] = [byId("peak"), levelTimes[peak.level]];
  const text = `peak ${showBytes(levelBytes[peak.level])} at ${showTime(at)}`;
  const shown = at < state.from ? `← ${text}` : at > state.to ? `${text} →` : text;
  if (flag.textContent !== shown) flag.textContent = shown;
  const room = plot.width - flag.offsetWidth;
  flag.style.left = `${GUTTER + Math.min(room, Math.max(0, xOf(at) - GUTTER - flag.offsetWidth / 2))}px`;
}

function drawArena() {
  const [pen, height] = beginMemory("arena", "arena", "by offset");
  const { width, scale } = plot;
  const pixels = new Uint32Array(map.clear(width, height).buffer);
  const packed = (alpha) => new Uint32Array(Uint8Array.of(...channels(colours.memory), 255 * alpha).buffer)[0];
  // Neighbours differ in shade, so that small buffers do not run together.
  const [shades, dim] = [[1, 0.8, 0.62].map(packed), packed(DIMMED)];
  const perByte = height / data.planned;
  const large = [];
  for (let number = 0; number < buffers.length; number++) {
    const buffer = buffers[number];
    if (buffer.end < state.from || buffer.start > state.to) continue;
    if ((buffer.end - buffer.start) * scale >= 8 && buffer.bytes * perByte >= 4) {
      large.push(buffer);
      continue;
    }
    const left = clamp(Math.floor((buffer.start - state.from) * scale), 0, width - 1);
    const right = clamp(Math.floor((buffer.end - state.from) * scale), left + 1, width);
    const top = clamp(Math.round(height - (buffer.offset + buffer.bytes) * perByte), 0, height - 1);
    const bottom = clamp(Math.round(height - buffer.offset * perByte), top + 1, height);
    const colour = isDimmed(buffer.name) ? dim : shades[number % 3];
    // Zoomed out, most buffers fall on pixels that others have painted.
    const [first, last] = [pixels[top * width + left], pixels[(bottom - 1) * width + right - 1]];
    if (first !== 0 && last !== 0 && (colour === dim || (first !== dim && last !== dim))) continue;
    for (let y = top; y < bottom; y++) {
      for (let x = left; x < right; x++) pixels[y * width + x] = colour;
    }
  }
  pen.drawImage(map.finish(), GUTTER, 0);
  for (const { name, offset, bytes, start, end } of large) {
    const [left, across] = extentOf(start, end);
    const [top, down] = [height - (offset + bytes) * perByte, bytes * perByte];
    pen.globalAlpha = isDimmed(name) ? DIMMED : 1;
    fill(pen, colours.memory, left, top + 1, Math.max(0, across - 1), down - 1);
    pen.globalAlpha = 1;
    const ink = colours[isDimmed(name) ? "faint" : "on-bar"];
    if (down >= 13) label(pen, ink, texts[name], left + 4, top + down / 2 + 1, across - 8);
  }
  if (state.chosen !== null) markInArena(pen, state.chosen, height);
}

/** Outlines the chosen buffer, or those that the chosen level counts. */
function markInArena(pen, { buffer, level }, height) {
  const outlineBuffer = (which, lineWidth) => {
    const { offset, bytes, start, end } = buffers[which];
    const top = clamp(height * (1 - (offset + bytes) / data.planned), 1, height - 4);
    outline(pen, [start, end], top, (height * bytes) / data.planned - 1, lineWidth);
  };
  beginMarks(pen);
  if (buffer !== undefined) outlineBuffer(buffer, 2);
  if (level === undefined) return;
  drawRule(pen, levelTimes[level]);
  liveAt(level).slice(0, MAX_OUTLINES).forEach((live) => outlineBuffer(live, 1));
}

/** The level at a point. The peak may be too short to hit, so it wins within `reach` pixels of its start. */
function findInLevels(x, y, reach) {
  if (Math.abs(xOf(levelTimes[peak.level]) - x) <= reach) return { level: peak.level };
  const level = partition(levelTimes.length, (other) => levelTimes[other] <= timeAt(x)) - 1;
  return level < 0 ? null : { level };
}

/** The buffer at a point, or else one within `reach` pixels of it. */
function findInArena(x, y, reach) {
  const perPixel = data.planned / byId("arena").clientHeight;
  const [at, offset] = [timeAt(x), data.planned - y * perPixel];
  const within = (pixels) => (buffer) =>
    Math.max(buffer.start - at, at - buffer.end) * plot.scale <= pixels &&
    Math.max(buffer.offset - offset, offset - buffer.offset - buffer.bytes) <= pixels * perPixel;
  for (const pixels of [0, 1, reach]) {
    const buffer = buffers.findIndex(within(pixels));
    if (buffer >= 0) return { buffer };
  }
  return null;
}

