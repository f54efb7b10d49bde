"""What /metrics reports. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"moeforge_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"moeforge_{name}", meaning, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"moeforge_{name}_seconds", meaning, buckets=SECONDS, registry=registry)

        self.requests = counter("requests", "Completion and chat requests; 499 if the client left.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, reused or computed.")
        self.reused_tokens = counter("reused_tokens", "Prompt tokens that were found in the cache.")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.rows = gauge("rows", "Rows of the cache.")
        self.rows_in_use = gauge("rows_in_use", "Rows that are prefilling or decoding.")
        self.open_sequences = gauge("open_sequences", "Sequences that were accepted and are not yet sent in full.")
        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.between_tokens = seconds("time_between_tokens", "Between the steps that gave a request tokens.")
        self.duration = seconds("request_duration", "From a request's arrival to the end of its answer.")
