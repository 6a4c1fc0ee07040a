// The scenario that starts this has three targets that lend a token, and breaks `dev` once the file `loaded` exists.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { X509Certificate } from 'node:crypto';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { browser } from './browser.js';

const link = (target) => execFileSync(process.env.ARGOTETHER, ['open', '--print', '--target', target], { encoding: 'utf8' }).trim();
const context = await browser.newContext({ ignoreHTTPSErrors: true });
const page = await context.newPage();
const [dev, prod] = [link('dev'), link('prod')];
const shown = async (url) => `${(await page.goto(url)).status()} ${await page.innerText('body')}`;

assert.match(await shown(new URL(dev).origin), /^401 [^]*Not signed in[^]*argotether open --target dev/);
assert.match(await shown(dev), /^200/);
assert.match(await shown(dev), /^401 [^]*link has been used/);
const certificate = new X509Certificate(readFileSync('.local/state/argotether/dev.localhost.crt'));
assert.equal(certificate.checkHost('dev.localhost'), 'dev.localhost');

await page.goto(new URL(dev).origin.replace('https:', 'http:'));
assert.equal(page.url(), `${new URL(dev).origin}/`);
await page.evaluate(() => (document.cookie = 'argocd.token=for-dev; Path=/'));
assert.equal((await context.cookies(dev)).length, 2);
assert.deepEqual(await context.cookies(prod), []);
assert.match(await shown(prod), /^200/);
assert.match(await shown(`${new URL(prod).origin}/auth/logout`), /^401 [^]*Not signed in/);
assert.match(await shown(new URL(dev).origin), /^200/);
assert.match(await shown(`https://dev.localhost:${new URL(prod).port}`), /^403 [^]*the target at prod.localhost/);

writeFileSync('loaded', '');
while (!existsSync('cut')) await page.waitForTimeout(20);
assert.match(await shown(new URL(dev).origin), /^503 [^]*Argo CD cannot be shown[^]*check your network/);
await browser.close();
