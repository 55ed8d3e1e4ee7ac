"""/metrics, in Prometheus's text format."""

from collections.abc import Iterator
from dataclasses import fields

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from inference_server.transport.coordinator import Coordinator
from inference_server.transport.protocol import EngineStats

_PREFIX = "megatron_rl"
_GAUGES = {"running", "waiting", "used_blocks", "weight_version"}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class ServerMetrics(Collector):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self.registry = registry = CollectorRegistry()
        self.responses = Counter(f"{_PREFIX}_responses", "HTTP responses.", ["route", "status"], registry=registry)
        self.reply_seconds = Histogram(
            f"{_PREFIX}_reply_seconds", "Time to the end of a reply.", buckets=_SECONDS, registry=registry
        )
        self.first_chunk_seconds = Histogram(
            f"{_PREFIX}_first_chunk_seconds", "Time to a stream's first token.", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        engines = self._coordinator.engines
        yield GaugeMetricFamily(f"{_PREFIX}_engines", "Live engines.", len(engines))
        yield GaugeMetricFamily(f"{_PREFIX}_open_requests", "Requests in the engines.", self._coordinator.open_requests)
        yield GaugeMetricFamily(f"{_PREFIX}_total_blocks", "KV blocks.", sum(e.hello.total_blocks for e in engines))
        for name in (field.name for field in fields(EngineStats)):
            kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            family = kind(f"{_PREFIX}_{name}", f"An engine's {name.replace('_', ' ')}.", labels=["pid"])
            for engine in engines:
                family.add_metric([str(engine.hello.pid)], getattr(engine.stats, name))
            yield family
