// Derives rates and latency quantiles from each silo's cumulative counters. A difference is always
// between two samples from the same silo, timed by that silo's clock, so neither a slow poll nor a
// silo's join causes a spike.

const RATE_WINDOW_SECONDS = 3;
// This window is longer because a p99 needs more turns than a rate does.
const LATENCY_WINDOW_SECONDS = 10;
export const HISTORY_LENGTH = 60;
export const ALL_TYPES = Symbol("all types");

/** Retains each silo's recent samples, and each agent type's history of turn rates. */
export class RateTracker {
  #samplesBySilo = new Map();
  #historyByType = new Map();

  /**
   * Records the samples in `cluster`, and returns the current metrics by agent type (including
   * ALL_TYPES) and by silo name. A rate is null until there are two samples.
   */
  updateMetrics(cluster) {
    const byType = new Map([[ALL_TYPES, createEmptyMetrics()]]);
    const bySilo = new Map();
    const samplesBySilo = new Map();
    for (const { name: siloName, figures: sample } of cluster.silos) {
      const samples = appendSample(this.#samplesBySilo.get(siloName) ?? [], sample);
      samplesBySilo.set(siloName, samples);
      if (!sample) continue;
      bySilo.set(siloName, createEmptyMetrics());
      for (const typeName of Object.keys(sample.types)) {
        if (!byType.has(typeName)) byType.set(typeName, createEmptyMetrics());
        const metrics = computeMetrics(samples, typeName);
        for (const total of [byType.get(typeName), byType.get(ALL_TYPES), bySilo.get(siloName)]) {
          addMetrics(total, metrics);
        }
      }
    }
    this.#samplesBySilo = samplesBySilo;
    for (const [typeName, total] of byType) {
      const history = this.#historyByType.get(typeName) ?? [];
      total.history = total.turnRate === null ? history : [...history, total.turnRate].slice(-HISTORY_LENGTH);
      total.p50 = estimateQuantile(total.latencies, cluster.latency_bounds, 0.5);
      total.p99 = estimateQuantile(total.latencies, cluster.latency_bounds, 0.99);
    }
    this.#historyByType = new Map([...byType].map(([typeName, { history }]) => [typeName, history]));
    return { byType, bySilo };
  }
}

const createEmptyMetrics = () =>
  ({ activations: 0, turns: 0, turnRate: null, failureRate: null, latencies: [] });

/** Returns `samples` with `newSample` appended, and without those that have expired. */
function appendSample(samples, newSample) {
  const previous = samples.at(-1);
  if (!newSample || newSample.clock === previous?.clock) return samples;
  if (!previous || hasRestarted(previous, newSample)) return [newSample];
  // The previous sample never expires, because samples are rare while any silo responds slowly.
  const isRetained = (sample) =>
    sample === previous || newSample.clock - sample.clock <= LATENCY_WINDOW_SECONDS;
  return [...samples.filter(isRetained), newSample];
}

function hasRestarted(previous, current) {
  const hasDecreased = ([typeName, previousStats]) =>
    !Object.hasOwn(current.types, typeName) ||
    current.types[typeName].turns < previousStats.turns ||
    current.types[typeName].failures < previousStats.failures ||
    previousStats.latencies.some((count, index) => current.types[typeName].latencies[index] < count);
  return current.clock < previous.clock || Object.entries(previous.types).some(hasDecreased);
}

/** Returns the metrics of one agent type on the silo that `samples` came from. */
function computeMetrics(samples, typeName) {
  const latest = samples.at(-1);
  const stats = latest.types[typeName];
  const metrics = { ...createEmptyMetrics(), activations: stats.activations, turns: stats.turns };
  const earlierSamples = samples.slice(0, -1).filter(({ types }) => Object.hasOwn(types, typeName));
  if (!earlierSamples.length) return metrics;
  const rateBaseline =
    earlierSamples.find(({ clock }) => latest.clock - clock <= RATE_WINDOW_SECONDS) ?? earlierSamples.at(-1);
  const seconds = latest.clock - rateBaseline.clock;
  const baselineLatencies = earlierSamples[0].types[typeName].latencies;
  return {
    ...metrics,
    turnRate: (stats.turns - rateBaseline.types[typeName].turns) / seconds,
    failureRate: (stats.failures - rateBaseline.types[typeName].failures) / seconds,
    latencies: stats.latencies.map((count, index) => count - baselineLatencies[index]),
  };
}

function addMetrics(total, metrics) {
  for (const name of ["activations", "turns", "turnRate", "failureRate"]) {
    if (metrics[name] !== null) total[name] += metrics[name];
  }
  for (const [index, count] of metrics.latencies.entries()) {
    total.latencies[index] = (total.latencies[index] ?? 0) + count;
  }
}

/** Interpolates within a bucket. The last bucket has no upper bound, so its lower bound is used. */
function estimateQuantile(bucketCounts, upperBounds, quantile) {
  let rank = quantile * bucketCounts.reduce((sum, count) => sum + count, 0);
  for (const [index, count] of bucketCounts.entries()) {
    if (count && rank <= count) {
      const lowerBound = upperBounds[index - 1] ?? 0;
      return lowerBound + ((upperBounds[index] ?? lowerBound) - lowerBound) * (rank / count);
    }
    rank -= count;
  }
  return null;
}
