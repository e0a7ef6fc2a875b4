// Reads a round's line client by client, and decides which clients are slow or far.

/** A client stands out at this many times the median. Slow also takes a gap in seconds that people notice. */
const FAR = 3;
const SLOW = 2;
const NOTICEABLE = 0.1;

/** The lower median, so that one of two clients can stand out. @type {(values: number[]) => number} */
const median = (values) => values.toSorted((a, b) => a - b)[(values.length - 1) >> 1] ?? 0;

/** @type {(calls: object[]) => number} */
function slowAbove(calls) {
  const usual = median(calls.map((call) => call.seconds));
  return Math.max(SLOW * usual, usual + NOTICEABLE);
}

/**
 * Compares each call with the others of its hook. A process's first call also pays for imports and
 * compilation, so it is slow only if it is slow among the first calls too.
 * @type {(calls: object[]) => void}
 */
function markSlowCalls(calls) {
  for (const hook of new Set(calls.map((call) => call.hook))) {
    const alike = calls.filter((call) => call.hook === hook && call.hasSucceeded);
    const later = alike.filter((call) => !call.isFirst);
    const [ofAll, ofFirst, ofLater] = [alike, alike.filter((call) => call.isFirst), later].map(
      slowAbove,
    );
    for (const call of alike) {
      const limit = call.isFirst ? Math.max(ofAll, ofFirst) : later.length > 1 ? ofLater : ofAll;
      call.isSlow = call.seconds > limit;
      call.isWarmUp = call.isFirst && !call.isSlow && later.length > 0 && call.seconds > ofLater;
    }
  }
}

/** @type {(line: object) => object[]} */
export function clientsOf(line) {
  const fields = [line.timeline, line.distances, line.failures, line.client_metrics];
  const [timeline, distances, failures, metrics] = fields.map(
    (field) => new Map(Object.entries(field ?? {})),
  );
  const firstCalls = new Set(line.first_calls?.map((call) => JSON.stringify(call)));
  const staleness = new Map();
  for (const [index, steps] of (line.staleness ?? []).entries()) {
    staleness.set(line.clients[index], [...(staleness.get(line.clients[index]) ?? []), steps]);
  }
  const names = new Set([...(line.clients ?? []), ...timeline.keys(), ...failures.keys()]);
  const clients = [...names].map((name) => {
    const calls = (timeline.get(name) ?? []).map(([hook, start, end, hasSucceeded]) => {
      const isFirst = firstCalls.has(JSON.stringify([name, hook]));
      return { hook, start, end, seconds: end - start, hasSucceeded, isFirst };
    });
    return {
      name,
      calls,
      seconds: calls.reduce((sum, call) => sum + call.seconds, 0),
      // A distance beyond the largest float is null.
      distance: distances.has(name) ? (distances.get(name) ?? Number.POSITIVE_INFINITY) : null,
      cause: failures.get(name),
      metrics: metrics.get(name) ?? {},
      staleness: staleness.get(name),
    };
  });
  // An asynchronous round has only the ends of calls that began before it.
  if (!line.staleness) markSlowCalls(clients.flatMap((client) => client.calls));
  const measured = clients.map((client) => client.distance).filter((distance) => distance != null);
  const farAbove = measured.length > 2 ? FAR * median(measured) : Number.POSITIVE_INFINITY;
  return clients.map((client) => ({
    ...client,
    isFailed: client.cause != null,
    isFar: client.distance > farAbove,
    isSlow: client.calls.some((call) => call.isSlow),
    isWarmUp: client.calls.some((call) => call.isWarmUp),
  }));
}
