// Starts the Chromium on PATH.
import { existsSync } from 'node:fs';
import { chromium } from 'playwright-core';

const executablePath = process.env.PATH.split(':').map((folder) => `${folder}/chromium`).find(existsSync);
export const browser = await chromium.launch({ executablePath, timeout: 90_000 });
