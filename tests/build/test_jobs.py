import os

import pytest

from neve.build import jobs


@pytest.mark.parametrize(
    ("membership", "limits", "max_jobs", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 12 << 30}, "", 6),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 12 << 30}, "", 6),
        ("0::/", {"memory.max": 12 << 30}, "50", 6),
        ("0::/", {"memory.max": 12 << 30}, "3", 3),
        ("0::/", {"memory.max": 1 << 29}, "", 1),
        ("0::/", {}, "", 64),
    ],
)
def test_jobs_fit_the_cgroup(tmp_path, monkeypatch, membership, limits, max_jobs, expected):
    for name, content in {"self/cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(jobs, "PROC", tmp_path), monkeypatch.setattr(jobs, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**27, "SC_PAGE_SIZE": 4096}.get)
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    assert jobs.job_limit() == expected
