// The words around the charts. Names only ever become text nodes, never markup.

const MAX_WAITS = 30;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** A line of a list, which leads to its bar. */
function lineFor(bar, time, name, detail) {
  const line = element("button", element("b", time), element("span", element("bdi", name), " ", element("small", detail)));
  line.className = "line";
  line.addEventListener("click", () => {
    select(bar);
    reveal(bar, false);
  });
  return line;
}

const showSpan = (start, end) => `${showTime(end - start)}, from ${showMoment(start, Math.max(0.01, (end - start) / 100))}`;

function factsOf(bar) {
  const [graph, mode] = data.runs[bars.run[bar]];
  const [start, end, bytes] = [starts[bar], ends[bar], bars.bytes[bar]];
  const facts = [`${data.kinds[bars.kind[bar]]}: ${showSpan(start, end)}`];
  if (bytes > 0) facts.push(showBytes(bytes) + (end > start ? ` at ${digits(bytes / (end - start) / 1e3)} GB/s` : ""));
  if (bar in bars.turns) facts.push(`${bars.turns[bar]} ${bars.turns[bar] === 1 ? "turn" : "turns"}`);
  if (data.runs.length > 1) facts.push(`run ${bars.run[bar]} (${mode}) of ${texts[graph]}`);
  if (pathPlace[bar] >= 0) facts.push(`${pathPlace[bar] + 1} of ${data.path.length} on the critical path`);
  return facts;
}

/** The heading and the facts of what the pointer has found. */
function describe({ bar, gap, buffer, level, at }) {
  if (bar !== undefined) return [nameOf(bar), ...factsOf(bar)];
  if (gap !== undefined) return [`idle for ${causeBefore(gap)}`, showSpan(idleFrom[gap], starts[gap]), `before ${nameOf(gap)}`];
  if (buffer === undefined) return [`${showBytes(level)} live`, `at ${showMoment(at, 1 / plot.scale)}`];
  const { name, bytes, offset, start, end } = buffer;
  return [texts[name], `${showBytes(bytes)} at offset ${showBytes(offset)}`, `live for ${showSpan(start, end)}`];
}

function showTip(found, x, y) {
  const tip = byId("tip");
  tip.hidden = found === null;
  if (found === null) return;
  const [heading, ...facts] = describe(found);
  tip.replaceChildren(element("b", element("bdi", heading)), ...facts.map((fact) => element("p", fact)));
  tip.style.left = "0";
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.top = `${y + 18 + tip.offsetHeight > clientHeight ? y - 10 - tip.offsetHeight : y + 18}px`;
  tip.style.left = `${clamp(x + 12, 0, clientWidth - tip.offsetWidth - 4)}px`;
}

/** Why an op started when it did: how long it was held, and what it waited for, the latest first. */
function reasonsOf(bar) {
  const delays = bars.delays[bar].map(([cause, us]) => `${showTime(us)} by ${data.causes[cause]}`);
  const waits = bars.waits[bar].toSorted(([a], [b]) => ends[b] - ends[a]);
  const lineOf = ([other, cause]) =>
    lineFor(other, showTime(Math.max(0, starts[bar] - ends[other])), nameOf(other), data.causes[cause]);
  return [
    element("p", delays.length > 0 ? `Once ready, it was held ${delays.join(", then ")}.` : "It started as soon as it was ready."),
    element("h3", waits.length > 0 ? "Waited for (ended this long before)" : "It waited for no op"),
    ...waits.slice(0, MAX_WAITS).map(lineOf),
    ...(waits.length > MAX_WAITS ? [element("p", `and ${waits.length - MAX_WAITS} more`)] : []),
  ];
}

/** Chooses a bar, or none for -1. */
function select(bar) {
  state.selected = bar;
  redraw();
  if (bar < 0) return byId("details").replaceChildren(element("p", "Click an op to see what it waited for."));
  const isOp = bar < opCount;
  const origin = isOp ? [[rows[rowOf[bar]].name, `node ${bars.node[bar]}`, texts[bars.source[bar]]].filter(Boolean).join(", ")] : [];
  byId("details").replaceChildren(
    element("h2", element("bdi", nameOf(bar))),
    ...[...factsOf(bar), ...origin].map((fact) => element("p", fact)),
    ...(isOp ? reasonsOf(bar) : []),
  );
}

function showAnswers() {
  const { title, about, verdict, figures, lists } = data.digest;
  document.title = `${title} – Overlane profile`;
  for (const [id, text] of Object.entries({ title, about, verdict })) byId(id).textContent = text;
  for (const { label: name, value, note } of figures) {
    const notes = note.split(", ").map((part) => element("small", part));
    byId("figures").append(element("div", element("dt", name), element("dd", value, ...notes)));
  }
  for (const { title: heading, note, lines: own, more } of lists) {
    const shown = own.map(({ bar, time, name, detail }) => lineFor(bar, time, name, detail));
    const rest = more > 0 ? [element("p", `and ${more} more, none longer`)] : [];
    byId("lists").append(element("section", element("h2", heading), element("p", note), ...shown, ...rest));
  }
  const key = (name, style) => element("span", Object.assign(element("i"), { style }), name);
  const kinds = data.kinds.filter((_, kind) => bars.kind.includes(kind));
  byId("legend").append(
    ...kinds.map((kind) => key(kind, `background: var(--${kind.replace(" ", "-")})`)),
    key("critical path", "background: var(--critical); height: 2px"),
  );
}

