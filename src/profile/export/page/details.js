// Describes a choice, in the tip and in the details panel. Names only ever become text nodes, never markup.

const MAX_LINES = 30;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function button(className, action, ...children) {
  const made = Object.assign(element("button", ...children), { className });
  made.addEventListener("click", action);
  return made;
}

/** A line of a list, which leads to its choice. */
function lineFor(choice, name, detail, amount = amountOf(choice)) {
  return button("line", () => goTo(choice), element("b", amount), element("span", element("bdi", name), " ", element("small", detail)));
}

const opLine = (bar) => lineFor({ bar }, nameOf(bar), `at ${showTime(starts[bar])}`);
const bufferLine = (buffer) => lineFor({ buffer }, texts[buffers[buffer].name], `from ${showTime(buffers[buffer].start)}`);

/** A heading, and a line for each of the first items. */
function listOf(heading, items, lineOf) {
  const rest = items.length > MAX_LINES ? [element("p", `and ${items.length - MAX_LINES} more`)] : [];
  return [element("h3", heading), ...items.slice(0, MAX_LINES).map(lineOf), ...rest];
}

const showSpan = (start, end) => `${showTime(end - start)}, from ${showMoment(start, Math.max(0.01, (end - start) / 100))}`;

function factsOf(bar) {
  const [graph, mode] = data.runs[bars.run[bar]];
  const [start, end, bytes] = [starts[bar], ends[bar], bars.bytes[bar]];
  const facts = [`${data.kinds[bars.kind[bar]]}: ${showSpan(start, end)}`];
  if (bytes > 0) facts.push(showBytes(bytes) + (end > start ? ` at ${digits(bytes / (end - start) / 1e3)} GB/s` : ""));
  if (bar in bars.turns) facts.push(count(bars.turns[bar], "turn"));
  if (data.runs.length > 1) facts.push(`run ${bars.run[bar]} (${mode}) of ${texts[graph]}`);
  if (pathPlace[bar] >= 0) facts.push(`${pathPlace[bar] + 1} of ${data.path.length} on the critical path`);
  return facts;
}

/** The heading and the facts of a choice. */
function describe(choice) {
  const { bar, gap, buffer, level } = choice;
  const span = showSpan(...spanOf(choice));
  if (bar !== undefined) return [nameOf(bar), ...factsOf(bar)];
  if (gap !== undefined) return [`idle for ${causeBefore(gap)}`, span, `${rows[rowOf[gap]].name}, before ${nameOf(gap)}`];
  if (level !== undefined) return [`${showBytes(levelBytes[level])} live${level === peak?.level ? " at the peak" : ""}`, `for ${span}`];
  const { name, bytes, offset } = buffers[buffer];
  const atPeak = peak !== null && isLive(buffer, peak.level) ? ["live at the peak"] : [];
  return [texts[name], `${showBytes(bytes)} at offset ${showBytes(offset)}`, `live for ${span}`, ...atPeak];
}

function showTip(choice, x, y) {
  const tip = byId("tip");
  tip.hidden = choice === null;
  if (choice === null) return;
  const [heading, ...facts] = describe(choice);
  tip.replaceChildren(element("b", element("bdi", heading)), ...facts.map((fact) => element("p", fact)));
  tip.style.left = "0";
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.top = `${y + 18 + tip.offsetHeight > clientHeight ? y - 10 - tip.offsetHeight : y + 18}px`;
  tip.style.left = `${clamp(x + 12, 0, clientWidth - tip.offsetWidth - 4)}px`;
}

/** Where an op comes from, how long it was held, and what it waited for, the latest first. */
function reasonsOf(bar) {
  const origin = [rows[rowOf[bar]].name, `node ${bars.node[bar]}`, texts[bars.source[bar]]].filter(Boolean);
  const delays = bars.delays[bar].map(([cause, us]) => `${showTime(us)} by ${data.causes[cause]}`);
  const waits = bars.waits[bar].toSorted(([a], [b]) => ends[b] - ends[a]);
  const lineOf = ([other, cause]) =>
    lineFor({ bar: other }, nameOf(other), data.causes[cause], showTime(Math.max(0, starts[bar] - ends[other])));
  return [
    element("p", origin.join(", ")),
    element("p", delays.length > 0 ? `Once ready, it was held ${delays.join(", then ")}.` : "It started as soon as it was ready."),
    ...listOf(waits.length > 0 ? "Waited for (ended this long before)" : "It waited for no op", waits, lineOf),
  ];
}

/** What the panel adds to the facts: the lines that lead on from a choice. */
function leadsOf({ bar, gap, buffer, level }) {
  if (bar !== undefined) return bar < opCount ? reasonsOf(bar) : [];
  if (gap !== undefined) return listOf("Ends with the start of", [gap], opLine);
  if (buffer !== undefined) {
    const users = buffers[buffer].users.toSorted((a, b) => starts[a] - starts[b]);
    return users.length > 0 ? listOf(`Used by ${count(users.length, "op")}`, users, opLine) : [];
  }
  const live = liveAt(level);
  const cause = level === peak?.level ? listOf("Begins with the start of", [peak.bar], opLine) : [];
  return [...cause, ...listOf(count(live.length, "live buffer"), live, bufferLine)];
}

/** Marks a choice in the charts and describes it. `null` drops the choice. */
function choose(choice) {
  state.chosen = choice;
  redraw();
  const panel = byId("details");
  // The button that has the focus is about to go, and Tab should go on from here.
  if (panel.contains(document.activeElement)) panel.focus({ preventScroll: true });
  panel.scrollTop = 0;
  if (choice === null) return panel.replaceChildren(element("p", "Click an op, a gap, a buffer or the live memory to read about it here."));
  const [heading, ...facts] = describe(choice);
  const close = Object.assign(button("close", () => choose(null), "×"), { ariaLabel: "Close the details" });
  panel.replaceChildren(close, element("h2", element("bdi", heading)), ...facts.map((fact) => element("p", fact)), ...leadsOf(choice));
}

function goTo(choice) {
  choose(choice);
  reveal(choice);
}

