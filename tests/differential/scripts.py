"""Small scripts, each with a `main`, that must do the same as a trial as they do under `python`."""

import sys
from dataclasses import dataclass, field


@dataclass
class Script:
    source: str
    beside: dict[str, str] = field(default_factory=dict)
    """Further files, by their path from the script's folder."""
    arguments: tuple[str, ...] = ()
    needs_import: bool = False
    """It depends on what a reused process does only for its first trial: import modules, or start a pool."""
    needs_exit: bool = False
    """It depends on the exit of its process, which a reused one puts off."""
    is_quick: bool = False


def _pool(method):
    return Script(
        f"""
        import multiprocessing, helper
        FACTOR = 3
        class Box:
            def __init__(self, value): self.value = value
        def work(box): return Box(box.value * FACTOR + helper.OFFSET)
        def main():
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                boxes = pool.map(work, [Box(1), Box(2)])
            print([(type(each) is Box, each.value) for each in boxes])
        """,
        {"helper.py": "OFFSET = 1"},
        is_quick=method == "spawn",
    )


SCRIPTS = {
    "output in order": Script("""
        import os, subprocess, sys
        def main():
            print("out"); print("err", file=sys.stderr); os.write(1, b"raw\\n")
            subprocess.run(["echo", "child"]); print("é 模型", end="")
        """),
    "output through a default argument and C": Script("""
        import ctypes, sys
        def say(text, file=sys.stdout): print(text, file=file)
        def main():
            say("bound early"); ctypes.CDLL(None).printf(b"from C\\n")
        """),
    "exception": Script("""
        def main():
            open("before", "w").write("kept"); raise ValueError("bad value")
        """),
    "exit status": Script("import sys\ndef main(): open('f', 'w').write('x'); sys.exit(3)"),
    "exit zero": Script("import sys\ndef main(): print('bye'); sys.exit(0)"),
    "crash": Script("import os\ndef main(): open('core.txt', 'w').write('x'); os.kill(os.getpid(), 9)"),
    "seed in a helper": Script(
        "import random, numpy, seeding\ndef main(): print(random.random(), numpy.random.rand())",
        {"seeding.py": "import random, numpy; random.seed(1); numpy.random.seed(2)"},
        needs_import=True,
        is_quick=True,
    ),
    "order of imports": Script(
        "import first, second\ndef main(): print(second.VALUE)",
        {
            "first.py": "import random; print('first'); random.seed(3); import inner",
            "inner.py": "import random; print('inner', random.random())",
            "second.py": "import random; VALUE = random.random()",
        },
        needs_import=True,
    ),
    "functions of the global generators": Script("""
        import random as module, numpy
        from random import random
        from numpy.random import rand
        def main():
            module.seed(4); numpy.random.seed(5); print(random(), rand())
        """),
    "objects imported from a helper": Script(
        """
        import settings
        from settings import CONFIG, SIZES, describe, rng
        CONFIG["batch"] = 128
        def main():
            CONFIG["lr"], SIZES.width = 0.1, 64
            print(describe(), rng.random(), rng is settings.rng)
        """,
        {
            "settings.py": "import argparse, random\n"
            "CONFIG, SIZES, rng = {'lr': 1, 'batch': 8}, argparse.Namespace(width=1), random.Random(1)\n"
            "def describe(): return CONFIG, SIZES, rng.random()"
        },
        needs_import=True,
        is_quick=True,
    ),
    "decorators of functools": Script("""
        import functools, pickle
        @functools.lru_cache(maxsize=8)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def show(value): return "any"
        @show.register
        def _(value: int): return "int"
        class Data:
            @functools.cached_property
            def size(self): return 3
            @functools.cache
            def twice(self): return 2 * self.size
        def main():
            print(fib(20), fib.cache_parameters(), show(1), show(""), Data().twice())
            print(pickle.loads(pickle.dumps(fib)) is fib)
        """),
    "registry filled at import": Script(
        "import registry, plugins.relu\ndef main(): print(registry.KNOWN)",
        {"registry.py": "KNOWN = []", "plugins/relu.py": "import registry; registry.KNOWN.append('relu')"},
    ),
    "library imported for its effect": Script("""
        import importlib
        from jinja2 import meta
        def main(): print(hasattr(importlib.import_module("jinja2"), "meta"))
        """),
    "files beside modules": Script(
        """
        from pathlib import Path
        import helper
        def main(): print(helper.WORDS, (Path(__file__).parent / "configs/a.yaml").read_text(), helper.up())
        """,
        {
            "helper.py": "from pathlib import Path\nHERE = Path(__file__).parent\n"
            "WORDS = (HERE / 'vocab.txt').read_text()\ndef up(): return (HERE.parent / 'up.txt').read_text()",
            "vocab.txt": "a b",
            "configs/a.yaml": "lr: 1",
            "../up.txt": "above",
        },
    ),
    "modules elsewhere": Script(
        """
        import importlib.util, pathlib, sys
        TOP = pathlib.Path(__file__).parent.parent
        sys.path.append(str(TOP / "lib"))
        import shared
        spec = importlib.util.spec_from_file_location("plugin", TOP / "odd/v2.py")
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
        def main():
            import lazy, json
            print(shared.A, lazy.B, plugin.C, json.dumps(1))
        """,
        {
            "../lib/shared.py": "A = 1",
            "../lib/lazy.py": "B = 2",
            "../lib/json.py": "1 / 0",
            "../odd/v2.py": "C = 3",
        },
    ),
    "pickle of the script's things": Script(
        """
        import collections, dataclasses, enum, pickle
        class Base: pass
        @dataclasses.dataclass
        class Net(Base):
            width: int = 2
            class Layer: pass
        class Kind(enum.Enum): A = 1
        Point = collections.namedtuple("Point", "x")
        def act(x): return x
        def main():
            things = [Net(), Net.Layer, Net.__bases__[0], Kind.A, Point(1), act, main]
            print(pickle.loads(pickle.dumps(things)) == things)
            open("net.pickle", "wb").write(pickle.dumps(Net(3)))
        """,
        is_quick=True,
    ),
    "unpickling a class that is never named": Script("""
        import pickle
        class Old:
            def hello(self): return GREETING
        GREETING, DATA = "hello", pickle.dumps(Old())
        def main(): print(pickle.loads(DATA).hello())
        """),
    "lookup by name": Script("""
        def small(): return 1
        class Large: size = 2
        def main(): print(globals()["small"](), globals()["Large"].size, __name__)
        """),
    "globals are the module's": Script("""
        import sys
        def put():
            global LATER
            LATER = 5
        def main(): put(); print(sys.modules["__main__"].LATER)
        """),
    "pool by fork": _pool("fork"),
    "pool by spawn": _pool("spawn"),
    "pool by forkserver": _pool("forkserver"),
    # That is `fork` up to Python 3.13, and `forkserver` from 3.14 on.
    "children by the default start method": Script(
        """
        import concurrent.futures, multiprocessing, os, sys, helper
        FACTOR = 3
        def work(x): return x * FACTOR + helper.OFFSET, os.environ["SET_IN_MAIN"]
        def child(queue, shared):
            open("by-child", "w").write("x"); print("child", sys.argv[1:])
            shared["k"] = 1; queue.put(work(1))
        def main():
            os.environ["SET_IN_MAIN"] = "yes"
            with multiprocessing.Pool(1) as pool: print(pool.map(work, [1, 2]))
            with concurrent.futures.ProcessPoolExecutor(1) as pool: print(pool.submit(work, 3).result())
            with multiprocessing.Manager() as manager:
                queue, shared = multiprocessing.Queue(), manager.dict()
                process = multiprocessing.Process(target=child, args=[queue, shared]); process.start()
                process.join(); print(queue.get(), dict(shared), process.exitcode)
            print(multiprocessing.get_start_method())
        """,
        {"helper.py": "OFFSET = 1"},
        ("--flag",),
        is_quick=True,
    ),
    "children do not each import the script's modules": Script(
        """
        import multiprocessing, helper
        def work(number): print("child", number, helper.OFFSET)
        def main():
            for number in range(3):
                child = multiprocessing.Process(target=work, args=[number]); child.start(); child.join()
        """,
        {"helper.py": "OFFSET = 1; print('imported')"},
        needs_import=True,
        is_quick=True,
    ),
    "start method set by the script": Script("""
        import concurrent.futures, multiprocessing
        if __name__ == "__main__": multiprocessing.set_start_method("spawn")
        def double(x): return 2 * x
        def main():
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                print(pool.submit(double, 2).result(), multiprocessing.get_start_method())
        """),
    "joblib": Script(
        """
        import joblib, helper
        def square(x): return x * x + helper.OFFSET
        def main(): print(joblib.Parallel(2)(joblib.delayed(square)(n) for n in range(3)))
        """,
        {"helper.py": "OFFSET = 1"},
        needs_import=True,
    ),
    "process that is never joined": Script(
        """
        import multiprocessing, time
        def late(): time.sleep(0.5); open("late", "w").write("done")
        def main(): multiprocessing.Process(target=late).start()
        """,
        needs_exit=True,
    ),
    "logging": Script(
        """
        import logging, sys
        logging.basicConfig(level=logging.INFO, format="{levelname}|{name}|{message}", style="{")
        logging.getLogger("noisy").setLevel(logging.ERROR)
        log = logging.getLogger(__name__)
        def main(): log.info("shown"); log.debug("hidden"); logging.getLogger("noisy").warning("hidden")
        """,
        is_quick=True,
    ),
    "logging set up in a helper": Script(
        "import helper\ndef main(): helper.log.info('once')",
        {"helper.py": "import logging; logging.basicConfig(level='INFO'); log = logging.getLogger('helper')"},
    ),
    "logging set up in the function": Script(
        """
        import logging
        def main(): logging.basicConfig(filename="run.log", level="INFO"); logging.info("to the file")
        """,
        needs_import=True,
    ),
    "warnings and recursion": Script("""
        import sys, warnings
        warnings.filterwarnings("ignore", "boring"); sys.setrecursionlimit(5000)
        def depth(n): return n and depth(n - 1) + 1
        def main(): warnings.warn("boring"); print(depth(3000))
        """),
    "variables": Script("""
        import os
        os.environ["HF_HOME"] = "/models/$USER"
        def main(): print(os.environ["HF_HOME"], os.environ["WANDB_MODE"], os.environ["PWD"] == os.getcwd())
        """),
    "command line": Script(
        "import sys, options\ndef main(): print(options.ARGS.epochs, sys.argv)",
        {
            "options.py": "import argparse; p = argparse.ArgumentParser()\n"
            "p.add_argument('--epochs'); ARGS = p.parse_args()"
        },
        ("--epochs", "7"),
    ),
    "name of the program": Script(
        "import argparse\ndef main(): argparse.ArgumentParser().print_usage()", is_quick=True
    ),
    "files that are never closed": Script(
        """
        import csv, sys
        OPEN = []
        def main():
            global TABLE
            TABLE = csv.writer(open("table.csv", "w")); TABLE.writerow([1, 2])
            OPEN.append(open("list.txt", "w")); OPEN[-1].write("in a list")
            sys.held = open("held.bin", "wb"); sys.held.write(b"by a library")
        """,
        is_quick=True,
    ),
    "archives that are never closed": Script(
        """
        import gzip, io, lzma, sys, zipfile, helper
        def main():
            helper.XZ = lzma.open("log.xz", "wt"); helper.XZ.write("line")
            # Later versions of Python lose the end of a gzip file that is left open, which a trial keeps.
            if sys.version_info < (3, 12):
                helper.GZ = io.TextIOWrapper(gzip.GzipFile("log.gz", "wb", mtime=0)); helper.GZ.write("line")
            helper.ZIP = zipfile.ZipFile("a.zip", "w"); helper.ZIP.writestr(zipfile.ZipInfo("a"), "b")
        """,
        {"helper.py": ""},
        needs_exit=True,
    ),
    "exit handlers": Script("""
        import atexit
        def main():
            file = open("metrics.csv", "w")
            atexit.register(lambda: (file.write("last"), file.close(), print("second")))
            atexit.register(print, "first")
        """),
    "exit handler after an error": Script("""
        import atexit
        def main(): atexit.register(lambda: open("bye", "w").write("x")); raise KeyError("k")
        """),
    "file and handler of a helper": Script(
        "import helper\ndef main(): helper.LOG.write('step ')",
        {"helper.py": "import atexit; LOG = open('helper.log', 'w'); atexit.register(LOG.write, 'end')"},
        needs_exit=True,
    ),
    "finalizers": Script(
        """
        import tempfile, weakref
        class Writer:
            def __init__(self): self.file = open("del.txt", "w", buffering=1)
            def __del__(self): self.file.write("by del\\n")
        def main():
            global WRITER, FOLDER
            WRITER, FOLDER = Writer(), tempfile.TemporaryDirectory(dir=".")
            weakref.finalize(WRITER, print, "finalized")
        """,
        needs_exit=True,
    ),
    "finalizer in a cycle": Script(
        """
        class Writer:
            def __init__(self): self.file, self.callback = open("rows.txt", "w", 1), self.__init__
            def __del__(self): print("row", file=self.file)
        def main(): Writer()
        """,
        needs_exit=True,
    ),
    "threads": Script("""
        import threading, time
        def upload(): time.sleep(0.5); open("uploaded", "w").write("all"); print("uploaded")
        def main():
            threading.Thread(target=upload).start()
            threading.Thread(target=time.sleep, args=[999], daemon=True).start()
            print(threading.current_thread() is threading.main_thread())
        """),
    "thread pool that is never shut down": Script(
        """
        import concurrent.futures, time
        def save(): time.sleep(0.5); open("saved", "w").write("all")
        def main(): concurrent.futures.ThreadPoolExecutor().submit(save)
        """,
        needs_exit=True,
    ),
    "forked children": Script(
        """
        import os, sys
        def main():
            for end in (lambda: sys.exit(0), lambda: sys.exit(4), lambda: sys.exit("why"), lambda: None):
                if not (child := os.fork()):
                    return end()
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            print("the parent carries on")
        """,
        is_quick=True,
    ),
    "signals": Script("""
        import multiprocessing, os, signal, subprocess, time
        def main():
            print([signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGCHLD, signal.SIGUSR1)])
            print(signal.pthread_sigmask(signal.SIG_BLOCK, []), subprocess.run(["false"]).returncode)
            try: os.kill(os.getpid(), signal.SIGINT); time.sleep(9)
            except KeyboardInterrupt: print("interrupted")
            signal.signal(signal.SIGALRM, lambda *_: print("alarm"))
            signal.setitimer(0, 0.01); time.sleep(0.3)
            child = multiprocessing.Process(target=time.sleep, args=[99]); child.start()
            child.terminate(); child.join(); print(child.exitcode)
        """),
    "signal to the process group": Script("""
        import os, signal, time
        def main():
            before = signal.signal(signal.SIGUSR2, lambda *_: print("got it"))
            os.killpg(0, signal.SIGUSR2); time.sleep(0.5); signal.signal(signal.SIGUSR2, before)
        """),
    "asyncio": Script("""
        import asyncio
        async def work():
            child = await asyncio.create_subprocess_exec("true")
            return await child.wait(), await asyncio.to_thread(abs, -1)
        def main(): print(asyncio.run(work()))
        """),
    "standard input and streams": Script("""
        import sys
        def main(): print(repr(sys.stdin.read()), sys.stdout.fileno(), sys.stdout is sys.__stdout__)
        """),
    "kinds of files": Script("""
        import os, pathlib, sqlite3
        def main():
            os.makedirs("runs/empty"); os.symlink("runs", "latest"); os.symlink("nowhere", "dangling")
            pathlib.Path(".hidden").write_text("h"); pathlib.Path("checkpoint_000001").mkdir()
            pathlib.Path("runs/big é.bin").write_bytes(bytes(range(256)) * 40_000)
            pathlib.Path("run.sh").write_text("true"); os.chmod("run.sh", 0o755)
            with sqlite3.connect("a.db") as db: db.execute("CREATE TABLE t (x)")
        """),
    "source of the script": Script("""
        import inspect, typing
        class Config: pass
        def build(config: "Config"): return Config
        def main(): print(inspect.getsource(build), inspect.getsource(Config), typing.get_type_hints(build))
        """),
    "fields of a dataclass": Script(
        """
        import dataclasses
        @dataclasses.dataclass
        class Config: name: str; lr: float = 0.1
        def main():
            print([each.name for each in dataclasses.fields(Config) if each.default is dataclasses.MISSING])
            @dataclasses.dataclass
            class Longer(Config): epochs: int = 1
            print(Longer("a"))
        """
    ),
    "annotations of classes": Script(
        """
        import dataclasses, typing, pydantic
        class Plain: width: int
        @dataclasses.dataclass
        class Config: lr: float = 0.1; inner: list[Plain] | None = None
        class Row(typing.TypedDict): name: str
        class Point(typing.NamedTuple): x: int
        def main():
            print([typing.get_type_hints(each) for each in (Plain, Config, Row, Point)])
            print(pydantic.TypeAdapter(Point).validate_python(["1"]))
        """,
        is_quick=True,
    ),
}

if sys.version_info >= (3, 14):
    # Annotations are evaluated only when they are asked for, so they may name what is never imported.
    SCRIPTS["annotations that cannot be evaluated"] = Script(
        """
        import abc, annotationlib, dataclasses, functools, threading, typing
        UNUSED = threading.Lock()
        if typing.TYPE_CHECKING: from torch import Tensor
        class Base(abc.ABC):
            weights: Tensor
            def step(self, batch: Tensor) -> Base: return self
        @dataclasses.dataclass
        class Config:
            data: Tensor = None
            size: int = 2
            parent: Config | None = None
        @functools.cache
        def cached(output: Tensor): return output
        def loss(output: Tensor, scale: int = 2) -> list[Tensor] | None: return cached(output) * scale
        def known(config: Config, size: int) -> Config: return config
        def main():
            print(loss(2), Config(), dataclasses.asdict(Config(1)), type(Base().step(1)).__name__)
            print(typing.get_type_hints(known))
            for each in (loss, Base, Base.step, Config):
                found = annotationlib.get_annotations(each, format=annotationlib.Format.FORWARDREF)
                print({name: kind is int for name, kind in found.items()})
        """,
        is_quick=True,
    )
