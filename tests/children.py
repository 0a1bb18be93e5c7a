"""Run the command in other processes: real ones, or forks of one that has done the slow imports already."""

import gc
import itertools
import json
import multiprocessing
import os
import pkgutil
import resource
import signal
import socket
import subprocess
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import yaml

KILLED = -signal.SIGKILL
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["hf_divbias.run.run", "transformers.models.bert.modeling_bert"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(*words, cwd, status=0, **variables):
    """Run a program of this Python's environment, and return all that it printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | LOOPBACK | {"PATH": path} | variables
    done = subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def commit_all(folder):
    """Make a git repository of a folder."""
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        program("git", *words, cwd=folder)


def without_our_package(code, cwd):
    """Run Python code in a new process, in which importing hf_divbias fails."""
    return program(sys.executable, "-c", f"import sys; sys.modules['hf_divbias'] = None\n{code}", cwd=cwd)


def quick_train(words):
    """Take the command's place where a test is about how a sweep schedules and tabulates its cells."""
    recipe, run = yaml.safe_load(Path(words[1]).read_text()), Path(words[3])
    run.mkdir(exist_ok=True)
    with Path("calls").open("a") as calls:
        print(json.dumps([recipe["seed"], *words[4:]]), file=calls)
    if os.environ.get("FAIL") == str(recipe["seed"]):
        sys.exit("Out of luck")
    if os.environ.get("FULL"):
        from hf_divbias.cli import run_guarded

        return run_guarded(lambda: Path("/dev/full").write_text("weights"))
    if os.environ.get("HANG"):
        Path("pid").write_text(str(os.getpid()))
        os.kill(int(os.environ["HANG"]), signal.SIGTERM)
        time.sleep(60)
    splits = {"test": {"accuracy": recipe["seed"] / 10}, "test_b": {"accuracy": recipe["max_steps"] / 10}}
    (run / "results.json").write_text(json.dumps({"splits": splits}))
    return 0


def start(words, log, processes=1, **trouble):
    """Start `hf-divbias train` in processes that are set up as torchrun does it. `trouble` is for `_train`."""
    shared = os.environ | LOOPBACK | {"MASTER_PORT": str(free_port())}
    children = []
    for rank in range(processes):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
        env = shared | ({name: str(value) for name, value in place.items()} if processes > 1 else {})
        children.append(_FORKS.Process(target=_train, args=(list(map(str, words)), env, log, rank), kwargs=trouble))
        children[-1].start()
    return children


def finish(children, log, status=0):
    """Wait for the end, and return all that was printed. As under a launcher, one's failure ends the others."""
    running, first_failure = {child.sentinel: child for child in children}, 0
    while running and not first_failure and (ended := wait(list(running), timeout=300)):
        done = [running.pop(sentinel) for sentinel in ended]
        for child in done:
            child.join()
        first_failure = min((child.exitcode for child in done if child.exitcode), default=0)
    for child in running.values():
        child.kill()
        child.join()
    text = log.read_text()
    log.unlink()
    assert first_failure == status and (status or not running), text
    return text


def _train(words, env, log, rank, command="train", kill_at=None, largest_file=None, timeout=None):
    """Train, and note the files that ranks other than 0 open for writing.

    Args:
        kill_at: A function's dotted name and a number. At that call of it, rank 0 gets SIGKILL.
        largest_file: Writing past this many bytes fails, as on a full disk.
        timeout: The `timedelta` after which the default process group gives up waiting, in place of 30 minutes.
    """
    gc.freeze()  # As the command does after its imports.
    from hf_divbias.cli import main

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores Ctrl-C.
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout.reconfigure(line_buffering=True)
    if rank:
        sys.addaudithook(lambda event, a: event == "open" and a[2] & (os.O_WRONLY | os.O_RDWR) and print("wrote", a[0]))
    elif kill_at:
        _kill_at(*kill_at)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if timeout:
        from torch.distributed import distributed_c10d

        distributed_c10d.init_process_group("gloo")
        (getattr(distributed_c10d, "set_timeout", None) or distributed_c10d._set_pg_timeout)(timeout)
    sys.exit(main([command, *words]))


def _kill_at(name, fatal_call):
    owner, _, attribute = name.rpartition(".")
    owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
    original = getattr(owner, attribute)

    def deadly(*arguments, **named):
        if next(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **named)

    setattr(owner, attribute, deadly)
