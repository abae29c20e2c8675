"""The thread count follows the available cores."""

from callwright.backends.embedded.thread_count import ThreadCountController, count_physical_cores


def test_core_count_excludes_hyperthreads_and_respects_the_cgroup_quota(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    for cpu in range(8):
        topology_directory = tmp_path / f"devices/system/cpu/cpu{cpu}/topology"
        topology_directory.mkdir(parents=True)
        (topology_directory / "thread_siblings").write_text(str(cpu // 2))
    assert count_physical_cores(tmp_path) == 4
    (tmp_path / "fs/cgroup").mkdir(parents=True)
    (tmp_path / "fs/cgroup/cpu.max").write_text("200000 100000\n")
    assert count_physical_cores(tmp_path) == 2


def test_thread_count_backs_off_under_contention_and_recovers():
    controller = ThreadCountController(4)
    thread_counts = []
    for cpu_seconds in [3.5, 3.95, 3.5, 3.5, 3, 3, 3.5, 3, 3, 3, 3, 3.95]:
        controller.record_pass(1, cpu_seconds)
        thread_counts.append(controller.thread_count)
    assert thread_counts == [4, 4, 4, 3, 3, 4, 3, 3, 3, 3, 4, 4]
