// Usage: node check.js URL [SCREENSHOT]. The scenario that starts it breaks `staging` once the file `loaded` exists.
import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { browser } from './browser.js';

const [url, screenshot] = process.argv.slice(2);
const page = await browser.newPage({ viewport: { width: 1040, height: 880 } });
page.setDefaultTimeout(90_000);
const errors = [];
page.on('pageerror', (error) => errors.push(error.message));
page.on('console', (message) => message.text().includes('Content Security') && errors.push(message.text()));

await page.goto(url);
await page.getByText('3 of 3 targets ready').waitFor();
await page.keyboard.press('Tab');
writeFileSync('loaded', '');
await page.getByText('2 of 3 targets ready').waitFor();
const card = (name) => page.locator('section', { has: page.getByRole('heading', { name }) });
await card('staging').getByText('check your network or VPN').waitFor();
assert.equal(await card('dev').locator('li').count(), 3, 'the start, the rollout and the recovery');
const hidden = await card('dev').locator('.history ol').evaluate((list) => {
  list.append(...Array.from({ length: 40 }, () => list.firstElementChild.cloneNode(true)));
  const excess = list.scrollHeight - list.clientHeight;
  while (list.children.length > 3) list.lastElementChild.remove();
  return excess;
});
assert.equal(hidden, 0, 'a long list of outages is shown whole');
await page.locator('.writes').getByText(/quick: accepted/).waitFor();
await card('prod').locator('path[d*="L"]').waitFor({ state: 'attached' });
assert.match(await page.evaluate(() => document.activeElement.href), /^https:\/\/dev\.localhost:/, 'focus survives updates');

const background = async (colorScheme) => {
  await page.emulateMedia({ colorScheme });
  return page.evaluate(() => getComputedStyle(document.body).backgroundColor);
};
assert.notEqual(await background('dark'), await background('light'));
if (screenshot) {
  await page.waitForFunction(() => [...document.querySelectorAll('path')].some((path) => path.getAttribute('d').split('L').length > 6));
  await page.evaluate(() => document.activeElement.blur());
  await page.screenshot({ path: screenshot, fullPage: true });
}
assert.deepEqual(errors, []);
await browser.close();
