import subprocess
import sys

COLLECTS_DURING_SHUTDOWN = """
import gc, threading, ray
from crossfuse.pipeline.cluster.session import ray_session

def make_garbage(references):
    while references and not has_ended.is_set():
        cycle = [references.pop()]
        cycle.append(cycle)
        del cycle
        sum(range(3000))

has_ended, key = threading.Event(), ray.ObjectRef.from_random().binary()
with ray_session(1):
    references = [ray.ObjectRef(key) for _ in range(200_000)]
    gc.set_threshold(5, 10**6)
    threading.Thread(target=make_garbage, args=[references]).start()
has_ended.set()
print(gc.isenabled())
"""


def test_a_process_outlives_its_ray_while_another_thread_collects_object_refs():
    done = subprocess.run([sys.executable, "-c", COLLECTS_DURING_SHUTDOWN], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"True\n"), done.stderr
