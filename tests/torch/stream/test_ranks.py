"""Real `torch.distributed` processes, one of which is killed."""

import json
import signal
import sys

import pytest

from tests.making import output_of, start_python

JOB = """
    import datetime, json, os, pathlib, signal, sys, lazyds, torch, torch.distributed as dist
    from lazyds.torch import StreamDataset
    cache, folder, rank, size, fatal = *sys.argv[1:3], *map(int, sys.argv[3:])
    folder = pathlib.Path(folder)
    dist.init_process_group(
        "gloo", f"file://{folder}/rendezvous-{size}", datetime.timedelta(seconds=120), size, rank
    )
    stream, seen = StreamDataset(lazyds.open(cache), 4, seed=5), []
    if (checkpoint := folder / "checkpoint.json").exists():
        stream.load_state_dict(json.loads(checkpoint.read_text())["stream"])
    dist.barrier()
    for step, batch in enumerate(stream):
        if step == fatal and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        gathered = [torch.empty_like(batch["id"]) for _ in range(size)]
        dist.all_gather(gathered, batch["id"].masked_fill(batch["padded"], -1))
        seen += [n for n in torch.cat(gathered).tolist() if n >= 0]
        if rank == 0:
            checkpoint.write_text(json.dumps({"stream": stream.state_dict(), "seen": seen}))
    dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.slow
def test_a_killed_job_resumes_on_other_ranks(hundred, tmp_path):
    def start(size, fatal):
        arguments = ((hundred.encoding["source"], tmp_path, r, size, fatal) for r in range(size))
        return [start_python(JOB, *each, GLOO_SOCKET_IFNAME="lo") for each in arguments]

    def seen():
        return json.loads((tmp_path / "checkpoint.json").read_text())["seen"]

    survivor, victim = start(2, fatal=4)
    survivor.communicate(timeout=200), victim.communicate(timeout=200)
    assert victim.returncode == -signal.SIGKILL and survivor.returncode == 1
    before = seen()
    assert len(before) == 4 * 4 * 2
    for rank in start(3, fatal=-1):
        output_of(rank)
    assert sorted(before + seen()) == list(range(100))
