// The ways to an answer: the peak, a search and the lists, by click, tap and key, wide and narrow.

const assert = require("node:assert/strict");
const { test } = require("node:test");
const { FOLDER, frame, inRow, painted, point, tipAt, visit } = require("./browser.cjs");

const PHONE = { viewport: { width: 380, height: 640 }, hasTouch: true };

const heading = (page) => page.innerText("#details h2");

async function press(page, ...keys) {
  for (const key of keys) await page.keyboard.press(key);
}

async function find(page, text) {
  await press(page, "/");
  await page.keyboard.type(text);
  await press(page, "Enter");
}

/** Whether a point is in the window, with nothing over the canvas there. */
const shows = (page, id, [x, y]) => page.evaluate(([x, y, id]) => document.elementFromPoint(x, y)?.matches(id) ?? false, [x, y, id]);

// `large` has 1 MiB, and is live from the start of `expand` to the end of `reduce`.
test("the peak is marked, and its figure, its mark and a key lead to its buffers", async () => {
  for (const [sample, at, share] of [["swelling", "10.0 µs", 1 / 6], ["costless", "0 µs", 0.001], ["last-instant", "5.00 µs", 0.999]]) {
    await visit(`${sample}.html`, async (page) => {
      assert.ok((await page.innerText("#figures")).includes(`1.00 MiB\nat ${at}`));
      assert.equal(await page.innerText("#peak"), `peak 1.00 MiB at ${at}`);
      assert.ok((await painted(page, "#levels", "--ink")) > 30);
      const onMark = async () => page.mouse.click(...(await point(page, "#levels", share, 30)));
      for (const way of [() => page.click(".figure"), () => page.click("#peak"), onMark, () => press(page, "p")]) {
        await press(page, "Escape");
        assert.equal(await page.locator("#details h2").count(), 0);
        await way();
        assert.match(await page.innerText("#details"), /1.00 MiB live at the peak[^]*expand[^]*2 live buffers\s+1.00 MiB\s+large[^]*2.00 KiB\s+small/);
      }
      await frame(page);
      await page.screenshot({ path: `${FOLDER}/${sample}-peak.png` });
      await page.click("#details .line:has-text('large')");
      assert.match(await page.innerText("#details"), /large\s+1.00 MiB at offset[^]*live at the peak[^]*expand[^]*reduce/);
    });
  }
});

test("the peak's mark points to it when it is out of sight", () =>
  visit("swelling.html", async (page) => {
    await press(page, "w", "w", "w");
    await frame(page);
    assert.match(await page.innerText("#peak"), /^← peak/);
    await page.click("#peak");
    await frame(page);
    assert.match(await page.innerText("#peak"), /^peak.*s$/);
  }));

test("a click on the live memory lists the buffers of that time", () =>
  visit("swelling.html", async (page) => {
    await page.mouse.click(...(await point(page, "#levels", 0.05, 30)));
    assert.match(await page.innerText("#details"), /3.00 KiB live\s[^]*2 live buffers\s+2.00 KiB\s+small[^]*1.00 KiB\s+x/);
  }));

test("taps lead to the peak and to a found buffer, clear of the details", () =>
  visit("swelling.html", async (page) => {
    await page.tap(".figure");
    assert.equal(await heading(page), "1.00 MiB live at the peak");
    assert.ok(await shows(page, "#arena", await point(page, "#arena", 0.5, 185)));
    await frame(page);
    await page.screenshot({ path: `${FOLDER}/swelling-peak-phone.png` });
    await page.tap("#details .close");
    await page.touchscreen.tap(...(await point(page, "#arena", 0.5, 95)));
    assert.equal(await heading(page), "large");
    await page.fill("#search", "small");
    await page.tap("#next");
    assert.deepEqual([await heading(page), await page.innerText("#found")], ["small", "1 of 1"]);
  }, PHONE));

test("an exact name comes first, whatever spaces are round it, and matches are counted off", () =>
  visit("large.html", async (page) => {
    const where = async () => [await heading(page), await page.innerText("#found")];
    // The op `block7001/pool reduce` starts before the op and the buffer with the exact name.
    await find(page, "  block7001/pool ");
    assert.deepEqual(await where(), ["block7001/pool", "1 of 3"]);
    await press(page, "Enter");
    assert.deepEqual(await where(), ["block7001/pool", "2 of 3"]);
    assert.match(await page.innerText("#details"), /at offset/);
    await frame(page);
    assert.ok((await painted(page, "#arena", "--ink")) > 300);
    await page.screenshot({ path: `${FOLDER}/large-buffer.png` });
    await page.click("#next");
    assert.deepEqual(await where(), ["block7001/pool reduce", "3 of 3"]);
    await find(page, "block7");
    assert.equal(await heading(page), "block7");
    await press(page, "Shift+Enter");
    assert.match(await page.innerText("#found"), /^(\d+) of \1$/);
    await page.fill("#search", "   ");
    assert.deepEqual([await page.innerText("#found"), await page.isDisabled("#next")], ["", true]);
  }));

// `download y3` lasts 95 µs, after a gap of 55 µs on lane 2.
test("after a search, F fits the op and the first Esc keeps it", () =>
  visit("pipeline.html", async (page) => {
    await find(page, "download y3");
    await press(page, "f");
    assert.equal(await page.inputValue("#search"), "download y3");
    for (const share of [0.12, 0.88]) assert.match(await tipAt(page, inRow(page, 3, share)), /^download y3/);
    for (const share of [0.05, 0.95]) assert.match(await tipAt(page, inRow(page, 3, share)), /^idle/);
    for (const keys of [["Escape"], ["/", "Escape"]]) {
      await press(page, ...keys);
      assert.deepEqual([await heading(page), await page.inputValue("#search")], ["download y3", ""]);
    }
    await press(page, "Escape");
    assert.equal(await page.locator("#details h2").count(), 0);
  }));

test("zooming keeps the chosen op in view", () =>
  visit("pipeline.html", async (page) => {
    for (const [name, row, share] of [["upload x0", 2, 0.03], ["download y7", 3, 0.97]]) {
      for (const zoomIn of [() => press(page, "w"), () => page.click("#in")]) {
        await press(page, "0");
        await page.mouse.click(...(await inRow(page, row, share)));
        for (let step = 0; step < 12; step++) await zoomIn();
        assert.equal((await tipAt(page, inRow(page, row, 0.5))).split("\n")[0], name);
      }
    }
  }));

test("every line shows its own time and cause, and no line moves", async () => {
  for (const sample of ["budget", "measured"]) {
    await visit(`${sample}.html`, async (page) => {
      let gaps = 0;
      for (const line of await page.locator("#lists .line").all()) {
        await line.scrollIntoViewIfNeeded();
        const before = await line.boundingBox();
        await line.click();
        assert.deepEqual(await line.boundingBox(), before);
        const [amount, name, detail] = await Promise.all(["b", "bdi", "small"].map((part) => line.locator(part).innerText()));
        const details = await page.innerText("#details");
        assert.ok(details.includes(amount) && details.includes(name), `${amount} ${name}: ${details}`);
        if (!name.startsWith("before ")) continue;
        assert.equal(await heading(page), `idle for ${detail.split(", ")[1]}`);
        gaps++;
      }
      assert.ok(gaps > 0);
    }, { viewport: { width: 1280, height: 620 } });
  }
});

test("a click on a gap in the lanes says what its tip says", () =>
  visit("pipeline.html", async (page) => {
    const tip = await tipAt(page, inRow(page, 1, 0.03));
    await page.mouse.click(...(await inRow(page, 1, 0.03)));
    assert.ok((await page.innerText("#details")).includes(tip), tip);
    await page.click("#details .line");
    assert.equal(await heading(page), "filter 0");
  }));

test("in a narrow window the details leave the op in sight, and close", () =>
  visit("pipeline.html", async (page) => {
    const target = () => inRow(page, 3, 0.97);
    const tapNearBottom = async () => {
      await page.evaluate((y) => scrollBy(0, y - innerHeight + 30), (await target())[1]);
      await page.touchscreen.tap(...(await target()));
    };
    for (const way of [tapNearBottom, () => find(page, "download y7"), () => press(page, "[")]) {
      await page.evaluate(() => scrollTo(0, 0));
      await way();
      assert.equal(await heading(page), "download y7");
      assert.ok(await shows(page, "#lanes", await target()));
      await frame(page);
      await page.screenshot({ path: `${FOLDER}/pipeline-chosen-phone.png` });
      await page.tap("#details .close");
      assert.equal(await page.isVisible("#details"), false);
    }
  }, PHONE));
