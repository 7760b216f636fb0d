"""One replica's Prometheus metrics. The ingress gathers them, and adds the labels of model, stage and replica."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from stages.messages import Backlog, Report

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1800)


class StageMetrics:
    def __init__(self, device: str) -> None:
        self.registry = own = CollectorRegistry()

        def times(name: str, about: str) -> Histogram:
            return Histogram(f"stagegraph_{name}_seconds", about, buckets=SECONDS, registry=own)

        self.step, self.queue = times("step", "One step of a batch"), times("queue", "A call's wait for its first step")
        self.run = times("run", "From a call's first step to its last")
        self.first_token = times("first_token", "From a call's arrival to its first token")
        sizes = [2**power for power in range(10)]
        self.batch = Histogram("stagegraph_batch_size", "Calls in a step", buckets=sizes, registry=own)
        self.tokens = Counter("stagegraph_output_tokens", "Tokens generated", registry=own)
        self.failures = Counter("stagegraph_failed_calls", "Calls that the stage failed", registry=own)
        self.hits = Counter("stagegraph_cache_hits", "Steps of a CFG branch that the step cache skipped", registry=own)
        self.lookups = Counter(
            "stagegraph_cache_lookups", "Steps of a CFG branch in calls with a step cache", registry=own
        )
        self.backlog = Gauge("stagegraph_backlog_seconds", "Unfinished work, at the recent pace", registry=own)
        about = "The most memory reserved on the GPU, or resident on a CPU"
        self.memory = Gauge("stagegraph_peak_memory_bytes", about, ["device"], registry=own).labels(device)

    def stepped(self, batch: int, seconds: float) -> None:
        self.batch.observe(batch)
        self.step.observe(seconds)

    def finished(self, report: Report, steps: int) -> None:
        self.queue.observe(report.queued_s)
        self.run.observe(report.run_s)
        if report.usage.output:
            self.first_token.observe(report.timing.first_token_ms / 1000)
            self.tokens.inc(report.usage.output)
        self.hits.inc(sum(map(len, report.skipped)))
        self.lookups.inc(steps * len(report.skipped))

    def collect(self, backlog: Backlog, peak_memory_mb: float) -> list[Metric]:
        self.backlog.set(backlog.unit_s * sum(backlog.work))
        self.memory.set(peak_memory_mb * 2**20)
        return list(self.registry.collect())
