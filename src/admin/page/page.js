// @ts-check
// Text from the cluster is only ever set as textContent. Cards are updated in place, so focus and scrolling survive.

/**
 * @typedef {{cause: string, remedy: string}} Fault
 * @typedef {{at: string, ready: boolean, what: string}} Change
 * @typedef {{at: string, account: string, call: string, object: string, outcome: string, held_ms: number,
 *   queued_ms: number}} Write
 * @typedef {{changes: Change[], round_trips: [string, number | null][], writes: Write[]}} Past
 * @typedef {{name: string, listen: string, plaintext_only: boolean, guarded: boolean, ready: boolean, context: string,
 *   browser_address: string | null, saved_login: boolean, by_url: boolean, server: string,
 *   identity: string | null, pod: string | null, round_trip_ms: number | null, clients: number, held_calls: number,
 *   queues: {application: string, waiting: number}[], fault: Fault | null, last_fault: Fault | null,
 *   hint: string | null}} Status
 */

const PLOTTED_MS = 10 * 60 * 1000;
/** @type {Map<string, HTMLElement>} */
const cards = new Map();

/** @param {ParentNode} parent @param {string} selector */
function find(parent, selector) {
  return /** @type {HTMLElement} */ (parent.querySelector(selector));
}

/** @param {Element} element @param {string} text */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** An outage leaves a gap in the line. @param {Past['round_trips']} samples @param {number} top */
function plot(samples, top) {
  const now = Date.now();
  const span = Math.min(PLOTTED_MS, Math.max(30_000, now - Date.parse(samples[0]?.[0] ?? '') || 0));
  return samples.map(([at, value], place) => {
    if (value === null) return '';
    const point = `${600 - (600 * (now - Date.parse(at))) / span} ${98 - (92 * value) / top}`;
    return (samples[place - 1]?.[1] ?? null) === null ? `M${point}h0` : `L${point}`;
  }).join('');
}

/** @param {Change} change */
function entry({ at, ready, what }) {
  const item = Object.assign(document.createElement('li'), { className: ready ? 'recovery' : 'outage' });
  item.append(
    Object.assign(document.createElement('time'), { dateTime: at, textContent: new Date(at).toLocaleTimeString() }),
    Object.assign(document.createElement('span'), { textContent: what }),
  );
  return item;
}

/** @param {Write} write @returns {Change} */
function describe({ at, account, call, object, outcome, held_ms, queued_ms }) {
  const waits = `held ${held_ms} ms, queued ${queued_ms} ms`;
  return { at, ready: ['done', 'accepted'].includes(outcome), what: `${account}: ${call} ${object}: ${outcome}; ${waits}` };
}

/** @param {HTMLElement} list @param {Change[]} changes */
function fill(list, changes) {
  const newest = changes.at(-1)?.at ?? '';
  if (list.dataset.newest !== newest) list.replaceChildren(...changes.map(entry).reverse());
  list.dataset.newest = newest;
}

/** @param {HTMLElement} card @param {Status} status @param {Past} history */
function show(card, status, history) {
  const fault = status.fault ?? status.last_fault;
  const top = Math.max(1, ...history.round_trips.map(([, value]) => value ?? 0));
  const hasPort = !status.listen.startsWith('unix:');
  const address = status.browser_address ?? status.listen;
  const note = status.guarded || status.saved_login ? ' (sign in with argotether open)' : '';
  const texts = {
    name: status.name,
    state: status.ready ? 'Ready' : 'Not ready',
    link: hasPort ? `Open Argo CD at ${address}${note}` : status.listen,
    fault: status.hint ?? (fault ? `${status.ready ? 'Last fault: ' : ''}${fault.cause}; ${fault.remedy}` : ''),
    context: (status.by_url ? status.server : status.context) || '–',
    identity: status.identity ?? '–',
    pod: status.pod ?? '–',
    clients: String(status.clients),
    held: String(status.held_calls),
    queues: status.queues.map((queue) => `${queue.application}: ${queue.waiting} waiting`).join(', ') || 'none',
    latency: `Round trip ${status.round_trip_ms ?? '–'} ms, scale 0 to ${Math.ceil(top)} ms`,
  };
  for (const [key, text] of Object.entries(texts)) setText(find(card, `[data-text=${key}]`), text);
  card.classList.toggle('ready', status.ready);
  if (hasPort) find(card, 'a').setAttribute('href', `${status.plaintext_only ? 'http' : 'https'}://${address}/`);
  find(card, 'path').setAttribute('d', plot(history.round_trips, Math.ceil(top)));
  fill(find(card, '.history ol'), history.changes);
  fill(find(card, '.writes ol'), history.writes.map(describe));
  find(card, '.writes').hidden = history.writes.length === 0;
}

/** @param {string} name */
function cardFor(name) {
  const template = /** @type {HTMLTemplateElement} */ (find(document, 'template'));
  const card = cards.get(name) ?? find(document, 'main').appendChild(find(document.importNode(template.content, true), 'section'));
  cards.set(name, card);
  return card;
}

async function refresh() {
  const summary = find(document, '#summary');
  try {
    /** @type {{status: Status, history: Past}[]} */
    const targets = await (await fetch('status.json', { signal: AbortSignal.timeout(5000) })).json();
    for (const { status, history } of targets) show(cardFor(status.name), status, history);
    for (const [name, card] of cards) {
      if (!targets.some(({ status }) => status.name === name) && cards.delete(name)) card.remove();
    }
    setText(summary, `${targets.filter(({ status }) => status.ready).length} of ${targets.length} targets ready`);
    document.body.classList.remove('stale');
  } catch {
    setText(summary, 'The daemon does not answer. This is what it said last.');
    document.body.classList.add('stale');
  }
  setTimeout(refresh, 1000);
}

refresh();
