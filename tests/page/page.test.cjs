// The page and the picture, as a reader meets them: through the pointer, the keys and the pixels.

const assert = require("node:assert/strict");
const { readFileSync } = require("node:fs");
const { test } = require("node:test");
const { FOLDER, ROW, frame, inRow, painted, point, tipAt, visit } = require("./browser.cjs");

const SAMPLES = ["pipeline", "budget", "inception", "wide", "large", "measured", "names", "empty"];

test("every sample draws in light and dark, wide and narrow", async () => {
  for (const sample of SAMPLES) {
    await visit(`${sample}.html`, async (page) => {
      for (const [colorScheme, width] of [["light", 1400], ["dark", 1400], ["light", 380]]) {
        await page.emulateMedia({ colorScheme });
        await page.setViewportSize({ width, height: 900 });
        await page.screenshot({ path: `${FOLDER}/${sample}-${colorScheme}-${width}.png`, fullPage: true });
        assert.match(await page.innerText("#verdict"), sample === "empty" ? /Nothing/ : /bounds? the run/);
        assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), sample);
        if (sample === "empty") continue;
        const bars = sample === "names" ? "--device-copy" : "--compute";
        for (const [id, colour] of [["#lanes", bars], ["#lanes", "--critical"], ["#levels", "--memory"], ["#arena", "--memory"]]) {
          assert.ok((await painted(page, id, colour)) > 100, `${sample} has no ${colour} in ${id}`);
        }
      }
    });
  }
});

// The pipeline lasts 1,390 µs. Lane 0 runs `filter n` from 95 + 150 n, and lane 1 the uploads.
test("hovering names an op, a gap, a level and a buffer", () =>
  visit("pipeline.html", async (page) => {
    assert.match(await tipAt(page, inRow(page, 1, 0.45)), /^filter 3\s+compute: 150 µs[^]*critical path/);
    assert.match(await tipAt(page, inRow(page, 2, 0.03)), /^upload x0[^]*4.00 MiB at 44.1 GB\/s/);
    assert.match(await tipAt(page, inRow(page, 1, 0.03)), /^idle for a dependency\s+95.2 µs/);
    assert.equal(await tipAt(page, inRow(page, 2, 0.9)), "");
    assert.match(await tipAt(page, point(page, "#levels", 0.03, 30)), /^4.00 MiB live/);
    assert.match(await tipAt(page, point(page, "#arena", 0.03, 187)), /^x0\s+4.00 MiB at offset 0 B/);
  }));

test("a click shows what an op waited for, and leads there", () =>
  visit("pipeline.html", async (page) => {
    await page.mouse.click(...(await inRow(page, 1, 0.45)));
    assert.match(await page.innerText("#details"), /filter 3[^]*filter 2\s+a busy lane[^]*upload x3\s+a dependency/);
    await page.screenshot({ path: `${FOLDER}/pipeline-selected.png` });
    await page.click("#details .line:has-text('upload x3')");
    assert.equal(await page.innerText("#details h2"), "upload x3");
    for (const key of ["Escape", "]", "]", "]", "["]) await page.keyboard.press(key);
    assert.equal(await page.innerText("#details h2"), "filter 0");
  }));

test("the keys, the wheel, a touchpad and a drag all move the view", () =>
  visit("pipeline.html", async (page) => {
    const opAt = async (share) => (await tipAt(page, inRow(page, 1, share))).split("\n")[0];
    const fit = await opAt(0.15);
    assert.equal(fit, "filter 0");
    for (const key of "www") await page.keyboard.press(key);
    assert.equal(await opAt(0.16), "filter 3");
    for (const key of "ddd") await page.keyboard.press(key);
    assert.equal(await opAt(0.15), "filter 4");
    await page.keyboard.press("0");
    assert.equal(await opAt(0.16), fit);

    await page.keyboard.down("Control");
    for (let turn = 0; turn < 4; turn++) await page.mouse.wheel(0, -100);
    await page.keyboard.up("Control");
    assert.deepEqual([await opAt(0.15), await opAt(0.5)], [fit, "filter 1"]);
    await page.mouse.wheel(500, 0);
    assert.equal(await opAt(0.51), "filter 2");
    await page.mouse.down();
    await page.mouse.move(...(await inRow(page, 1, 0.01)), { steps: 3 });
    await page.mouse.up();
    assert.equal(await opAt(0.5), "filter 3");
    assert.match(await page.innerText("#details"), /Click an op/);
  }));

test("a search finds one op of 100,000 and goes to it", () =>
  visit("large.html", async (page) => {
    assert.match(await page.innerText("#about"), /100010 ops/);
    await page.keyboard.press("/");
    await page.keyboard.type("BLOCK7001/pool");
    assert.equal(await page.innerText("#found"), "2 ops, 1 buffer");
    for (const key of ["Shift+Enter", "f"]) await page.keyboard.press(key);
    assert.equal(await page.innerText("#details h2"), "block7001/pool reduce");
    await page.screenshot({ path: `${FOLDER}/large-found.png` });
    const tips = [];
    for (let row = 1; row <= 6; row++) tips.push(await tipAt(page, inRow(page, row, 0.5)));
    assert.ok(tips.some((tip) => tip.includes("block7001/pool reduce")), tips.join("|"));
  }));

test("lanes that do not fit scroll", () =>
  visit("wide.html", async (page) => {
    await page.$eval("#scroller", (scroller, top) => (scroller.scrollTop = top), 30 * ROW);
    await frame(page);
    await page.mouse.click(...(await inRow(page, 0, 0.01)));
    assert.match(await page.innerText("#details"), /lane 29,/);
  }));

test("the host has rows of its own", () =>
  visit("measured.html", async (page) => {
    assert.match(await tipAt(page, inRow(page, 1, 322 / 700)), /^future woke/);
    assert.match(await tipAt(page, inRow(page, 2, 20 / 700)), /^submit\s+host: 28.0 µs/);
    assert.match(await tipAt(page, inRow(page, 3, 400 / 700)), /^decode\s+host task/);
  }));

test("names stay text", () =>
  visit("names.html", async (page) => {
    assert.equal(await page.innerText("#title"), "</script><script>window.broken = true</script>");
    for (const name of ["<!-- <script>", "]]> &amp;", `"quoted" 'twice' \\ {data}`, "שלום مرحبا", "畳み込み 卷积 🦀", "line\\u{2028}and"]) {
      await page.fill("#search", name);
      await page.keyboard.press("Enter");
      assert.ok((await page.innerText("#details h2")).includes(name), name);
    }
    assert.deepEqual(await page.evaluate(() => [window.broken, document.scripts.length, document.images.length]), [undefined, 2, 0]);
  }));

test("every picture is well formed, and keeps its text inside", async () => {
  for (const sample of SAMPLES) {
    await visit(`${sample}.svg`, async (page) => {
      const tags = await page.evaluate(() => [...new Set([...document.querySelectorAll("*")].map((node) => node.tagName))]);
      assert.deepEqual(tags.filter((tag) => !["svg", "title", "style", "rect", "text", "path"].includes(tag)), []);
      const right = await page.$$eval("text", (all) => Math.max(...all.map((text) => text.getBoundingClientRect().right)));
      assert.ok(right <= 900, `${sample} reaches ${right}`);
      assert.ok(readFileSync(`${FOLDER}/${sample}.svg`).length < 200_000);
      for (const colorScheme of ["light", "dark"]) {
        await page.emulateMedia({ colorScheme });
        await page.locator("svg").screenshot({ path: `${FOLDER}/${sample}-${colorScheme}-svg.png` });
      }
    });
  }
});
