"""Measure the parser's speed and accuracy beside the parsers of SGLang, vLLM and Transformers.

PYTHONPATH=src "$(.ci/peers)" -m bench.parsers speed | scaling | accuracy | repairs
"""

import argparse
import gc
import itertools
import json
import logging
import signal
import statistics
import time

from bench.parsers.drivers import (
    DRIVERS,
    PEER_DRIVERS,
    ParseFunction,
    ParseResult,
    create_callwright_driver,
    normalize_json,
    supports_format,
)
from bench.parsers.repairs import report_repairs
from bench.parsers.tokens import split_into_chunks
from tests.parsing.reference_outputs import CASES, SAMPLE_FORMATS, TOOLS, SampleCase, build_workload

WORKLOADS = ("small", "10k", "100k", "text")


class RunTimeout(BaseException):
    """It does not derive from Exception, because the peers catch Exception and continue."""


def _raise_timeout(*_: object) -> None:
    raise RunTimeout


def measure_cpu_time(function: ParseFunction, timeout: float) -> float:
    """Return the CPU seconds of one run. A run that times out counts with the time it used."""
    signal.signal(signal.SIGALRM, _raise_timeout)
    start = time.process_time()
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout, 0.5)
        start = time.process_time()
        function()
        return time.process_time() - start
    except RunTimeout:
        return time.process_time() - start
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def measure_min_times(
    functions: dict[str, ParseFunction], timeout: float, budget: float = 0.1
) -> dict[str, float]:
    """Return each function's minimum time. They alternate until each has used `budget` seconds."""
    gc.collect()
    gc.freeze()  # This excludes the imported libraries from later collections.
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(30):
        for name, function in functions.items():
            runs = times[name]
            for _ in range(10):
                # A slow function still gets three runs, unless their total exceeds `timeout`.
                time_limit = budget if len(runs) >= 3 else timeout
                if sum(runs) < time_limit:
                    runs.append(measure_cpu_time(function, timeout))
    return {name: min(runs) for name, runs in times.items()}


def is_correct(case: SampleCase, result: ParseResult) -> bool:
    expected = [(name, json.dumps(arguments, sort_keys=True)) for name, arguments in case.calls]
    actual = [(name, normalize_json(arguments)) for name, arguments in result.calls]
    if not case.truncate_after:
        return actual == expected and result.content.strip() == case.content
    # The complete calls must be returned, and the truncated call must not have valid arguments.
    complete_count = len(expected) - 1
    if actual[:complete_count] != expected[:complete_count]:
        return False
    return all(arguments is None for _, arguments in actual[complete_count:])


def _list_parsers(fmt: str) -> list[str]:
    return ["callwright", *(peer for peer in PEER_DRIVERS if supports_format(peer, fmt))]


def _build_chunks(fmt: str, case: SampleCase, chunk_size: int = 4) -> list[str]:
    return split_into_chunks(fmt, case.render_output(fmt), itertools.repeat(chunk_size))


def report_speed(options: argparse.Namespace) -> None:
    speedups: dict[str, list[float]] = {"streaming": [], "non-streaming": []}
    print(f"{'':20}{'streaming, µs per chunk':>40}{'non-streaming, µs':>40}")
    for fmt, workload in itertools.product(options.formats, options.workloads):
        case = build_workload(workload)
        chunks = _build_chunks(fmt, case)
        line = f"{fmt:14}{workload:6}"
        for mode, mode_speedups in speedups.items():
            stream = mode == "streaming"
            functions = {
                name: DRIVERS[name](fmt, TOOLS, chunks, stream) for name in _list_parsers(fmt)
            }
            if not is_correct(case, functions["callwright"]()):
                raise SystemExit(f"callwright parsed workload {workload!r} of {fmt!r} incorrectly")
            times = measure_min_times(functions, options.timeout)
            callwright_time = times.pop("callwright")
            fastest_peer = min(times, key=times.__getitem__)
            speedup = times[fastest_peer] / callwright_time
            mode_speedups.append(speedup)
            scale = 1e6 / len(chunks) if stream else 1e6
            line += f"{callwright_time * scale:9.2f}{fastest_peer:>13}"
            line += f"{times[fastest_peer] * scale:9.2f}{speedup:8.1f}x"
        print(line, flush=True)
    for mode, mode_speedups in speedups.items():
        mean = statistics.geometric_mean(mode_speedups)
        minimum = min(mode_speedups)
        print(f"{mode}: speedup over the fastest peer {mean:.2f} (geomean), {minimum:.2f} (min)")


def report_scaling(options: argparse.Namespace) -> None:
    for fmt in options.formats:
        chunks = {name: _build_chunks(fmt, build_workload(name)) for name in ("10k", "1000k")}
        functions = {name: create_callwright_driver(fmt, TOOLS, chunks[name]) for name in chunks}
        times = measure_min_times(functions, timeout=10, budget=0.6)
        small, large = (times[name] * 1e6 / len(chunks[name]) for name in chunks)
        ratio = large / small
        print(f"{fmt:14}{small:.2f} µs per chunk at 10 KB, {large:.2f} at 1 MB: {ratio:.2f}")


def _is_correct_in_all_modes(parser_name: str, fmt: str, case: SampleCase) -> bool:
    inputs = [([case.render_output(fmt)], False)]
    inputs += [(_build_chunks(fmt, case, chunk_size), True) for chunk_size in (1, 4, 11)]
    try:
        for chunks, stream in inputs:
            run_parser = DRIVERS[parser_name](fmt, TOOLS, chunks, stream)
            if not is_correct(case, run_parser()):
                return False
    except Exception:
        return False
    return True


def report_accuracy(options: argparse.Namespace) -> None:
    for name in DRIVERS:
        results = [
            _is_correct_in_all_modes(name, fmt, case.adapt_to_format(fmt))
            for fmt in options.formats
            if name in _list_parsers(fmt)
            for case in CASES
            if fmt not in case.unsupported_formats
        ]
        print(f"{name:14}{sum(results)} of {len(results)} correct, streaming and non-streaming")


def run_benchmark() -> None:
    commands = {
        "speed": report_speed,
        "scaling": report_scaling,
        "accuracy": report_accuracy,
        "repairs": report_repairs,
    }
    cli = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cli.add_argument("command", choices=commands)
    cli.add_argument("--formats", nargs="+", choices=SAMPLE_FORMATS, default=list(SAMPLE_FORMATS))
    cli.add_argument("--workloads", nargs="+", default=WORKLOADS)
    cli.add_argument("--timeout", type=float, default=0.6, help="maximum seconds for one run")
    cli.add_argument("--verbose", action="store_true", help="list the cases that `repairs` fails")
    options = cli.parse_args()
    logging.disable(logging.CRITICAL)
    commands[options.command](options)


run_benchmark()
