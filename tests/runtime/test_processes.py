"""Threads, forks, signals and exits. Each test has an interpreter to itself."""

from pathlib import Path

import pytest

from tests.helpers import python

SET_UP = """
    import os, sys, threading, time
    import numpy as np, mtop
    from bench import networks
    model = networks.small("streamlined")
    x = np.random.default_rng(0).standard_normal((900, 3, 10, 10), np.float32)
    session = mtop.Session(model, threads=2)
    wanted = session.run(None, {"x": x})[0]
"""


def test_eight_threads_on_one_session():
    python(
        SET_UP
        + """
    from concurrent.futures import ThreadPoolExecutor
    session = mtop.Session(model, threads=2)
    def work(k):
        names = [model.graph.output[0].name, model.graph.node[k % 9].output[0]]
        return (session.run(names, {"x": x[k : k + 1 + k % 3]})[0] == wanted[k : k + 1 + k % 3]).all()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(800)))
    """
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method):
    python(
        SET_UP
        + f"""
    import functools, multiprocessing
    table, large = np.arange(255.0), np.arange(1 << 20) % 256
    mtop.multithreshold(large, table, threads=2)
    with multiprocessing.get_context("{method}").Pool(2) as pool:
        found = pool.map(functools.partial(session.run, None), [{{"x": x}}, {{"x": x[:1]}}])
        counts = pool.apply(mtop.multithreshold, (large, table), {{"threads": 2}})
    assert (found[0][0] == wanted).all() and (found[1][0] == wanted[:1]).all()
    assert (counts == np.minimum(large + 1, 255)).all()
    """,
        timeout=120,
    )


def test_a_forked_child_uses_and_drops_its_parents_session():
    python(
        SET_UP
        + """
    if os.fork() == 0:
        right = all((session.run(None, {"x": x[:n]})[0] == wanted[:n]).all() for n in (1, 900))
        del session
        os._exit(not right)  # as multiprocessing does; onnxruntime 1.32 itself hangs in a normal exit here
    assert os.wait()[1] == 0
    """,
        timeout=120,
    )


@pytest.mark.parametrize(
    "work",
    [
        'session.run(None, {"x": x[:1]})',
        'session.run(None, {"x": x})',
        "mtop.multithreshold(x, [0, 1])",
        "mtop.Session(model)",
    ],
)
def test_exit_while_a_daemon_thread_works(work):
    result = python(
        SET_UP
        + f"""
    def loop():
        while True:
            {work}
    {work}
    for _ in range(3):
        threading.Thread(target=loop, daemon=True).start()
    time.sleep(0.2)
    """,
        timeout=120,
    )
    assert result.stderr == ""


def test_a_thread_that_outlives_the_main_one():
    result = python(
        SET_UP
        + """
    def later():
        threading.main_thread().join()
        counts = mtop.multithreshold(np.tile(x, 9), [-99], threads=2)
        print((session.run(None, {"x": x})[0] == wanted).all(), counts.all())
    threading.Thread(target=later).start()
    """
    )
    assert result.stdout == "True True\n"


def test_ctrl_c_at_any_moment_leaves_things_working():
    python(
        SET_UP
        + """
    import signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    interrupted = 0
    for k in range(150):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0003 * (k + 1))
            for _ in range(20):
                mtop.Session(model, threads=2).run(None, {"x": x})
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupted += 1
    assert interrupted > 100
    assert (mtop.Session(model).run(None, {"x": x})[0] == wanted).all()
    """,
        timeout=300,
    )


def test_ctrl_c_on_the_command_line(cli, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("mtop.cli.demo.demo", interrupt)
    assert cli("demo", status=130).stderr == "mtop: interrupted\n"


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's memory accounting")
def test_a_thousand_sessions_leak_nothing():
    python("""
        import gc, os, numpy as np, mtop
        from tests.helpers import graph
        model = graph("(float[1,64] x) => (y) { y = q.MultiThreshold(x, t) }", t=np.zeros((64, 255), np.float32))
        def use(count):
            for _ in range(count):
                mtop.Session(model, threads=2).run(None, {"x": np.zeros((1, 64), np.float32)})
            gc.collect()
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/task")), len(gc.get_objects())
        before, after = use(200), use(1000)
        print(before, after)
        assert after[0] - before[0] < 8e6  # one table each would be 130 MB
        assert after[1] == before[1] and after[2] - before[2] < 500
    """)


@pytest.mark.parametrize("first", [True, False])
def test_beside_the_other_ops_of_onnxruntime_extensions(first):
    python(f"""
        import sys, numpy as np, onnx, onnxruntime, mtop
        from tests.helpers import graph
        sys.modules["torch"] = None  # slow to import, and optional
        text = "(float[1,2] x) => (y) {{ m = q.MultiThreshold(x, t) y = ai.onnx.contrib.Triple(m) }}"
        model = graph(text, t=[[0, 1]])
        model.graph.output[0].type.tensor_type.elem_type = 1
        if {first}:
            mtop.Session(graph("(float[1] x) => (y) {{ y = Relu(x) }}"))
        import onnxruntime_extensions as extensions
        assert mtop.native.register._library_path() == extensions.get_library_path() if {first} else True
        extensions.onnx_op(op_type="Triple")(lambda x: 3 * x)
        options = onnxruntime.SessionOptions()
        mtop.register(options)
        session = onnxruntime.InferenceSession(mtop.prepare(model).SerializeToString(), options)
        assert session.run(None, {{"x": np.float32([[0, 5]])}})[0].tolist() == [[3, 6]]
        upper = graph("(string[1] x) => (string[1] y) {{ y = ai.onnx.contrib.StringUpper(x) }}")
        upper.opset_import.add(domain="ai.onnx.contrib", version=1)
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(extensions.get_library_path())
        session = onnxruntime.InferenceSession(upper.SerializeToString(), options)
        assert session.run(None, {{"x": np.array(["a"])}})[0].tolist() == ["A"]
    """)


def test_mutated_models_never_crash():
    assert "400 mutations" in python("from tests.fuzz import main; main(400)").stdout


@pytest.mark.parametrize(
    ("where", "work"),
    [
        ("mtop.runtime.program.keeps_samples_apart", "session.run(None, feeds)"),
        ("mtop.runtime.program.Engine", "session.run(None, feeds)"),
        ("mtop.runtime.network.fused", "mtop.Session(model).run(None, feeds)"),
        ("mtop.runtime.execute._Runner", "list(mtop.execute_onnx(model, feeds).values())"),
        ("mtop.native.register._library_with_ops", "mtop.Session(model).run(None, feeds)"),
        ("mtop.native.nodes._Node.plan_for", "session.run(None, {'x': run(unplanned, x=x)[0]})"),
    ],
)
def test_fork_while_another_thread_holds_a_lock(where, work):
    python(
        SET_UP
        + f"""
    import signal, mtop.runtime.execute
    from tests.helpers import graph, run
    session, feeds = mtop.Session(model, threads=1), {{"x": x}}
    unplanned = graph("(float[N,H,W,C] x) => (y) {{ y = q.Im2Col <kernel_size = [1, 1], stride = [1, 1]> (x) }}")
    parent, inside, forked, real = os.getpid(), threading.Event(), threading.Event(), {where}
    def stalling(*arguments, **options):
        if os.getpid() == parent and not inside.is_set():
            inside.set()
            forked.wait(1)  # some locks make the fork wait
        return real(*arguments, **options)
    {where} = stalling
    threading.Thread(target=lambda: {work}).start()
    assert inside.wait(100)
    if os.fork() == 0:
        signal.alarm(100)
        os._exit(not (({work})[0] == wanted).all())
    forked.set()
    assert os.wait()[1] == 0
    """
    )


ENDLESS = """
    import os, signal, threading, numpy as np, pytest, mtop
    from tests.helpers import graph
    model = graph('''(float[1] x, int64[1] n) => (float[1] y) { y = Loop(n, , x) <body = b (int64 i, bool c, float[1] a)
        => (bool d, float[1] z) { d = Identity(c) z = Neg(a) }> }''')
    session = mtop.Session(model, threads=2)
    def run(trips, count=1):
        return session.run(None, {"x": np.ones(count, np.float32), "n": np.full(count, trips)})[0].tolist()
"""


@pytest.mark.parametrize("count", [1, 2, 9])
def test_ctrl_c_stops_a_loop(count):
    python(
        ENDLESS
        + f"""
    assert run(3, {count}) == [-1] * {count}
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run(2**62, {count})
    assert run(4, {count}) == [1] * {count}
    assert os.read(reader, 9) == bytes([signal.SIGINT]) and signal.set_wakeup_fd(-1) == writer
    """,
        timeout=120,
    )


def test_a_loop_goes_on_if_the_handler_does_not_raise():
    python(
        ENDLESS
        + """
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
    assert run(200_001) == [-1]
    """,
        timeout=120,
    )
