"""benchmarks/gpu_counts.py: its reading of compiled code, and a run on a small shape."""

import json

import pytest

pytest.importorskip("triton")

from benchmarks import gpu_counts
from benchmarks._counts import sass

# An entry, a loop with its pipeline's start in front, and a branch that is not taken.
LISTING = """
//## File "/a/k.py", line 1
/*0000*/ MOV R0, R1 ;
//## File "/a/k.py", line 3
/*0010*/ LDG R2 ;
/*0020*/ LDG R3 ;
.L_x_0:
//## File "/a/h.py", line 9 inlined at "/a/k.py", line 3
//## File "/a/k.py", line 3
/*0030*/ FADD R0, R2 ;
/*0040*/ STL [R1], R0 ;
/*0050*/ @P0 BRA `(.L_x_0) ;
//## File "/a/k.py", line 4
/*0060*/ @P1 EXIT ;
//## File "/a/k.py", line 5
/*0070*/ STG R0 ;
/*0080*/ EXIT ;
.L_x_1:
/*0090*/ BRA `(.L_x_1);
"""


def test_a_loops_body_counts_for_each_trip_and_all_else_once(monkeypatch):
    monkeypatch.setattr(sass, "dump", lambda *_: LISTING)
    code = sass.read(b"listing")
    lines = {("a/k.py:1",): 1, ("a/k.py:3",): 7, ("a/k.py:3", "a/h.py:9"): 7, ("a/k.py:4",): 1}
    assert code.executed(lines) == 3 + 7 * 3 + 1
    assert len(code.loops) == 1 and code.spills_in_inner_loops()


@pytest.mark.slow
def test_a_run_counts_more_for_five_passes_than_for_one(monkeypatch, tmp_path, capsys):
    job = gpu_counts.Job("attention", (1, 2, 256, 16), {"backward": False, "spread": 0.5})
    monkeypatch.setattr(gpu_counts, "rows", lambda: [("attention", gpu_counts.Row("small", job))])
    monkeypatch.setattr(gpu_counts, "FLASH_TILES", gpu_counts.FLASH_TILES[:1])
    gpu_counts.main(["--arch", "90", "--programs", "2", "--json", str(tmp_path / "counts.json")])
    (result,) = json.loads((tmp_path / "counts.json").read_text())["results"]
    (_, ours), (plain,) = result["launches"].values()
    # A warp takes 16 queries through 256 keys: 128 scores a thread, at 4 instructions or more.
    assert (
        2 * 16 * 128 * 4 < plain["instructions"] < ours["instructions"] < 5 * plain["instructions"]
    )
    assert plain["bytes"] == 2 * 256 * (4 * 16 * 2 + 4)
    assert "None of these is a time" in capsys.readouterr().out
