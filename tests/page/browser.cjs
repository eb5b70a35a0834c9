// Opens the sample pages in Chromium, and reads them as a person would: by the pointer and the pixels.

const assert = require("node:assert/strict");
const { after, before } = require("node:test");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const FOLDER = process.env.OVERLANE_TEST_PAGES;
/** The room for row names and the height of a row, in pixels. */
const [GUTTER, ROW] = [88, 26];

let browser;
before(async () => (browser = await chromium.launch({ executablePath: process.env.CHROMIUM })));
after(() => browser.close());

const frame = (page) => page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(done))));

/** Runs `check` on a page, which must raise no error and ask for nothing but itself. */
async function visit(file, check, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1400, height: 900 }, offline: true, ...options });
  const [url, complaints] = [pathToFileURL(`${FOLDER}/${file}`).href, []];
  page.on("pageerror", (error) => complaints.push(error.stack));
  page.on("console", (message) => message.type() === "error" && complaints.push(message.text()));
  page.on("request", (request) => request.url() !== url && complaints.push(request.url()));
  try {
    await page.goto(url);
    await frame(page);
    await check(page);
    await frame(page);
    assert.deepEqual(complaints, []);
  } finally {
    await page.close();
  }
}

/** The point at a share of a canvas's time axis, `down` pixels from its top. */
async function point(page, id, share, down) {
  const { x, y, width } = await page.locator(id).boundingBox();
  return [x + GUTTER + share * (width - GUTTER), y + down];
}

/** Row 0 is the critical path. */
const inRow = (page, row, share) => point(page, "#lanes", share, (row + 0.5) * ROW);

async function tipAt(page, at) {
  await frame(page);
  await page.mouse.move(...(await at));
  return (await page.isVisible("#tip")) ? page.innerText("#tip") : "";
}

/** How many pixels of a canvas have a colour of the palette. */
const painted = (page, id, colour) =>
  page.$eval(id, (canvas, name) => {
    const hex = getComputedStyle(canvas).getPropertyValue(name).trim();
    const wanted = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let at = 0; at < data.length; at += 4) {
      count += data[at + 3] > 100 && wanted.every((value, channel) => Math.abs(data[at + channel] - value) < 4);
    }
    return count;
  }, colour);

module.exports = { FOLDER, ROW, frame, inRow, painted, point, tipAt, visit };
